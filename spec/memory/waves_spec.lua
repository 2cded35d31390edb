-- What waves and placement cost, counted in dry runs.
local dry = require "zlua.memory.dry"
local harness = require "spec.memory.harness"
local native = require "zlua.native"
local z = require "zlua"

local MiB = harness.MiB
local cpu = { flops = 100e9, memory = 20e9, disk = 1e9, network = 4e9, launches = 5e5 }

local function gpu(link, host_memory)
  local rates = { flops = 50e12, memory = 2e12, disk = 1e9, network = 4e9, launches = 2e5 }
  rates.link, rates.host_memory = link, host_memory
  return { version = 1, ram = "8GiB", gpu = "96MiB", rates = rates }
end

-- Sixteen layers of 4 MiB, whose activations are small beside them.
local function stack(micro_batches, rows)
  return function(layout)
    local model = z.init({ device = "meta" }, function()
      local layers = {}
      for i = 1, 16 do
        layers[i] = z.nn.Linear(1024, 1024)
      end
      return z.nn.Sequential(unpack(layers))
    end)
    local group = z.shard(model, { chunk_size = layout.chunk_size, update = layout.update })
    local optimizer, inputs = z.optim.AdamW(model), {}
    for j = 1, micro_batches do
      inputs[j] = z.ones(rows or 16, 1024)
    end
    return function()
      z.accumulate(inputs, function(x) return model(x):sum() end, { wave = layout.wave })
      optimizer:step()
    end,
      group
  end
end

local function simulate(setup, layout, machine)
  machine.ranks, machine.policy = 1, machine.policy or "belady"
  machine.rates = machine.rates or cpu
  return dry.run(machine, dry.steps_to_settle, function() return (setup(layout)) end)
end

after_each(dry.clean_up)

describe("a step that spills", function()
  it("moves the weights once in a wave, and once for each micro-batch without", function()
    local function traffic(micro_batches, wave)
      local stats = simulate(stack(micro_batches), { wave = wave }, { capacity = 48 * MiB })
      return stats.bytes_read + stats.bytes_written
    end
    local one = traffic(1, 1)
    harness.at_most(1.1 * one, traffic(8, 8))
    harness.at_most(traffic(8, 1), one + 7 * 3 * 64 * MiB)
  end)

  it("hides its traffic behind its arithmetic", function()
    local setup = stack(8, 256)
    local free = simulate(setup, { wave = 8 }, { capacity = dry.unlimited })
    local tight = simulate(setup, { wave = 8 }, { capacity = 96 * MiB })
    harness.at_most((tight.bytes_read + tight.bytes_written) / cpu.disk, 0.3 * free.seconds)
    harness.at_most(1.1 * free.seconds, tight.seconds)
  end)

  it("keeps both directions of a GPU's link busy", function()
    local rates = gpu(1e9, 1e9).rates
    local machine = { capacity = dry.unlimited, gpu_capacity = 96 * MiB, rates = rates }
    local stats = simulate(stack(2), { wave = 2 }, machine)
    harness.at_most(0.75 * (stats.gpu.bytes_read + stats.gpu.bytes_written) / 1e9, stats.seconds)
  end)
end)

describe("a policy", function()
  local function scorings_per_eviction(count, wrap)
    local scorings = 0
    local victim = z.policy.highest(function(candidate)
      scorings = scorings + 1
      return -candidate.last_use
    end)
    local machine = { capacity = count / 2 * 2 ^ 16, policy = { victim = wrap(victim) } }
    local stats = simulate(function()
      local tensors = {}
      for i = 1, count do
        tensors[i] = z.ones(2 ^ 14)
      end
      return function()
        for _, tensor in ipairs(tensors) do
          z.memory.use({ tensor }, tostring, 0)
        end
      end
    end, {}, machine)
    return scorings / stats.evictions
  end

  it("from z.policy.highest costs no more for each victim as the buffers grow", function()
    local function as_it_is(victim) return victim end
    harness.at_most(20, scorings_per_eviction(256, as_it_is))
    harness.at_most(20, scorings_per_eviction(4096, as_it_is))
  end)

  it("with a victim function of its own is asked for each", function()
    local function hidden(victim)
      return function(...) return victim(...) end
    end
    harness.at_most(scorings_per_eviction(256, hidden), 100)
  end)

  it("keeps what has no score, and is refused one that is no number", function()
    local function run(score)
      local policy = { victim = z.policy.highest(function() return score end) }
      simulate(stack(1), {}, { capacity = 48 * MiB, policy = policy })
    end
    assert.fails(function() run(nil) end, "names no victim")
    assert.fails(function() run("high") end, "a score")
  end)
end)

describe("the planner", function()
  local machine = { version = 1, ram = "64MiB", rates = cpu }

  it("chooses a wave for a job that spills, if the set-up allows it", function()
    assert.equal(8, z.memory.plan(stack(8), { machine = machine, waves = true }).layout.wave)
    assert.equal(1, z.memory.plan(stack(8), { machine = machine }).layout.wave)
    local roomy = z.memory.plan(stack(8), { machine = machine, waves = true, ram = "2GiB" })
    assert.equal(1, roomy.layout.wave)
  end)

  it("updates where the rates favour it", function()
    local function update(link, host_memory)
      return z.memory.plan(stack(1), { machine = gpu(link, host_memory) }).layout.update or "gpu"
    end
    assert.same({ "gpu", "cpu" }, { update(48e9, 10e9), update(4e9, 100e9) })
  end)
end)

describe("the CPU's update beside a GPU", function()
  it("does not hold up the thread that launches", function()
    local rates, left = gpu(1e12, 1e9).rates, nil
    local machine = { capacity = dry.unlimited, gpu_capacity = 96 * MiB, rates = rates }
    local stats = simulate(function(layout)
      local step = stack(1)(layout)
      return function()
        step()
        local returned = native.memory_stats().seconds
        native.settle()
        left = native.memory_stats().seconds - returned
      end
    end, { update = "cpu" }, machine)
    -- With such a slow CPU the update is nearly all of a step, and comes after `step` has returned.
    harness.at_most(left, 0.8 * stats.seconds)
  end)
end)
