-- The functions that transformers gives every template.
local limits = require "zlua.jinja.limits"
local printing = require "zlua.jinja.printing"
local values = require "zlua.jinja.values"

local functions = {}

local define = values.definer(functions)

define("range", "start stop step", function(_, start, stop, step)
  if stop == nil then
    start, stop = 0, start
  end
  start, stop, step =
    values.need_integer(start), values.need_integer(stop), values.need_integer(step, 1)
  if step == 0 then limits.fail("a range's step cannot be 0") end
  local items, count = {}, math.max(0, math.ceil((stop - start) / step))
  if count > limits.range then
    limits.fail("a range is past the limit of %d items", limits.range)
  end
  limits.spend(count)
  for i = 1, count do
    items[i] = start + (i - 1) * step
  end
  return values.view(items)
end)

define(
  "raise_exception",
  "message",
  function(_, message) limits.fail("the template says: %s", printing.text(message or "")) end
)

local function dict_of(arguments, named)
  if #arguments > 1 then limits.fail("expected at most one positional argument") end
  local dict = values.dict()
  for _, source in ipairs { arguments[1] or values.undefined, named } do
    for _, item in ipairs(values.items(source)) do
      local pair = values.kind(source) == "dict" and { item, source.map[item] }
        or values.items(item)
      if #pair ~= 2 then limits.fail("a dict is made of pairs") end
      values.put(dict, pair[1], pair[2])
    end
  end
  return dict
end

function functions.dict(_, arguments, named) return dict_of(arguments, named) end

function functions.namespace(_, arguments, named)
  return values.namespace { map = dict_of(arguments, named).map }
end

local function callable(fn)
  return values.callable { call = function(arguments, named) return fn(nil, arguments, named) end }
end

local function thunk(fn)
  limits.spend(8)
  return values.callable { call = fn }
end

define("joiner", "sep", function(_, separator)
  local text = ""
  return thunk(function()
    local last = text
    text = values.need_string(separator, ", ")
    return last
  end)
end)

function functions.cycler(_, items)
  if #items == 0 then limits.fail("a cycler needs items") end
  local at, map = 1, { current = items[1] }
  local function move(to, result)
    at, map.current = to, items[to]
    return result
  end
  map.next = thunk(function() return move(at % #items + 1, map.current) end)
  map.reset = thunk(function() return move(1, values.none) end)
  return values.namespace { map = map }
end

local globals = { names = {} }
for name, fn in pairs(functions) do
  globals.names[name] = callable(fn)
end

-- Python's clock has no zone, and ours no fraction of a second.
local unknown_fields = { ["%z"] = "", ["%Z"] = "", ["%f"] = "000000" }

---@param date integer|string|nil seconds in UTC, or the text for any format; by default, now
---@return table strftime_now
function globals.clock(date)
  return thunk(function(arguments, named)
    local format =
      values.need_string(values.bind("strftime_now", { "format" }, arguments, named)[1])
    if type(date) == "string" then return date end
    limits.spend_text(1024 * #format) -- a field may give its own width
    local spelt =
      os.date((date and "! " or " ") .. format:gsub("%%.", unknown_fields), date --[[@as integer?]])
    return tostring(spelt):sub(2)
  end)
end

return globals
