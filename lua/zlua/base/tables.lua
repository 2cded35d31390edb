-- What LuaJIT's table library lacks.
local tables = {}

---@param ... any
---@return { n: integer, [integer]: any }
function tables.pack(...) return { n = select("#", ...), ... } end

local function comes_before(a, b)
  if type(a) ~= type(b) then return type(a) < type(b) end
  if type(a) == "number" or type(a) == "string" then return a < b end
  return tostring(a) < tostring(b)
end

---The keys of all the tables, each once. Booleans, numbers and strings come in that order in every
---process, which `pairs` does not promise.
---@param ... table
---@return any[]
function tables.sorted_keys(...)
  local keys, seen = {}, {}
  for _, map in ipairs { ... } do
    for key in next, map do
      if not seen[key] then
        keys[#keys + 1], seen[key] = key, true
      end
    end
  end
  table.sort(keys, comes_before)
  return keys
end

---A new table with the keys of both, and the second's values where they share one.
---@param first table
---@param second table
---@return table
function tables.merged(first, second)
  local both = {}
  for _, source in ipairs { first, second } do
    for key, value in pairs(source) do
      both[key] = value
    end
  end
  return both
end

return tables
