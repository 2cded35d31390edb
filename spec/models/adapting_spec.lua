-- z.lora's further options, z.without_adapters and z.models.resize_vocabulary.
local files = require "zlua.io.files"
local fixtures = require "spec.models.fixtures"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local z = require "zlua"

after_each(function()
  fixtures.release()
  native.configure { slab_elements = false }
end)

local both = { "embed_tokens", "lm_head" }

local function load(case) return z.models.load(case.folder, { dropout = 0 }) end

local function trainable(model)
  local shapes = {}
  for name, parameter in model:named_parameters() do
    shapes[name] = parameter:requires_grad() and parameter:shape() or nil
  end
  return shapes
end

local function exported(model)
  local folder = scratch.folder()
  z.models.export_adapter(model, folder)
  return files.read_json(folder .. "/adapter_config.json"), folder
end

describe("z.lora", function()
  it("keeps a tied pair tied if it is given both, and starts as the base", function()
    local model = z.lora(load(fixtures.qwen2), { targets = both, rank = 2 })
    assert.same(
      { ["embed_tokens.lora_A"] = { 2, 16 }, ["embed_tokens.lora_B"] = { 67, 2 } },
      trainable(model)
    )
    assert.close(fixtures.qwen2.expected.logits, model(fixtures.ids()))
    local config = exported(model)
    assert.same({ both, true }, { config.target_modules, config.ensure_weight_tying })
    model = z.lora(load(fixtures.qwen2), { extra = both })
    assert.is_true(rawequal(model.lm_head.weight, model.embed_tokens.weight))
    assert.close(fixtures.qwen2.expected.logits, model(fixtures.ids()))
    config = exported(model)
    assert.same({ both, true }, { config.modules_to_save, config.ensure_weight_tying })
    model = z.lora(load(fixtures.qwen2), { extra = { "embed_tokens" } })
    assert.is_false(model.lm_head.weight:requires_grad())
    assert.is_nil(exported(model).ensure_weight_tying)
  end)

  it("ties a saved pair only if it has the same values twice", function()
    for _, name in ipairs { "capped", "gpt2-copies" } do
      local case = fixtures.peft[name]
      local folder = fixtures.changed(
        case.adapter,
        function(config) config.ensure_weight_tying = true end
      )
      assert.close(
        case.expected.logits,
        z.lora(load(case), { adapter = folder })(fixtures.ids()),
        1e-5
      )
    end
  end)

  it("takes each layer's rank and alpha from the first pattern, in sorted order", function()
    local ranks, alphas = { q_proj = 2, ["layers\\.1\\..*"] = 3 }, { ["0.self_attn.v_proj"] = 1 }
    local model = z.lora(load(fixtures.llama), { rank_pattern = ranks, alpha_pattern = alphas })
    local found = {}
    for _, block in ipairs(model.layers) do
      for _, layer in ipairs { block.self_attn.q_proj, block.self_attn.v_proj } do
        table.insert(found, { layer.lora_A:size(1), layer.lora_scale })
      end
    end
    assert.same({ { 2, 4 }, { 8, 1 / 8 }, { 3, 8 / 3 }, { 3, 8 / 3 } }, found)
    local config = exported(model)
    assert.same({ ranks, alphas }, { config.rank_pattern, config.alpha_pattern })
    local folder = scratch.folder()
    z.checkpoint.save(folder, { model = model })
    local other = z.lora(load(fixtures.llama), { rank_pattern = ranks })
    assert.fails(function() z.checkpoint.load(folder, { model = other }) end, "alpha_pattern was")
  end)

  it("keeps the order that saved patterns have", function()
    local folder = select(2, exported(z.lora(load(fixtures.llama))))
    files.write_text(folder .. "/adapter_config.json", '{"alpha_pattern": {"q.*": 2, ".*": 4}}')
    for _ = 1, 2 do
      local model = z.lora(load(fixtures.llama), { adapter = folder })
      assert.equal(2 / 8, model.layers[1].self_attn.q_proj.lora_scale)
      folder = select(2, exported(model))
    end
  end)

  it("names experts as PEFT converts them, and refuses what it could not", function()
    local config = exported(z.lora(load(fixtures.mixtral), {
      targets = { "w2", "layers.1.mlp.gate" },
      dropout = 0.1,
    }))
    assert.same({ "model.layers.1.mlp.gate", "w2" }, config.target_modules)
    assert.equal(0, config.lora_dropout)
    local model = load(fixtures.mixtral)
    for text, options in pairs {
      ["0.w1 with none on model.layers.0.block_sparse_moe.experts.0.w3"] = { targets = { "w1" } },
      ["with none on model.layers.0.block_sparse_moe.experts.0.w2"] = { targets = { "w1", "w3" } },
      ["experts.2.w2 with none on"] = { targets = { "experts.2.w2" } },
      ["rank_pattern has 'w2', which matches"] = { targets = { "w2" }, rank_pattern = { w2 = 2 } },
      ["experts.0.w2 cannot be trained beside adapters"] = { extra = { "w2" } },
    } do
      assert.fails(function() z.lora(model, options) end, text)
    end
  end)

  it("gives a copy to a model of the user's own, wherever it uses the weight", function()
    local Tied = z.nn.Module:extend("Tied")
    function Tied:init()
      z.seed(1)
      self.table, self.mix, self.norm = z.nn.Embedding(67, 4), z.nn.Linear(4, 4), z.nn.BatchNorm(2)
    end
    function Tied:forward(ids) return z.linear(self.mix(self.table(ids)), self.table.weight) end
    local model, ids = z.lora(Tied(), { extra = { "table" } }), fixtures.ids()
    model(ids):sum():backward()
    z.optim.SGD(model, { lr = 0.1 }):step()
    assert.are_not.same(Tied()(ids):totable(), model(ids):totable())
    assert.same_bits(Tied()(ids), z.without_adapters(model, model, ids))
    assert.same_bits(model(ids), z.lora(Tied(), { adapter = select(2, exported(model)) })(ids))
    assert.fails(function() z.lora(Tied(), { extra = { "norm" } }) end, "since it has buffers")
  end)
end)

