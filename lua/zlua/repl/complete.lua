-- What Tab does: globals, fields after a dot, and methods after a colon.
local columns = require "zlua.base.columns"
local members = require "zlua.repl.members"
local wording = require "zlua.base.wording"

local function listing(names)
  local widest = 0
  for _, name in ipairs(names) do
    widest = math.max(widest, #name)
  end
  local height = math.ceil(#names / math.max(1, math.floor(members.width() / (widest + 2))))
  local rows = {}
  for i, name in ipairs(names) do
    local row = (i - 1) % height + 1
    rows[row] = rows[row] or {}
    table.insert(rows[row], name)
  end
  return columns(rows)
end

-- Backwards, since a pattern that is anchored only at its end takes quadratic time.
local function split(before)
  local stem, separator, rest = before:reverse():match("^([%w_]*)([.:]?)(.*)$")
  if separator == "" or rest:sub(1, 1) == "." then return _G, "", stem:reverse() end
  local path = ""
  while true do
    local part = rest:match("^[%w_]+", #path + 1) or rest:match("^%][%w_]+%[", #path + 1)
    if not part then return nil, separator, stem:reverse() end -- the result of a call, say
    path = path .. part
    if rest:find("^%.[^.]", #path + 1) then
      path = path .. "."
    elseif part:sub(1, 1) ~= "]" then
      return members.at(path:reverse()), separator, stem:reverse()
    end
  end
end

---@param before string the line up to the cursor
---@return string answer what to insert, a newline, and the choices if there is nothing to insert
local function complete(before)
  if not before:find("%S") then return "  \n" end -- indentation, typed or pasted
  local owner, separator, stem = split(before)
  local names = {}
  for name, value in pairs(members.of(owner)) do
    local fits = members.is_name(name) and name:sub(1, #stem) == stem
    local is_hidden = fits and stem == "" and name:sub(1, 1) == "_"
    if fits and not is_hidden and (separator ~= ":" or type(value) == "function") then
      names[#names + 1] = name
    end
  end
  if not names[1] then return "\n" end
  table.sort(names)
  local insertion = wording.common_start(names[1], names[#names]):sub(#stem + 1)
  return insertion .. "\n" .. (insertion == "" and names[2] and listing(names) or "")
end

return complete
