-- The user's state as JSON. What JSON cannot hold becomes an object with one key that starts with $.
local check = require "zlua.base.check"
local native = require "zlua.native"
local tables = require "zlua.base.tables"

local values = {}

local deepest = 30
local special = { inf = math.huge, ["-inf"] = -math.huge, nan = 0 / 0, ["-0"] = -1 / math.huge }

local function is_text(value) return not value:find("%z") and native.json_encode(value) ~= nil end

-- Whether JSON can hold a table with these keys, as a list or as an object.
local function are_plain(keys, name)
  local is_list, is_object = true, true
  for i, key in ipairs(keys) do
    local kind = type(key)
    if kind ~= "string" and kind ~= "number" and kind ~= "boolean" then
      check.fail("z.checkpoint.save: %s has a %s as a key, which cannot be saved", name, kind)
    end
    is_list = is_list and key == i
    is_object = is_object and kind == "string" and key:sub(1, 1) ~= "$" and is_text(key)
  end
  return is_list or is_object
end

local function encode(value, name, keep_tensor, depth)
  local kind = type(value)
  if kind == "number" then
    local text = value ~= value and "nan" or tostring(value)
    return special[text] and { ["$number"] = text } or value
  elseif kind == "string" and not is_text(value) then
    return { ["$bytes"] = value:gsub(".", function(byte) return ("%02x"):format(byte:byte()) end) }
  elseif kind == "string" or kind == "boolean" then
    return value
  elseif native.role(value) then
    return { ["$tensor"] = keep_tensor(value) }
  elseif kind ~= "table" or getmetatable(value) then
    check.fail(
      "z.checkpoint.save: %s is %s, which cannot be saved",
      name,
      kind == "table" and "an object" or "a " .. kind
    )
  elseif depth > deepest then
    check.fail(
      "z.checkpoint.save: the state contains itself, or is nested more than %d deep",
      deepest
    )
  end
  local keys = tables.sorted_keys(value)
  local is_plain, encoded = are_plain(keys, name), {}
  for i, key in ipairs(keys) do
    local field = encode(value[key], name .. "." .. tostring(key), keep_tensor, depth + 1)
    if is_plain then
      encoded[key] = field
    else
      encoded[i] = { encode(key, name, keep_tensor, depth + 1), field }
    end
  end
  return is_plain and encoded or { ["$pairs"] = encoded }
end

---@param state any plain tables of numbers, strings, booleans and tensors
---@param keep_tensor fun(tensor: zlua.Tensor): any returns what is to stand for it
---@return any
function values.encode(state, keep_tensor) return encode(state, "state", keep_tensor, 1) end

---@param value any
---@param find_tensor fun(stand_in: any): zlua.Tensor
---@return any
function values.decode(value, find_tensor)
  if type(value) ~= "table" then return value end
  if value["$number"] then return special[value["$number"]] end
  if value["$tensor"] then return find_tensor(value["$tensor"]) end
  if value["$bytes"] then
    return (
      value["$bytes"]:gsub("..", function(digits) return string.char(tonumber(digits, 16)) end)
    )
  end
  local decoded = {}
  for key, field in pairs(value["$pairs"] or value) do
    if value["$pairs"] then
      key, field = values.decode(field[1], find_tensor), field[2]
    end
    decoded[key] = values.decode(field, find_tensor)
  end
  return decoded
end

return values
