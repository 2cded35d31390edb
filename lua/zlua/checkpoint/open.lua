-- Reading a checkpoint into a job of any layout. Each rank reads only its own shares.
local check = require "zlua.base.check"
local files = require "zlua.io.files"
local job = require "zlua.checkpoint.job"
local loaded = require "zlua.io.loaded"
local native = require "zlua.native"
local saved_tensors = require("zlua.checkpoint.parts").list
local saving = require "zlua.checkpoint.saving"
local shard = require "zlua.chunk.shard"
local store = require "zlua.checkpoint.store"
local tables = require "zlua.base.tables"
local values = require "zlua.checkpoint.values"

---@class zlua.Checkpoint
---@field path string
---@field state any what the user saved
---@field package manifest table
---@field package stored table<string, zlua.SavedValues>
local Checkpoint = {}
Checkpoint.__index = Checkpoint

local function changed(self, what, format, ...)
  files.refuse("cannot resume from %s: the %s has changed: %s", self.path, what, format:format(...))
end

local function require_same(self, what, before, now, show)
  for _, key in ipairs(tables.sorted_keys(before, now)) do
    if show(before[key]) ~= show(now[key]) then
      changed(self, what, "%s was %s, and is now %s", key, show(before[key]), show(now[key]))
    end
  end
end

local function show_shape(shape) return shape and "[" .. shape .. "]" or "absent" end

local function show_encoding(encoding)
  return encoding and "quantized to " .. encoding or "not quantized"
end

local function check_model(self, model, parts)
  local saved, shapes = files.need(self.manifest.model, self.path .. " holds no model"), {}
  local settings = job.settings(model)
  for key in pairs(settings) do -- a later release may know more of them
    if saved.settings[key] == nil then settings[key] = nil end
  end
  require_same(self, "model", saved.settings, settings, native.json_encode)
  for _, part in ipairs(parts.tensors) do
    shapes[part.name] = table.concat(part.tensor:shape(), ", ")
  end
  require_same(self, "model", saved.shapes, shapes, show_shape)
  require_same(self, "model", saved.encodings or {}, job.encodings(parts), show_encoding)
  local base = job.fingerprint(model)
  if saved.base and saved.base ~= base then
    if next(saved.frozen) then
      changed(self, "model", "its frozen weights come from other files than they did")
    elseif base and parts.optimizers[1] then -- trained weights alone fit any model of their shape
      changed(self, "model", "the run started from other weights than these")
    end
  end
  for _, part in ipairs(parts.tensors) do
    local half = model.weight_files
      and native.is_sharded(part.tensor)
      and loaded.frozen_as(part.tensor)
    if
      half
      and half ~= "float32"
      and part.tensor:dtype() == "float32"
      and not saved.frozen[part.name]
    then
      local format =
        "%s was trained, and is now frozen as %s, which would round it; freeze it after loading"
      changed(self, "model", format, part.name, half)
    end
    if saved.frozen[part.name] and not loaded.unchanged_as(part.tensor) then
      changed(self, "model", "%s no longer has the values in its file", part.name)
    end
  end
end

-- Calls `fn` with each moment that the optimizer needs from the checkpoint.
local function each_moment(self, optimizer, number, names, fn)
  local steps = self.manifest.optimizers[number].steps
  for i, parameter in ipairs(optimizer.parameters) do
    for _, moment in ipairs(steps[names[parameter]] > 0 and optimizer.updater.moments or {}) do
      if optimizer.updater:keeps(i, moment) then
        fn(job.moment_name(number, moment, names[parameter]), parameter, moment, i)
      end
    end
  end
end

local function check_optimizers(self, parts)
  local saved = self.manifest.optimizers or {}
  if #saved ~= #parts.optimizers then
    files.refuse(
      "%s holds the state of %d optimizers, not %d",
      self.path,
      #saved,
      #parts.optimizers
    )
  end
  for number, optimizer in ipairs(parts.optimizers) do
    local kind, trained = job.kind_of(optimizer), {}
    if kind ~= saved[number].kind then
      changed(self, "optimizer", "it was %s, and is now %s", saved[number].kind, kind)
    end
    for _, parameter in ipairs(optimizer.parameters) do
      trained[parts.names[parameter]] = true
    end
    require_same(
      self,
      "optimizer",
      saved[number].steps,
      trained,
      function(has) return has and "trained" or "not" end
    )
    each_moment(self, optimizer, number, parts.names, function(name, parameter, moment)
      if self.stored[name] then return end
      changed(self, "optimizer", "it kept no %s for %s", moment, parts.names[parameter])
    end)
  end
