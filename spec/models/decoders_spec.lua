local command = require "spec.support.command"
local files = require "zlua.io.files"
local fixtures = require "spec.models.fixtures"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local z = require "zlua"

after_each(fixtures.release)

local function integers(values) return z.tensor(values, { dtype = "int64" }) end

local function sample_loss(folder)
  local data = z.data.Loader(fixtures.tokens, { seq = 16, batch = 1, shuffle = false })
  return z.models.load(folder):eval():loss(data:micro_batches(1)[1]:read()):item()
end

-- A copy with these keys of its config changed. The text "absent" removes one.
local function with(case, changes)
  local folder, config =
    scratch.folder(), z.json.decode(scratch.read(case.folder .. "/config.json"))
  for key, value in pairs(changes) do
    if value == "absent" then value = nil end
    config[key] = value
  end
  command.run { "cp", case.folder .. "/model.safetensors", folder }
  files.write_text(folder .. "/config.json", z.json.encode(config))
  return folder
end

local null = z.json.null

describe("the fixtures' losses depend on", function()
  local yarn = files.read_json(fixtures["qwen2-yarn"].folder .. "/config.json").rope_parameters
  local function other_yarn(changes)
    return { rope_parameters = require("zlua.base.tables").merged(yarn, changes) }
  end
  for name, list in pairs {
    mistral = {
      { sliding_window = null },
      { sliding_window = 6 },
      { layer_types = { "full_attention", "sliding_attention" } },
    },
    ["qwen2-yarn"] = {
      { use_sliding_window = false },
      { layer_types = "absent", max_window_layers = 0 },
      other_yarn { attention_factor = 1 },
      other_yarn { beta_slow = 1 },
      other_yarn { beta_fast = 12 },
      other_yarn { truncate = false },
    },
    gemma2 = {
      { attn_logit_softcapping = null },
      { final_logit_softcapping = null },
      { query_pre_attn_scalar = 6 },
      { layer_types = { "full_attention", "sliding_attention" } },
    },
    gemma3_text = {
      { sliding_window_pattern = 2 },
      { rope_local_base_freq = 200 },
      { rope_theta = 20 },
      { rope_scaling = null },
    },
    phi3 = { { sliding_window = null } },
    ["phi3-longrope"] = {
      { rope_scaling = { type = "su", short_factor = { 1, 1.5, 2 }, long_factor = { 1, 1.5, 2 } } },
      { max_position_embeddings = 16 },
    },
    smollm3 = { { no_rope_layers = { 1, 1 } }, { use_sliding_window = true, sliding_window = 5 } },
    granite = {
      { embedding_multiplier = 1 },
      { attention_multiplier = 0.5 },
      { residual_multiplier = 1 },
      { logits_scaling = 1 },
    },
    mixtral = { { num_experts_per_tok = 3 }, { sliding_window = 5 } },
    qwen3_moe = { { norm_topk_prob = true }, { use_sliding_window = true, sliding_window = 5 } },
  } do
    it("each setting of " .. name, function()
      local expected = fixtures[name].expected.sample_losses[1]
      assert.close(expected, sample_loss(with(fixtures[name], {})), 1e-5)
      for _, changes in ipairs(list) do
        local loss = sample_loss(with(fixtures[name], changes))
        assert(math.abs(loss - expected) > 1e-3, z.json.encode(changes) .. " gives " .. loss)
      end
    end)
  end
end)

