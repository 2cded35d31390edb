-- ranks: 1 2 3
local harness = require "spec.memory.harness"
local native = require "zlua.native"
local toy = require "spec.support.toy"
local z = require "zlua"

local function generator(state)
  return function(count)
    state = state * 48271 % 2147483647
    return state % count + 1
  end
end

local function random_policy(draw)
  return {
    name = "random",
    victim = function(candidates) return candidates[draw(#candidates)] end,
    prefetch = function(upcoming) return { upcoming[draw(#upcoming)], upcoming[draw(#upcoming)] } end,
    room = function(request) return request.capacity / (1 + draw(8)) end,
    home = function() return draw(4) == 1 and "disk" or "ram" end,
    after_use = function() return draw(8) == 1 end,
  }
end

after_each(harness.reset)

describe("placement", function()
  local policies = { "belady", "auto", "offload", "static", "lru", "random", "random", "random" }
  local usual_slab, reached = 2621440, {}
  teardown(function() native.configure { slab_elements = usual_slab } end)

  for seed, policy in ipairs(policies) do
    local shared = generator(1000 * seed + z.dist.size())
    local own = generator(77 * seed + z.dist.rank())
    local sharding = { stage = seed % 4, chunk_size = 2 ^ (6 + shared(6)) }
    local recompute, slab = shared(3) - 1, seed > 4 and 16 + shared(16) or usual_slab
    -- In each round, the ranks have micro-batches of different lengths.
    local lengths = { 256, shared(255), shared(8) }
    local options = { clip = 0.5, lengths = lengths, micro_batches = 3 }
    local name =
      "changes no bit with %s, stage %d, chunks of %d, slabs of %d and %d levels of recomputation"
    it(name:format(policy, sharding.stage, sharding.chunk_size, slab, recompute), function()
      native.configure { slab_elements = slab }
      local expected = toy.train(toy.model(0.1), nil, options)
      local capacity = (56 + own(24)) * 1024 -- each rank has its own
      z.memory.configure {
        ram = capacity,
        reserve = 0,
        policy = policy == "random" and random_policy(own) or policy,
      }
      local model = toy.model(0.1)
      model.recompute, options.wave = recompute, 1 + seed % 3
      local moved = harness.counted(
        function() assert.same_bits(expected, toy.train(model, sharding, options)) end
      )
      harness.at_most(z.dist.all_reduce(moved.loads), 1) -- the rank with the longest must spill
      local is_cut = model.embedding.weight:numel() > 2 * slab
      reached[("stage %d, %s"):format(sharding.stage, is_cut and "in slabs" or "whole")] = true
      reached["recomputation " .. recompute] = true
    end)
  end

  it("was drawn in every layout", function()
    for stage = 0, 3 do
      assert.is_true(reached[("stage %d, whole"):format(stage)])
      assert.is_true(reached[("stage %d, in slabs"):format(stage)])
    end
    for levels = 0, 2 do
      assert.is_true(reached["recomputation " .. levels])
    end
  end)
end)

describe("ranks with different budgets", function()
  it("share one plan, made for the smallest", function()
    local function setup(layout)
      local model = toy.model()
      local group = z.shard(model, { chunk_size = layout.chunk_size, blocks = layout.blocks })
      return function(step) model(toy.batch(step)):backward() end, group
    end
    local plan = z.memory.plan(setup, { ram = (100 - z.dist.rank()) * harness.MiB })
    assert.equal((101 - z.dist.size()) * harness.MiB, plan.budget)
    assert.equal(plan.layout.chunk_size, z.dist.broadcast(plan.layout.chunk_size))
  end)
end)
