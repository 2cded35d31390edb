-- A trial: a dry run of a job with one layout.
local check = require "zlua.base.check"
local dry = require "zlua.memory.dry"
local native = require "zlua.native"
local wave = require "zlua.execution.wave"

local trials = {}

---@class zlua.Layout
---@field chunk_size integer?
---@field blocks integer?
---@field recompute integer how many of the model's parts to recompute
---@field wave integer for `z.accumulate`
---@field replicas integer for `z.shard`
---@field update "gpu"|"cpu"|nil for `z.shard`

trials.settings = { "chunk_size", "blocks", "recompute", "wave", "replicas", "update" }

---@param layout table
---@param changes table?
---@return zlua.Layout copy
function trials.with(layout, changes)
  local copy = { recompute = 0, wave = 1, replicas = 1 }
  for _, key in ipairs(trials.settings) do
    copy[key] = changes and changes[key] or layout[key] or copy[key]
  end
  return copy
end

---@param job table the planner's
---@param layout zlua.Layout
---@param capacity number of RAM
---@param steps integer
---@param waits_for_host boolean?
---@return table trial with the layout, its `stats`, and the chunks that it gave
function trials.run(job, layout, capacity, steps, waits_for_host)
  local trial = { layout = layout }
  local machine = {
    ranks = job.ranks,
    capacity = capacity,
    gpu_capacity = job.gpu_capacity,
    policy = job.policy,
    rates = job.rates,
    waits_for_host = waits_for_host,
  }

  wave.widest = 1
  trial.stats = dry.run(machine, steps, function()
    local step, group, recomputable, the_rest = job.setup(trials.with(layout))
    local pool = group and group:pool():info()
    trial.recomputable, trial.chunks = recomputable or 0, group and #group:chunks() or 0
    trial.sharers = group and native.chunk_group_ranks(group) or 1
    trial.chunk_size, trial.blocks = pool and pool.block_size, pool and pool.blocks
    return check.callable(step, "z.memory.plan", "what the set-up returns"),
      the_rest and check.callable(the_rest, "z.memory.plan", "the set-up's fourth result")
  end)
  trial.micro_batches = wave.widest
  return trial
end

return trials
