-- Python's values. A string, a boolean and an integer are Lua's own. Anything else is a table whose
-- metatable names its kind, and nothing is ever nil.
local json = require "zlua.io.json"
local limits = require "zlua.jinja.limits"
local strings = require "zlua.jinja.strings"

local values = {}

local fail, spend = limits.fail, limits.spend

local function new_kind(name, is_sequence)
  local kind = { name = name, is_sequence = is_sequence }
  return kind, function(fields) return setmetatable(fields, kind) end
end

local List, Dict, Float, Markup, Generator, _
List, values.list = new_kind("list", true)
_, values.tuple = new_kind("tuple", true)
_, values.view = new_kind("view", true) -- of a range or a dict
Generator, values.generator = new_kind("generator", true) -- what `map` and `select` give
_, values.namespace = new_kind("namespace") -- `map` has its attributes
_, values.loop = new_kind("loop")
_, values.callable = new_kind("function") -- `call(arguments, named)`
Dict, Float, Markup = new_kind("dict"), new_kind("float"), new_kind("markup")

local undefined, none = select(2, new_kind("undefined")) {}, select(2, new_kind("none")) {}
values.undefined, values.none, values.List, values.Dict = undefined, none, List, Dict

---@param number number
---@return table
function values.float(number) return setmetatable({ number }, Float) end

---What `safe` gives. Any string that is added to it is escaped.
---@param text string
---@return table
function values.markup(text) return setmetatable({ text }, Markup) end

---@param number number
---@return integer
function values.integer(number)
  if math.abs(number) >= 2 ^ 53 or number ~= number then
    fail("an integer is past the limit of 2^53")
  end
  return number + 0 -- never -0
end

---@return table dict with its `keys` in order, and a `map`
function values.dict() return setmetatable({ keys = {}, map = {} }, Dict) end

local plain_kinds = { string = "string", number = "integer", boolean = "boolean" }

---@param value any
---@return string
local function kind_of(value) return plain_kinds[type(value)] or getmetatable(value).name end
values.kind = kind_of

---@param value any
---@return boolean?
local function is_sequence(value) return type(value) == "table" and getmetatable(value).is_sequence end
values.is_sequence = is_sequence

---@param value any
---@return number? nil unless it is an integer, a float or a boolean
local function number_of(value)
  if type(value) == "number" then return value end
  if type(value) == "boolean" then return value and 1 or 0 end
  return getmetatable(value) == Float and value[1] or nil
end
values.number = number_of

---@param value any
---@return any value without its mark of safety
local function unmarked(value) return getmetatable(value) == Markup and value[1] or value end
values.unmarked = unmarked

---@param value any
---@param text string made from it
---@return any text which is safe if the value was
function values.marked_like(value, text)
  return getmetatable(value) == Markup and values.markup(text) or text
end

---@param value any
---@return any key for a Lua table
function values.key(value)
  if type(value) ~= "table" or value == none or value == undefined then return value end
  local key = number_of(value) or unmarked(value)
  if type(key) == "table" or key ~= key then fail("a %s cannot be a key", kind_of(value)) end
  return key
end

