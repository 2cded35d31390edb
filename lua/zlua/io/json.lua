-- JSON's values. An object or a list is an ordinary table, whose metatable says which it is and
-- remembers the order of its keys. null is `json.null`, so lists have no holes.
local files = require "zlua.io.files"
local native = require "zlua.native"

local json = {
  null = native.json_null(),
  object = native.json_object,
  list = native.json_list,
  keys = native.json_keys,
  is_list = native.json_is_list,
  is_float = native.json_is_float,
}

---The value of a JSON text. Objects remember the order of their keys, null is `z.json.null`, and
---Python's NaN, Infinity and -Infinity are numbers.
---@param text string
---@return any
function json.decode(text)
  if type(text) ~= "string" then
    error("z.json.decode: the text must be a string, not " .. type(text), 2)
  end
  files.make_way("z.json.decode", native.json_cost(text))
  local value, problem = native.json_decode(text, true)
  if value == nil then error("z.json.decode: " .. problem, 2) end
  return value
end

---A value as one line of JSON. A decoded object keeps its keys' order, and other keys are sorted.
---@param value any
---@return string
function json.encode(value)
  local text, problem = native.json_encode(value, 0, true)
  return text or error("z.json.encode: " .. problem, 2)
end

return json