describe("a config", function()
  it("means the same in other spellings", function()
    local by_type = {
      full_attention = { rope_type = "linear", factor = 4, rope_theta = 200 },
      sliding_attention = { rope_type = "default", rope_theta = 20 },
    }
    local factors = { short_factor = { 1, 1.5, 2 }, long_factor = { 2, 5, 9 } }
    factors.rope_type, factors.rope_theta, factors.partial_rotary_factor = "longrope", 30, 0.75
    local gone = "absent"
    for name, changes in pairs {
      gemma2 = {
        layer_types = gone,
        tie_word_embeddings = gone,
        hidden_act = "gelu",
        hidden_activation = null,
      },
      gemma3_text = {
        rope_parameters = by_type,
        rope_scaling = gone,
        rope_theta = gone,
        rope_local_base_freq = gone,
      },
      ["phi3-longrope"] = {
        rope_parameters = factors,
        rope_scaling = gone,
        rope_theta = gone,
        partial_rotary_factor = gone,
      },
      smollm3 = { no_rope_layers = { 1, 0 }, no_rope_layer_interval = gone },
      qwen3_moe = { num_experts = 24, num_local_experts = gone },
      mixtral = { num_experts = 4, num_local_experts = gone, rope_parameters = gone },
    } do
      assert.close(
        fixtures[name].expected.sample_losses[1],
        sample_loss(with(fixtures[name], changes)),
        1e-5
      )
    end
  end)

  it("tells a null from a missing key, and so does its export", function()
    for value, window in pairs { [null] = false, absent = 4096 } do
      local model, folder =
        z.models.load(with(fixtures.mistral, { sliding_window = value })), scratch.folder()
      z.models.export(model, folder)
      assert.equal(window, z.models.load(folder).config.sliding_window or false)
    end
  end)

  it("is exported with the types that transformers 5 insists on", function()
    local gone, folder = "absent", scratch.folder()
    local changes = { attn_logit_softcapping = gone, query_pre_attn_scalar = gone }
    z.models.export(z.models.load(with(fixtures.gemma2, changes)), folder)
    local text = scratch.read(folder .. "/config.json")
    assert.matches('"attn_logit_softcapping": 50.0,', text, 1, true)
    assert.matches('"query_pre_attn_scalar": 256,', text, 1, true)
  end)

  it("with YaRN has the positions that its factor gives, and so has its export", function()
    local model, folder = z.models.load(fixtures["qwen2-yarn"].folder), scratch.folder()
    z.models.export(model, folder)
    assert.equal(1024, model.positions)
    assert.equal(1024, files.read_json(folder .. "/config.json").max_position_embeddings)
  end)

  for _, case in ipairs {
    { "gemma2", { hidden_activation = "relu" }, 'hidden_activation is "relu"' },
    { "gemma2", { layer_types = { "full_attention" } }, "layer_types has 1 entries, for 2 layers" },
    { "gemma2", { layer_types = { "chunked_attention" } }, '"sliding_attention" for each entry' },
    {
      "gemma3_text",
      { use_bidirectional_attention = true },
      "use_bidirectional_attention is true",
    },
    { "gemma3", { text_config = 3 }, "text_config is 3" },
    {
      "phi3-longrope",
      { partial_rotary_factor = 0.5 },
      "short_factor has 3 numbers, and RoPE needs 2",
    },
    { "phi3-longrope", { partial_rotary_factor = 0.4 }, "times partial_rotary_factor is 3" },
    {
      "mixtral",
      { num_experts_per_tok = 5 },
      "active is 5, and zlua needs a whole number from 1 to 4",
    },
    { "mixtral", { num_local_experts = 5000 }, "count is 5000" },
    { "mixtral", { num_local_experts = 4096, num_hidden_layers = 1000 }, "over 65536 experts" },
    { "mixtral", { num_local_experts = 3 }, "gate.weight is [4, 16]" },
  } do
    it("is refused with " .. z.json.encode(case[2]), function()
      assert.fails(function() z.models.load(with(fixtures[case[1]], case[2])) end, case[3])
    end)
  end
end)

describe("LongRoPE", function()
  local case = fixtures["phi3-longrope"]

  it("goes by the length of each packed example, and not of their sample", function()
    local model, ids = z.models.load(case.folder), z.arange(12):reshape(2, 6)
    local positions = z.cat({ z.arange(6), z.arange(6) }):reshape(1, 12)
    assert.close(
      model:loss(ids, ids),
      model:loss(ids:reshape(1, 12), ids:reshape(1, 12), { positions = positions }),
      1e-5
    )
  end)

  it("turns every pass of a long prompt alike", function()
    local lengths = { original_max_position_embeddings = 515, max_position_embeddings = 600 }
    local model, prompt = z.models.load(with(case, lengths)), {}
    for i = 1, 520 do
      prompt[i] = i * i % 67
    end
    local logits
    model:hook { post_forward = function(_, result) logits = result:detach()[1]:totable() end }
    fixtures.greedy(model, prompt, 1)
    local cached = logits
    assert.close(model(integers { prompt })[1][520]:totable(), cached, 1e-3)
  end)
end)

