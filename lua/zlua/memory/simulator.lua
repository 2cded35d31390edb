-- Replays a trace through the real manager and policies, in a dry run.
local check = require "zlua.base.check"
local dry = require "zlua.memory.dry"
local iteration = require "zlua.execution.iteration"
local native = require "zlua.native"
local policies = require "zlua.memory.policies"
local report = require "zlua.memory.report"
local traces = require "zlua.memory.traces"

-- A policy may take longer than the job to settle, and until then may put off writes.
local replays = 6

-- For each touch, how many uses pass until its buffer's next, going round; false if it dies there.
local function gaps_of(trace)
  local gaps, following = {}, {}
  for time = 2 * #trace, 1, -1 do
    local use = trace[(time - 1) % #trace + 1]
    for i = #use, 1, -1 do
      local touch = use[i]
      gaps[touch] = following[touch.id] and following[touch.id] - time or false
      following[touch.id] = not touch.new and time
    end
  end
  return gaps
end

local function replay(trace, gaps, held)
  for _, use in ipairs(trace) do
    local tensors, writes = {}, {}
    for i, touch in ipairs(use) do
      -- The only parameters that are made anew are replicas.
      held[touch.id] = held[touch.id]
        or native.placeholder(
          touch.bytes,
          touch.kind,
          touch.name,
          touch.new and touch.kind == "parameter"
        )
      tensors[i], writes[i] = held[touch.id], touch.write
    end
    native.use(tensors, writes, native.spend, use.seconds)
    for _, touch in ipairs(use) do
      if not gaps[touch] and held[touch.id] then
        native.discard(held[touch.id])
        held[touch.id] = nil
      end
    end
  end
end

-- No policy reads less than Belady's rule does when it may evict any fraction of a buffer.
local function least_read(trace, gaps, capacity)
  local resident, next_use, known, used, read = {}, {}, {}, 0, 0
  for time = 1, dry.steps_to_settle * #trace do
    local use = trace[(time - 1) % #trace + 1]
    if time == 2 * #trace + 1 then read = 0 end
    for _, touch in ipairs(use) do
      local missing = touch.bytes - (resident[touch.id] or 0)
      read, used = read + (known[touch.id] and missing or 0), used + missing
      resident[touch.id], next_use[touch.id], known[touch.id] = touch.bytes, time, true
    end
    while used > capacity do
      local victim = assert(next(resident))
      for id in pairs(resident) do
        if next_use[id] > next_use[victim] then victim = id end
      end
      local bytes = math.min(resident[victim], used - capacity)
      resident[victim], used =
        bytes < resident[victim] and resident[victim] - bytes or nil, used - bytes
    end
    for _, touch in ipairs(use) do
      next_use[touch.id] = time + (gaps[touch] or 0)
      if not gaps[touch] then
        used, resident[touch.id], known[touch.id] = used - (resident[touch.id] or 0), nil, nil
      end
    end
  end
  return read / (dry.steps_to_settle - 2)
end

-- Of the buffers that each iteration writes, whatever does not fit at the peak has been written out.
local function least_written(trace, gaps, capacity)
  local changing, alive, live, peak = {}, {}, 0, 0
  for time = 1, 3 * #trace do
    local use = trace[(time - 1) % #trace + 1]
    for _, touch in ipairs(use) do
      changing[touch.id] = changing[touch.id] or touch.write
      if changing[touch.id] and not alive[touch.id] then
        alive[touch.id], live = touch.bytes, live + touch.bytes
      end
    end
    peak = math.max(peak, live)
    for _, touch in ipairs(use) do
      if alive[touch.id] and not gaps[touch] then
        alive[touch.id], live = nil, live - alive[touch.id]
      end
    end
  end
  return math.max(0, peak - capacity)
end

local function lower_bound(trace, gaps, capacity, disk_rate)
  local bound = {
    bytes_read = least_read(trace, gaps, capacity),
    bytes_written = least_written(trace, gaps, capacity),
  }
  local computing = 0
  for _, use in ipairs(trace) do
    computing = computing + use.seconds
  end
  bound.seconds = math.max(computing, (bound.bytes_read + bound.bytes_written) / disk_rate)
  bound.stall_seconds = bound.seconds - computing
  return bound
end

local function run_policy(trace, gaps, machine)
  local ok, stats = pcall(dry.run, machine, replays, function()
    local held = {}
    return function() iteration.run("a replayed trace", replay, trace, gaps, held) end
  end)
  if not ok then
    return { failure = tostring(stats):gsub("^.-: out of memory", "out of memory") }
  end
  return {
    bytes_read = stats.bytes_read,
    bytes_written = stats.bytes_written,
    stall_seconds = stats.stall_seconds,
    seconds = stats.seconds,
  }
end

---One iteration, once it repeats itself.
---@class zlua.Simulation
---@field budget integer
---@field policy string or "lower bound"
---@field failure string? instead of the figures
---@field bytes_read number
---@field bytes_written number
---@field stall_seconds number
---@field seconds number

---@class zlua.SimulateOptions
---@field budgets (integer|string)[]
---@field policies (zlua.Policy|string)[]? the built-in ones by default
---@field disk_rate integer|string|nil bytes a second, 750 MB by default

---@param trace zlua.Trace
---@param options zlua.SimulateOptions
---@return zlua.Simulation[] results which print as a table
return function(trace, options)
  local caller = "z.memory.simulate"
  local gaps = gaps_of(traces.check(trace, caller))
  options = check.options(options, caller, "budgets", "policies", "disk_rate")
  local budgets, chosen = options.budgets, options.policies or policies.names
  check.that(type(budgets) == "table" and budgets[1], budgets, caller, "budgets", "a list of sizes")
  check.that(type(chosen) == "table" and chosen[1], chosen, caller, "policies", "a list")
  local rates = {}
  for name, rate in pairs(dry.nominal_rates) do
    rates[name] = rate
  end
  rates.disk = check.number(
    native.size(options.disk_rate or rates.disk, caller, "disk_rate"),
    caller,
    "disk_rate",
    1
  )
  local results = {}
  local function add(budget, name, result)
    result.budget, result.policy, results[#results + 1] = budget, name, result
  end
  for _, size in ipairs(budgets) do
    local budget, reserve = native.size(size, caller, "each budget"), trace.reserve or 0
    local capacity = budget - reserve
    local no_room = capacity < 1
      and "out of memory: the rest of the traced process took " .. native.size_text(reserve)
    for _, policy in ipairs(chosen) do
      local _, name = policies.resolve(policy)
      local machine = { ranks = 1, capacity = capacity, policy = policy, rates = rates }
      add(budget, name, no_room and { failure = no_room } or run_policy(trace, gaps, machine))
    end
    if not no_room then
      add(budget, "lower bound", lower_bound(trace, gaps, capacity, rates.disk))
    end
  end
  return setmetatable(results, { __tostring = report.simulations })
end
