-- Writing a model as a Hugging Face folder.
local adapters = require "zlua.models.adapters"
local check = require "zlua.base.check"
local companions = require "zlua.models.companions"
local config_file = require "zlua.models.config_file"
local config_text = require "zlua.models.config_text"
local families = require "zlua.models.families"
local files = require "zlua.io.files"
local is_module = require("zlua.nn.module").is_module
local iteration = require "zlua.execution.iteration"
local loaded = require "zlua.io.loaded"
local native = require "zlua.native"
local origins = require "zlua.models.origin"
local publish = require "zlua.io.publish"
local safetensors = require "zlua.io.safetensors"
local sources = require "zlua.models.source"
local tables = require "zlua.base.tables"
local vocabulary = require "zlua.models.vocabulary"
local weights = require "zlua.models.weights"

local caller = "z.models.export"
local element_sizes = { float32 = 4, bfloat16 = 2, float16 = 2 }
local longest_config = 2 ^ 20 -- that loading reads

-- Each has the name of its file, which is started when the one before would grow too large.
local function list_items(model, family, dtype, file_size)
  local items, count, filled, total = {}, 1, 0, 0
  for _, base in ipairs(vocabulary.merged_parameters(model)) do
    local stored_name, transposed = family.stored_as(base.name)
    local bytes = base.parameter:numel() * element_sizes[dtype]
    if filled > 0 and filled + bytes > file_size then
      count, filled = count + 1, 0
    end
    filled, total = filled + bytes, total + bytes
    items[#items + 1] = {
      name = stored_name == family.tied.head and stored_name or family.prefix .. stored_name,
      parameter = base.parameter,
      dtype = dtype,
      transposed = transposed,
      adjust = base.adjust,
      must_be_finite = true,
      file = count,
    }
  end
  local map = {}
  for _, item in ipairs(items) do
    item.file = count == 1 and weights.single_name
      or ("model-%05d-of-%05d.safetensors"):format(item.file, count)
    map[item.name] = item.file
  end
  local index = { metadata = { total_size = total }, weight_map = map }
  return items, count > 1 and files.need(native.json_encode(index, 2)) .. "\n"
end

-- Returns which values the quantized weights are written with, if there are any.
local function choose_base(items, wanted)
  local quantized, lacking = {}, nil
  for _, item in ipairs(items) do
    if native.encoding(item.parameter) then
      quantized[#quantized + 1], item.original = item, loaded.original(item.parameter)
      lacking = lacking or not item.original and item.name
    end
  end
  if lacking and wanted == "original" then
    files.refuse(
      '%s: %s has no values but its quantized ones, so the base must be "quantized"',
      caller,
      lacking
    )
  end
  local base = lacking and "quantized" or wanted or "original"
  for _, item in ipairs(base == "quantized" and quantized or {}) do
    item.original = nil
  end
  return quantized[1] and base or nil
end

local function write_weights(items, staged)
  for _, item in ipairs(items) do
    item.path, item.is_remade = staged(item.file), item.original ~= nil
    item.tensor = item.original or item.parameter:master()
  end
  safetensors.save(items)
end

-- The source's text, with the settings that zlua has filled in or the user has changed.
local function describe(model, family, dtype)
  local origin = origins.of(model)
  local members = config_text.split(origin.config_text or "{}")
  members.quantization_config = nil
  for key in pairs(origin.config) do
    if model.config[key] == nil then members[key] = nil end
  end
  local config = { dtype = dtype, torch_dtype = dtype }
  for key, value in pairs(model.config) do
    config[key] = value
  end
  for _, key in ipairs(family.dropouts) do -- the option belongs to a run, and not to the model
    if config[key] == origin.dropout then config[key] = origin.config[key] end
  end
  if vocabulary.is_untied(model) then config.tie_word_embeddings = false end
  config_text.update(members, config)
  family.complete(members)
  return config_text.join(members) .. "\n"
end

-- What the weights' files must agree with a config on: each shape, and each list of blocks.
local function structure(model)
  local found = {}
  for _, base in ipairs(vocabulary.merged_parameters(model)) do
    found[base.name] = "[" .. table.concat(base.parameter:shape(), ", ") .. "]"
  end
  for key, list in pairs(model) do
    if type(list) == "table" and not getmetatable(list) and is_module(list[1]) then
      found[key] = #list .. " long"
    end
  end
  return found
end

local function check_loadable(model, family, text)
  local config = family.configure(config_file.decode(text), "the model's config")
  local random_state = native.random_state()
  local needed, found = structure(native.with_meta(true, family.Model, config)), structure(model)
  native.set_random_state(random_state)
  for _, name in ipairs(tables.sorted_keys(needed, found)) do
    local is_own_list = not needed[name] and found[name]:find("long$")
    if found[name] ~= needed[name] and not is_own_list then
      files.refuse(
        "%s: the folder could not be loaded: %s is %s, and model.config makes it %s",
        caller,
        name,
        found[name] or "missing or shared",
        needed[name] or "absent"
      )
    end
  end
end

-- All that would change what a loader makes of the folder.
local replaced = {}
for _, names in ipairs {
  { weights.single_name, weights.index_name },
  adapters.file_names,
} do
  for _, name in ipairs(names) do
    replaced[name] = true
  end
end

local function is_replaced(name)
  return replaced[name]
    or companions.has_name(name)
    or name:find("^model%-%d+%-of%-%d+%.safetensors$") ~= nil
end

---Collective. Any adapters are merged into the weights that it writes. Rank 0 writes the files,
---and none takes its name until all are on the disk. A dry run touches no file.
---@param model zlua.Module from `z.models.load`, sharded or not
---@param folder string
---@param options { dtype: "float32"|"bfloat16"|"float16"|nil, file_size: integer|string|nil, base: "original"|"quantized"|nil }?
---@return "original"|"quantized"|nil base which values it wrote for the quantized weights, if any
return function(model, folder, options)
  local family = families.of_model(model, caller)
  check.path(folder, caller, "the folder")
  options = check.options(options, caller, "dtype", "file_size", "base")
  local dtype =
    check.choice(options.dtype or "float32", caller, "dtype", "float32", "bfloat16", "float16")
  local file_size = native.size(options.file_size or 5e9, caller, "file_size")
  local items, index = list_items(model, family, dtype, file_size)
  local base = choose_base(
    items,
    options.base and check.choice(options.base, caller, "base", "original", "quantized")
  )
  if native.is_dry() then
    iteration.run(caller, write_weights, items, tostring)
    return base
  end
  local config = describe(model, family, dtype)
  check_loadable(model, family, config)
  if #config > longest_config or index and #index > weights.longest_index then
    local what = #config > longest_config and "1 MiB of config"
      or "16 MiB of index; give a larger file_size"
    files.refuse("%s: the folder could not be loaded, with over %s", caller, what)
  end
  sources.forget()
  publish(folder, function(staged)
    files.on_first_rank(companions.write, model, staged, true)
    iteration.run(caller, write_weights, items, staged)
    files.on_first_rank(function()
      if index then files.write_text(staged(weights.index_name), index) end
      files.write_text(staged("config.json"), config)
    end)
  end, is_replaced)
  return base
end
