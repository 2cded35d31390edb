-- Iterations: the stretches of uses that repeat, and the module hooks at their ends.
local check = require "zlua.base.check"
local native = require "zlua.native"

local iteration = {}

-- Weak, so that a model that was run but never stepped can still be collected.
local function new_record()
  return {
    count = 0,
    modules = setmetatable({}, { __mode = "v" }),
    begun = setmetatable({}, { __mode = "k" }),
  }
end

local training = new_record()
local current = training
local numbers, name_count = {}, 0

local function fire(module, event)
  for _, hook in ipairs(module._hooks or {}) do
    if hook[event] then hook[event](module) end
  end
end

iteration.fire = fire

local function finish(record)
  for i = 1, record.count do
    if record.modules[i] then fire(record.modules[i], "post_iteration") end
  end
end

---Notes that a module with hooks is being called. The first time in an iteration is its start.
---@param module zlua.Module
function iteration.touch(module)
  if current.begun[module] then return end
  current.begun[module] = true
  current.count = current.count + 1
  current.modules[current.count] = module
  fire(module, "pre_iteration")
end

---An optimizer has stepped, which ends the iteration unless it is a named one.
function iteration.stepped()
  if current ~= training then return end
  local ended = training
  training = new_record()
  current = training
  finish(ended)
end

local function leave(outer, ok, ...)
  local ended = current
  current = outer
  finish(ended)
  if not ok then error(..., 0) end
  return ...
end

---Runs `fn(...)` as one iteration, with a trace that only iterations of this name share.
---@param name string
---@param fn function
---@param ... any
---@return any ...
function iteration.run(name, fn, ...)
  check.that(type(name) == "string", name, "z.iteration", "the name", "a string")
  if not numbers[name] then
    name_count = name_count + 1
    numbers[name] = name_count
  end
  local outer = current
  current = new_record()
  return leave(outer, pcall(native.iteration, numbers[name], fn, ...))
end

---The number that the runtime knows a name by, if an iteration has had it.
---@param name string?
---@return integer?
function iteration.number(name) return name == nil and 0 or numbers[name] end

local function restore(outer_training, outer, ok, ...)
  training, current = outer_training, outer
  if not ok then error(..., 0) end
  return ...
end

---Runs `fn(...)` so that its steps do not end the iteration that is under way.
---@param fn function
---@param ... any
---@return any ...
function iteration.apart(fn, ...)
  local outer_training, outer = training, current
  training = new_record()
  current = training
  return restore(outer_training, outer, pcall(fn, ...))
end

return iteration
