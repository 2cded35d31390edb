-- Argument handling that the composed ops share.
local check = require "zlua.base.check"
local native = require "zlua.native"

local arguments = {}

-- zlua/tensor/init.lua replaces this, like any op's name, with that of the function the user called.
local any_caller = "tensor"

---@param format string
---@param ... any
function arguments.fail(format, ...) check.fail(any_caller .. ": " .. format, ...) end

---@param value any
---@param what string
---@return zlua.Tensor
function arguments.tensor(value, what) return check.tensor(value, any_caller, what) end

---@param value any
---@param what string
---@param least integer? any whole number by default
---@param most integer?
---@return integer
function arguments.integer(value, what, least, most)
  check.that(type(value) == "number" and value % 1 == 0, value, any_caller, what, "a whole number")
  return check.integer(value, any_caller, what, least or -2 ^ 52, most)
end

---@generic T
---@param ok any
---@param value T
---@param what string
---@param expected string
---@return T
function arguments.that(ok, value, what, expected)
  return check.that(ok, value, any_caller, what, expected)
end

---@param value any
---@param what string
---@param fallback boolean?
---@return boolean
function arguments.flag(value, what, fallback)
  return check.boolean(value, any_caller, what, fallback or false)
end

---Refuses further arguments, other than nil.
---@param most integer
---@param caller string
---@param ... any
function arguments.at_most(most, caller, ...)
  for i = most + 1, select("#", ...) do
    if select(i, ...) ~= nil then check.fail("%s: too many arguments", caller) end
  end
end

---Makes a reader of optional arguments. As with the ops in C, the first `positional` may be given
---in order, and any by name in a last table.
---@param positional integer
---@param ... string the names
---@return fun(...): ... a value for each name
function arguments.optional(positional, ...)
  local names = { ... }
  return function(...)
    local values, last = { ... }, select("#", ...)
    while last > 0 and values[last] == nil do
      last = last - 1
    end
    local options = {}
    if type(values[last]) == "table" and #values[last] == 0 then
      options = check.options(values[last], any_caller, unpack(names))
      values[last] = nil
    end
    arguments.at_most(positional, any_caller, unpack(values, 1, last))
    for i, name in ipairs(names) do
      if values[i] == nil then values[i] = options[name] end
    end
    return unpack(values, 1, #names)
  end
end

---@param x zlua.Tensor
---@return string
function arguments.shape_text(x) return "[" .. table.concat(x:shape(), ", ") .. "]" end

---A dim counted from 1.
---@param x zlua.Tensor
---@param dim any which may count from the end
---@param added integer? how many more dims the result has than `x`
---@return integer
function arguments.dim(x, dim, added)
  local rank = x:dim() + (added or 0)
  if arguments.integer(dim, "dim") == 0 then
    arguments.fail("dim counts from 1, or from -1 at the end, so it cannot be 0")
  elseif math.abs(dim) > rank then
    arguments.fail("shape %s has no dim %d", arguments.shape_text(x), dim)
  end
  return dim < 0 and dim + rank + 1 or dim
end

---@param x zlua.Tensor
---@param dims any a dim, a list of them, or nil for all
---@return integer[]
function arguments.dims(x, dims)
  local given = type(dims) == "table" and dims or { dims }
  local list, seen = {}, {}
  for i = 1, #given > 0 and #given or x:dim() do
    local dim = #given > 0 and arguments.dim(x, given[i]) or i
    if seen[dim] then arguments.fail("dim %d is named twice", dim) end
    list[i], seen[dim] = dim, true
  end
  return list
end

---@param x zlua.Tensor
---@param value any
---@return zlua.Tensor scalar of `x`'s dtype
function arguments.scalar(x, value)
  arguments.that(type(value) == "number" or type(value) == "boolean", value, "value", "a number")
  return native.tensor(value, { dtype = x:dtype() })
end

---Calls an op that makes a tensor, which has values even inside a meta context.
---@param op function
---@param ... any
---@return zlua.Tensor
function arguments.valued(op, ...) return native.with_meta(false, op, ...) end

return arguments
