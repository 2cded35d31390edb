-- Tokenized data on disk. A file is a body of uint32 words, then a summary in JSON padded to a fixed
-- size, then the summary's digest. The summary has the body's digest, so any damage is found.
local files = require "zlua.io.files"
local native = require "zlua.native"
local process = require "zlua.io.process"
local pruning = require "zlua.data.pruning"

local version = 1 -- raise it when the layout changes, or the tokens that the same input gives
local summary_bytes, digest_bytes, word_bytes = 480, 32, 4

local cache = {}

local function refuse_folder(problem)
  files.refuse("tokens are cached on disk, but %s; set XDG_CACHE_HOME", tostring(problem))
end

local function folder()
  local root, home = process.variable("XDG_CACHE_HOME"), process.variable("HOME")
  if not root and not home then refuse_folder("HOME is not set") end
  local path = (root or home .. "/.cache") .. "/zlua"
  local made, problem = pcall(files.make_folder, path)
  if not made then refuse_folder(problem) end
  return path
end

local function key_of(paths, settings)
  local key = native.digest_text(files.need(native.json_encode { version, settings }))
  for _, path in ipairs(paths) do
    key = native.digest_text(key .. files.need(native.digest_file(path)))
  end
  return key
end

---@class zlua.CacheSummary
---@field version integer
---@field key string
---@field words integer in the body
---@field body string its digest
---@field counts table<string, integer> what the maker returned
---@field opened zlua.Tokens the body as it was verified; this field is not stored

---@param path string
---@return zlua.CacheSummary? summary nil unless the file is whole, and of this version
---@return any problem if it could not be read
function cache.verify(path)
  local size, text, digest
  -- What cannot be read is made again, as what is damaged is.
  local is_read, problem = pcall(files.using, path, "rb", function(file)
    size = file:seek("end", -summary_bytes - digest_bytes)
    text, digest = file:read(summary_bytes), file:read(digest_bytes)
  end)
  if not is_read then return nil, problem end
  local summary = size and text and digest == native.digest_text(text) and native.json_decode(text)
  if not summary or summary.version ~= version or summary.words ~= size / word_bytes then
    return nil
  end
  summary.opened = native.tokens(2 ^ 32)
  local body, failure = summary.opened:add_words(path, summary.words)
  return body and summary.body == body and summary or nil, failure
end

local function writing(path, mode, fn)
  return files.using(path, mode, function(file)
    return fn(function(bytes) file:write(bytes) end)
  end)
end

local function write(path, index_path, key, make)
  local size, counts = 0, nil
  writing(path, "wb", function(to_file)
    local function to_body(bytes)
      size = size + #bytes
      to_file(bytes)
    end
    counts = writing(index_path, "wb", function(to_index) return make(to_body, to_index) end)
    files.using(index_path, "rb", function(index)
      for bytes in function() return index:read(2 ^ 16) end do
        to_body(bytes)
      end
    end)
  end)
  local text = files.need(native.json_encode {
    version = version,
    key = key,
    words = size / word_bytes,
    body = files.need(native.digest_file(path)),
    counts = counts,
  })
  text = text .. (" "):rep(summary_bytes - #text)
  writing(path, "ab", function(to_file) to_file(text .. native.digest_text(text)) end)
end

-- The words keep a shared lock, if the file system has any, under which the entry is not pruned.
local function find(stem, key)
  local hold = native.lock_file(stem .. ".tokens", true, true)
  local summary, problem = cache.verify(stem .. ".tokens")
  if summary and summary.key == key then
    debug.setfenv(summary.opened, { hold })
    return summary
  end
  if hold then hold:release() end
  return nil, problem
end

-- `write_to` is given two temporary names. They are fresh, since without locks each process makes
-- the entry for itself.
local function make_once(stem, key, write_to)
  local lock, problem = files.try_lock(stem .. ".lock", true)
  if not lock then return refuse_folder(problem) end
  local unfinished, index = files.fresh(stem .. ".unfinished"), files.fresh(stem .. ".index")
  local ok, result = pcall(function()
    local made_meanwhile = find(stem, key)
    if made_meanwhile then return made_meanwhile end
    write_to(unfinished, index)
    made_meanwhile = find(stem, key) -- on NFS, replacing it would take it from its readers
    if made_meanwhile then return made_meanwhile end
    -- There is no fsync, since what a crash damages is made again.
    files.need(native.rename(unfinished, stem .. ".tokens"))
    local summary, failure = find(stem, key)
    return summary or files.refuse("%s", failure or stem .. ".tokens was damaged as it was written")
  end)
  os.remove(unfinished)
  os.remove(index)
  lock:release()
  if not ok then error(result, 0) end
  collectgarbage() -- the planner measures the process next
  return result
end

---Makes the words unless they are in the cache. One process makes them, and the others wait for it.
---@param paths string[] the files that they come from
---@param settings table all else that decides them
---@param make fun(write: fun(bytes: string), write_index: fun(bytes: string)): table<string, integer>
---writes the body, whose index goes after the rest, and returns a few counts
---@return zlua.Tokens words
---@return zlua.CacheSummary
function cache.open(paths, settings, make)
  local limit, key, root = pruning.limit(), key_of(paths, settings), folder()
  local stem = ("%s/%s"):format(root, key)
  local function write_to(path, index_path)
    write(path, index_path, key, make)
    if key_of(paths, settings) ~= key then
      files.refuse("%s changed while it was being read", #paths == 1 and paths[1] or "the data")
    end
  end
  local found = find(stem, key)
  local summary = found or make_once(stem, key, write_to) --[[@as zlua.CacheSummary]]
  pruning.note_use(stem)
  if not found then pruning.prune(root, limit) end
  return summary.opened, summary
end

return cache
