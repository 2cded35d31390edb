-- ranks: 1 2
local command = require "spec.support.command"
local files = require "zlua.io.files"
local fixtures = require "spec.models.fixtures"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local z = require "zlua"

after_each(function()
  fixtures.release()
  native.configure { slab_elements = false }
end)

local saved = fixtures.root .. "quantized/"

local function meta(folder, options)
  return z.init(
    { device = "meta" },
    function() return z.models.load(folder, options or { dropout = 0 }) end
  )
end

local weights_of = require("spec.support.toy").masters

local function alone() return z.dist.Group({ tp = z.dist.size() }).dp end

-- A random model whose rows are whole blocks, on two ranks too.
local function wide(model_type)
  local folder = scratch.shared("wide-" .. model_type)
  local config = {
    model_type = model_type,
    vocab_size = 67,
    hidden_size = 128,
    intermediate_size = 128,
    num_hidden_layers = 1,
    num_attention_heads = 2,
    num_key_value_heads = 2,
    num_local_experts = 3,
    pad_token_id = 0,
    initializer_range = 0.1,
  }
  z.seed(2)
  z.models.export(
    z.models.load(
      scratch.folder { ["config.json"] = native.json_encode(config) },
      { weights = false }
    ),
    folder,
    { dtype = "bfloat16" }
  )
  return folder
end

for _, name in ipairs { "gpt2", "llama" } do
  describe(name .. " in NF4", function()
    local expected = files.read_json(saved .. name .. "/expected.json")

    it(
      "has the weights that bitsandbytes gives it, meta or not, and in slabs that cut blocks",
      function()
        local theirs = weights_of(z.models.load(saved .. name))
        assert.same(theirs, weights_of(z.quantize(z.models.load(fixtures[name].folder))))
        fixtures.release()
        native.configure { slab_elements = 100 }
        for _, model in ipairs {
          meta(saved .. name),
          z.quantize(meta(fixtures[name].folder)),
          z.quantize(z.models.load(fixtures[name].folder)),
        } do
          z.shard(model, { precision = "fp32" })
          assert.same(theirs, weights_of(model))
        end
      end
    )

    it("follows PEFT with bitsandbytes", function()
      local model = z.lora(meta(saved .. name), { adapter = fixtures.root .. "adapters/" .. name })
      z.shard(model, { precision = "fp32" })
      assert.close(expected.logits, model(fixtures.ids()), 1e-5)
      assert.same(expected.greedy[1], fixtures.greedy(model, expected.ids[1]))
      local step = fixtures.trainer(model)
      for i = 1, 10 do
        assert.close(expected.steps[i], step(), 1e-4)
      end
    end)
  end)
end

it("a folder with nested absmax gives bitsandbytes' logits", function()
  local model = meta(saved .. "nested")
  z.shard(model, { precision = "fp32" })
  assert.close(files.read_json(saved .. "nested/expected.json").logits, model(fixtures.ids()), 1e-5)
end)

