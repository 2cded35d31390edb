-- A checkpoint on its way to the disk. Each rank writes its part in the background, and the ranks
-- then give the checkpoint its name together.
local check = require "zlua.base.check"
local files = require "zlua.io.files"
local iteration = require "zlua.execution.iteration"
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

local function guarded(self, fn, ...)
  local ok, failure = pcall(fn, self, ...)
  if ok then return end
  self.failure, pending = failure, nil
  self.snapshot:abandon()
  store.abandon(self.staged)
  error(failure, 0)
end

local function start_snapshot(self, ...)
  files.need(iteration.run(saving.caller, self.snapshot.start, self.snapshot, ...))
end

local function start(self, layout, manifest, waits)
  local rank, ranks = native.process_group():rank(), native.process_group():size()
  local folder = self.staged.path .. "/"
  local function written(name, text)
    files.write_text(folder .. name, text)
    return folder .. name
  end
  files.on_every_rank(function()
    local listed = layout[1] and files.need(native.json_encode { tensors = layout }) .. "\n"
    start_snapshot(
      self,
      not waits,
      folder .. parts.name(rank, ranks),
      folder .. parts.receipt_name(rank),
      rank == 0 and written(store.manifest_name, manifest),
      listed and written(parts.layout_name(rank), listed) or false
    )
  end)
end

local function complete(self, hurries)
  files.on_every_rank(function() files.need(self.snapshot:finish()) end)
  self.path, pending = store.commit(self.staged, self.keep, hurries), nil
end

local function is_open(self, caller)
  check.that(getmetatable(self) == Saving, self, caller, "self", "a save")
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
  local purpose = ("save the sharded tensors whose list has the hash %.8s"):format(writer.digest)
  native.gather_numbers(native.process_group(), {}, writer.digest == "" and "save" or purpose)
  if native.is_dry() then -- it touches no file, and shows a plan what saving needs
    start_snapshot(self, false, folder, folder)
    self.path = folder
    return self
  end
  self.staged = store.stage(folder)
  guarded(self, start, writer.layout, manifest, waits)
  pending = self
  return self
end

return saving
