-- Python's operators, and Jinja's look-up of attributes and items.
local limits = require "zlua.jinja.limits"
local methods = require "zlua.jinja.methods"
local printing = require "zlua.jinja.printing"
local strings = require "zlua.jinja.strings"
local values = require "zlua.jinja.values"

local operators = {}

local kind_of, number_of, undefined = values.kind, values.number, values.undefined
local equal, less, Dict = values.equal, values.less, values.Dict

local function arithmetic(name, compute, other)
  return function(a, b)
    local x, y = number_of(a), number_of(b)
    if not (x and y) then
      local result = other and other(a, b)
      return result
        or limits.fail("cannot apply %s to %s and %s", name, values.named(a), values.named(b))
    end
    local divides = name:find("[/%%]")
    if divides and y == 0 or name == "**" and x == 0 and y < 0 then
      limits.fail("division by zero")
    end
    local is_float = type(a) == "table"
      or type(b) == "table"
      or name == "/"
      or name == "**" and y < 0
    return (is_float and values.float or values.integer)(compute(x, y))
  end
end

local function join_texts(a, b)
  limits.spend_text(#a + #b)
  return a .. b
end

local function is_list(value) return kind_of(value) == "list" or kind_of(value) == "tuple" end

local function add_others(a, b)
  if type(values.unmarked(a)) == "string" and type(values.unmarked(b)) == "string" then
    return values.markup(join_texts(printing.escaped(a), printing.escaped(b)))
  elseif is_list(a) and kind_of(a) == kind_of(b) then
    limits.spend_items(#a + #b)
    return setmetatable(table.move(b, 1, #b, #a + 1, table.move(a, 1, #a, 1, {})), getmetatable(a))
  end
end

local function repeated(a, b)
  if type(a) == "number" or type(a) == "boolean" then
    a, b = b, a
  end
  local count = type(b) ~= "table" and number_of(b)
  if count and type(a) == "string" then return strings.rep(a, count) end
  if not (count and is_list(a)) then return nil end
  local items = {}
  limits.spend_items(#a * math.max(count, 0))
  for i = 1, #a * count do
    items[i] = a[(i - 1) % #a + 1]
  end
  return setmetatable(items, getmetatable(a))
end

local function remainder(x, y)
  local rest = math.fmod(x, y)
  return rest ~= 0 and (rest < 0) ~= (y < 0) and rest + y or rest
end

local add = arithmetic("+", function(x, y) return x + y end, add_others)

---@type table<string, fun(a: any, b: any): any>
operators.binary = {
  ["+"] = function(a, b)
    if type(a) == "string" and type(b) == "string" then return join_texts(a, b) end
    return add(a, b)
  end,
  ["-"] = arithmetic("-", function(x, y) return x - y end),
  ["*"] = arithmetic("*", function(x, y) return x * y end, repeated),
  ["/"] = arithmetic("/", function(x, y) return x / y end),
  ["//"] = arithmetic("//", function(x, y) return math.floor((x - remainder(x, y)) / y + 0.5) end),
  ["%"] = arithmetic(
    "%",
    remainder,
    function(a, b) return type(a) == "string" and printing.percent(a, b) end
  ),
  ["**"] = arithmetic("**", math.pow),
  ["~"] = function(a, b) return join_texts(printing.text(a), printing.text(b)) end,
  ["=="] = equal,
  ["!="] = function(a, b) return not equal(a, b) end,
  ["<"] = less,
  [">"] = function(a, b) return less(b, a) end,
  ["<="] = function(a, b) return less(a, b) or equal(a, b) end,
  [">="] = function(a, b) return less(b, a) or equal(a, b) end,
  ["in"] = function(a, b) return values.contains(b, a) end,
  ["not in"] = function(a, b) return not values.contains(b, a) end,
}

local function or_undefined(value) return value == nil and undefined or value end

local loop_fields = {
  index = function(loop) return loop.index end,
  index0 = function(loop) return loop.index - 1 end,
  revindex = function(loop) return loop.count(math.huge) - loop.index + 1 end,
  revindex0 = function(loop) return loop.count(math.huge) - loop.index end,
  first = function(loop) return loop.index == 1 end,
  last = function(loop) return loop.index == loop.count(loop.index + 1) end,
  length = function(loop) return loop.count(math.huge) end,
  depth = function(loop) return loop.depth end,
  depth0 = function(loop) return loop.depth - 1 end,
  previtem = function(loop) return or_undefined(loop.items[loop.index - 1]) end,
  nextitem = function(loop)
    return loop.count(loop.index + 1) and or_undefined(loop.items[loop.index + 1])
  end,
}

-- The sandbox hides the methods that change a dict, and so they hide its items of those names.
local hidden = { clear = true, pop = true, popitem = true, setdefault = true, update = true }

---Whether `dict.name` is always the dict's item.
---@param name string
---@return boolean
function operators.is_plain(name) return not (hidden[name] or methods.dict[name]) end

---`value.name`: a method, or else an item.
---@param value any
---@param name string
---@return any
function operators.attribute(value, name)
  local kind = kind_of(value)
  if kind == "loop" and loop_fields[name] then return loop_fields[name](value) end
  local method = methods[kind] and methods[kind][name]
  if method then
    limits.spend(8)
    return values.callable {
      call = function(arguments, named) return method(value, arguments, named) end,
    }
  end
  if kind == "namespace" or kind == "dict" and not hidden[name] then
    return or_undefined(value.map[name])
  end
  if kind == "tuple" and value.fields then return or_undefined(value.fields[name]) end
  if value == undefined then limits.fail("an undefined value has no attribute '%s'", name) end
  return undefined
end

---`value[key]`: an item, or else an attribute.
---@param value any
---@param key any
---@return any
function operators.item(value, key)
  key = values.unmarked(key)
  if getmetatable(value) == Dict then
    local item = value.map[number_of(key) and type(key) == "table" and key[1] or key]
    if item ~= nil then return item end
  elseif type(key) == "number" or type(key) == "boolean" then
    local index = number_of(key) --[[@as integer]]
    if values.is_sequence(value) and kind_of(value) ~= "generator" then
      return or_undefined(value[index < 0 and #value + index + 1 or index + 1])
    elseif type(values.unmarked(value)) == "string" then
      local length = values.length(value)
      index = index < 0 and index + length or index
      if index < 0 or index >= length then return undefined end
      return operators.slice(value, index, index + 1, 1)
    end
  end
  if value == undefined then limits.fail("an undefined value has no items") end
  if type(key) ~= "string" then return undefined end
  return operators.attribute(value, key)
end

---`value[start:stop:step]`.
---@param value any
---@param start any
---@param stop any
---@param step any
---@return any
function operators.slice(value, start, stop, step)
  if kind_of(value) == "markup" then
    return values.markup(operators.slice(value[1], start, stop, step))
  end
  step = values.need_integer(step, 1)
  local is_text = type(value) == "string"
  if not (is_text or is_list(value) or kind_of(value) == "view") then
    limits.fail("cannot slice %s", values.named(value))
  end
  if step == 0 then limits.fail("a slice's step cannot be 0") end
  local length, least = values.length(value), step < 0 and -1 or 0
  local function place(index, default)
    index = values.need_integer(index, false)
    if not index then return default end
    return math.max(least, math.min(index < 0 and index + length or index, length + least))
  end
  start, stop = place(start, step < 0 and length - 1 or 0), place(stop, step < 0 and -1 or length)
  if is_text and step == 1 then
    return value:sub(strings.offset(value, start) + 1, strings.offset(value, stop))
  end
  local items, part = values.items(value), {}
  limits.spend(math.max(0, (stop - start) / step))
  for i = start + 1, step < 0 and stop + 2 or stop, step do
    part[#part + 1] = items[i]
  end
  return is_text and strings.join(part, "") or setmetatable(part, getmetatable(value))
end

return operators