describe("z.without_adapters", function()
  local case = fixtures.peft["tied-copies"]

  it("holds for each micro-batch of a wave alone, and for a whole wave inside it", function()
    local model, ids, seen = fixtures.build(case), fixtures.ids(), {}
    local function run(wraps)
      z.no_grad(z.accumulate, { 1, 2, 3 }, function(number)
        seen[number] = (number == wraps and z.without_adapters(model, model, ids) or model(ids))[1]
        return seen[number]:sum()
      end, { wave = 3 })
    end
    local adapted, base = case.expected.logits[1], case.expected.base_logits[1]
    run(2)
    assert.close({ adapted, base, adapted }, z.stack(seen), 1e-5)
    z.without_adapters(model, run)
    assert.close({ base, base, base }, z.stack(seen), 1e-5)
  end)

  it("is recomputed as it first ran, wherever backward is called", function()
    local model = z.lora(load(case), { adapter = case.adapter })
    local layer = model.layers[1].self_attn.v_proj
    local function gradient(call, is_inside)
      local x = z.ones(1, 16):requires_grad(true)
      local function block(input) return layer(input):tanh():square() end
      local y = (z.without_adapters(model, call, block, x) + 2 * call(block, x)):sum()
      if is_inside then
        z.without_adapters(model, y.backward, y)
      else
        y:backward()
      end
      return x:grad()
    end
    local plain = gradient(function(fn, x) return fn(x) end)
    assert.same_bits(plain, gradient(z.recompute))
    assert.same_bits(plain, gradient(z.recompute, true))
  end)

  it("leaves other models alone, nests, and ends with an error", function()
    local first, second, ids = fixtures.build(case), fixtures.build(case), fixtures.ids()
    local adapted, base = case.expected.logits[1], case.expected.base_logits[1]
    local function logits() return z.stack { first(ids)[1], second(ids)[1] } end
    assert.close({ base, adapted }, z.without_adapters(first, logits), 1e-5)
    assert.close(
      { base, base },
      z.without_adapters(first, z.without_adapters, second, logits),
      1e-5
    )
    assert.fails(function() z.without_adapters(first, error, "stop") end, "stop")
    assert.close({ adapted, adapted }, logits(), 1e-5)
    assert.fails(function() z.without_adapters(load(case), logits) end, "that z.lora has adapted")
  end)
end)

describe("z.models.resize_vocabulary", function()
  it("adds rows at the mean of the old ones, meta or not, and can take rows away", function()
    native.configure { slab_elements = 100 }
    local old, meta = load(fixtures.llama), fixtures.build(fixtures.llama, { vocabulary = 90 })
    local valued = z.models.resize_vocabulary(load(fixtures.llama), 90)
    for _, name in ipairs(both) do
      local weight = old[name].weight
      assert.close(z.cat { weight, weight:mean(1, true):expand(23, 16) }, valued[name].weight, 1e-6)
      assert.same(valued[name].weight:totable(), meta[name].weight:totable())
    end
    local small = z.models.resize_vocabulary(load(fixtures.llama), 60)
    assert.same_bits(old.lm_head.weight:narrow(1, 1, 60), small.lm_head.weight)
  end)

  it("is followed by exports, and by adapters, which hold the rows in the base's dtype", function()
    local model, folder =
      fixtures.build(fixtures.qwen2, { vocabulary = 70, lora = {} }), scratch.folder()
    local logits = model(fixtures.ids())
    assert.close(fixtures.qwen2.expected.logits, logits:narrow(3, 1, 67), 1e-5)
    z.models.export(model, folder)
    assert.close(logits, z.models.load(folder)(fixtures.ids()), 1e-5)
    folder = select(2, exported(model))
    local saved = fixtures.contents(folder)["base_model.model.model.embed_tokens.weight"]
    assert.same({ "BF16", { 70, 16 } }, { saved.dtype, saved.shape })
    local again = z.lora(load(fixtures.qwen2), { adapter = folder })
    assert.equal(70, again.vocab_size)
    assert.same_bits(logits, again(fixtures.ids()))
  end)

  it("is what a loader advises for a token that has no row", function()
    local tokenizer = z.data.Tokenizer(fixtures.root .. "tokenizers/smollm2")
    local path = scratch.folder { ["a.jsonl"] = '{"text": "Hello there"}' } .. "/a.jsonl"
    assert.fails(
      function() z.data.Loader(path, { seq = 4, tokenizer = tokenizer, eos = 0, vocab_size = 2 }) end,
      ("resize_vocabulary(model, %d)"):format(tokenizer:size())
    )
  end)

  it("refuses by name what it cannot do", function()
    for text, arguments in pairs {
      ["the size must be"] = { load(fixtures.llama), 0 },
      ["pad_token_id (5) would be outside"] = { load(fixtures.llama), 5 },
      ["resize it first"] = { z.lora(load(fixtures.llama)), 70 },
      ["before z.shard"] = { fixtures.build(fixtures.llama), 70 },
      ["one that z.models.load made"] = { z.nn.Linear(2, 2), 70 },
    } do
      assert.fails(function() z.models.resize_vocabulary(unpack(arguments)) end, text)
    end
  end)
end)
