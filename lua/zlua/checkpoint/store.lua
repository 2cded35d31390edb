-- A folder of checkpoints. Each is a folder that takes its name only once all of it is on the disk,
-- and that loses its name before any of it is removed. The names that it has meanwhile are never
-- used again: on NFS, another host may still take an old name for the folder that once had it, and
-- a file that is open somewhere cannot be removed.
local files = require "zlua.io.files"
local native = require "zlua.native"
local parts = require "zlua.checkpoint.parts"

local store = { version = 2, manifest_name = "manifest.json", manifest_limit = 2 ^ 26 }

local sums_name = "checksums.txt" -- as xxhsum writes it; no later version may change this file

local damaged = {} -- the paths that `find` has passed over

local function path_of(folder, number) return ("%s/checkpoint-%06d"):format(folder, number) end

-- Newest first.
local function list_numbers(folder)
  local numbers = {}
  for _, name in ipairs(files.need(native.list_folder(folder))) do
    local number = tonumber(name:match("^checkpoint%-(%d%d%d%d%d%d+)$") or "")
    if number and number < 2 ^ 31 then numbers[#numbers + 1] = number end
  end
  table.sort(numbers, function(a, b) return a > b end)
  return numbers
end

-- What cannot be removed now is tried again at the next save.
local function remove_leftovers(folder, remove)
  for _, name in ipairs(native.list_folder(folder) or {}) do
    local kind, path = name:match("^%.(%a+)%f[%A][%x-]*$"), folder .. "/" .. name
    -- A link goes at the first try, and what it leads to is not ours.
    if (kind == "partial" or kind == "removing") and not os.remove(path) then
      for _, file in ipairs(native.list_folder(path) or {}) do
        remove(path .. "/" .. file)
      end
      remove(path)
    end
  end
end

local function next_number(folder) return (list_numbers(folder)[1] or 0) + 1 end

-- The lines of checksums.txt, with the manifest's last. It fails unless every rank has finished.
local function collect_receipts(staging)
  local texts, ranks = {}, 1
  while #texts < ranks do
    local path = staging .. "/" .. parts.receipt_name(#texts)
    local text = files.read_text(path, 2 ^ 12)
    ranks = files.need(text:match("%-of%-(%d+)%.bin\n$"), path .. " is not complete") + 0
    texts[#texts + 1] = text
  end
  local manifest, rest = table.concat(texts):match("^(.-\n)(.*)")
  return rest .. manifest, ranks
end

local function commit(folder, staging)
  local sums, ranks = collect_receipts(staging)
  files.write_text(staging .. "/" .. sums_name, sums)
  files.need(native.sync_path(staging .. "/" .. sums_name))
  files.need(native.sync_path(staging))
  local path = path_of(folder, next_number(folder))
  files.need(native.rename(staging, path))
  files.need(native.sync_path(folder))
  native.sync_path(folder .. "/..") -- the folder may be new; its parent need not be readable
  for rank = 0, ranks - 1 do
    os.remove(path .. "/" .. parts.receipt_name(rank))
  end
  damaged[path] = nil
  return path
end

local function staging_prefix(folder) return (".partial-%08x"):format(next_number(folder)) end

-- A job that died after its ranks had written a checkpoint in the background left it with no name.
local function adopt_orphan(folder)
  local prefix = staging_prefix(folder)
  for _, name in ipairs(native.list_folder(folder) or {}) do
    local lock = name:sub(1, #prefix) == prefix and files.try_lock(folder .. "/.lock", false)
    if lock then
      local is_adopted = pcall(commit, folder, folder .. "/" .. name)
      lock:release()
      if is_adopted then return end
    end
  end
end

-- One that is known to be damaged does not count among those kept.
local function prune(folder, keep, remove)
  local kept = 0
  for _, number in ipairs(list_numbers(folder)) do
    local path = path_of(folder, number)
    if kept >= keep then
      local renamed, problem = native.rename(path, files.fresh(folder .. "/.removing"))
      if not renamed then native.notify(("%s stays for now: %s"):format(path, problem)) end
    elseif not damaged[path] then
      kept = kept + 1
    end
  end
  remove_leftovers(folder, remove)
end

---A checkpoint that has no name yet. Rank 0 has the lock.
---@alias zlua.StagedCheckpoint { folder: string, path: string, lock: zlua.FileLock? }

---@param staged zlua.StagedCheckpoint
function store.abandon(staged)
  if not staged.lock then return end
  remove_leftovers(staged.folder, os.remove)
  staged.lock:release()
  staged.lock = nil
end

local function make_staging(staged)
  local folder = staged.folder
  staged.path = folder
    .. files.on_first_rank(function()
      files.make_folder(folder)
      staged.lock =
        files.lock(folder .. "/.lock", "another job is saving a checkpoint in " .. folder)
      remove_leftovers(folder, os.remove)
      local name = files.fresh("/" .. staging_prefix(folder))
      files.need(native.make_folder(folder .. name))
      return name
    end)
  files.on_every_rank(function()
    if files.exists(staged.path) then return end
    local format = "rank %d cannot see %s; checkpoints need a folder that all hosts share"
    files.refuse(format, native.process_group():rank(), folder)
  end)
end

---Collective. Makes a hidden folder for the ranks to write in.
---@param folder string
---@return zlua.StagedCheckpoint
function store.stage(folder)
  local staged = { folder = folder }
  local ok, failure = pcall(make_staging, staged)
  if ok then return staged end
  store.abandon(staged)
  error(failure, 0)
end

---Collective. Makes it the newest checkpoint, and then removes the oldest.
---@param staged zlua.StagedCheckpoint
---@param keep integer how many checkpoints to leave
---@param hurries boolean whether their files are left to be removed in the background
---@return string path
function store.commit(staged, keep, hurries)
  local path = files.on_first_rank(commit, staged.folder, staged.path)
  files.on_first_rank(prune, staged.folder, keep, hurries and native.remove_later or os.remove)
  if staged.lock then staged.lock:release() end
  return path
end

-- The ranks share out the files. Returns the names of them all.
local function verify(path)
  local world, names = native.process_group(), {}
  local text = files.read_text(path .. "/" .. sums_name, store.manifest_limit)
  local rest = text:gsub("(%x+)  ([%w.-]+)\n", function(digits, name)
    names[#names + 1] = name
    local is_own = (#names - 1) % world:size() == world:rank()
    if is_own and files.need(native.checksum(path .. "/" .. name)) ~= digits then
      files.refuse("%s does not match its checksum", name)
    end
    return ""
  end)
  if rest ~= "" or table.remove(names) ~= store.manifest_name then
    files.refuse("%s is damaged", sums_name)
  end
  return names
end

---@class zlua.StoredCheckpoint
---@field path string
---@field parts string[] the names of its files, apart from the manifest
---@field skipped string[] why each newer one was passed over

---Collective. The newest intact checkpoint, or nil if there is none at all.
---@param folder string a folder of checkpoints, or one of them
---@return zlua.StoredCheckpoint?
function store.find(folder)
  local listed = files.on_first_rank(function()
    local is_one = folder:find("checkpoint%-%d%d%d%d%d%d+/*$")
      or files.exists(folder .. "/" .. sums_name)
    if is_one then return "itself" end
    if files.exists(folder) then adopt_orphan(folder) end
    local numbers = files.exists(folder) and list_numbers(folder) or {}
    return table.concat(numbers, " ", 1, math.min(#numbers, 300))
  end)
  local skipped = {}
  for number in listed:gmatch("%S+") do
    local path, names = number == "itself" and folder or path_of(folder, tonumber(number)), nil
    local ok, problem = pcall(files.on_every_rank, function() names = verify(path) end)
    if ok then return { path = path, parts = names, skipped = skipped } end
    if not files.is_refusal(problem) then error(problem, 0) end
    damaged[path] = true
    skipped[#skipped + 1] = ("%s: %s"):format(path, problem)
  end
  if skipped[1] then
    files.refuse("no checkpoint in %s is intact: %s", folder, table.concat(skipped, "; "))
  end
end

return store
