-- Dry runs: the real runtime on a machine that holds no bytes and only keeps time.
local iteration = require "zlua.execution.iteration"
local native = require "zlua.native"
local policies = require "zlua.memory.policies"

local dry = {}

dry.unlimited = 2 ^ 52

---Each is per second.
---@class zlua.Rates
---@field flops number of float32 products
---@field memory number bytes that a pointwise kernel reads and writes
---@field disk number bytes, reads and writes together
---@field network number bytes that a rank sends
---@field launches number
---@field link number? bytes between the GPU and RAM; a machine without it has no GPU
---@field host_memory number? like `memory`, for the CPU beside a GPU
---@field half_flops number? of products that are made in halves; `flops` by default
---@field misaligned_flops number? of those whose contiguous sizes are no multiples of 8
---@field attention_flops number? of fused attention; half of `half_flops` by default
---@field attention_backward_flops number?
---@field far_network number? like `network`, to other hosts
---@field ranks_per_host integer? by default all

---For runs whose times will not be looked at.
---@type zlua.Rates
dry.nominal_rates = { flops = 150e9, memory = 20e9, disk = 750e6, network = 4e9, launches = 2e5 }

---@type zlua.Rates
dry.nominal_gpu_rates = {
  flops = 50e12,
  memory = 1e12,
  disk = 750e6,
  network = 50e9,
  launches = 2e5,
  link = 20e9,
  host_memory = 20e9,
}

---@class zlua.DryMachine
---@field ranks integer
---@field capacity number
---@field gpu_capacity number?
---@field policy zlua.Policy|string
---@field rates zlua.Rates
---@field waits_for_host boolean? whether the time that this process takes delays the machine

local counters = {
  "seconds",
  "host_seconds",
  "stall_seconds",
  "bytes_read",
  "bytes_written",
  "bytes_sent",
  "bytes_sent_far",
  "flops",
  "launches",
}

---How many steps a run under a budget takes to repeat itself: the first has no trace, the second
---makes the optimizer's state, and the third is the first to fetch it.
dry.steps_to_settle = 4

local function measure_step(step, number)
  local before = native.memory_stats()
  step(number)
  local after = native.memory_stats()
  for _, counter in ipairs(counters) do
    after[counter] = after[counter] - before[counter]
    if after.gpu and after.gpu[counter] then
      after.gpu[counter] = after.gpu[counter] - before.gpu[counter]
    end
  end
  return after
end

local function run_steps(machine, steps, setup)
  policies.install(machine.policy)
  native.set_budget(machine.capacity, 0)
  if machine.gpu_capacity then native.set_gpu_budget(machine.gpu_capacity) end

  local step, the_rest = setup()
  collectgarbage() -- what earlier runs left in the Lua heap would slow the collector's pace
  local settled = {}
  for number = 1, steps do
    local stats = measure_step(step, number)
    if number == steps or machine.waits_for_host and number >= dry.steps_to_settle then
      settled[#settled + 1] = stats
    end
  end
  local last = settled[#settled]
  for _, time in ipairs { "seconds", "host_seconds" } do -- real time varies, so take the median
    table.sort(settled, function(a, b) return a[time] < b[time] end)
    last[time] = settled[math.ceil(#settled / 2)][time]
  end
  if the_rest then the_rest() end
  local whole = native.memory_stats()
  for _, counter in ipairs(counters) do
    whole[counter] = last[counter]
    if whole.gpu then whole.gpu[counter] = last.gpu[counter] end
  end
  return whole
end

---Frees all that dry runs have left behind, so that the next run, dry or real, reuses its memory.
function dry.clean_up()
  jit.flush() -- compiled traces hold on to objects
  repeat -- each finalizer in a chain needs a collection
    local before = native.census().tensors
    collectgarbage()
    local is_clean = native.census().tensors == before
  until is_clean
end

---Calls `setup`, then the first function that it returns `steps` times, and then any second one.
---@param machine zlua.DryMachine
---@param steps integer
---@param setup fun(): fun(step: integer), function?
---@return zlua.MemoryStats stats with the peaks of the whole run, and the counters of a settled step
function dry.run(machine, steps, setup)
  dry.clean_up()
  return iteration.apart(
    native.dry_run,
    machine.ranks,
    machine.rates,
    machine.waits_for_host,
    run_steps,
    machine,
    steps,
    setup
  )
end

return dry