---@param dict table
---@param key any
---@param value any
function values.put(dict, key, value)
  local slot = values.key(key)
  spend(4)
  if dict.map[slot] == nil then dict.keys[#dict.keys + 1] = slot end
  dict.map[slot] = value
end

---@param value any
---@return boolean
function values.is_true(value)
  if value == true or value == false then return value end
  if type(value) ~= "table" then return value ~= "" and value ~= 0 end
  local kind = getmetatable(value)
  if kind.is_sequence then return value[1] ~= nil or kind == Generator end
  if kind == Dict then return value.keys[1] ~= nil end
  if kind == Float or kind == Markup then return value[1] ~= 0 and value[1] ~= "" end
  return value ~= undefined and value ~= none
end

---What a loop over a value goes through. The list must not be changed.
---@param value any
---@return any[]
function values.items(value)
  if getmetatable(value) == Generator then
    -- Python would give what the first use had left, which is seldom what was meant.
    if value.is_used then
      fail("the result of a filter such as map or select is used twice; add | list")
    end
    value.is_used = true
  end
  if is_sequence(value) then return value end
  if getmetatable(value) == Dict then return value.keys end
  if value == undefined then return {} end
  if type(unmarked(value)) ~= "string" then fail("cannot iterate over %s", values.named(value)) end
  return strings.characters(unmarked(value))
end

---@param value any
---@return integer
function values.length(value)
  local kind = kind_of(unmarked(value))
  if kind == "string" then return strings.length(unmarked(value)) end
  if kind == "loop" then return value.count(math.huge) end
  local is_sized = kind == "dict" or kind == "undefined" or is_sequence(value)
  if not is_sized or kind == "generator" then fail("%s has no length", values.named(value)) end
  return #values.items(value)
end

---A value's kind, for a message.
---@param value any
---@return string
function values.named(value)
  local kind = kind_of(value)
  return (value == none and "" or kind:find("^[iu]") and "an " or "a ")
    .. kind
    .. (value == undefined and " value" or "")
end

---@param a any
---@param b any
---@param depth integer?
---@return boolean
local function equal(a, b, depth)
  if type(a) == "string" and type(b) == "string" then return a == b end
  local x = number_of(a)
  if x then return x == number_of(b) end
  if unmarked(a) == unmarked(b) then return true end
  local kind = getmetatable(a)
  if type(a) ~= "table" or kind ~= getmetatable(b) or not (kind.is_sequence or kind == Dict) then
    return false
  end
  if kind == Generator then return false end
  local items = values.items(a)
  if #items ~= #values.items(b) then return false end
  depth = limits.deeper(depth or 0)
  spend(2 * #items)
  for i = 1, #items do
    local mine, theirs = a[i], b[i]
    if kind == Dict then
      mine, theirs = a.map[items[i]], b.map[items[i]]
    end
    if theirs == nil or not equal(mine, theirs, depth) then return false end
  end
  return true
end
values.equal = equal

---@param a any
---@param b any
---@param depth integer?
---@return boolean
local function less(a, b, depth)
  a, b = unmarked(a), unmarked(b)
  local x, y = number_of(a), number_of(b)
  if x and y then return x < y end
  if type(a) == "string" and type(b) == "string" then
    limits.spend_text(math.min(#a, #b))
    return a < b
  end
  if not is_sequence(a) or getmetatable(a) ~= getmetatable(b) then
    fail("cannot order %s and %s", values.named(a), values.named(b))
  end
  for i = 1, math.min(#a, #b) do
    spend(2)
    if not equal(a[i], b[i], depth) then return less(a[i], b[i], limits.deeper(depth or 0)) end
  end
  return #a < #b
end
values.less = less

---@param container any
---@param item any
---@return boolean
function values.contains(container, item)
  container, item = unmarked(container), unmarked(item)
  if type(container) == "string" then
    if type(item) ~= "string" then fail("cannot look for %s in a string", values.named(item)) end
    strings.spend_search(container, item)
    return container:find(item, 1, true) ~= nil
  end
  if getmetatable(container) == Dict then return container.map[values.key(item)] ~= nil end
  local items = values.items(container)
  for i = 1, #items do
    spend(2)
    if equal(items[i], item) then return true end
  end
  return false
end

---A stable sort into a new list.
---@param items any[]
---@param key_of fun(item: any): any
---@param is_reversed boolean?
---@return table list
function values.sorted(items, key_of, is_reversed)
  local order, keys = {}, {}
  spend(4 * #items)
  limits.spend_time(8 * #items * math.log(#items + 1, 2))
  for i = 1, #items do
    order[i], keys[i] = i, key_of(items[i])
    local number = number_of(keys[i])
    if number ~= number then fail("cannot order a NaN") end
  end
  table.sort(order, function(i, j)
    if less(keys[i], keys[j]) then return not is_reversed end
    if less(keys[j], keys[i]) then return is_reversed or false end
    return i < j
  end)
  for i, at in ipairs(order) do
    order[i] = items[at]
  end
  return values.list(order)
end

local function import(container, key, depth)
  local value = container[key]
  if type(value) == "string" or type(value) == "boolean" then return value end
  if value == json.null or value == nil then return none end
  if type(value) == "number" then
    local is_float = value % 1 ~= 0 or json.is_float(container, key)
    return is_float and values.float(value) or value + 0
  end
  if type(value) ~= "table" then fail("a template cannot be given a %s", type(value)) end
  depth = limits.deeper(depth)
  -- An empty Lua table is more often meant as a list than as an object.
  if json.is_list(value) or not getmetatable(value) and next(value) == nil then
    local list = {}
    spend(4 + #value)
    for i = 1, #value do
      list[i] = import(value, i, depth)
    end
    return setmetatable(list, List)
  end
  local keys, map = json.keys(value), {}
  for i = 1, #keys do
    map[keys[i]] = import(value, keys[i], depth)
  end
  spend(16 + 4 * #keys)
  return setmetatable({ keys = keys, map = map }, Dict)
end

---A copy of a value as `z.json` has them.
---@param value any
---@return any
function values.import(value) return import({ value }, 1, 0) end

---Puts a call's arguments in the order of a function's parameters.
---@param name string
---@param parameters string[]
---@param arguments any[]
---@param named table? a dict
---@return any[] bound with nil for those that were not given
function values.bind(name, parameters, arguments, named)
  if #arguments > #parameters then
    fail("%s takes at most %d arguments, not %d", name, #parameters, #arguments)
  end
  if not named then return arguments end
  local bound, used = { unpack(arguments) }, 0
  for i = #arguments + 1, #parameters do
    bound[i] = named.map[parameters[i]]
    used = used + (bound[i] ~= nil and 1 or 0)
  end
  if used < #named.keys then
    fail(
      "%s has a repeated or unknown argument; it takes (%s)",
      name,
      table.concat(parameters, ", ")
    )
  end
  return bound
end

local function need(what, is_right, convert)
  return function(value, default)
    if (value == nil or value == none) and default ~= nil then return default or nil end
    if value == nil then fail("an argument is missing") end
    if not is_right(value) then fail("expected %s, and found %s", what, values.named(value)) end
    return convert(value)
  end
end

-- These check an argument. With a default, which may be false for nil, it may be absent or none.
values.need_string = need(
  "a string",
  function(value) return type(unmarked(value)) == "string" end,
  unmarked
)
values.need_number = need("a number", number_of, number_of)
values.need_integer = need(
  "an integer",
  function(value) return type(value) == "number" or type(value) == "boolean" end,
  number_of
)

---Makes `define(name, parameters, fn)`, which adds to a table a function of a subject, a list of
---arguments and a dict of named ones. `fn` gets the subject and then each of the parameters.
---@param functions table<string, function>
---@return fun(names: string, parameters: string, fn: function)
function values.definer(functions)
  return function(names, spelt, fn)
    local parameters = strings.split(spelt, nil, -1)
    for name in names:gmatch("%S+") do
      functions[name] = function(subject, arguments, named)
        return fn(subject, unpack(values.bind(name, parameters, arguments, named), 1, #parameters))
      end
    end
  end
end

return values
