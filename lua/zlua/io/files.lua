-- Files and folders for the jobs, and how they refuse bad input.
local check = require "zlua.base.check"
local native = require "zlua.native"

local files = {}

local function message_of(refusal) return refusal.message end

local Refusal = {
  __tostring = message_of,
  __concat = function(a, b) return tostring(a) .. tostring(b) end,
}

---Raises an error about the user's input. The executable shows it with no traceback.
---@param format string
---@param ... any
function files.refuse(format, ...)
  error(setmetatable({ message = check.format("z.trainer.refuse", format, ...) }, Refusal))
end

---@param failure any
---@return boolean
function files.is_refusal(failure) return getmetatable(failure) == Refusal end

---Like `assert`, for calls that return nil and a message.
---@generic T
---@param value T?
---@param ... any
---@return T, any
function files.need(value, ...)
  if value == nil then files.refuse("%s", ...) end
  return value, ...
end

---Makes room in the budget for what a parser is about to take, or refuses its input.
---@param place string that is being read
---@param bytes integer
---@param most integer? what the budget that a refusal offers must have room for, if that is more
function files.make_way(place, bytes, most)
  local fits, problem = native.make_way(bytes, math.max(bytes, most or 0))
  if not fits then files.refuse("%s: %s", place, problem) end
end

local function share_text(text) return native.share_text(text or "", "share a result or a failure") end

---Collective. Raises on every rank the message of the first that has one.
---@param message string?
function files.share_failure(message)
  message = share_text(message)
  if message ~= "" then error(setmetatable({ message = message, is_shared = true }, Refusal)) end
end

---Whether every rank has raised it at the same point, so that they can go on together.
---@param failure any
---@return boolean
function files.is_shared(failure)
  return native.process_group():size() == 1 or files.is_refusal(failure) and failure.is_shared
end

---Collective. Runs `fn(...)` on rank 0, and fails on every rank if it does.
---@param fn fun(...): string?
---@param ... any
---@return string text what it returned
function files.on_first_rank(fn, ...)
  local ok, result = true, nil
  if native.process_group():rank() == 0 then
    ok, result = pcall(fn, ...)
  end
  files.share_failure(not ok and tostring(result) or nil)
  return share_text(type(result) == "string" and result)
end

---Collective. Runs `fn()`, and if it fails on any rank fails on all of them.
---@param fn function
function files.on_every_rank(fn)
  local ok, failure = pcall(fn)
  if not ok and not files.is_refusal(failure) then error(failure, 0) end
  files.share_failure(not ok and tostring(failure) or nil)
end

local no_lock, has_warned = { release = function() end }, false

---As `native.lock_file`, but where the file system has no locks it warns, once, and pretends.
---@param path string
---@param wait boolean
---@return zlua.FileLock? lock
---@return string? message
function files.try_lock(path, wait)
  local lock, message, is_unsupported = native.lock_file(path, wait)
  if not is_unsupported then return lock, message end
  if not has_warned and native.process_group():rank() == 0 then
    native.notify(message .. "; going on without locks, so give each job a folder of its own")
  end
  has_warned = true
  return no_lock
end

---Locks a file, which the system unlocks however the process ends.
---@param path string
---@param busy string the refusal if another process has it
---@param seconds number? how long to keep trying
---@return zlua.FileLock
function files.lock(path, busy, seconds)
  local deadline = native.seconds() + (seconds or 0)
  while true do
    local lock, message = files.try_lock(path, false)
    if lock then return lock end
    if message ~= "busy" or native.seconds() >= deadline then
      files.refuse("%s", message == "busy" and busy or message)
    end
    native.sleep(0.05)
  end
end

local last_suffix = ""

---The path with a dash and 16 hex digits that no other call, here or on another host, will give.
---@param path string
---@return string
function files.fresh(path)
  local rank = native.process_group():rank()
  local moment = ("%s %d %d %a %p"):format(last_suffix, rank, os.time(), native.seconds(), files)
  last_suffix = native.digest_text(moment):sub(1, 16)
  return path .. "-" .. last_suffix
end

---@param path string
---@return boolean
function files.exists(path) return native.path_kind(path) ~= nil end

---Makes a folder, and those above it.
---@param path string
function files.make_folder(path)
  local kind = native.path_kind(path)
  if kind == "folder" then return end
  if kind then files.refuse("%s is a file, and a folder is needed there", path) end
  local parent = path:match("^(.*[^/])/+[^/]+/*$")
  if parent then files.make_folder(parent) end
  local made, message = native.make_folder(path)
  if not made and native.path_kind(path) ~= "folder" then files.refuse("%s", message) end
