-- A value as the prompt prints it. No address appears, so that equal values read the same on all ranks.
local members = require "zlua.repl.members"
local tables = require "zlua.base.tables"

local deepest, most_entries = 4, 100

local function has_own_text(value) return rawget(debug.getmetatable(value) or {}, "__tostring") end

local function function_text(fn)
  local info = debug.getinfo(fn, "S")
  if info.what == "C" or info.linedefined < 0 then return "function" end
  return ("function (%s:%d)"):format(info.short_src, info.linedefined)
end

local render

local function table_text(value, depth, open)
  if next(value) == nil then return "{}" end
  if open[value] or depth == deepest then return "{...}" end
  local keys, parts = tables.sorted_keys(value), {}
  open[value] = true
  for i = 1, math.min(#keys, most_entries) do
    local key = keys[i]
    local label = key == i and keys[1] == 1 and ""
      or members.is_name(key) and key .. " = "
      or ("[%s] = "):format(render(key, deepest, open))
    parts[i] = label .. render(rawget(value, key), depth + 1, open)
  end
  open[value] = nil
  if #keys > most_entries then parts[#parts + 1] = ("... %d more"):format(#keys - most_entries) end
  local line = "{ " .. table.concat(parts, ", ") .. " }"
  local is_numbers = parts[1]:find("^[%d-]") and not line:find("[=\n]")
  if is_numbers or #line + 2 * depth < members.width() and not line:find("\n") then return line end
  return "{\n  " .. table.concat(parts, ",\n"):gsub("\n", "\n  ") .. ",\n}"
end

function render(value, depth, open)
  if type(value) == "string" then return (("%q"):format(value):gsub("\\\n", "\\n")) end
  if has_own_text(value) then return tostring(value) end
  if type(value) == "table" then return table_text(value, depth, open) end
  if type(value) == "function" then return function_text(value) end
  if type(value) == "userdata" or type(value) == "thread" then
    return members.type_name(value) or type(value)
  end
  return tostring(value)
end

---@param value any
---@return string
local function show(value) return type(value) == "string" and value or render(value, 0, {}) end

return show
