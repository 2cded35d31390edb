-- Writing a checkpoint. No tensor moves between the ranks.
local check = require "zlua.base.check"
local files = require "zlua.io.files"
local iteration = require "zlua.execution.iteration"
local job = require "zlua.checkpoint.job"
local loaded = require "zlua.io.loaded"
local native = require "zlua.native"
local saving = require "zlua.checkpoint.saving"
local store = require "zlua.checkpoint.store"
local new_writer = require("zlua.checkpoint.parts").writer
local values = require "zlua.checkpoint.values"

local caller = saving.caller

local function describe_model(model, parts, writer)
  local described = { settings = job.settings(model), shapes = {}, frozen = {} }
  for _, part in ipairs(parts.tensors) do
    local tensor = part.tensor
    described.shapes[part.name] = table.concat(tensor:shape(), ", ")
    if model.weight_files and loaded.frozen_as(tensor) then
      described.frozen[part.name] = true
    else
      writer:add("model." .. part.name, tensor)
    end
  end
  local encodings = job.encodings(parts)
  described.encodings = next(encodings) and encodings or nil
  described.base = job.fingerprint(model)
  return described
end

local function describe_optimizer(optimizer, number, names, writer)
  local steps = {}
  for i, parameter in ipairs(optimizer.parameters) do
    steps[names[parameter]] = optimizer.stepper:steps(i)
  end
  for _, moment in ipairs(optimizer.updater.moments) do
    for i, parameter in ipairs(optimizer.parameters) do
      if steps[names[parameter]] > 0 and optimizer.updater:keeps(i, moment) then
        local name = job.moment_name(number, moment, names[parameter])
        writer:add(name, parameter, optimizer.updater:moment(i, moment))
      end
    end
  end
  return { kind = job.kind_of(optimizer), steps = steps, lr = optimizer.lr, skips = optimizer.skips }
end

-- One list for all the ranks, unless they were seeded or have drawn differently.
local function random_states()
  local world, own = native.process_group(), native.random_state()
  local all, states, alike = native.gather_numbers(world, own, "save the random state"), {}, true
  for rank = 1, world:size() do
    states[rank] = { unpack(all, (rank - 1) * #own + 1, rank * #own) }
    for field = 1, #own do
      alike = alike and states[rank][field] == states[1][field]
    end
  end
  return alike and { states[1] } or states
end

local function describe(given, parts, writer)
  local manifest = {
    format = "zlua checkpoint",
    version = store.version,
    ranks = native.process_group():size(),
    random = random_states(),
    loss_scale = { native.loss_scale() },
    model = given.model and describe_model(given.model, parts, writer),
    data = given.data and given.data:state(),
  }
  for number, optimizer in ipairs(parts.optimizers) do
    manifest.optimizers = manifest.optimizers or {}
    manifest.optimizers[number] = describe_optimizer(optimizer, number, parts.names, writer)
  end
  local count = 0
  local function keep_tensor(tensor)
    count = count + 1
    writer:add("state." .. count, tensor)
    return { name = "state." .. count, dtype = tensor:dtype() }
  end
  if given.state ~= nil then manifest.state = values.encode(given.state, keep_tensor) end
  local text = files.need(native.json_encode(manifest, 1))
  if #text >= store.manifest_limit then
    check.fail(
      "%s: the state is past the limit of %s; put large parts in tensors",
      caller,
      native.size_text(store.manifest_limit)
    )
  end
  return text .. "\n"
end

---@class zlua.SaveOptions
---@field keep integer? how many checkpoints to leave, 2 by default
---@field wait boolean? false returns a `zlua.Saving` at once, and writes in the background

---Collective. Adds a checkpoint to the folder, and once that is on the disk removes the oldest.
---Call it between steps: gradients are not saved.
---@param folder string which all the ranks can reach
---@param given zlua.Job
---@param options zlua.SaveOptions?
---@return string|zlua.Saving path
return function(folder, given, options)
  check.path(folder, caller, "the folder")
  given = check.options(given, caller, "model", "optimizer", "data", "state")
  options = check.options(options, caller, "keep", "wait")
  local keep = check.integer(options.keep or 2, caller, "keep", 1)
  local waits = check.boolean(options.wait, caller, "wait", true)
  saving.finish_pending()
  local writer = new_writer()
  local manifest = iteration.run(caller, describe, given, job.survey(given, caller), writer)
  local started = saving.start(folder, writer, manifest, keep, waits)
  return waits and started:wait() or started
end