describe("a quantized base", function()
  local function train(folder, format, options)
    z.seed(4)
    local model = options.has_values and z.models.load(folder)
      or meta(folder, { recompute = options.recompute })
    z.lora(model, { rank = 2, targets = { "all-linear" } })
    if format then z.quantize(model, { format = format }) end
    local ranks = z.dist.Group { tp = options.tp or 1 }
    z.dist.distribute(model, z.models.layout(model), ranks.tp)
    local group = options.group or ranks.dp
    z.shard(
      model,
      { stage = options.stage, group = group, precision = options.precision or "fp32" }
    )
    local step = fixtures.trainer(model, group, 3)
    return { step(), step(), fixtures.greedy(model, { 1, 2 }, 3) }
  end

  for _, case in ipairs {
    { "nf4", "mixtral", stage = 3, recompute = true },
    { "int8", "llama", stage = 1, has_values = true },
    { "nf4", "llama", precision = "bf16" },
    { "nf4", "phi3", tp = z.dist.size() },
    { "int8", "phi3", tp = z.dist.size() },
    { "int8", "llama", tp = z.dist.size(), has_values = true },
  } do
    it(
      "trains with the bits of its decoded copy, as "
        .. native.json_encode(case[1] .. " " .. case[2])
        .. (case.tp and " split" or ""),
      function()
        local folder, decoded = wide(case[2]), scratch.shared("decoded")
        z.models.export(
          z.quantize(z.models.load(folder), { format = case[1] }),
          decoded,
          { base = "quantized" }
        )
        local expected = train(
          decoded,
          nil,
          { tp = case.tp, precision = case.precision, group = not case.tp and alone() or nil }
        )
        assert.same(expected, train(folder, case[1], case))
        assert.is_not.same(expected, train(folder, nil, case))
      end
    )
  end

  it(
    "takes 4.5 bits a weight in NF4, and 8 and a scale a row in int8, of which a rank has its share",
    function()
      for _, case in ipairs { { "nf4", 512 * 256 * 4.5 / 8 }, { "int8", 512 * (256 + 4) } } do
        local format, bytes = unpack(case)
        local layer = z.init(
          { device = "meta" },
          function() return z.nn.Linear(256, 512, { bias = false }) end
        )
        local group = z.shard(z.quantize(layer, { format = format }))
        assert.equal(bytes, 4 * group:chunks()[1]:info().elements)
        assert.matches("frozen as " .. format, tostring(layer))
      end
    end
  )

  it(
    "is only the frozen linear layers, if there are any, and never the head or a tied weight",
    function()
      local model = z.models.load(fixtures.llama.folder)
      model.layers[1].mlp.up_proj.weight:requires_grad(false)
      model.lm_head.weight:requires_grad(false)
      assert.equal(1, select(2, tostring(z.quantize(model)):gsub("as nf4", "")))
      assert.equal(
        14,
        select(2, tostring(z.quantize(z.models.load(fixtures.llama.folder))):gsub("as nf4", ""))
      )
      local tied = z.nn.Sequential(z.nn.Embedding(4, 4), z.nn.Linear(4, 4))
      tied[2].weight = tied[1].weight
      assert.fails(function() z.quantize(tied) end, "no linear layer")
    end
  )

  it("refuses what would change it", function()
    local model = z.quantize(z.models.load(fixtures.llama.folder))
    local weight = model.layers[1].mlp.up_proj.weight
    assert.fails(function() z.quantize(model, { format = "int8" }) end, "already quantized to nf4")
    assert.fails(function() z.quantize(model, { format = "fp4" }) end, "format")
    for _ = 1, 2 do
      assert.fails(function() weight:requires_grad(true) end, "train adapters with z.lora")
      assert.fails(function() weight[1]:zero_() end, "quantized to nf4")
      if not native.is_sharded(weight) then z.shard(model, { precision = "fp32" }) end
    end
    local sharded = meta(fixtures.llama.folder)
    z.shard(sharded)
    assert.fails(function() z.quantize(sharded) end, "quantize before")
    local unread = z.quantize(meta(fixtures.llama.folder))
    if z.dist.size() == 1 then return end
    assert.fails(
      function() z.dist.distribute(unread, z.models.layout(unread)) end,
      "multiple of NF4's 64"
    )
  end)

  it("takes no gradient from a graph that was recorded before", function()
    local layer = z.nn.Linear(64, 8)
    local sum = layer.weight:sum()
    z.shard(z.quantize(layer), { precision = "fp32" })
    assert.fails(function() sum:backward() end, "quantized to nf4")
  end)

  it("gives its decoded values to copies that are made while it is meta", function()
    native.configure { slab_elements = 100 }
    for _, format in ipairs { "nf4", "int8" } do
      local model = z.quantize(meta(fixtures.llama.folder), { format = format })
      local layer = model.layers[1].mlp.up_proj
      local doubled = z.init({ device = "meta" }, function() return layer.weight * 2 end)
      model.doubled = z.nn.Parameter(doubled)
      z.shard(z.lora(model, { extra = { "up_proj" } }), { precision = "fp32" })
      assert.same(layer.lora_base.weight:totable(), layer.lora_copy.weight:totable())
      assert.same((layer.weight * 2):totable(), model.doubled:totable())
    end
  end)

  it(
    "leaves out the copies that trained beside adapters, though they are frozen to generate",
    function()
      local model = z.lora(meta(fixtures.llama.folder), { extra = { "up_proj" } })
      for _, parameter in model:named_parameters() do
        parameter:requires_grad(false)
      end
      assert.is_nil(native.encoding(z.quantize(model).layers[1].mlp.up_proj.weight))
    end
  )

  it("is merged into its original by default, or else decoded", function()
    local function merged(model, base)
      local folder = scratch.shared("merged")
      z.shard(z.lora(model, { adapter = fixtures["llama+lora"].adapter }), { precision = "fp32" })
      return { z.models.export(model, folder, { base = base }), fixtures.contents(folder) },
        folder,
        model
    end
    local plain = merged(meta(fixtures.llama.folder))
    plain[1] = "original"
    assert.same(plain, (merged(z.quantize(meta(fixtures.llama.folder)))))
    assert.same(plain, (merged(z.quantize(z.models.load(fixtures.llama.folder)))))
    local chosen = merged(z.quantize(meta(fixtures.llama.folder)), "quantized")
    local decoded, folder, model = merged(meta(saved .. "llama"))
    assert.same(chosen, decoded)
    assert.close(model(fixtures.ids()), z.models.load(folder)(fixtures.ids()), 1e-5)
    assert.is_nil(files.read_json(folder .. "/config.json").quantization_config)
    assert.fails(
      function() merged(meta(saved .. "llama"), "original") end,
      "no values but its quantized ones"
    )
  end)

  it("is recorded in a checkpoint, which holds its values only if no file does", function()
    local function build(format, options)
      local model = z.lora(meta(fixtures.llama.folder, options))
      z.shard(format and z.quantize(model, { format = format }) or model, { precision = "fp32" })
      return model
    end
    local folder = scratch.shared("quantized-checkpoints")
    z.checkpoint.save(folder, { model = build("nf4") })
    z.checkpoint.load(folder, { model = build("nf4") })
    assert.fails(
      function() z.checkpoint.load(folder, { model = build("int8") }) end,
      "quantized to nf4"
    )
    assert.fails(function() z.checkpoint.load(folder, { model = build() }) end, "not quantized")
    for _, format in ipairs { "nf4", "int8" } do
      local random, other = build(format, { weights = false }), build(format, { weights = false })
      z.checkpoint.save(folder, { model = random })
      assert.is_not.same(weights_of(random), weights_of(other))
      z.checkpoint.load(folder, { model = other })
      assert.same(weights_of(random), weights_of(other))
      -- Its own first values have nothing to do with these codes.
      assert.equal("quantized", z.models.export(other, scratch.shared("restored")))
    end
  end)
end)

