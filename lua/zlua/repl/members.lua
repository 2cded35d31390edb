-- Looking into values without running any of their code, which might be a collective.
local native = require "zlua.native"
local process = require "zlua.io.process"

local members = {}

local deepest_class = 100 -- a chain of __index may be a ring

---The name of a userdata's type in zlua.native.
---@param value any
---@return string?
function members.type_name(value)
  for name, metatable in pairs(native.metatables) do
    if debug.getmetatable(value) == metatable then return name end
  end
end

---The fields and methods that a value has or inherits.
---@param value any
---@return table<any, any>
function members.of(value)
  local found = {}
  for _ = 1, deepest_class do
    for key, member in next, type(value) == "table" and value or {} do
      if found[key] == nil then found[key] = member end
    end
    local parent = native[members.type_name(value)]
      or rawget(debug.getmetatable(value) or {}, "__index")
    if type(parent) ~= "table" then break end
    value = parent
  end
  return found
end

---The value at a path from the globals, such as `model.blocks[2]:forward`.
---@param path string
---@return any
function members.at(path)
  local value = _G
  for bracket, key in path:gmatch("(%[?)([%w_]+)") do
    value =
      members.of(value)[bracket == "" and key or tonumber(key) or members.of(_G)[key] or false]
  end
  return value
end

---Whether a key can follow a dot.
---@param key any
---@return boolean
function members.is_name(key) return type(key) == "string" and key:find("^[%a_][%w_]*$") ~= nil end

---The terminal's, in columns.
---@return integer
function members.width() return process.terminal_width() or 80 end

return members
