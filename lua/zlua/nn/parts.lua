-- Finding what a module holds: its parameters, its buffers and the modules inside it.
local check = require "zlua.base.check"
local native = require "zlua.native"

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

-- Of the fields that may hold parts. The order of `pairs` differs between processes.
local function sorted_keys(value)
  local keys = {}
  for key, field in next, value do
    if type(field) == "table" or type(field) == "userdata" then keys[#keys + 1] = key end
  end
  table.sort(keys, comes_before)
  return keys
end

-- Depth first.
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
  for _, key in ipairs(sorted_keys(value)) do
    local path = (name == "" and "" or name .. ".") .. tostring(key)
    walk(value[key], path, visit, seen, unordered or not key_order[type(key)] and type(key))
  end
end

---@param module zlua.Module
---@param role "module"|"parameter"|"buffer"
---@return any[] values
---@return string[] names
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

local function find_own(module, role)
  local values = {}
  walk(module, "", function(found, _, value)
    if found == role and value ~= module then values[#values + 1] = value end
    return value == module
  end, {})
  return values
end

---The parameters in a module's fields and plain tables, without those of the modules inside it.
---@param module zlua.Module
---@return zlua.Tensor[]
local function own_parameters(module) return find_own(module, "parameter") end

---Likewise, its modules.
---@param module zlua.Module
---@return zlua.Module[]
local function children(module) return find_own(module, "module") end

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

---A weight counts each time that it is held, and a table inside itself not at all.
---@param value table a module
---@param sizes table<table, integer> remembers the answers
---@return integer
local function count_weights(value, sizes)
  if sizes[value] then return sizes[value] end
  sizes[value] = 0
  local count = 0
  for _, key in ipairs(sorted_keys(value)) do
    local field = value[key]
    if native.role(field) == "parameter" then
      count = count + field:numel()
    elseif type(field) == "table" and (not getmetatable(field) or is_module(field)) then
      count = count + count_weights(field, sizes)
    end
  end
  sizes[value] = count
  return count
end

return {
  children = children,
  classes = classes,
  count_weights = count_weights,
  find = find,
  has_parameter = has_parameter,
  is_module = is_module,
  own_parameters = own_parameters,
}
