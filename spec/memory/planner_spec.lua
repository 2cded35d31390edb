local command = require "spec.support.command"
local harness = require "spec.memory.harness"
local lfs = require "lfs"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local toy = require "spec.support.toy"
local z = require "zlua"

local MiB, succeeded = harness.MiB, harness.succeeded
local tokens = " --data " .. command.root .. "/spec/fixtures/gpt2/tokens.bin"

before_each(harness.reset)
after_each(harness.reset)

local function size(text, pattern)
  return native.size(assert(text:match(pattern .. " +([%d.]+ ?%a+)"), text), "a spec", "the size")
end

describe("--plan", function()
  local weights = scratch.folder()
  setup(function()
    z.models.export(z.models.load(harness.config(384, 4, 256), { weights = false }), weights)
    harness.reset()
  end)

  for _, case in ipairs { { "" }, { "--memory 96MiB" }, { "", 2 } } do
    it(
      ("predicts the peak within 10%% with '%s' on %d ranks"):format(case[1], case[2] or 1),
      function()
        if harness.sanitized then return pending(harness.why_no_sizes) end
        if harness.late then return pending("late streams hold buffers longer") end
        local flags = ("--model %s --steps 4 --seq 64 --batch 2 %s%s"):format(
          weights,
          case[1],
          tokens
        )
        local plan = succeeded(harness.train(flags .. " --plan", case[2])).stdout
        local peaks = {}
        for i = 1, 3 do -- garbage makes single runs vary
          peaks[i] = succeeded(harness.train(flags, case[2])).peak
        end
        table.sort(peaks)
        assert.close(1, size(plan, "peak resident") / peaks[2], 0.1)
      end
    )
  end

  it("prints the plan of a model that the machine could not hold, and trains nothing", function()
    local model = harness.config(4096, 8, 50257)
    local flags = " --plan --ranks 64 --batch 64 --seq 32 --memory 1200MiB"
    local result = succeeded(harness.train("--model " .. model .. flags .. tokens))
    for _, pattern in ipairs {
      "^ranks +64;",
      "\nbudget .* with the policy belady\n",
      "\nleast budget +%d+MiB\n",
      "\nchunks +%d+ of up to .* with %d+ blocks",
      "\nrecomputed +%d of the model's 8 blocks\n",
      "\noptimizer state +%a",
      "\ndisk space +%d",
      "\ntraffic a step .* read, .* written, .* sent\n",
      "\nstep time +%d",
      "\nmost held +ram +disk\n +parameter.*\n +gradient.*\n +optimizer.*\n +activation",
    } do
      assert.matches(pattern, result.stdout)
    end
    local saving = succeeded(harness.train("--plan --out run --save-every 1" .. tokens))
    assert.is_nil(lfs.attributes(saving.folder .. "/run"))
    -- Two moments for each of 12 w^2 weights a block and w a token, over 64 ranks.
    local state = 8 * (8 * 12 * 4096 ^ 2 + 50257 * 4096) / 64
    local ram = size(result.stdout, "\n +optimizer")
    local disk = size(result.stdout, "\n +optimizer +[%d.]+ %a+")
    harness.at_most(ram + disk, state)
    harness.at_most(1.05 * state, math.max(ram, disk))
  end)

  it("finds a least budget that neither the vocabulary nor the logits set", function()
    if harness.sanitized then return pending(harness.why_no_sizes) end
    local flags = " --plan --batch 4 --seq 128 --model " .. harness.config(256, 1, 500000)
    local plan = succeeded(harness.train(flags .. tokens)).stdout
    harness.at_most(160 * MiB, size(plan, "least budget")) -- they are 488 and 977 MiB
  end)
end)

