-- Reading a config.json. A multimodal model's is taken as that of its text model.
local config_text = require "zlua.models.config_text"
local files = require "zlua.io.files"
local native = require "zlua.native"
local settings = require "zlua.models.settings"

local config_file = {}

---Where a multimodal model keeps its text model.
---@class zlua.Wrapper
---@field model_type string the text model's
---@field prefix string of its tensors' names in transformers 5
---@field others string[] how the names of the other parts' tensors begin, after any "model."

---@type table<string, zlua.Wrapper>
local wrappers = {
  gemma3 = {
    model_type = "gemma3_text",
    prefix = "model.language_model.",
    others = { "vision_tower.", "multi_modal_projector." },
  },
}

---@param text string a JSON object
---@return table values in which `settings.read` can tell a null from a missing key
function config_file.decode(text)
  local values, nulls = files.need(native.json_decode(text)), {}
  for key, spelt in pairs(config_text.split(text)) do
    nulls[key] = spelt == "null"
  end
  return settings.with_nulls(values, nulls)
end

local function unwrap(text, wrapper)
  local outer = config_text.split(text)
  local members = config_text.split(outer.text_config or "{}")
  for _, key in ipairs {
    "eos_token_id",
    "tie_word_embeddings",
    "dtype",
    "torch_dtype",
    "quantization_config",
  } do
    members[key] = outer[key] or members[key]
  end
  members.model_type = files.need(native.json_encode(wrapper.model_type))
  members.architectures = nil
  return config_text.join(members)
end

---@param path string
---@return table values
---@return string text
---@return zlua.Wrapper?
function config_file.read(path)
  local values = files.read_json(path)
  local text, wrapper = files.read_text(path, 2 ^ 20), wrappers[values.model_type]
  if wrapper then
    settings.read(values, { { "text_config", settings.object } }, path)
    text = unwrap(text, wrapper)
  end
  return config_file.decode(text), text, wrapper
end

---@param stored_name string
---@param wrapper zlua.Wrapper
---@return string? name as the text model alone would store it, or nil if it is another part's
function config_file.unwrap_name(stored_name, wrapper)
  local name = stored_name:gsub("^model%.", "")
  for _, start in ipairs(wrapper.others) do
    if name:sub(1, #start) == start then return nil end
  end
  name = name:gsub("^language_model%.", ""):gsub("^model%.", "")
  return name:find("^lm_head%.") and name or "model." .. name
end

return config_file