end

local function collect(path, found, seen)
  local kind, identity = files.need(native.path_kind(path))
  if kind == "file" then
    found[#found + 1] = path
  elseif not seen[identity] then
    seen[identity] = true
    local names = files.need(native.list_folder(path))
    table.sort(names)
    for _, name in ipairs(names) do
      if name:sub(1, 1) ~= "." then collect(path:gsub("/$", "") .. "/" .. name, found, seen) end
    end
  end
  return found
end

---The file itself, or all the files under a folder, but hidden ones, in order of name.
---@param path string
---@return string[]
function files.under(path) return collect(path, {}, {}) end

---One of Lua's files, behind the gates. Its methods refuse with the path and the system's error.
---@class zlua.File
---@field package path string
---@field package action "read"|"write"
---@field package stream file*
local File = {}
File.__index = File

local function attempt(file, method, ...)
  local result, failure = nil, native.gate_failure(file.action)
  if not failure then
    result, failure = file.stream[method](file.stream, ...)
  end
  if failure then files.refuse("cannot %s %s: %s", file.action, file.path, failure) end
  return result
end

---@param amount integer|"*l" bytes, or a line
---@return string? text nil at the end
function File:read(amount) return attempt(self, "read", amount) end

---@param whence "set"|"end"
---@param offset integer?
---@return integer? position nil if there is no such place
function File:seek(whence, offset) return (self.stream:seek(whence, offset or 0)) end

---@param text string
function File:write(text) attempt(self, "write", text) end

function File:flush() attempt(self, "flush") end

---@param path string
---@param mode "rb"|"wb"|"ab"
---@return zlua.File
function files.open(path, mode)
  local action = mode == "rb" and "read" or "write"
  local stream, message = io.open(path, mode)
  if not stream then files.refuse("cannot %s %s", action, message) end
  return setmetatable({ path = path, action = action, stream = stream }, File)
end

---Calls `fn` with the open file, and closes it whatever happens.
---@param path string
---@param mode "rb"|"wb"|"ab"
---@param fn fun(file: zlua.File): ...
---@return any result
function files.using(path, mode, fn)
  local file = files.open(path, mode)
  local ok, result = pcall(fn, file)
  local closed, message = file.stream:close() -- which writes what was buffered
  if not ok then error(result, 0) end
  if not closed then files.refuse("cannot %s %s: %s", file.action, path, message) end
  return result
end

---A whole file, without any byte-order mark.
---@param path string
---@param limit integer in bytes
---@return string
function files.read_text(path, limit)
  return files.using(path, "rb", function(file)
    file:read(0) -- a folder opens, but fails here
    local size = file:seek("end") or 0
    if size > limit then
      files.refuse("%s is past the limit of %s", path, native.size_text(limit))
    end
    files.make_way(path, 3 * size)
    file:seek("set")
    return ((file:read(size) or ""):gsub("^\239\187\191", ""))
  end)
end

---@param path string
---@param limit integer? in bytes, 1 MiB by default
---@return table
function files.read_json(path, limit)
  local text = files.read_text(path, limit or (2 ^ 20))
  files.make_way(path, native.json_cost(text))
  local value, message = native.json_decode(text)
  if not value then files.refuse("%s is not a JSON object: %s", path, message) end
  return value --[[@as table]]
end

---What a user's Lua file returns.
---@param path string
---@param what string that it is, as "policy"
---@param kind type that it must return
---@return any
function files.run_lua(path, what, kind)
  local chunk, problem = loadfile(path, "t")
  if not chunk then files.refuse("cannot load the %s %s: %s", what, path, problem) end
  local ok, result = pcall(chunk --[[@as function]])
  if not ok then
    files.refuse("the %s %s failed as it was loaded: %s", what, path, tostring(result))
  end
  if type(result) ~= kind then
    files.refuse("the %s %s must return a %s, not %s", what, path, kind, type(result))
  end
  return result
end

---Writes what `next_text` returns, until that is nil.
---@param path string
---@param next_text fun(): string?
function files.write_all(path, next_text)
  files.using(path, "wb", function(file)
    for text in next_text do
      file:write(text)
    end
  end)
end

---@param path string
---@param text string
function files.write_text(path, text)
  local texts = { text }
  files.write_all(path, function() return table.remove(texts) end)
end

---@param path string
---@param value table
function files.write_json(path, value)
  files.write_text(path, files.need(native.json_encode(value, 2)) .. "\n")
end

---@param from string
---@param to string
function files.copy(from, to)
  files.using(from, "rb", function(source)
    files.write_all(to, function() return source:read(2 ^ 16) end)
  end)
end

return files
