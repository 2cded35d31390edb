-- Learning-rate schedules: functions from a step, counted from 1, to its rate.
local check = require "zlua.base.check"

local schedule = {}

local function with_warmup(caller, options, after)
  local lr = check.number(options.lr, caller, "lr", 0)
  local warmup = check.integer(options.warmup or 0, caller, "warmup", 0)
  return function(step)
    check.integer(step, caller, "the step", 1)
    return step <= warmup and lr * step / warmup or after(step - warmup - 1, lr, warmup)
  end
end

---Rises in a line to `lr` at step `warmup`, and stays there.
---@param options { lr: number, warmup: integer? }
---@return fun(step: integer): number
function schedule.constant(options)
  options = check.options(options, "schedule.constant", "lr", "warmup")
  return with_warmup("schedule.constant", options, function(_, lr) return lr end)
end

---Rises likewise, then follows half a cosine down to `min_lr`, by default a tenth, after `steps`.
---@param options { lr: number, steps: integer, warmup: integer?, min_lr: number? }
---@return fun(step: integer): number
function schedule.cosine(options)
  options = check.options(options, "schedule.cosine", "lr", "steps", "warmup", "min_lr")
  local steps = check.integer(options.steps, "schedule.cosine", "steps", 1)
  local min_lr = options.min_lr and check.number(options.min_lr, "schedule.cosine", "min_lr", 0)
  return with_warmup("schedule.cosine", options, function(elapsed, lr, warmup)
    local floor = min_lr or lr / 10
    local progress = elapsed >= steps - warmup and 1 or elapsed / (steps - warmup)
    return floor + (lr - floor) * (1 + math.cos(math.pi * progress)) / 2
  end)
end

return schedule
