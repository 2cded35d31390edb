-- This process's environment, and the words that start another.
local process = {}

---The first of these environment variables that is set and not empty.
---@param ... string
---@return string?
function process.variable(...)
  for _, name in ipairs { ... } do
    local value = os.getenv(name)
    if value and value ~= "" then return value end
  end
end

---@return number? columns nil unless the executable has found a terminal
function process.terminal_width() return tonumber(process.variable("ZLUA_TERMINAL") or "") end

---A word, or a list of words, as the shell must see it.
---@param words any
---@return string
function process.quote(words)
  if type(words) ~= "table" then return "'" .. tostring(words):gsub("'", [['\'']]) .. "'" end
  local quoted = {}
  for i, word in ipairs(words) do
    quoted[i] = process.quote(word)
  end
  return table.concat(quoted, " ")
end

return process
