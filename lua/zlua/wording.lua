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

return wording
