-- Changing some keys of a JSON object and leaving the rest as they were spelt. Lua's values would
-- lose nulls, empty lists, large integers, and the difference between 1 and 1.0.
local files = require "zlua.io.files"
local native = require "zlua.native"
local tables = require "zlua.base.tables"

local config_text = {}

local function end_of_string(text, at)
  repeat
    at = text:find('["\\]', at + 1)
    local is_escape = text:sub(at, at) == "\\"
    at = is_escape and at + 1 or at
  until not is_escape
  return at
end

---@param text string valid JSON
---@return table<string, string> members each key's value, as it is spelt
function config_text.split(text)
  local members, depth, at, key, start = {}, 0, 0, nil, 0
  while true do
    at = text:find('[%[%]{}",:]', at + 1) or 0
    if at == 0 then return members end
    local mark = text:sub(at, at)
    if mark == '"' then
      local first = at
      at = end_of_string(text, at)
      key = key or files.need(native.json_decode("[" .. text:sub(first, at) .. "]"))[1]
    elseif mark == "{" or mark == "[" then
      depth = depth + 1
    elseif depth > 1 then
      depth = (mark == "}" or mark == "]") and depth - 1 or depth
    elseif mark == ":" then
      start = at + 1
    elseif key then
      members[key], key = text:sub(start, at - 1):match("%S.*"):match(".*%S"), nil
    end
  end
end

local function is_object(value) return type(value) == "table" and #value == 0 end

---Gives keys these values. Where both old and new are objects, the old one's other keys stay.
---@param members table<string, string>
---@param values table
function config_text.update(members, values)
  for key, value in pairs(values) do
    local old = members[key] and files.need(native.json_decode("[" .. members[key] .. "]"))[1]
    if is_object(old) and is_object(value) then
      local inner = config_text.split(members[key])
      config_text.update(inner, value)
      if next(inner) then members[key] = config_text.join(inner):gsub("\n", "\n  ") end
    elseif native.json_encode(old) ~= native.json_encode(value) then
      members[key] = files.need(native.json_encode(value, 2)):gsub("\n", "\n  ")
    end
  end
end

---@param members table<string, string>
---@return string text
function config_text.join(members)
  local lines = {}
  for i, key in ipairs(tables.sorted_keys(members)) do
    lines[i] = ("  %s: %s"):format(native.json_encode(key), members[key])
  end
  return "{\n" .. table.concat(lines, ",\n") .. "\n}"
end

return config_text