describe("the balancing loss", function()
  local function load(coefficient)
    return z.models.load(fixtures.mixtral.folder, { router_loss = coefficient })
  end

  it(
    "counts a prompt's tokens and no padding, under any reduction, and only in training",
    function()
      local model, plain = load(2), load(0)
      local ids, labels = integers { { 4, 9, 2, 30 } }, integers { { -100, 2, 30, 8 } }
      local function balance(...) return (model:loss(...) - plain:loss(...)):sum():item() end
      local expected = balance(ids, integers { { 9, 2, 30, 8 } })
      assert.is_true(expected > 4) -- the coefficient times the two active experts, were it even
      assert.close(expected, balance(ids, labels), 1e-5)
      ids, labels =
        z.cat({ ids, integers { { 0, 0 } } }, 2), z.cat({ labels, integers { { -100, -100 } } }, 2)
      assert.close(expected, balance(ids, labels), 1e-5)
      assert.close(3 * expected, balance(ids, labels, { reduction = "sum" }), 1e-5)
      assert.close(3 * expected, balance(ids, labels, { reduction = "none" }), 1e-5)
      assert.equal(0, balance(ids, labels * 0 - 100, { reduction = "sum" }))
      model:eval()
      assert.equal(0, balance(ids, labels))
    end
  )

  it("is refused for a dense model", function()
    assert.fails(function() z.models.load("tiny", { router_loss = 1 }) end, "tiny has no experts")
  end)

  it("and the load are the same on any ranks, in waves and with recomputation", function()
    local function run(ranks, ...)
      local out = scratch.folder()
      local result = command.zlua({
        "train.lua",
        "--model",
        fixtures.qwen3_moe.folder,
        "--data",
        fixtures.tokens,
        "--seq",
        "4",
        "--batch",
        "5",
        "--micro-batch",
        "1",
        "--steps",
        "3",
        "--router-loss",
        "0.1",
        "--out",
        out,
        ...,
      }, { ranks = ranks })
      assert(result.status == 0, result.stderr)
      local steps = {}
      for line in io.lines(out .. "/metrics.jsonl") do
        local step = native.json_decode(line)
        steps[#steps + 1] = { step.loss, step.grad_norm, step.expert_load, step.idle_experts }
      end
      return steps, fixtures.contents(out .. "/model")
    end
    local steps, weights = run(1)
    assert.is_true(steps[1][3] > 1 and steps[1][4] > 0)
    assert.same({ steps, weights }, { run(2, "--wave", "2", "--recompute") })
  end)
end)

describe("z.models.register", function()
  local description = [[
    require("zlua").models.register {
      model_type = "own",
      architecture = "OwnForCausalLM",
      settings = { reach = "count?" },
      defaults = { reach = 5 },
      block = function(config) return { window = config.reach } end,
    }]]

  it("adds a family that --model loads", function()
    local folder = with(
      fixtures.mistral,
      { model_type = "own", architectures = { "OwnForCausalLM" }, sliding_window = "absent" }
    )
    assert.fails(function() z.models.load(folder) end, "z.models.register adds others")
    local result = command.zlua({
      "-l",
      "own",
      "train.lua",
      "--model",
      folder,
      "--data",
      fixtures.tokens,
      "--seq",
      "16",
      "--batch",
      "6",
      "--no-shuffle",
      "--steps",
      "1",
      "--out",
      "run",
    }, { cwd = scratch.folder { ["own.lua"] = description } })
    assert.matches(
      ("loss %.4f"):format(fixtures.mistral.expected.steps[1].loss),
      result.stdout .. result.stderr
    )
  end)

  it("lets the option replace a family's own dropout, whatever it is called", function()
    z.models.register {
      model_type = "dropping",
      architecture = "D",
      settings = { own_rate = "dropout" },
      block = function(config) return { dropout = config.own_rate } end,
    }
    local changes = { model_type = "dropping", architectures = "absent", own_rate = 0.5 }
    local folder = with(fixtures.mistral, changes)
    assert.equal(0.5, z.models.load(folder).config.own_rate)
    assert.equal(0, z.models.load(folder, { dropout = 0 }).config.own_rate)
  end)

  it("names what is wrong with a description", function()
    local number = 0
    local function load(fields)
      number = number + 1
      fields.model_type, fields.architecture = fields.model_type or "wrong" .. number, "W"
      z.models.register(fields)
      z.models.load(
        with(fixtures.mistral, { model_type = fields.model_type, architectures = "absent" })
      )
    end
    local function block(traits)
      return { block = function() return traits end }
    end
    for reason, fields in pairs {
      ["already a family called llama"] = { model_type = "llama" },
      ["did you mean 'defaults'"] = { default = {} },
      ["reach has a default, but no kind"] = { defaults = { reach = 1 } },
      ["the setting reach"] = { settings = { reach = "number" } },
      ["hidden_size is 0.5"] = { defaults = { hidden_size = 0.5 } },
      ["a new name"] = { presets = { tiny = {} } },
      ["did you mean 'window'"] = block { windows = 3 },
      ["block 1: score_cap is -1"] = block { score_cap = -1 },
      ["both named up_proj"] = block { names = { gate = "up_proj" } },
      ["experts need a count"] = block { experts = { count = 2 } },
      ["rope must be false"] = block { rope = { rope_type = "dynamic", rope_theta = 3 } },
      ['mlp is "forward", and zlua needs a name that is not taken'] = block {
        names = { mlp = "forward" },
      },
      ['up is "names"'] = block { names = { up = "names" } },
    } do
      assert.fails(function() load(fields) end, reason)
    end
  end)
end)
