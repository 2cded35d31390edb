-- What a template may spend, and how it fails. Work is paid for before it is done, so that no one
-- filter or operator can go far past a limit. A template calls no user's code, so one runs at a time.
local files = require "zlua.io.files"

local limits = {
  source = 2 ^ 20, -- bytes of a template
  nesting = 64, -- of its tags and brackets
  height = 1000, -- of an expression's tree, which a chain of operators raises
  depth = 100, -- of calls, and of values inside values
  text = 2 ^ 24, -- bytes of any string, and of the output
  items = 2 ^ 20, -- of any list
  chat_steps = 2 ^ 28, -- of all the runs for one chat
  range = 100000, -- as in Jinja's sandbox
  line = 0, -- that is being parsed or run
}

local most_steps, most_kib, instalment, bytes_per_step = 2 ^ 26, 2 ^ 18, 2 ^ 14, 16
local collection_steps = 2 ^ 21
local spent, left, first_kib = 0, 0, 0

local Failure = {}

---@param format string
---@param ... any
function limits.fail(format, ...) error(setmetatable({ message = format:format(...) }, Failure)) end

local function is_too_large() return collectgarbage("count") - first_kib > most_kib end

local function renew()
  local wanted = instalment - left
  spent, left = spent + wanted, instalment
  if spent > most_steps then limits.fail("it is past the limit of %d steps", most_steps) end
  if is_too_large() then
    spent = spent + collection_steps -- or one that stays just under the limit would collect without end
    collectgarbage()
    if is_too_large() then
      limits.fail("it is past the limit of %d MiB of values", most_kib / 1024)
    end
  end
  files.make_way("the template", 2 * bytes_per_step * math.ceil(wanted)) -- a string is built, then copied
end

---@param steps number
function limits.spend(steps)
  left = left - steps
  if left < 0 then renew() end
end

---@return number steps of the last run
function limits.spent() return spent + instalment - left end

---Pays for work that takes no memory.
---@param steps number
function limits.spend_time(steps)
  spent = spent + steps
  if spent > most_steps then renew() end
end

---Pays for making or reading a string.
---@param bytes number
function limits.spend_text(bytes)
  if bytes > limits.text then
    limits.fail("a text is past the limit of %d MiB", limits.text / 2 ^ 20)
  end
  left = left - bytes / bytes_per_step
  if left < 0 then renew() end
end

---Pays for making a list.
---@param count number
function limits.spend_items(count)
  if count > limits.items then limits.fail("a list is past the limit of %d items", limits.items) end
  limits.spend(count)
end

---@param depth integer
---@return integer deeper
function limits.deeper(depth)
  if depth >= limits.depth then
    limits.fail("calls or values are nested past the limit of %d", limits.depth)
  end
  return depth + 1
end

---Calls `fn` with a fresh allowance. A failure gives nil and its reason, which is safe to print.
---@param fn function
---@param ... any
---@return any result
---@return string? problem
function limits.run(fn, ...)
  spent, left, first_kib, limits.line = 0, instalment, collectgarbage("count"), 0
  local ok, result = pcall(fn, ...)
  if ok then return result end
  local message = getmetatable(result) == Failure and result.message
    or type(result) == "string"
      and result:find("stack overflow")
      and "its calls are nested too deeply"
  if not message then error(result, 0) end
  if #message > 300 then
    message = message:sub(1, 300):gsub("[\192-\255][\128-\191]*$", "") .. "..."
  end
  message = message:gsub("%c", " "):gsub("\194[\128-\159]", " ")
  return nil, limits.line > 0 and ("line %d: %s"):format(limits.line, message) or message
end

return limits
