-- The base class of layers and models: finding their parts, calling them, and their hooks.
local check = require "zlua.check"
local columns = require "zlua.columns"
local execution = require "zlua.execution"
local hooks = require "zlua.hooks"
local iteration = require "zlua.iteration"
local native = require "zlua.native"
local pack = require("zlua.tables").pack
local wave = require "zlua.wave"

---@class zlua.Module
---@field training boolean
---@field _class_name string
---@field _hooks zlua.ModuleHooks[]?
---@field [any] any
---@overload fun(...): any
local Module = { training = true, _class_name = "Module" }

local classes = setmetatable({}, { __mode = "k" })

---@param value any
---@return boolean
local function is_module(value) return classes[getmetatable(value)] == true end

local key_order = { number = 1, string = 2, boolean = 3 }

local function comes_before(a, b)
  if type(a) ~= type(b) then return (key_order[type(a)] or 4) < (key_order[type(b)] or 4) end
  if type(a) == "number" or type(a) == "string" then return a < b end
  return tostring(a) < tostring(b)
end

-- Depth first, with each table's keys sorted: the order of `pairs` differs between processes.
local function walk(value, name, visit, seen, unordered)
  if seen[value] then return end
  seen[value] = true
  local role = native.role(value) or is_module(value) and "module"
  if role and role ~= "tensor" and unordered then
    check.fail(
      "a %s under %s is keyed by a %s, which ranks cannot put in one order; use strings or numbers",
      role,
      name,
      unordered
    )
  end
  if role and visit(role, name, value) == false then return end
  if type(value) ~= "table" or (getmetatable(value) and not role) then return end
  local keys = {}
  for key, field in next, value do
    if type(field) == "table" or type(field) == "userdata" then keys[#keys + 1] = key end
  end
  table.sort(keys, comes_before)
  for _, key in ipairs(keys) do
    local path = (name == "" and "" or name .. ".") .. tostring(key)
    walk(value[key], path, visit, seen, unordered or not key_order[type(key)] and type(key))
  end
end

local function find(module, role)
  check.that(is_module(module), module, role .. "s", "self", "a module")
  local values, names = {}, {}
  walk(module, "", function(found, name, value)
    if found == role then
      values[#values + 1], names[#names + 1] = value, name
    end
  end, {})
  return values, names
end

---The parameters in a module's fields and plain tables, without those of the modules inside it.
---@param module zlua.Module
---@return zlua.Tensor[]
local function own_parameters(module)
  local parameters = {}
  walk(module, "", function(role, _, value)
    if role == "parameter" then parameters[#parameters + 1] = value end
    return value == module
  end, {})
  return parameters
end

local function search(value, matches, seen)
  seen[value] = true
  for _, field in next, value do
    if type(field) == "userdata" then
      if matches(field) and native.role(field) == "parameter" then return true end
    elseif type(field) == "table" and not seen[field] then
      local is_searched = not getmetatable(field) or is_module(field)
      if is_searched and search(field, matches, seen) then return true end
    end
  end
  return false
end

---Far quicker than listing them, as it needs no order and no names.
---@param module zlua.Module
---@param matches fun(value: userdata): boolean is also given userdata that are no parameters
---@return boolean
local function has_parameter(module, matches) return search(module, matches, {}) end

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

-- A weight counts each time that it is held, and a table inside itself not at all.
local function count_weights(value, sizes)
  if sizes[value] then return sizes[value] end
  sizes[value] = 0
  local count = 0
  for _, field in next, value do
    if type(field) == "userdata" and native.role(field) == "parameter" then
      count = count + field:numel()
    elseif type(field) == "table" and (not getmetatable(field) or is_module(field)) then
      count = count + count_weights(field, sizes)
    end
  end
  sizes[value] = count
  return count
end

local function run(module, carried, ...)
  if carried.wave and not carried.is_unbroken then
    carried.is_unbroken = wave.enter(carried, module, count_weights)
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
      parameter:dtype() .. (parameter:requires_grad() and "" or ", frozen"),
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
  has_parameter = has_parameter,
  is_module = is_module,
  own_parameters = own_parameters,
}
