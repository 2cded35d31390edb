-- Pieces of messages.
local wording = {}

---"1 rank", or "2 ranks".
---@param count integer
---@param noun string
---@return string
function wording.count(count, noun) return ("%d %s%s"):format(count, noun, count == 1 and "" or "s") end

---An error's text, without the file and line that Lua puts before it.
---@param failure any
---@return string
function wording.without_place(failure) return (tostring(failure):gsub("^[^\n]-:%d+: ", "")) end

---Like `tostring`, but numbers that differ read differently.
---@param value any
---@return string
function wording.exact(value)
  return type(value) == "number" and ("%.17g"):format(value) or tostring(value)
end

---Text from a file, with "?" for each control character.
---@param text string
---@return string
function wording.printable(text) return (text:gsub("%c", "?"):gsub("\194[\128-\159]", "?")) end

---A value from a file, cut short, and in quotes if it is a string.
---@param value any
---@return string
function wording.quoted(value)
  if type(value) == "table" then return "a list or an object" end
  if type(value) ~= "string" then return tostring(value) end
  if #value > 40 then value = value:sub(1, 41):gsub("[^\128-\191][\128-\191]*$", "") end
  return '"' .. wording.printable(value) .. '"'
end

---"a, b, c", or the first dozen "and 5 more".
---@param texts string[]
---@param show (fun(text: string): string)? `printable` by default
---@return string
function wording.some(texts, show)
  local shown = {}
  for i = 1, math.min(#texts, 12) do
    shown[i] = (show or wording.printable)(texts[i])
  end
  local rest = #texts - #shown
  return table.concat(shown, ", ") .. (rest > 0 and (" and %d more"):format(rest) or "")
end

---@param a string
---@param b string
---@return string the bytes that both start with
function wording.common_start(a, b)
  local length = 0
  while length < #a and a:byte(length + 1) == b:byte(length + 1) do
    length = length + 1
  end
  return a:sub(1, length)
end

return wording
