-- What a model remembers of its folder, apart from the weights: all that an export or a checkpoint
-- needs, so that neither reads the folder again.
local files = require "zlua.io.files"
local kept = require "zlua.models.kept"
local native = require "zlua.native"
local settings = require "zlua.models.settings"
local tokenizers = require "zlua.data.tokenizer"

local origins = {}

---@class zlua.Origin
---@field config table the settings, before any option changed them
---@field dropout number? the option
---@field config_text string?
---@field has_own_vocabulary boolean? once its embedding or head is no longer that of its files
---@field wrapper zlua.Wrapper? if it is the text model of a multimodal one
---@field fingerprint string? of the weights' files: empty for a preset, nil if none were read
---@field repository zlua.Repository?
---@field tokenizer zlua.Tokenizer?
---@field tokenizer_files table<string, zlua.KeptFile>?
---@field stop_ids integer[]?
---@field generation table? its generation_config.json
---@field other_files table<string, zlua.KeptFile>?
local Origin = {} -- a metatable keeps searches for parameters out of it

origins.generation_name = "generation_config.json"

local warned = {}

-- Without a tokenizer, text would be taken as bytes. Token files need none, so the refusal waits.
local function doubtful_tokenizer(source, doubt)
  local function refuse()
    files.refuse("%s; if the model has no tokenizer, name its folder, %s", doubt, source.folder)
  end
  return setmetatable(
    { folder = source.folder, names = {} },
    { __index = function() return refuse end }
  )
end

---@param source zlua.Source
---@return string? doubt why it is not known whether there is a tokenizer.json
local function fetch_tokenizer(source)
  local unknown, doubts = {}, {}
  for _, name in ipairs { origins.generation_name, unpack(tokenizers.file_names) } do
    doubts[name] = select(2, source:fetch(name))
    unknown[#unknown + 1] = doubts[name] and not name:find("/") and name or nil -- few have those
  end
  if unknown[1] and not warned[source.folder] and native.process_group():rank() == 0 then
    warned[source.folder] = true
    local format = "%s may also have %s, which the cache lacks; the Hub could not be asked"
    native.notify(format:format(source.name, table.concat(unknown, ", ")))
  end
  return doubts["tokenizer.json"]
end

local function find_tokenizer(source)
  local doubt = fetch_tokenizer(source)
  return tokenizers.find(source.folder) or doubt and doubtful_tokenizer(source, doubt)
end

---@param tokenizer zlua.Tokenizer
---@return table<string, zlua.KeptFile> by_name
function origins.keep_tokenizer(tokenizer)
  local by_name, inherited = {}, rawget(tokenizer, "inherited") or {}
  for _, name in ipairs(tokenizer.names) do
    by_name[name] = kept.keep(inherited[name] or tokenizer.folder, { name })[name]
  end
  return by_name
end

---@param first integer[]
---@param second integer[]
---@return integer[] ids of both, each once
function origins.join_ids(first, second)
  local ids, seen = {}, {}
  for _, list in ipairs { first, second } do
    for _, id in ipairs(list) do
      ids[#ids + 1], seen[id] = not seen[id] and id or nil, true
    end
  end
  return ids
end

---@param given any an `eos_token_id`
---@return integer[]
function origins.stop_ids_in(given)
  local ids = {}
  for _, id in ipairs(type(given) == "table" and given or { given }) do
    if not settings.whole(id) then ids[#ids + 1] = id end
  end
  return origins.join_ids(ids, {})
end

local function read_generation(source)
  local path = source:fetch(origins.generation_name)
  return path and files.read_json(path)
end

---Gives a model the tokenizer, the template and the stop ids of its adapter, where that has them.
---@param model zlua.Module
---@param source zlua.Source
function origins.take_over(model, source)
  local origin = origins.of(model)
  fetch_tokenizer(source)
  local stop_ids = origins.stop_ids_in((read_generation(source) or {}).eos_token_id)
  model.stop_ids = origins.join_ids(model.stop_ids or {}, stop_ids)
  local tokenizer = tokenizers.find(source.folder, model.tokenizer)
  if not tokenizer then return end
  model.tokenizer, origin.tokenizer = tokenizer, tokenizer
  origin.tokenizer_files = not native.is_dry() and origins.keep_tokenizer(tokenizer) or nil
end

---@param source zlua.Source? nil for a preset
---@param config table
---@return zlua.Origin
function origins.read(source, config)
  local origin = setmetatable({ config = config, fingerprint = not source and "" or nil }, Origin)
  if not source then return origin end
  origin.repository, origin.tokenizer = source.repository, find_tokenizer(source)
  origin.generation = read_generation(source)
  if native.is_dry() then return origin end -- its exports write nothing
  local generation = origin.generation and origins.generation_name
  origin.tokenizer_files = origin.tokenizer and origins.keep_tokenizer(origin.tokenizer)
  origin.other_files = kept.keep(source.folder, { generation })
  return origin
end

---@param model zlua.Module
---@return zlua.Origin
function origins.of(model) return model._origin or { config = {} } end

return origins