if z.dist.size() > 1 then return end

describe("a quantized folder", function()
  local function with(scheme, old, new)
    local folder, config = scratch.folder(), files.read_json(saved .. "nested/config.json")
    config.quantization_config = scheme or config.quantization_config
    files.write_text(folder .. "/config.json", native.json_encode(config))
    local bytes = scratch.read(saved .. "nested/model.safetensors")
    files.write_text(folder .. "/model.safetensors", old and bytes:gsub(old, new, 1) or bytes)
    return function() z.models.load(folder) end
  end

  it("of another scheme is refused by its name", function()
    assert.fails(with { quant_method = "gptq", bits = 4 }, "are in gptq")
    assert.fails(
      with { quant_method = "bitsandbytes", load_in_8bit = true },
      "bitsandbytes LLM.int8"
    )
    assert.fails(with { load_in_4bit = true }, "bitsandbytes fp4")
  end)

  it("is planned with the layers that bitsandbytes left in floats", function()
    local function count(skipped, version)
      local config = files.read_json(wide("mixtral") .. "/config.json")
      config.transformers_version = version
      config.quantization_config =
        { load_in_4bit = true, bnb_4bit_quant_type = "nf4", llm_int8_skip_modules = skipped }
      local folder = scratch.folder { ["config.json"] = native.json_encode(config) }
      return (select(2, tostring(meta(folder, { weights = false })):gsub("as nf4", "")))
    end
    assert.equal(4, count(nil, "5.0.0"))
    assert.equal(4 + 1 + 3 * 3, count(nil, "4.57.1"))
    assert.equal(3, count({ "q_proj", "model.layers.0.self_attn.o_proj" }, "5.0.0")) -- with the head
  end)

  it("that is damaged is refused", function()
    assert.fails(with(nil, '"blocksize": 64', '"blocksize": 32'), "a multiple of 64")
    assert.fails(
      with(nil, '"nested_blocksize": 256', '"nested_blocksize": 128'),
      "nested_absmax has"
    )
    assert.fails(with(nil, '"shape": %[64', '"shape": [46'), "config.json makes it")
    assert.fails(with(nil, '{"quant_type"', '["quant_type"'), "is not a JSON object")
    assert.fails(with(nil, "weight.absmax", "weight.absmin"), "has no tensor")
    assert.fails(with(nil, "\128\191\177\57", "\128\191\177\58"), "does not hold NF4's levels")
  end)
end)

