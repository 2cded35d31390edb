-- The planner's search among layouts that fit, for the one whose step ends soonest.
local dry = require "zlua.memory.dry"
local native = require "zlua.native"
local trials = require "zlua.memory.trials"

local search = {}

-- It may take as long as a few of the job's steps, within these seconds.
local steps_of_search, least_seconds, most_seconds = 10, 3, 60
-- A layout replaces the best so far if its cost is less than this many times as high:
local worthwhile = 0.97 -- as a rule, since the earlier one is the simpler
local worth_memory = 0.92 -- if it holds more, though nothing had to move
local disk_dislike = 1.2 -- if it keeps off the disk, and the best does not
local traffic_weight = 0.25 -- of the disk's time: even unseen, it takes from the cores and wears it
local tape_bytes_per_launch = 1536

-- A wave holds a tape for each of its micro-batches, outside the buffers.
local function tape_bytes(job)
  return tape_bytes_per_launch * job.first.stats.launches / job.first.micro_batches
end

---What a layout leaves of RAM for tensors.
---@param job table the planner's
---@param layout zlua.Layout
---@return integer
function search.capacity(job, layout)
  return job.capacity - math.ceil((layout.wave - job.first.layout.wave) * tape_bytes(job))
end

-- Returns the trial, or nil and the failure if the layout does not fit.
local function run_within(job, layout, share)
  local steps = (job.spills or job.offloads) and dry.steps_to_settle or 2
  local capacity = math.floor((share or 1) * search.capacity(job, layout))
  local ok, result = pcall(trials.run, job, layout, capacity, steps)
  if ok then return result end
  if not native.was_over_budget() then error(result, 0) end
  return nil, result
end

local function avoids_disk(trial) return trial ~= nil and trial.stats.spill_file == 0 end

-- The trial with the least recomputation that keeps off the disk; failing that, with the most.
local function least_recomputation(job)
  local function recomputing(parts)
    -- The real process will be a little larger.
    return (run_within(job, trials.with(job.first.layout, { recompute = parts }), 0.99))
  end
  local too_few, enough = 0, job.first.recomputable
  local found = recomputing(enough)
  while avoids_disk(found) and enough - too_few > 1 do
    local middle = math.floor((too_few + enough) / 2)
    local trial = recomputing(middle)
    if avoids_disk(trial) then
      found, enough = trial, middle
    else
      too_few = middle
    end
  end
  return found
end

local function cost(job, trial)
  local stats = trial.stats
  return stats.seconds + traffic_weight * (stats.bytes_read + stats.bytes_written) / job.rates.disk
end

local function is_better(job, trial, best, margin)
  if not trial or not best then return trial ~= nil end
  local function has_space(each) return each.stats.spill_file <= job.disk_space end
  if has_space(trial) ~= has_space(best) then return has_space(trial) end
  if avoids_disk(trial) == avoids_disk(best) then
    return cost(job, trial) < (margin or worthwhile) * cost(job, best)
  end
  margin = avoids_disk(trial) and disk_dislike or 1 / disk_dislike
  return trial.stats.seconds < margin * best.stats.seconds
end

