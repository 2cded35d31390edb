-- A run's output folder, which it has to itself, and the metrics.jsonl in it.
local check = require "zlua.base.check"
local files = require "zlua.io.files"
local native = require "zlua.native"

local output = {}

local usual_keys = { "step", "loss", "grad_norm", "lr", "seconds", "tokens_per_second", "val_loss" }

---The usual metrics' names, and then a job's own.
---@param own string[]
---@param caller string
---@return string[]
function output.keys(own, caller)
  local keys = { unpack(usual_keys) }
  check.that(
    type(own) == "table" and #own <= 32,
    own,
    caller,
    "metrics",
    "a list of up to 32 names"
  )
  for _, name in ipairs(own) do
    local is_name = type(name) == "string" and name:find("^%a[%w_]*$")
    check.that(is_name, name, caller, "each metric", "a name of letters, digits and underscores")
    for _, taken in ipairs { "tokens", "skipped", unpack(keys) } do
      if name == taken then check.fail("%s: there is already a metric called %s", caller, name) end
    end
    keys[#keys + 1] = name
  end
  return keys
end

local dying_seconds = 3 -- that a killed run's last process may need to let go of the folder

---@class zlua.Output
---@field folder string
---@field path string of metrics.jsonl
---@field keys string[] of the metrics
---@field kept integer the last step that it had when it was claimed, or 0
---@field package lock zlua.FileLock
---@field package file zlua.File
local Output = {}
Output.__index = Output

---@param metrics zlua.Metrics
function Output:record(metrics)
  local fields = {}
  for _, key in ipairs(self.keys) do
    if metrics[key] then
      fields[#fields + 1] = ('"%s": %s'):format(key, native.json_encode(metrics[key]))
    end
  end
  self.file:write("{" .. table.concat(fields, ", ") .. "}\n")
  self.file:flush()
end

function Output:sync()
  files.need(native.sync_path(self.path))
  files.need(native.sync_path(self.folder))
end

-- A killed run may have gone past its checkpoint, and ended inside a line. Returns the last step kept.
local function keep_steps(path, last)
  local kept, last_kept = path .. ".partial", 0
  files.using(path, "rb", function(file)
    files.write_all(kept, function()
      local line = file:read("*l")
      local step = line and tonumber(line:match('^{"step": (%d+),.*}\r?$') or "")
      if not step or step > last then return nil end
      last_kept = step
      return line .. "\n"
    end)
  end)
  files.need(native.sync_path(kept))
  files.need(native.rename(kept, path))
  return last_kept
end

-- They would pass for this run's.
local function remove_pictures(folder)
  local events = folder .. "/tensorboard"
  for _, name in ipairs(native.list_folder(events) or {}) do
    if name:find("^events%.out%.tfevents%.%d+%.zlua$") then os.remove(events .. "/" .. name) end
  end
  os.remove(folder .. "/trace.json")
  os.remove(folder .. "/report.html")
end

local function refuse_earlier(folder, resumed)
  -- A run that can be resumed saves before it exports, so results with no checkpoint are another's.
  local names = not resumed and { "metrics.jsonl", "model", "adapter", "checkpoints" }
    or resumed == 0 and { "model", "adapter" }
  for _, name in ipairs(names or {}) do
    if files.exists(folder .. "/" .. name) then
      local advice = resumed and ", which left no checkpoint; choose another folder"
        or "; choose another folder, or resume that run"
      files.refuse("%s already has %s from an earlier run%s", folder, name, advice)
    end
  end
end

local function lock_folder(folder, seconds)
  files.make_folder(folder)
  local busy = ("another run is using %s; choose another folder"):format(folder)
  return files.lock(folder .. "/.lock", busy, seconds)
end

local reserved = {} -- locks that wait for their claim

---Collective. Keeps other runs out of a folder, so that a checkpoint read from it stays the newest.
---@param folder string
function output.lock(folder)
  check.that(
    type(folder) == "string" and folder ~= "",
    folder,
    "z.trainer.lock",
    "the folder",
    "a path"
  )
  files.on_first_rank(
    function() reserved[folder] = reserved[folder] or lock_folder(folder, dying_seconds) end
  )
end

---@param folder string
---@param resumed integer? the steps already done, if the folder may be an earlier run's
---@param keys string[]? the usual ones by default
---@return zlua.Output
function output.claim(folder, resumed, keys)
  local lock = reserved[folder] or lock_folder(folder)
  reserved[folder], keys = nil, keys or usual_keys
  refuse_earlier(folder, resumed)
  local path = folder .. "/metrics.jsonl"
  if (resumed or 0) == 0 then remove_pictures(folder) end
  local kept = files.exists(path) and keep_steps(path, resumed) or 0
  local file = files.open(path, "ab")
  return setmetatable(
    { folder = folder, path = path, keys = keys, kept = kept, lock = lock, file = file },
    Output
  )
end

return output
