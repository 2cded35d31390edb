-- Making a model from a preset or a Hugging Face folder. It is always built as meta, so that no
-- weight is drawn only to be replaced, and no more of a file is read than a rank keeps.
local check = require "zlua.check"
local context = require "zlua.context"
local families = require "zlua.models.families"
local files = require "zlua.io.files"
local native = require "zlua.native"

---A folder's tokenizer files, which an export carries over.
---@class zlua.Tokenizer
---@field folder string
---@field names string[]

local tokenizer_names = {
  "tokenizer.json",
  "tokenizer.model",
  "vocab.json",
  "merges.txt",
  "tokenizer_config.json",
  "special_tokens_map.json",
  "added_tokens.json",
  "chat_template.jinja",
}

local function find_tokenizer(folder)
  local names = {}
  for _, name in ipairs(tokenizer_names) do
    if files.exists(folder .. "/" .. name) then names[#names + 1] = name end
  end
  return names[1] and { folder = folder, names = names }
end

local other_weights = {
  { "model.safetensors.index.json", "has its weights in several files" },
  { "pytorch_model.bin", "has its weights only as a pickle" },
}

local function weights_path(folder)
  local path = folder .. "/model.safetensors"
  for _, other in ipairs(files.exists(path) and {} or other_weights) do
    if files.exists(folder .. "/" .. other[1]) then
      files.refuse("%s %s (%s), and zlua needs one model.safetensors", folder, other[2], other[1])
    end
  end
  return path
end

-- The archive's weights by name, with a tied pair as one.
local function index_weights(archive, entries, family, path)
  local by_name = {}
  for number, entry in ipairs(entries) do
    local has_prefix = entry.name:sub(1, #family.prefix) == family.prefix
    local name = has_prefix and entry.name:sub(#family.prefix + 1) or entry.name
    if by_name[name] then files.refuse("%s holds %s twice", path, name) end
    if not family.is_ignored(name) then by_name[name] = number end
  end
  local head, embedding = by_name[family.tied.head], by_name[family.tied.embedding]
  if head and embedding and not archive:equal(head, embedding) then
    local format = "%s: %s differs from %s, but the model ties them"
    files.refuse(format, path, family.tied.head, family.tied.embedding)
  end
  by_name[family.tied.head], by_name[family.tied.embedding] = nil, embedding or head
  return by_name
end

local function replace(owner, name, parameter)
  local key, rest = name:match("^([^.]+)%.?(.*)$")
  key = tonumber(key) or key
  if rest ~= "" then return replace(owner[key], rest, parameter) end
  owner[key] = parameter
end

local function attach_weights(model, family, path)
  local archive, entries = files.need(native.open_safetensors(path))
  local unused = index_weights(archive, entries, family, path)
  for name, parameter in model:named_parameters() do
    local stored_name, transposed = family.stored_as(name)
    local number, shape = unused[stored_name], parameter:shape()
    if not number then files.refuse("%s has no tensor %s", path, stored_name) end
    unused[stored_name] = nil
    local found = table.concat(entries[number].shape, ", ")
    local needed = table.concat(transposed and { shape[2], shape[1] } or shape, ", ")
    if found ~= needed then
      files.refuse(
        "%s: %s is [%s], but config.json makes it [%s]",
        path,
        stored_name,
        found,
        needed
      )
    end
    replace(
      model,
      name,
      context.Parameter((files.need(archive:load(number, transposed, "float32"))))
    )
  end
  local extra = math.huge
  for _, number in pairs(unused) do
    extra = math.min(extra, number)
  end
  if entries[extra] then
    files.refuse(
      "%s has a tensor %s, for which config.json has no place",
      path,
      entries[extra].name
    )
  end
end

local function describe(name)
  local types, presets = families.names()
  local family = families.of_preset(name)
  if family then return family, family.configure(family.presets[name], name) end
  if native.path_kind(name) ~= "folder" then
    files.refuse("the model %s is neither a folder nor a preset (%s)", name, presets)
  end
  local folder = name:gsub("(.)/+$", "%1")
  local path = folder .. "/config.json"
  local values = files.read_json(path)
  family = families.of_type(values.model_type)
  if not family then
    local shown = native.json_encode(values.model_type)
    files.refuse("%s: model_type is %.60s, and zlua has only %s", path, shown, types)
  end
  ---@cast family -nil
  return family, family.configure(values, path), folder
end

---A preset with random weights, or the model in a Hugging Face folder. Inside
---`z.init { device = "meta" }` it has no values until `z.shard` gives each rank its own.
---@param name string
---@param options { dropout: number?, recompute: boolean|integer|nil, weights: boolean? }?
---@return zlua.Module
return function(name, options)
  local caller = "z.models.load"
  check.that(type(name) == "string", name, caller, "the model", "a preset's name or a folder")
  options = check.options(options, caller, "dropout", "recompute", "weights")
  local recompute = options.recompute == true and 2 ^ 52 or options.recompute or 0
  check.that(
    type(recompute) == "number" and recompute >= 0,
    recompute,
    caller,
    "recompute",
    "true, false or a number of blocks"
  )
  local family, config, folder = describe(name)
  for _, key in ipairs(options.dropout and family.dropouts or {}) do
    config[key] = check.number(options.dropout, caller, "dropout", 0, 1)
  end
  local model = native.with_meta(true, family.Model, config)
  if folder and check.boolean(options.weights, caller, "weights", true) then
    native.with_meta(true, attach_weights, model, family, weights_path(folder))
    model.folder, model.tokenizer = folder, find_tokenizer(folder)
  end
  model.recomputable = 0
  for _, module in model:named_modules() do
    if module.recompute ~= nil then
      model.recomputable = model.recomputable + 1
      module.recompute = model.recomputable <= recompute
    end
  end
  if not native.is_meta_mode() then
    for _, parameter in model:named_parameters() do
      native.materialize(parameter)
    end
  end
  return model
end
