-- What a model remembers of its folder, apart from the weights: all that an export or a checkpoint
-- needs, so that neither reads the folder again.
local files = require "zlua.io.files"
local kept = require "zlua.models.kept"
local native = require "zlua.native"
local tokenizers = require "zlua.data.tokenizer"

local origins = {}

---@class zlua.Origin
---@field config table the settings, before any option changed them
---@field dropout number? the option
---@field config_text string?
---@field fingerprint string? of the weights' files: empty for a preset, nil if none were read
---@field repository zlua.Repository?
---@field tokenizer zlua.Tokenizer?
---@field tokenizer_files table<string, zlua.KeptFile>?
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

local function find_tokenizer(source)
  local unknown, doubts = {}, {}
  for _, name in ipairs { origins.generation_name, unpack(tokenizers.file_names) } do
    doubts[name] = select(2, source:fetch(name))
    unknown[#unknown + 1] = doubts[name] and name
  end
  if unknown[1] and not warned[source.folder] and native.process_group():rank() == 0 then
    warned[source.folder] = true
    local format = "%s may also have %s, which the cache lacks; the Hub could not be asked"
    native.notify(format:format(source.name, table.concat(unknown, ", ")))
  end
  local doubt = doubts["tokenizer.json"]
  return tokenizers.find(source.folder) or doubt and doubtful_tokenizer(source, doubt)
end

---@param source zlua.Source? nil for a preset
---@param config table
---@return zlua.Origin
function origins.read(source, config)
  local origin = setmetatable({ config = config, fingerprint = not source and "" or nil }, Origin)
  if not source then return origin end
  origin.repository, origin.tokenizer = source.repository, find_tokenizer(source)
  if native.is_dry() then return origin end -- its exports write nothing
  local generation = source:fetch(origins.generation_name) and origins.generation_name
  origin.config_text = files.read_text(source:need("config.json"), 2 ^ 20)
  origin.tokenizer_files = origin.tokenizer and kept.keep(source.folder, origin.tokenizer.names)
  origin.other_files = kept.keep(source.folder, { generation })
  return origin
end

---@param model zlua.Module
---@return zlua.Origin
function origins.of(model) return model._origin or { config = {} } end

return origins
