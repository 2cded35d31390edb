-- Writing a model as a Hugging Face folder.
local check = require "zlua.check"
local families = require "zlua.models.families"
local files = require "zlua.io.files"
local iteration = require "zlua.iteration"
local lora = require "zlua.nn.lora"
local native = require "zlua.native"
local publish = require "zlua.io.publish"
local safetensors = require "zlua.io.safetensors"
local weights = require "zlua.models.weights"

local element_sizes = { float32 = 4, bfloat16 = 2, float16 = 2 }

-- Each has the number of its file, which is started when the one before would grow too large.
local function list_items(model, family, dtype, file_size)
  local mergers, is_adapter = {}, {}
  for _, layer in pairs(lora.layers(model)) do
    mergers[layer.weight], is_adapter[layer.lora_A], is_adapter[layer.lora_B] =
      lora.merger(layer), true, true
  end
  local items, count, filled, total = {}, 1, 0, 0
  for name, parameter in model:named_parameters() do
    if not is_adapter[parameter] then
      local stored_name, transposed = family.stored_as(name)
      local bytes = parameter:numel() * element_sizes[dtype]
      if filled > 0 and filled + bytes > file_size then
        count, filled = count + 1, 0
      end
      filled, total = filled + bytes, total + bytes
      items[#items + 1] = {
        name = stored_name == family.tied.head and stored_name or family.prefix .. stored_name,
        tensor = parameter:master(),
        dtype = dtype,
        transposed = transposed,
        adjust = mergers[parameter],
        file = count,
      }
    end
  end
  return items, count, total
end

local function write_weights(model, family, dtype, file_size, staged)
  local items, count, total = list_items(model, family, dtype, file_size)
  local map = {}
  for _, item in ipairs(items) do
    map[item.name] = count == 1 and weights.single_name
      or ("model-%05d-of-%05d.safetensors"):format(item.file, count)
    item.path = staged(map[item.name])
  end
  safetensors.save(items)
  return count > 1 and { metadata = { total_size = total }, weight_map = map }
end

-- transformers 4 warns of a RoPE factor that is not spelt as a float.
local function write_config(path, config)
  local text = files.need(native.json_encode(config, 2)):gsub('(factor": %d+)([,\n])', "%1.0%2")
  files.write_text(path, text .. "\n")
end

local function is_weights(name)
  return name == weights.single_name
    or name == weights.index_name
    or name:find("^model%-%d+%-of%-%d+%.safetensors$") ~= nil
end

local function write_rest(model, dtype, index, staged)
  if index then files.write_json(staged(weights.index_name), index) end
  for _, name in ipairs(model.tokenizer and model.tokenizer.names or {}) do
    files.copy(model.tokenizer.folder .. "/" .. name, staged(name))
  end
  local generation = model.folder and model.folder .. "/generation_config.json"
  if generation and files.exists(generation) then
    files.copy(generation, staged("generation_config.json"))
  end
  local config = { dtype = dtype, torch_dtype = dtype }
  for key, value in pairs(model.config) do
    config[key] = value
  end
  write_config(staged("config.json"), config)
end

---Collective. Any adapters are merged into the weights that it writes. Rank 0 writes the files,
---and none takes its name until all are on the disk.
---@param model zlua.Module from `z.models.load`, sharded or not
---@param folder string
---@param options { dtype: "float32"|"bfloat16"|"float16"|nil, file_size: integer|string|nil }?
return function(model, folder, options)
  local caller = "z.models.export"
  local family = families.of_model(model, caller)
  check.path(folder, caller, "the folder")
  options = check.options(options, caller, "dtype", "file_size")
  local dtype =
    check.choice(options.dtype or "float32", caller, "dtype", "float32", "bfloat16", "float16")
  local file_size = native.size(options.file_size or 5e9, caller, "file_size")
  if native.is_dry() then
    iteration.run(caller, write_weights, model, family, dtype, file_size, tostring)
    return
  end
  publish(folder, function(staged)
    local index = iteration.run(caller, write_weights, model, family, dtype, file_size, staged)
    files.on_first_rank(write_rest, model, dtype, index, staged)
  end, is_weights)
end
