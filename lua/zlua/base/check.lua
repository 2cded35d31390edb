-- Argument checks for zlua's Lua modules. Errors point at the user's line, as those from C do.
local native = require "zlua.native"

local check = {}

---Raises a formatted message.
---@param format string
---@param ... any
function check.fail(format, ...) native.fail(format:format(...)) end

---Raises "caller: what must be expected, not ..." unless `ok`.
---@generic T
---@param ok any
---@param value T
---@param caller string
---@param what string
---@param expected string
---@return T value
function check.that(ok, value, caller, what, expected)
  if not ok then native.type_error(value, caller, what, expected) end
  return value
end

---`string.format`, for a user's format.
---@param caller string
---@param format string
---@param ... any
---@return string
function check.format(caller, format, ...)
  check.that(type(format) == "string", format, caller, "the format", "a string")
  local ok, text = pcall(string.format, format, ...)
  if not ok then
    local message = "%s: the values do not fit the format '%s' (%s); write %%%% for a percent sign"
    check.fail(message, caller, format, text:match("%((.*)%)$") or text)
  end
  return text
end

---Refuses any key but those named, suggesting the nearest.
---@generic T: table
---@param options T?
---@param caller string
---@param ... string
---@return T options an empty table for nil
function check.options(options, caller, ...)
  native.check_options(options, caller, ...)
  return options or {}
end

---@param value any
---@param caller string
---@param what string
---@return zlua.Tensor
function check.tensor(value, caller, what)
  return check.that(native.role(value), value, caller, what, "a tensor")
end

---@param value any
---@param caller string
---@param what string
---@return function
function check.callable(value, caller, what)
  local metatable = getmetatable(value)
  local ok = type(value) == "function" or type(metatable) == "table" and metatable.__call
  return check.that(ok, value, caller, what, "a function")
end

---@param value any
---@param caller string
---@param what string
---@return string
function check.path(value, caller, what)
  return check.that(type(value) == "string" and value ~= "", value, caller, what, "a path")
end

---A finite number in a range, whose upper end may be open.
---@param value any
---@param caller string
---@param what string
---@param least number
---@param most number?
---@return number
function check.number(value, caller, what, least, most)
  if type(value) == "number" and value >= least and value <= (most or 1e308) then return value end
  local range = most and ("from %g to %g"):format(least, most) or ("of at least %g"):format(least)
  return check.that(false, value, caller, what, "a number " .. range)
end

---@param value any
---@param caller string
---@param what string
---@param least integer
---@param most integer?
---@return integer
function check.integer(value, caller, what, least, most)
  local whole = type(value) == "number" and value % 1 == 0
  if whole and value >= least and value <= (most or (2 ^ 52)) then return value end
  local range = most and ("from %d to %d"):format(least, most) or ("of at least %d"):format(least)
  return check.that(false, value, caller, what, "a whole number " .. range)
end

---@param value any
---@param caller string
---@param what string
---@param fallback boolean for nil
---@return boolean
function check.boolean(value, caller, what, fallback)
  if value == nil then return fallback end
  return check.that(type(value) == "boolean", value, caller, what, "true or false")
end

---@generic T
---@param value T
---@param caller string
---@param what string
---@param ... string the choices
---@return T
function check.choice(value, caller, what, ...)
  for i = 1, select("#", ...) do
    if value == select(i, ...) then return value end
  end
  return check.that(false, value, caller, what, "one of " .. table.concat({ ... }, ", "))
end

return check