describe("a job just over its budget", function()
  local folder = harness.config(256, 12, 256)
  local function setup(layout)
    local options = { weights = false, dropout = 0, recompute = layout.recompute }
    local model = z.init({ device = "meta" }, function() return z.models.load(folder, options) end)
    local group = z.shard(model, { chunk_size = layout.chunk_size, blocks = layout.blocks })
    local optimizer = z.optim.AdamW(model)
    local function step()
      local ids = z.zeros(8, 256, { dtype = "int64" })
      model:loss(ids, ids):backward()
      optimizer:step()
    end
    return step, group, model.recomputable
  end

  it("recomputes as few blocks as keep it off the disk", function()
    local function plan(ram, recompute)
      return z.memory.plan(setup, { ram = math.floor(ram), layout = { recompute = recompute } })
    end
    local tensors = plan(2 ^ 40, 0).ram
    local block = tensors.peaks.activation / 12
    local budget = z.machine().threads * MiB + tensors.peak - 1.5 * block -- with room for stacks
    local chosen = plan(budget)
    assert.equal(0, chosen.disk_space)
    assert.is_true(chosen.layout.recompute >= 1 and chosen.layout.recompute <= 3)
    assert.is_true(plan(budget, chosen.layout.recompute - 1).disk_space > 0)
  end)
end)

describe("a dry run", function()
  local function setup(layout)
    local model = toy.model(0.1)
    local group = z.shard(model, { chunk_size = layout.chunk_size, blocks = layout.blocks })
    local optimizer = z.optim.AdamW(model)
    return function(step)
      z.accumulate({ toy.batch(step) }, function(batch) return model(batch) end)
      optimizer:step()
    end,
      group
  end

  it("leaves the bits, the random state and the budget of a job under way alone", function()
    local function train(interruption)
      local model = toy.model(0.1)
      z.shard(model)
      local optimizer, drawn = z.optim.AdamW(model, { lr = 0.01 }), {}
      for step = 1, 3 do
        model(toy.batch(step)):backward()
        interruption()
        optimizer:step()
        drawn[step] = z.randn(2):totable()
      end
      return { drawn, toy.weights(model), z.memory.stats().budget }
    end
    local function plan() z.memory.plan(setup, { ram = "64MiB", ranks = 4, detailed = true }) end
    assert.same_bits(train(os.time), train(plan))
  end)

  it("can tokenize", function()
    local tokenizer, ids = z.data.Tokenizer("spec/fixtures/tokenizers/gpt2"), nil
    z.memory.plan(function(layout)
      ids = tokenizer:encode("hello there")
      return setup(layout)
    end, { detailed = true })
    assert.same(tokenizer:encode("hello there"), ids)
  end)

  it("leaves the traces alone", function()
    toy.train(toy.model(), { stage = 3 })
    local function ids()
      local all = {}
      for i, use in ipairs(z.memory.trace()) do
        all[i] = use[1] and use[1].id or 0
      end
      return table.concat(all, " ")
    end
    local before = ids()
    z.memory.simulate(z.memory.trace(), { budgets = { "1MiB" } })
    assert.equal(before, ids())
    z.memory.plan(setup, { detailed = true })
    assert.equal(before, ids())
  end)

  it("refuses a real tensor, which keeps its values", function()
    local real = z.ones(3)
    local function uses_it()
      return function() real:copy_(z.zeros(3)) end
    end
    assert.fails(function() z.memory.plan(uses_it) end, "only the tensors that it makes itself")
    assert.same({ 1, 1, 1 }, real:totable())
  end)

  it("makes tensors that are refused outside it", function()
    local escaped
    z.memory.plan(function()
      escaped = z.ones(3)
      return os.clock
    end)
    assert.fails(function() return escaped + 1 end, "made in a dry run")
    assert.fails(function() escaped:totable() end, "made in a dry run")
    assert.same({ 3 }, escaped:shape())
  end)

  it("passes on the set-up's error, cannot nest, and leaves a runtime that works", function()
    assert.fails(function()
      z.memory.plan(function() error("boom") end)
    end, "boom")
    assert.fails(function()
      z.memory.plan(function() z.memory.plan(setup) end)
    end, "inside another")
    assert.equal(2, z.ones(2):sum():item())
  end)

  it("plans for resident only what fits, however it is named", function()
    local function holds()
      local held = {}
      for i = 1, 100 do
        held[i] = z.zeros(MiB / 4)
      end
      return function() return held end
    end
    for _, policy in ipairs { "resident", z.policy.resident } do
      z.memory.configure { policy = policy }
      local _, refusal = pcall(z.memory.plan, holds, { ram = "50MiB" })
      local least = size(tostring(refusal), "the least that works is")
      assert.equal(0, z.memory.plan(holds, { ram = least }).disk_space)
    end
  end)
end)
