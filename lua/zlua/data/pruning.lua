-- Keeping the token cache to its size. An entry's maker holds the lock of KEY.lock, whose time says
-- when the entry was last used, and each of its readers shares that of KEY.tokens.
local files = require "zlua.io.files"
local native = require "zlua.native"
local process = require "zlua.io.process"
local wording = require "zlua.base.wording"

local default_limit = "20GiB"
local counted = { tokens = true, unfinished = true, index = true } -- a killed maker leaves the last two

local pruning = {}

---@return integer bytes
function pruning.limit()
  local text = process.variable("ZLUA_CACHE_SIZE") or default_limit
  local ok, result = pcall(native.size, text, "ZLUA_CACHE_SIZE", "its value")
  if not ok then files.refuse("%s", wording.without_place(result)) end
  return result
end

---Does nothing in a cache that is read-only.
---@param stem string an entry's path, without its extension
function pruning.note_use(stem) pcall(files.write_text, stem .. ".lock", "\n") end

-- Least recently used first, and their total size.
local function list_files(folder)
  local list, total = {}, 0
  for _, name in ipairs(native.list_folder(folder) or {}) do
    local key, kind = name:match("^(%x+)%.(%a+)%-?%x*$")
    local path = folder .. "/" .. name
    local bytes, used = nil, nil
    if counted[kind] then
      bytes, used = native.path_usage(path)
    end
    if bytes then
      local lock_path = ("%s/%s.lock"):format(folder, key)
      local has_lock, noted = native.path_usage(lock_path)
      if has_lock and kind == "tokens" and noted > used then used = noted end
      list[#list + 1] = { path = path, lock_path = lock_path, bytes = bytes, used = used }
      total = total + bytes
    end
  end
  table.sort(list, function(a, b) return a.used < b.used end)
  return list, total
end

-- Without locks nobody can tell whether it is in use, so it stays.
local function remove_if_idle(file)
  local making = native.lock_file(file.lock_path, false)
  if not making then return false end
  local reading = native.lock_file(file.path, false)
  local is_removed = reading and os.remove(file.path)
  if reading then reading:release() end
  if not files.exists((file.lock_path:gsub("lock$", "tokens"))) then os.remove(file.lock_path) end
  making:release()
  return is_removed
end

---Removes entries that no job is making or reading, until the rest fit in `limit` bytes.
---@param folder string
---@param limit integer
function pruning.prune(folder, limit)
  local list, total = list_files(folder)
  for _, file in ipairs(list) do
    if total <= limit then return end
    if remove_if_idle(file) then total = total - file.bytes end
  end
end

return pruning
