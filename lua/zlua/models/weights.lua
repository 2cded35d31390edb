-- Giving a meta model the weights in a folder's safetensors files. Nothing is read until a rank
-- fills its shards.
local bitsandbytes = require "zlua.models.bitsandbytes"
local config_file = require "zlua.models.config_file"
local context = require "zlua.nn.context"
local files = require "zlua.io.files"
local loaded = require "zlua.io.loaded"
local native = require "zlua.native"
local safetensors = require "zlua.io.safetensors"

local weights = { single_name = "model.safetensors", index_name = "model.safetensors.index.json" }

weights.longest_index = 2 ^ 24 -- bytes, for a line for each matrix of each expert

local function is_inside(name)
  return type(name) == "string"
    and name:find("^[^/%z][^%z]*$")
    and not ("/" .. name .. "/"):find("/../", 1, true)
end

local function list_indexed(source, path)
  local map, names, counts = files.read_json(path, weights.longest_index).weight_map, {}, {}
  if type(map) ~= "table" or #map > 0 then files.refuse("%s has no weight_map", path) end
  for tensor, name in pairs(map) do
    if not is_inside(name) then
      local format = "%s puts %s in %.99s, which is not a file inside its folder"
      files.refuse(format, path, tensor, native.json_encode(name))
    end
    if not counts[name] then
      names[#names + 1], counts[name] = name, true
    end
  end
  table.sort(names)
  local listed = {}
  for _, name in ipairs(names) do
    for _, stored in ipairs(safetensors.list(source:need(name))) do
      if map[stored.name] == name or not map[stored.name] then listed[#listed + 1] = stored end
    end
  end
  return listed
end

local function list_source(source)
  local single = source:fetch(weights.single_name)
  local index = not single and source:fetch(weights.index_name)
  if index then return list_indexed(source, index), index end
  for _, pickle in ipairs(single and {} or { "pytorch_model.bin", "pytorch_model.bin.index.json" }) do
    if source:has(pickle) then
      files.refuse(
        "%s has its weights only as a pickle (%s), and zlua reads only safetensors",
        source.name,
        pickle
      )
    end
  end
  single = source:need(weights.single_name)
  return safetensors.list(single), single
end

local function unwrapped(listed, wrapper)
  local own = {}
  for _, stored in ipairs(listed) do
    stored.name = config_file.unwrap_name(stored.name, wrapper)
    own[#own + 1] = stored.name and stored
  end
  return own
end

-- By name without the family's prefix, with a tied pair as one.
local function by_name(listed, family, is_tied, origin)
  local found = {}
  for _, stored in ipairs(listed) do
    local has_prefix = stored.name:sub(1, #family.prefix) == family.prefix
    stored.name = has_prefix and stored.name:sub(#family.prefix + 1) or stored.name
    if found[stored.name] then files.refuse("%s holds %s twice", origin, stored.name) end
    if not family.is_ignored(stored.name) then found[stored.name] = stored end
  end
  if not is_tied then return found end
  local head, embedding = found[family.tied.head], found[family.tied.embedding]
  if
    head
    and embedding
    and not head.archive:equal(head.number, embedding.archive, embedding.number)
  then
    files.refuse(
      "%s: %s differs from %s, but the model ties them",
      origin,
      head.name,
      embedding.name
    )
  end
  found[family.tied.head], found[family.tied.embedding] = nil, embedding or head
  return found
end

local function replace(owner, name, parameter)
  local key, rest = name:match("^([^.]+)%.?(.*)$")
  key = tonumber(key) or key
  if rest ~= "" then return replace(owner[key], rest, parameter) end
  owner[key] = parameter
end

---Call it in meta mode.
---@param model zlua.Module
---@param family zlua.Family
---@param source zlua.Source
---@param wrapper zlua.Wrapper?
function weights.attach(model, family, source, wrapper)
  local listed, origin = list_source(source)
  model.weight_files = {}
  for _, stored in ipairs(listed) do
    if model.weight_files[#model.weight_files] ~= stored.path then
      table.insert(model.weight_files, stored.path)
    end
  end
  if wrapper then listed = unwrapped(listed, wrapper) end
  local unused = by_name(listed, family, model.config.tie_word_embeddings, origin)
  for name, old in model:named_parameters() do
    local stored_name, transposed = family.stored_as(name)
    if bitsandbytes.attach(old, stored_name, unused) then
      loaded.note(old, "float32")
    else
      local stored = files.need(unused[stored_name], origin .. " has no tensor " .. stored_name)
      unused[stored_name] = nil
      local options = { transposed = transposed, dtype = "float32" }
      local parameter =
        context.Parameter(safetensors.read(stored, old:shape(), "config.json", options))
      replace(model, name, parameter)
      loaded.note(parameter, stored.dtype)
      loaded.note_original(parameter)
    end
  end
  for _, stored in ipairs(listed) do
    if unused[stored.name] then
      files.refuse(
        "%s has a tensor %s, for which config.json has no place",
        stored.path,
        stored.name
      )
    end
  end
end

return weights
