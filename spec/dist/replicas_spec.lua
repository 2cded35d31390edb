local plan = require "spec.dist.jobs"()
local scratch = require "spec.support.scratch"
local tables = require "zlua.base.tables"
local toy = require "spec.support.toy"
local z = require "zlua"

local function outcome(result) return { result.losses, result.norms, result.weights } end

-- Seven micro-batches, so that in the second round one of four ranks has none.
local function with(common, options)
  return tables.merged(tables.merged({ batch = 14, steps = 3, blocks = 2 }, common), options or {})
end

describe("replicas change no bit", function()
  for name, common in pairs {
    ["in fp32"] = {},
    ["in bf16, in slabs"] = { precision = "bf16", slab = 100 },
    ["under Muon"] = { optimizer = "Muon" },
  } do
    local one, runs = plan(1, with(common)), {}
    local layouts = { { replicas = 2, stage = 1 }, { replicas = 2, wave = 2, ram = 60 * 1024 } }
    for _, stage in ipairs(next(common) and {} or { 0, 2, 3 }) do
      table.insert(layouts, { replicas = stage == 3 and 4 or 2, stage = stage })
    end
    for i, layout in ipairs(layouts) do
      runs[i] = plan(4, with(common, layout))
    end
    it(name, function()
      for _, run in ipairs(runs) do
        assert.same_bits(outcome(one()), outcome(run()))
      end
      assert.is_true(runs[2]().spilled > 0)
    end)
  end

  local tiled = { plan(4, with { tp = 2 }), plan(4, with { tp = 2, replicas = 2 }) }
  it(
    "beside tensor parallelism",
    function() assert.same_bits(outcome(tiled[1]()), outcome(tiled[2]())) end
  )

  it("and must divide the ranks", function()
    local message = "replicas is 2, which does not divide the 1 ranks"
    assert.fails(function() z.shard(toy.vectors(3), { replicas = 2 }) end, message)
  end)
end)

describe("unordered sums", function()
  local one, halves = plan(1, with {}), plan(1, with { precision = "bf16" })
  local runs = {}
  for _, replicas in ipairs { 1, 2, 4 } do
    runs[replicas] =
      plan(4, with { replicas = replicas, ordered = false, stage = replicas < 4 and 3 or 1 })
  end
  it("agree within rounding", function()
    for _, run in pairs(runs) do
      assert.close(outcome(one()), outcome(run()), 1e-4)
    end
  end)

  local function sent(options)
    local runs_of = {}
    for i, batch in ipairs { 8, 24 } do
      runs_of[i] =
        plan(4, tables.merged(options, { batch = batch, steps = 2, stage = 2, replicas = 4 }))
    end
    return function(i) return runs_of[i]().sent end
  end
  local ordered, unordered = sent {}, sent { ordered = false }
  it("cross between replicas once a step, however many micro-batches it has", function()
    assert.equal(ordered(1), unordered(1))
    assert.equal(2 * ordered(1), ordered(2)) -- the weights, and three gradients in place of one
    assert.equal(unordered(1), unordered(2))
  end)

  local narrow = plan(4, with { precision = "bf16", ordered = false, replicas = 2 })
  local narrow_sent = sent { ordered = false, precision = "bf16" }
  it("travel as bf16 in that precision", function()
    assert.close(halves().losses, narrow().losses, 2e-3)
    assert.close(halves().norms, narrow().norms, 2e-2)
    assert.close(unordered(1) / 2, narrow_sent(1), 0.01 * narrow_sent(1))
  end)
end)

describe("a checkpoint that each rank wrote its own part of", function()
  for name, case in pairs {
    replicas = { { replicas = 2, slab = 100 }, { replicas = 4, stage = 1 } },
    tiles = { { tp = 2, replicas = 2, slab = 70 }, { tp = 2, stage = 1 } },
    ["Muon's owners"] = { { optimizer = "Muon", replicas = 2 }, { optimizer = "Muon", stage = 0 } },
    ["tiles under Muon"] = {
      { optimizer = "Muon", tp = 2, stage = 0 },
      { optimizer = "Muon", tp = 2 },
    },
  } do
    local folder = scratch.folder()
    case[2].slab = case[1].slab
    local unbroken = plan(4, with(case[1]))
    local first = plan(4, with(case[1], { steps = 2, save = folder }))
    local resumed = plan(4, with(case[2], { load = folder }))
    local fewer = plan(2, { steps = 2, load = folder, optimizer = case[1].optimizer })
    it("resumes on another layout, having sent no tensor: " .. name, function()
      assert.equal(0, first().sent_by_save)
      assert.same_bits(unbroken().weights, resumed().weights)
      assert.same_bits(first().weights, fewer().weights)
    end)
  end
end)

describe("a step's checks", function()
  local runs = {}
  for _, ranks in ipairs { 4, 8 } do
    runs[ranks] = plan(ranks, { batch = 2 * ranks, steps = 1, blocks = 2 })
  end
  it("cost a rank fewer messages than there are ranks", function()
    for ranks, messages in pairs { [4] = 3, [8] = 4 } do
      local checked = runs[ranks]().checked
      assert.is_true(checked.checks > 20)
      assert.equal(messages * checked.checks, checked.messages)
    end
  end)
end)
