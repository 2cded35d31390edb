-- Where a model's or an adapter's files are: a folder, or a repository on the Hub. It notes the
-- state of each file that it is asked for, so that a change is noticed.
local files = require "zlua.io.files"
local hub = require "zlua.io.hub"
local native = require "zlua.native"
local tables = require "zlua.base.tables"

local sources = {}

---@class zlua.Source
---@field name string as the user gave it
---@field folder string
---@field repository zlua.Repository?
---@field package stamps table<string, string|false> by file, false for a missing one
local Source = {}
Source.__index = Source

local function stamp_of(self, name)
  return select(3, native.path_kind(self.folder .. "/" .. name)) or false
end

---@param name string
---@return string? path
---@return string? doubt with no path, why the Hub could not be asked
function Source:fetch(name)
  if self.repository then
    local path, doubt = self.repository:fetch(name)
    if not path then return nil, doubt end
  end
  if self.stamps[name] == nil then self.stamps[name] = stamp_of(self, name) end
  return self.stamps[name] and self.folder .. "/" .. name or nil
end

---Downloads nothing.
---@param name string
---@return boolean
function Source:has(name)
  if self.repository then return (self.repository:has(name)) end
  return files.exists(self.folder .. "/" .. name)
end

---@param name string
---@return string path whose reading will say what is wrong
function Source:need(name)
  local path, doubt = self:fetch(name)
  if doubt then files.refuse("%s", doubt) end
  -- The folder of a run is easily given in place of the one inside it.
  for _, inner in ipairs(path and {} or { "model", "adapter" }) do
    if files.exists(("%s/%s/%s"):format(self.folder, inner, name)) then
      files.refuse("%s has no %s; did you mean %s/%s?", self.name, name, self.folder, inner)
    end
  end
  return path or self.folder .. "/" .. name
end

-- Checkpoints store it, so it stays as it is, with its cut.
local function fingerprint(paths)
  local sums = {}
  for i, path in ipairs(paths) do
    sums[i] = files.need(native.checksum(path, 256))
  end
  return table.concat(sums):sub(1, 4096)
end

local function first_difference(stamps, stamp_now)
  for _, name in ipairs(tables.sorted_keys(stamps)) do
    local now = stamp_now(name)
    if now ~= nil and now ~= stamps[name] then return name end
  end
end

-- By name, the last load that read no weights. A job loads its model to look at it, then in each
-- dry run, and then to train it, and all of those must find the same files.
local previous = {}

---Call it once all is opened. Refuses files that changed meanwhile, or while the job was planned.
---@param kind "model"|"adapter" since a folder may hold both
---@param weight_files string[]?
---@param is_meta boolean whether the weights are to be read later
---@return zlua.Edition
function Source:seal(kind, weight_files, is_meta)
  local key, is_dry = kind .. " " .. self.name, native.is_dry()
  local before = previous[key]
  previous[key] = nil
  if before and (before.edition.is_read or not (is_dry or before.is_dry)) then before = nil end
  local edition = { name = self.name, commit = self.repository and self.repository.commit }
  if weight_files then
    edition.fingerprint = before and before.edition.fingerprint or fingerprint(weight_files)
  end
  local changed = first_difference(self.stamps, function(name) return stamp_of(self, name) end)
    or before and first_difference(self.stamps, function(name) return before.stamps[name] end)
  if changed then
    files.refuse("%s/%s changed while the job was starting; start it again", self.folder, changed)
  end
  if is_meta or is_dry then
    previous[key] = { edition = edition, stamps = self.stamps, is_dry = is_dry }
  end
  return edition
end

---For when this process changes a model's files itself.
function sources.forget() previous = {} end

---@param name string
---@return zlua.Source? source nil if the name is neither
function sources.open(name)
  local self = setmetatable({ name = name, stamps = {} }, Source)
  if native.path_kind(name) == "folder" then
    self.folder = name:gsub("(.)/+$", "%1")
    return self
  end
  -- A path into a folder that is here is a mistyped one, and no reason to ask the network.
  if not hub.is_name(name) or files.exists(name:match("^[^/]*")) then return nil end
  self.repository = hub.open(name)
  self.folder = self.repository.folder
  return self
end

return sources