describe("train.lua --quantize", function()
  local function train(model, ...)
    local result = command.zlua {
      "train.lua",
      "--model",
      model,
      "--data",
      fixtures.tokens,
      "--seq",
      "8",
      "--steps",
      "2",
      ...,
    }
    return result.stdout .. result.stderr
  end

  it("says which base it merges into", function()
    local function flags()
      return "--lora", "2", "--merge", "--out", scratch.folder(), "--quantize", "nf4"
    end
    assert.matches("merged into the original base", train(fixtures.llama.folder, flags()))
    assert.matches("merged into the quantized base", train(saved .. "llama", flags()))
    assert.matches(
      "no original in files",
      train(saved .. "llama", "--merge-base", "original", flags())
    )
  end)

  it("keeps a base that fits in RAM, and spills activations instead", function()
    local harness = require "spec.memory.harness"
    if harness.sanitized then return pending(harness.why_no_sizes) end
    local config = {
      model_type = "llama",
      vocab_size = 256,
      hidden_size = 1024,
      intermediate_size = 8192,
      num_hidden_layers = 4,
      num_attention_heads = 8,
    }
    local folder = scratch.folder { ["config.json"] = native.json_encode(config) }
    local function weights_on_disk(...)
      local flags =
        "--lora 2 --quantize nf4 --memory 192MiB --batch 2 --seq 256 --device cpu --plan"
      local words = { "train.lua", "--model", folder, ... }
      for word in flags:gmatch("%S+") do
        words[#words + 1] = word
      end
      return command.zlua(words).stdout:match("\n +parameter +%S+ MiB +(%S+ %a+)\n")
    end
    assert.equal("0 B", weights_on_disk())
    assert.matches("^%d+%.?%d* MiB$", weights_on_disk("--policy", "lru"))
  end)

  it("needs adapters", function()
    assert.matches("quantize needs %-%-lora", train("tiny", "--quantize", "int8"))
    assert.matches("only adapters can train", train(saved .. "llama"))
  end)

  it("refuses to quantize a folder anew, with no traceback", function()
    local output = train(saved .. "llama", "--lora", "2", "--quantize", "int8")
    assert.matches("already quantized to nf4, and cannot be int8\n$", output)
  end)
end)