-- Blocks save gathers, and take the room of optimizer state that must then spill.
local function block_counts(job)
  local first = job.first
  if job.ranks == 1 or first.chunks == 0 then return {} end
  local room = job.gpu_capacity or job.capacity - (job.spills and first.stats.peak_pinned or 0)
  local counts = {}
  for _, blocks in ipairs { first.chunks, math.ceil(first.chunks / 2), 3 } do
    local fits = blocks == 3 or blocks > 3 and blocks * first.chunk_size < room
    if fits and blocks ~= first.blocks then counts[#counts + 1] = blocks end
  end
  return counts
end

-- From the widest whose tapes leave most of RAM to tensors. Each cuts a step into equal waves.
local function wave_widths(job)
  local widths, room = {}, (job.capacity - job.first.stats.peak_pinned) / 4
  local moves_weights = job.spills or job.offloads or job.ranks > 1
  if job.fixed.wave or not (job.waves and moves_weights) then return widths end
  local width, count = job.first.micro_batches, 1
  while width > 1 do
    if width * tape_bytes(job) <= room then widths[#widths + 1] = width end
    count = 2 * count
    width = math.ceil(job.first.micro_batches / count)
  end
  return widths
end

---@param job table the planner's
---@return integer
function search.hosts(job) return math.ceil(job.ranks / (job.rates.ranks_per_host or job.ranks)) end

-- From the most, with which gathers stay within a host. Each replica has whole hosts.
local function replica_counts(job)
  local counts, hosts = {}, search.hosts(job)
  local is_slower = (job.rates.far_network or math.huge) < job.rates.network
  for count = is_slower and hosts or 1, 2, -1 do
    local is_even = hosts % count == 0 and job.first.sharers % count == 0
    if is_even and count <= (counts[#counts] or math.huge) / 2 then counts[#counts + 1] = count end
  end
  return counts
end

local function name_of(layout)
  local values = {}
  for i, key in ipairs(trials.settings) do
    values[i] = tostring(layout[key])
  end
  return table.concat(values, " ")
end

-- Returns a function that tries changes to `state.best`, and says whether they were kept. It
-- also returns their trial, if they were tried and fit.
local function new_trier(job, state, deadline)
  local tried = { [name_of(job.first.layout)] = true }
  return function(changes, margin, is_vital)
    for key in pairs(changes) do
      if job.fixed[key] then changes[key] = nil end
    end
    local layout = trials.with((state.best or job.first).layout, changes)
    local is_late = state.best and not is_vital and native.seconds() > deadline
    if tried[name_of(layout)] or is_late then return false end
    tried[name_of(layout)] = true
    local trial = run_within(job, layout)
    if not is_better(job, trial, state.best, margin) then return false, trial end
    state.best = trial
    return true, trial
  end
end

-- Replicas come first, since they save the traffic that waves would, at no cost in activations. A
-- wave trades the weights' traffic for the activations', which recomputation cuts, so the two are
-- changed together, however long that takes. After that, one setting changes at a time.
local function improve(job, state, consider)
  local first, widths = job.first, wave_widths(job)
  local parts = first.recomputable
  local function current() return (state.best or first).layout end
  local function is_tight() return not state.best or not avoids_disk(state.best) or job.offloads end

  for i, replicas in ipairs(replica_counts(job)) do
    local is_kept, trial = consider({ replicas = replicas }, nil, i == 1)
    -- Fewer can do better only by leaving more room.
    local had_room = trial
      and trial.stats.evictions + (trial.stats.gpu or trial.stats).evictions == 0
    if is_kept or had_room then break end
  end
  local margin = (job.spills or job.offloads) and worthwhile or worth_memory
  if widths[1] then consider({ wave = widths[1], recompute = 0 }, margin, true) end
  if widths[1] and is_tight() then consider({ wave = widths[1], recompute = parts }, nil, true) end
  for i = 2, #widths do
    if not consider({ wave = widths[i] }, margin) and current().wave > 1 then break end
  end
  if job.offloads then consider { update = "cpu" } end
  for _, fraction in ipairs { 1, 1 / 2, 1 / 4, 3 / 4 } do
    local count = math.ceil(parts * fraction)
    if is_tight() or count < current().recompute then consider { recompute = count } end
  end
  for _, blocks in ipairs(block_counts(job)) do
    consider({ blocks = blocks }, blocks > first.blocks and worth_memory or worthwhile)
  end
  for _, factor in ipairs(first.chunk_size and { 1 / 2, 2 } or {}) do
    local size = math.ceil(first.chunk_size * factor)
    while is_tight() and consider { chunk_size = size } do
      size = math.ceil(size * factor)
    end
  end
end

---@param job table the planner's, once it has its `first` trial
---@return table trial
function search.best(job)
  local first, began = job.first, native.seconds()
  local best, failure = run_within(job, first.layout)
  -- Other layouts need other bookkeeping, for which a budget near the least has no room.
  if best and job.capacity - first.stats.peak_pinned < first.bookkeeping / 2 then return best end
  local seconds = steps_of_search * (best or first).stats.seconds
  seconds = math.max(least_seconds, math.min(seconds, most_seconds))
  local has_time = not best or native.seconds() - began < seconds / 2

  local peaks = first.stats.ram.peaks
  local state_fits = peaks.parameter + peaks.optimizer < job.capacity
  local may_recompute = first.recomputable > 0 and not job.fixed.recompute
  local may_avoid_disk = may_recompute and job.spills and state_fits and not job.offloads
  if has_time and may_avoid_disk and not avoids_disk(best) then
    local lean = least_recomputation(job)
    if is_better(job, lean, best) then best = lean end
  end
  local state = { best = best }
  improve(job, state, new_trier(job, state, has_time and native.seconds() + seconds or 0))
  return state.best or error(failure, 0)
end

return search