end

local function find(self, name)
  return files.need(self.stored[name], ("%s has no tensor %s"):format(self.path, name))()
end

-- The stored tensor as a meta one, cut as the target is. Decoded values encode to the codes and
-- scales that they came from.
local function tile_for(self, name, target)
  local whole = find(self, name)
  local encoding = native.encoding(target)
  if not (encoding or target:spec():is_shard()) then return whole end
  local tile = native.parameter(whole)
  if encoding then native.quantize(tile, encoding) end
  native.convert(tile, nil, target:spec())
  return tile
end

local function restore_optimizer(self, optimizer, number, names)
  local saved = self.manifest.optimizers[number]
  optimizer:zero_grad()
  optimizer.lr, optimizer.skips = saved.lr, saved.skips
  for i, parameter in ipairs(optimizer.parameters) do
    optimizer.stepper:steps(i, saved.steps[names[parameter]])
  end
  each_moment(
    self,
    optimizer,
    number,
    names,
    function(name, parameter, moment, i)
      optimizer.updater:restore(i, moment, tile_for(self, name, parameter))
    end
  )
end

---Collective. Gives the parts that are named their saved values, and with a model also sets the
---random state and the loss scale. If one does not match the checkpoint, none is changed.
---@param given zlua.Job
function Checkpoint:restore(given)
  local caller = "z.checkpoint.load"
  check.that(getmetatable(self) == Checkpoint, self, "restore", "self", "a checkpoint")
  given = check.options(given, caller, "model", "optimizer", "data", "state")
  local parts, manifest = job.survey(given, caller), self.manifest
  if given.model then check_model(self, given.model, parts) end
  if given.optimizer then check_optimizers(self, parts) end
  if given.data then
    given.data:restore((files.need(manifest.data, self.path .. " holds no data position")))
  end
  if not given.model or native.is_dry() then return end
  for _, part in ipairs(parts.tensors) do
    if not manifest.model.frozen[part.name] then
      native.restore(part.tensor, tile_for(self, "model." .. part.name, part.tensor))
    end
  end
  for number, optimizer in ipairs(parts.optimizers) do
    restore_optimizer(self, optimizer, number, parts.names)
  end
  native.set_loss_scale(unpack(manifest.loss_scale))
  native.set_random_state(manifest.random[native.process_group():rank() % #manifest.random + 1])
  shard.share_random_state(given.model)
  native.forget_traces()
end

---Collective. The newest intact checkpoint in a folder, or nil if it has none. Rank 0 says on
---standard error which newer ones are damaged.
---@param folder string a folder of checkpoints, or one of them
---@return zlua.Checkpoint?
return function(folder)
  check.path(folder, "z.checkpoint.load", "the folder")
  saving.finish_pending()
  local found = store.find(folder)
  if not found then return nil end
  for _, reason in ipairs(native.process_group():rank() == 0 and found.skipped or {}) do
    native.notify("skipping the damaged " .. reason)
  end
  local manifest = files.read_json(found.path .. "/" .. store.manifest_name, store.manifest_limit)
  if manifest.version ~= store.version and manifest.version ~= 1 then
    local format = "%s has format version %s, and this zlua reads up to %d; use a newer one"
    files.refuse(format, found.path, tostring(manifest.version), store.version)
  end
  local stored = saved_tensors(found.path, found.parts, manifest)
  local self = setmetatable({ path = found.path, manifest = manifest, stored = stored }, Checkpoint)
  self.state = values.decode(manifest.state, function(stand_in)
    local tensor = find(self, stand_in.name)
    native.materialize(tensor)
    return tensor:to(stand_in.dtype)
  end)
  return self
end
