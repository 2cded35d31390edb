-- Writing a checkpoint. Tensors are stored whole, each by one rank, so no layout shows in them.
local check = require "zlua.check"
local files = require "zlua.io.files"
local iteration = require "zlua.iteration"
local job = require "zlua.checkpoint.job"
local loaded = require "zlua.io.loaded"
local native = require "zlua.native"
local safetensors = require "zlua.io.safetensors"
local store = require "zlua.checkpoint.store"
local values = require "zlua.checkpoint.values"

local caller = "z.checkpoint.save"

-- Ranks may differ in what is not sharded, and then rank 0's is kept.
local function add(items, name, tensor, is_sharded)
  local dtype = tensor:dtype() == "bool" and "int64" or nil
  items[#items + 1] =
    { name = name, tensor = tensor, dtype = dtype, writer = not is_sharded and 0 or nil }
end

local function describe_model(model, parts, items)
  local described = { settings = job.settings(model), shapes = {}, frozen = {} }
  for _, part in ipairs(parts.tensors) do
    local tensor = part.tensor
    described.shapes[part.name] = table.concat(tensor:shape(), ", ")
    if model.weight_files and loaded.frozen_as(tensor) then
      described.frozen[part.name] = true
    else
      add(items, "model." .. part.name, tensor:master(), native.is_sharded(tensor))
    end
  end
  local encodings = job.encodings(parts)
  described.encodings = next(encodings) and encodings or nil
  described.base = job.fingerprint(model)
  return described
end

local function describe_optimizer(optimizer, number, names, items)
  local steps = {}
  for i, parameter in ipairs(optimizer.parameters) do
    steps[names[parameter]] = optimizer.stepper:steps(i)
  end
  -- A moment at a time, so that the parameters of a chunk share its gather.
  for _, moment in ipairs(optimizer.updater.moments) do
    for i, parameter in ipairs(optimizer.parameters) do
      if steps[names[parameter]] > 0 and optimizer.updater:keeps(i, moment) then
        local name = job.moment_name(number, moment, names[parameter])
        add(items, name, optimizer.updater:moment(i, moment), native.is_sharded(parameter))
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

local function describe(given, parts, items)
  local manifest = {
    format = "zlua checkpoint",
    version = store.version,
    random = random_states(),
    loss_scale = { native.loss_scale() },
    model = given.model and describe_model(given.model, parts, items),
    data = given.data and given.data:state(),
  }
  for number, optimizer in ipairs(parts.optimizers) do
    manifest.optimizers = manifest.optimizers or {}
    manifest.optimizers[number] = describe_optimizer(optimizer, number, parts.names, items)
  end
  local count = 0
  local function keep_tensor(tensor)
    count = count + 1
    add(items, "state." .. count, tensor:master(), false)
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

-- Each tensor goes to the rank that has the least to write so far.
local function deal(items, staging)
  local ranks, loads = native.process_group():size(), {}
  for _, item in ipairs(items) do
    local lightest = 0
    for rank = 1, ranks - 1 do
      if (loads[rank] or 0) < (loads[lightest] or 0) then lightest = rank end
    end
    item.writer = item.writer or lightest
    loads[item.writer] = (loads[item.writer] or 0) + item.tensor:numel()
    item.path = staging .. "/" .. store.part_name(item.writer, ranks)
  end
end

---Collective. Adds a checkpoint to the folder, and once that is on the disk removes the oldest.
---Call it between steps: gradients are not saved.
---@param folder string which all the ranks can reach
---@param given zlua.Job
---@param options { keep: integer? }? how many checkpoints to leave, 2 by default
---@return string path
return function(folder, given, options)
  check.path(folder, caller, "the folder")
  given = check.options(given, caller, "model", "optimizer", "data", "state")
  local keep = check.integer(check.options(options, caller, "keep").keep or 2, caller, "keep", 1)
  local parts, items = job.survey(given, caller), {}
  local manifest = describe(given, parts, items)
  local function write(staging)
    deal(items, staging)
    iteration.run(caller, safetensors.save, items)
    return manifest
  end
  if not native.is_dry() then return store.add(folder, keep, write) end
  write(folder) -- which touches no file, and shows a plan what saving needs
  return folder
end
