-- The base class of layers and models: calling them, and their hooks.
local check = require "zlua.base.check"
local columns = require "zlua.base.columns"
local execution = require "zlua.execution"
local hooks = require "zlua.execution.hooks"
local iteration = require "zlua.execution.iteration"
local native = require "zlua.native"
local pack = require("zlua.base.tables").pack
local parts = require "zlua.nn.parts"
local wave = require "zlua.execution.wave"

local classes, find, is_module = parts.classes, parts.find, parts.is_module

---@class zlua.Module
---@field training boolean
---@field _class_name string
---@field _hooks zlua.ModuleHooks[]?
---@field [any] any
---@overload fun(...): any
local Module = { training = true, _class_name = "Module" }

local function named(module, role)
  local values, names = find(module, role)
  local i = 0
  return function()
    i = i + 1
    return names[i], values[i]
  end
end

---Each parameter once, tied or frozen, in an order that every rank shares.
---@return zlua.Tensor[]
function Module:parameters() return (find(self, "parameter")) end

---@return fun(): string, zlua.Tensor
function Module:named_parameters() return named(self, "parameter") end

---@return fun(): string, zlua.Tensor
function Module:named_buffers() return named(self, "buffer") end

---This module, named "", and all those inside it.
---@return fun(): string, zlua.Module
function Module:named_modules() return named(self, "module") end

---@generic T
---@param self T
---@param training boolean? true by default
---@return T
function Module:train(training)
  training = check.boolean(training, "train", "the mode", true)
  for _, module in ipairs((find(self, "module"))) do
    module.training = training
  end
  return self
end

---@generic T
---@param self T
---@return T
function Module:eval() return Module.train(self, false) end

---@class zlua.ModuleHooks
---@field pre_forward? fun(module: zlua.Module, ...): ... may return other arguments
---@field post_forward? fun(module: zlua.Module, ...): ... gets the results, and may return others
---@field pre_backward? fun(module: zlua.Module)
---@field post_backward? fun(module: zlua.Module)
---@field pre_iteration? fun(module: zlua.Module)
---@field post_iteration? fun(module: zlua.Module)

local events = {
  "pre_forward",
  "post_forward",
  "pre_backward",
  "post_backward",
  "pre_iteration",
  "post_iteration",
}

---@param functions zlua.ModuleHooks
---@return zlua.Hook
function Module:hook(functions)
  check.that(is_module(self), self, "hook", "self", "a module")
  functions = check.options(functions, "hook", unpack(events))
  local entry = {}
  for event, fn in pairs(functions) do
    entry[event] = check.callable(fn, "hook", event)
  end
  return hooks.add(self, "_hooks", entry)
end

local function pack_if_any(first, ...) return first ~= nil and pack(first, ...) end

-- Passes the values through the hooks from the i-th on. Few return any, so that case allocates nothing.
local function replace(module, list, i, event, ...)
  local hook = list[i]
  if not hook then return ... end
  local returned = hook[event] and pack_if_any(hook[event](module, ...))
  if returned then return replace(module, list, i + 1, event, unpack(returned, 1, returned.n)) end
  return replace(module, list, i + 1, event, ...)
end

-- Apart from the call, whose tensors these closures would otherwise keep alive.
local function backward_events(module)
  return function() iteration.fire(module, "pre_backward") end, function()
    iteration.fire(module, "post_backward")
  end
end

local function spanned(module, ...)
  return execution.within(native.enter_span(backward_events(module)), module.forward, module, ...)
end

local function call_with_hooks(module, ...)
  local list = module._hooks
  iteration.touch(module)
  return replace(
    module,
    list,
    1,
    "post_forward",
    spanned(module, replace(module, list, 1, "pre_forward", ...))
  )
end

local function path_to(module, outermost)
  for name, candidate in Module.named_modules(outermost) do
    if candidate == module and name ~= "" then return name end
  end
  return module._class_name
end

-- The innermost module that an error passes adds its name.
local function finish_call(module, carried, outer, was_unbroken, ok, ...)
  local failure = not ok and ... ---@type any
  if type(failure) == "string" and failure ~= carried.last_error then
    failure = ("%s (in %s)"):format(failure, select(2, pcall(path_to, module, carried.outermost)))
  end
  carried.outermost, carried.last_error = outer, outer and failure
  carried.is_unbroken = was_unbroken
  if not ok then error(failure, 0) end
  return ...
end

local function run(module, carried, ...)
  if carried.wave and not carried.is_unbroken then
    carried.is_unbroken = wave.enter(carried, module)
  end
  return (module._hooks and call_with_hooks or module.forward)(module, ...)
end

local function call(module, ...)
  local carried = native.carried()
  local outer, was_unbroken = carried.outermost, carried.is_unbroken
  carried.outermost = outer or module
  return finish_call(module, carried, outer, was_unbroken, pcall(run, module, carried, ...))
end

local function describe(module)
  local rows, elements = { { "  parameter", "shape", "dtype", "spec", "chunk", "tier" } }, 0
  for name, parameter in module:named_parameters() do
    local first, last = native.chunk_ids(parameter)
    rows[#rows + 1] = {
      "  " .. name,
      "[" .. table.concat(parameter:shape(), ", ") .. "]",
      parameter:dtype() .. (parameter:requires_grad() and "" or ", frozen") .. (native.encoding(
        parameter
      ) and " as " .. native.encoding(parameter) or ""),
      native.spec_text(native.spec(parameter)),
      not first and "-" or first == last and tostring(first) or first .. " to " .. last,
      native.tier(parameter) or "meta",
    }
    elements = elements + parameter:numel()
  end
  if not rows[2] then return module._class_name end
  return ("%s, with %d weights\n%s"):format(module._class_name, elements, columns(rows))
end

local function construct(class, ...)
  local module = setmetatable({}, class)
  module:init(...)
  return module
end

local function make_class(class, parent)
  class.__index, class.__call, class.__tostring = class, call, describe
  classes[class] = true
  return setmetatable(class, { __index = parent, __call = construct })
end

---A subclass. Calling it makes a module, passing the arguments to `init`; calling that runs `forward`.
---@param name string
---@return any
function Module:extend(name)
  check.that(classes[self], self, "extend", "self", "a module class")
  check.that(type(name) == "string", name, "extend", "the name", "a string")
  return make_class({ _class_name = name }, self)
end

---@param ... any
function Module:init(...) end -- luacheck: no unused args

---@param ... any
---@return any ...
function Module:forward(...) check.fail("%s has no forward method", self._class_name) end -- luacheck: no unused args

make_class(Module)

return {
  Module = Module,
  has_parameter = parts.has_parameter,
  is_module = is_module,
  own_parameters = parts.own_parameters,
}
