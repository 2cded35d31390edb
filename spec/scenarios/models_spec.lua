-- ranks: 1 3
local fixtures = require "spec.models.fixtures"
local harness = require "spec.memory.harness"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local toy = require "spec.support.toy"
local z = require "zlua"

local rank, ranks = z.dist.rank(), z.dist.size()

local function reset()
  fixtures.release()
  harness.reset()
end
before_each(reset)
after_each(reset)

describe("a frozen bfloat16 base with adapters and dropout", function()
  local depth, width = 8, 128
  local block = 2 * 7 * width * width
  local config = native.json_encode {
    model_type = "qwen2",
    vocab_size = 67,
    hidden_size = width,
    intermediate_size = width,
    num_hidden_layers = depth,
    num_attention_heads = 2,
  }
  local narrow, wide = scratch.shared("narrow"), scratch.shared("wide")
  setup(function()
    local folder = scratch.folder { ["config.json"] = config }
    z.models.export(z.models.load(folder, { weights = false }), narrow, { dtype = "bfloat16" })
    z.models.export(z.models.load(narrow), wide)
  end)

  local function start(folder, recompute)
    z.seed(2)
    local options = { dropout = 0.1, recompute = recompute, lora = { rank = 1, dropout = 0.1 } }
    options.blocks = ranks > 1 and 3 or nil
    local model = fixtures.build({ folder = folder }, options)
    local optimizer = z.optim.AdamW(model, { lr = 0.01 })
    return function()
      local ids = fixtures.ids()[1]:unsqueeze(1)
      local loss = z.accumulate({ ids }, function() return model:loss(ids, ids) end)
      return { loss, (optimizer:step()) }
    end
  end

  local function three(step) return { step(), step(), step() } end

  it("stays narrow, with the bits of a float32 copy and no gradient or optimizer memory", function()
    local expected = three(start(wide))
    reset()
    local step = start(narrow)
    assert.same_bits(expected, three(step))
    local held = z.memory.stats().ram
    harness.at_most(depth * block / ranks + block, held.parameter)
    local adapters = depth * 2 * 2 * width * 4
    harness.at_most(8 * adapters, held.gradient + held.optimizer)
  end)

  it("refuses new values, which it would have to round", function()
    local model = fixtures.build({ folder = narrow }, { lora = { rank = 1 } })
    local weight, text = model.norm.weight, "norm.weight is frozen and kept as its file's bfloat16"
    assert.fails(function() weight:copy_(z.full(weight:shape(), 1.001)) end, text)
    assert.fails(function() weight:requires_grad(true) end, text)
    assert.same_bits(z.ones(weight:shape()), weight)
  end)

  it("trains in the room of about one block, and goes to the disk once", function()
    local expected = three(start(narrow))
    reset()
    z.memory.configure { ram = 2 * block, reserve = 0 }
    local moved = harness.counted(
      function() assert.same_bits(expected, three(start(narrow, true))) end
    )
    assert.equal(0, native.census().pins)
    local share = depth * block / ranks
    harness.at_most(moved.bytes_read, 3 * share)
    -- Among several ranks, gathered copies are spilled too.
    if ranks == 1 then harness.at_most(1.5 * share, moved.bytes_written) end
  end)
end)

describe("a Llama", function()
  local case = fixtures.llama

  it("has the bits of six plain steps after evaluating and generating under a budget", function()
    local function train(interrupt)
      z.seed(1)
      local model, group = fixtures.build(case, { dropout = 0.1 })
      local step, steps = fixtures.trainer(model, group, 2), {}
      for i = 1, 6 do
        steps[i] = step()
        if i == 3 and interrupt then interrupt(model) end
      end
      return { steps, toy.weights(model) }
    end
    local expected = train()
    reset()
    z.memory.configure { ram = "96KiB", reserve = 0 }
    local moved = harness.counted(function()
      assert.same_bits(
        expected,
        train(function(model)
          z.trainer.evaluate(
            model,
            z.data.Loader(fixtures.tokens, { seq = 16, batch = 1, epochs = 0.1 })
          )
          assert.equal(5, #z.models.generate(model, { 1, 2 }, { tokens = 5, stop = {} }))
        end)
      )
    end)
    harness.at_most(moved.loads, 1)
  end)

  it("ends its text at another token on each rank, and goes on training", function()
    local model, group = fixtures.build(case)
    local which, length = rank % 2 + 1, ({ 2, 7, 0 })[rank + 1]
    local expected = case.expected.greedy[which]
    local options = { temperature = 0, stop = { expected[length + 1] } }
    if rank == 1 then
      options.stop, options.tokens = {}, length
    end
    local made = z.models.generate(model, case.expected.ids[which], options)
    assert.same({ unpack(expected, 1, length) }, made)
    assert.close(case.expected.steps[1], fixtures.trainer(model, group)(), 1e-4)
  end)

  it("saves whole adapters, which load again with the same logits", function()
    local model, group = fixtures.build(case, { lora = { rank = 5, alpha = 7 } })
    local step, folder = fixtures.trainer(model, group), scratch.shared("adapters")
    step()
    step()
    z.models.export_adapter(model, folder)
    local tensors, name = fixtures.contents(folder), "base_model.model.model.layers.1.self_attn"
    assert.same({ 5, 16 }, tensors[name .. ".v_proj.lora_A.weight"].shape)
    assert.same({ 12, 5 }, tensors[name .. ".v_proj.lora_B.weight"].shape)
    local logits = model(fixtures.ids()):totable()
    assert.is_true((z.tensor(logits) - z.tensor(case.expected.logits)):max():item() > 0.01)
    assert.same_bits(
      logits,
      z.lora(z.models.load(case.folder), { adapter = folder })(fixtures.ids())
    )
  end)
end)
