-- A checkpoint on its way to the disk. Each rank writes its part in the background, and the ranks
-- then give the checkpoint its name together.
local files = require "zlua.io.files"
local iteration = require "zlua.iteration"
local native = require "zlua.native"
local parts = require "zlua.checkpoint.parts"
local store = require "zlua.checkpoint.store"

local saving = {}

---@class zlua.Saving
---@field package staged zlua.StagedCheckpoint
---@field package snapshot zlua.Snapshot
---@field package keep integer
---@field package path string?
---@field package failure any
local Saving = {}
Saving.__index = Saving

local pending = nil -- there is one at a time

local function own_path(self, name) return self.staged.path .. "/" .. name end

local function own_part()
  local world = native.process_group()
  return parts.name(world:rank(), world:size())
end

local function guarded(self, fn, ...)
  local ok, failure = pcall(fn, self, ...)
  if ok then return end
  self.failure, pending = failure, nil
  self.snapshot:abandon()
  store.abandon(self.staged)
  error(failure, 0)
end

local function start(self, layout, manifest, waits)
  local rank = native.process_group():rank()
  files.on_every_rank(function()
    if rank == 0 then files.write_text(own_path(self, store.manifest_name), manifest) end
    if layout[1] then
      local text = files.need(native.json_encode { tensors = layout })
      files.write_text(own_path(self, parts.layout_name(rank)), text .. "\n")
    end
    local path = own_path(self, own_part())
    files.need(iteration.run(saving.caller, self.snapshot.start, self.snapshot, path, not waits))
  end)
end

-- Returns the lines of checksums.txt. Their names follow from the ranks, so only numbers travel.
local function seal(self)
  local world, halves, lines = native.process_group(), { -1, -1, -1, -1 }, {}
  files.on_every_rank(function()
    local layout = own_path(self, parts.layout_name(world:rank()))
    local sums = { files.need(self.snapshot:finish()), files.exists(layout) and store.seal(layout) }
    for i, digits in ipairs { sums[1], sums[2] or nil } do
      halves[2 * i - 1], halves[2 * i] = tonumber(digits:sub(1, 8), 16), tonumber(digits:sub(9), 16)
    end
  end)
  local all = native.gather_numbers(world, halves, "list a checkpoint's checksums")
  for rank = 0, world:size() - 1 do
    for i, name in ipairs { parts.name(rank, world:size()), parts.layout_name(rank) } do
      local high, low = all[4 * rank + 2 * i - 1], all[4 * rank + 2 * i]
      if high >= 0 then lines[#lines + 1] = ("%08x%08x  %s\n"):format(high, low, name) end
    end
  end
  return lines
end

local function complete(self, hurries)
  self.path, pending = store.commit(self.staged, seal(self), self.keep, hurries), nil
end

local function is_open(self, caller)
  if getmetatable(self) ~= Saving then error(caller .. " needs its save: use a colon", 3) end
  if self.failure then error(self.failure, 0) end
  return not self.path
end

---Collective. Waits until the checkpoint is on the disk.
---@return string path
function Saving:wait()
  if is_open(self, "wait") then guarded(self, complete, false) end
  return self.path
end

---Collective. Completes the checkpoint if every rank has written its part, and otherwise returns at
---once.
---@return string? path
function Saving:ready()
  if not is_open(self, "ready") then return self.path end
  local own = { self.snapshot:is_done() and 1 or 0 }
  for _, is_done in ipairs(native.gather_numbers(native.process_group(), own, "ask after a save")) do
    if is_done == 0 then return nil end
  end
  guarded(self, complete, true)
  return self.path
end

saving.caller = "z.checkpoint.save"

---Collective. The runtime calls it too, when the job ends.
function saving.finish_pending()
  if pending and not native.is_dry() then pending:wait() end
end

---Collective.
---@param folder string
---@param writer zlua.PartWriter
---@param manifest string
---@param keep integer
---@param waits boolean whether the caller will, at once
---@return zlua.Saving
function saving.start(folder, writer, manifest, keep, waits)
  local self = setmetatable({ snapshot = writer.snapshot, keep = keep }, Saving)
  if native.is_dry() then -- it touches no file, and shows a plan what saving needs
    files.need(iteration.run(saving.caller, self.snapshot.start, self.snapshot, folder, false))
    self.path = folder
    return self
  end
  self.staged = store.stage(folder)
  guarded(self, start, writer.layout, manifest, waits)
  pending = self
  return self
end

return saving
