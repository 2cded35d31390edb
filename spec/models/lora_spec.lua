local files = require "zlua.io.files"
local fixtures = require "spec.models.fixtures"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local z = require "zlua"

local adapted = fixtures["llama+lora"]
local prefix = "base_model.model.model.layers."

after_each(function()
  fixtures.release()
  native.configure { slab_elements = false }
end)

local function load(case) return z.models.load((case or adapted).folder, { dropout = 0 }) end

local function trainable(model)
  local names = {}
  for name, parameter in model:named_parameters() do
    if parameter:requires_grad() then names[#names + 1] = name end
  end
  table.sort(names)
  return names
end

local function exported_config(model)
  local folder = scratch.folder()
  z.models.export_adapter(model, folder)
  return files.read_json(folder .. "/adapter_config.json"), folder
end

describe("z.lora", function()
  it("starts as the base, with A uniform within 1 / sqrt(inputs)", function()
    local model = z.lora(load(), { rank = 512 })
    assert.close(fixtures.llama.expected.logits, model(fixtures.ids()))
    local a = model.layers[1].self_attn.q_proj.lora_A:detach()
    assert.close({ -0.25, 0.25 }, { a:min():item(), a:max():item() }, 1e-3)
    assert.close(0.25 / math.sqrt(3), math.sqrt((a * a):mean():item()), 3e-3)
  end)

  it("trains only its targets, which are PEFT's by default", function()
    assert.same(
      { "h.2.mlp.c_fc.lora_A", "h.2.mlp.c_fc.lora_B" },
      trainable(z.lora(load(fixtures.gpt2), { targets = { "h.1.mlp.c_fc" } }))
    )
    assert.same({ "c_attn" }, exported_config(z.lora(load(fixtures.gpt2))).target_modules)
    local targets = exported_config(z.lora(load())).target_modules
    table.sort(targets)
    assert.same({ "q_proj", "v_proj" }, targets)
    assert.equal(2 * 7 * 2, #trainable(z.lora(load(), { targets = { "all-linear" } })))
  end)

  it("drops its input in training only", function()
    local model = z.lora(load(), { adapter = adapted.adapter, dropout = 0.5 })
    assert.is_true((model(fixtures.ids()) - z.tensor(adapted.expected.logits)):max():item() > 0.01)
    assert.close(adapted.expected.logits, model:eval()(fixtures.ids()))
  end)

  it("saves the settings that PEFT needs, naming layers in full where it must", function()
    local case = fixtures["gpt2+lora"]
    local config = exported_config(z.lora(load(case), { adapter = case.adapter }))
    table.sort(config.target_modules)
    local expected = files.read_json(case.adapter .. "/adapter_config.json")
    for key, value in pairs {
      peft_type = "LORA",
      task_type = "CAUSAL_LM",
      base_model_name_or_path = case.folder,
      target_modules = { "c_attn", "transformer.h.0.mlp.c_proj", "transformer.h.1.mlp.c_proj" },
      fan_in_fan_out = true,
      r = 3,
      lora_alpha = 5,
      lora_dropout = 0,
      use_rslora = false,
      bias = "none",
    } do
      expected[key] = value
    end
    assert.same(expected, config)
  end)

  it("keeps saved adapters' other keys, but those that chose their layers", function()
    local folder = fixtures.changed(adapted.adapter, function(config)
      config.novel, config.layers_to_transform, config.revision = "x", { 0 }, "v1"
    end)
    local config = exported_config(z.lora(load(), { adapter = folder }))
    assert.same({ "x" }, { config.novel, config.layers_to_transform, config.revision })
  end)

  it("refuses to export adapters without the rest of what was trained", function()
    local model, folder = z.lora(load()), scratch.folder()
    local function refuses(text)
      assert.fails(function() z.models.export_adapter(model, folder) end, text)
      assert.same({}, fixtures.names_in(folder))
    end
    model.norm.weight:requires_grad(true)
    refuses("leave out norm.weight, which trained")
    model:loss(fixtures.ids(), fixtures.ids()):backward()
    z.optim.SGD(model, { lr = 1 }):step()
    model.norm.weight:requires_grad(false)
    model.embed_tokens.weight:requires_grad(true)
    refuses("leave out embed_tokens.weight and 1 more")
  end)

  it("refuses to export adapters that are not finite", function()
    local model = z.lora(load())
    z.no_grad(function() model.layers[2].self_attn.v_proj.lora_B[1]:copy_(0 / 0) end)
    assert.fails(
      function() exported_config(model) end,
      "1.self_attn.v_proj.lora_B.weight: it holds"
    )
  end)

  for _, name in ipairs { "gpt2+lora", "qwen2+lora" } do
    it("is merged slab by slab, leaving the model as it was, for " .. name, function()
      native.configure { slab_elements = 100 }
      local case, folder = fixtures[name], scratch.folder()
      local model = fixtures.build(case)
      z.models.export(model, folder)
      assert.close(case.expected.logits, z.models.load(folder):eval()(fixtures.ids()))
      assert.close(case.expected.logits, model(fixtures.ids()))
    end)
  end

  it("adapts a model of the user's own", function()
    local function make()
      z.seed(1)
      return z.nn.Sequential(z.nn.Linear(3, 4), z.nn.Linear(4, 2))
    end
    local model, x = z.lora(make(), { rank = 2 }), z.ones(1, 3)
    model(x):sum():backward()
    z.optim.SGD(model, { lr = 1 }):step()
    assert.are_not.same(make()(x):totable(), model(x):totable())
    assert.same_bits(model(x), z.lora(make(), { adapter = select(2, exported_config(model)) })(x))
  end)

  it("refuses bad options, and changes nothing", function()
    local model = load()
    for text, options in pairs {
      ["'proj' matches no layer"] = { targets = { "q_proj", "proj" } },
      ["'norm' matches no layer"] = { targets = { "norm" } },
      ["'q_proj' matches no layer"] = { targets = { "q_proj" }, extra = { "self_attn" } },
      ["the extra module 'wte' matches none"] = { extra = { "lm_head", "wte" } },
      ["extra must be a list of names"] = { extra = "lm_head" },
      ["their own extra modules"] = { adapter = adapted.adapter, extra = { "norm" } },
      ["'proj', which matches no adapted layer"] = { rank_pattern = { proj = 2 } },
      ["rank_pattern needs a whole number"] = { rank_pattern = { q_proj = 0.5 } },
      ["alpha_pattern needs a finite number"] = { alpha_pattern = { q_proj = 1 / 0 } },
      ["must map patterns to numbers"] = { alpha_pattern = { 2 } },
      ["'*q_proj', which fails"] = { rank_pattern = { ["*q_proj"] = 2 } },
      ["match limit"] = { rank_pattern = { ["((.*)*)*[xy]"] = 2 } },
      ["cannot match its \\Z"] = { rank_pattern = { ["q_proj\\Z"] = 2 } },
      ["cannot match its (?i"] = { rank_pattern = { ["(?i:Q)_proj"] = 2 } },
      ["cannot match its {,"] = { rank_pattern = { ["q{,1}_proj"] = 2 } },
      ["cannot match its [:alpha:]"] = { rank_pattern = { ["[[:alpha:]]_proj"] = 2 } },
      ["a list of names"] = { targets = "q_proj" },
      ["rank must be"] = { rank = 0 },
      ["dropout must be"] = { dropout = 2 },
      ["have rank 3, not 4"] = { adapter = adapted.adapter, rank = 4 },
      ["their own targets"] = { adapter = adapted.adapter, targets = { "q_proj" } },
      ["adapter_config.json: No such file"] = { adapter = adapted.folder },
      ["is not a folder"] = { adapter = "nowhere" },
      ["adapts no layer"] = { adapter = fixtures["gpt2+lora"].adapter },
      ["only as a pickle"] = {
        adapter = scratch.folder { ["adapter_config.json"] = "{}", ["adapter_model.bin"] = "" },
      },
    } do
      assert.fails(function() z.lora(model, options) end, text)
    end
    assert.equal(#load():parameters(), #trainable(model))
    assert.fails(function() z.lora(z.lora(model)) end, "already has adapters")
    local part = z.lora(z.nn.Sequential(z.nn.Linear(2, 2)), { rank = 1 })
    local whole = z.lora(z.nn.Sequential(part, z.nn.Linear(2, 2)), { rank = 2 })
    assert.same({ 1, 2 }, { #part[1].lora_A, #whole[2].lora_A })
    assert.fails(function() z.lora((fixtures.build(fixtures.llama))) end, "before z.shard")
    assert.fails(function() z.models.load(adapted.adapter) end, "holds adapters, not a model")
  end)

  for key, value in pairs {
    peft_type = "IA3",
    use_dora = true,
    bias = "all",
    lora_bias = true,
    rank_pattern = { ["\\q_proj"] = 2 },
    alpha_pattern = { q_proj = "2" },
    modules_to_save = "lm_head",
    target_parameters = { "q_proj.weight" },
    trainable_token_indices = { 1 },
    init_lora_weights = "pissa",
    kasa_config = { beta = 1 },
  } do
    it("refuses, by name, adapters with another " .. key, function()
      local folder = fixtures.changed(adapted.adapter, function(config) config[key] = value end)
      assert.fails(function() z.lora(load(), { adapter = folder }) end, "config.json: " .. key)
    end)
  end

  for text, change in pairs {
    ["but the model, with r, makes it [4, "] = function(config) config.r = 4 end,
    ["has no tensor " .. prefix .. "1.mlp.up_proj.lora_B.weight"] = function(_, tensors)
      tensors[prefix .. "1.mlp.up_proj.lora_B.weight"] = nil
    end,
    ["has no tensor base_model.model.lm_head.weight"] = function(config)
      config.modules_to_save = { "lm_head" }
    end,
    ["model.norm.weight, which adapts no"] = function(_, tensors)
      tensors["base_model.model.model.norm.weight"] = z.ones(16)
    end,
    ["lm_head.weight is [68, 16], but the model makes it [70, 16]"] = function(_, tensors)
      tensors["base_model.model.model.embed_tokens.weight"] = z.ones(70, 16)
      tensors["base_model.model.lm_head.weight"] = z.ones(68, 16)
    end,
  } do
    it("refuses adapters with: " .. text, function()
      local folder = fixtures.changed(adapted.adapter, change)
      assert.fails(function() z.lora(load(), { adapter = folder }) end, text)
    end)
  end
end)
