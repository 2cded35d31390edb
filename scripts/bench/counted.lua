-- Runs train.lua with these flags, and ends by printing what each step took on rank 0, as JSON.
local z = require "zlua"

local shard, run = z.shard, z.trainer.run
local group -- of the latest layout, which after the planner's dry runs is the real one

---@diagnostic disable-next-line: duplicate-set-field
function z.shard(...)
  group = shard(...)
  return group
end

local function counters()
  local stats = z.memory.stats()
  return {
    seconds = z.seconds(),
    read = stats.bytes_read,
    written = stats.bytes_written,
    gathers = group:stats().gathers,
  }
end

---@diagnostic disable-next-line: duplicate-set-field
function z.trainer.run(recipe)
  local train, steps = recipe.step, {}
  function recipe.step(job, step)
    local before = counters()
    local result = train(job, step)
    steps[step] = counters()
    for key, value in pairs(before) do
      steps[step][key] = steps[step][key] - value
    end
    steps[step].loss = result.loss
    return result
  end
  local job = run(recipe)
  if not job or z.dist.rank() > 0 then return end
  local counts =
    { steps = { unpack(steps, 1, job.steps) }, chunks = #group:chunks(), wave = job.wave }
  counts.spilled = z.memory.stats().disk.peaks.parameter
  print("counted " .. z.json.encode(counts))
end

dofile((arg[0]:gsub("bench/counted.lua$", "train.lua")))
