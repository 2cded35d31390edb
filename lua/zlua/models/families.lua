-- The kinds of model that can be loaded and exported.
local check = require "zlua.base.check"
local from_description = require "zlua.models.decoder_format"
local is_module = require("zlua.nn.module").is_module

---@class zlua.Family
---@field model_type string as in config.json
---@field Model fun(config: table): zlua.Module
---@field presets table<string, table>
---@field configure fun(values: table, origin: string): table checks them, and adds the defaults
---@field complete fun(members: table<string, string>) makes an exported config, as it is spelt, suit other programs
---@field layout fun(config: table): table for z.dist.distribute
---@field dropouts string[] keys of the config
---@field lora_targets string[] the layers that get adapters by default
---@field prefix string of every stored name but the head's, though some files leave it out
---@field stored_as fun(name: string): string, boolean a parameter's name, and if it is transposed
---@field is_ignored fun(stored_name: string): boolean
---@field tied { head: string, embedding: string } stored names

---@type zlua.Family[]
local all = { (require "zlua.models.gpt2_format") }

local families = {}

---@param model_type any
---@return zlua.Family?
function families.of_type(model_type)
  for _, family in ipairs(all) do
    if family.model_type == model_type then return family end
  end
end

---@param model any
---@return zlua.Family? family nil unless it is a built-in model
function families.of(model)
  return is_module(model)
      and type(model.config) == "table"
      and families.of_type(model.config.model_type)
    or nil
end

---@param model any
---@param caller string
---@return zlua.Family
function families.of_model(model, caller)
  local family = families.of(model)
  check.that(family, model, caller, "the model", "one that z.models.load made")
  return family --[[@as zlua.Family]]
end

---@param name string
---@return zlua.Family?
function families.of_preset(name)
  for _, family in ipairs(all) do
    if family.presets[name] then return family end
  end
end

---@return string types
---@return string presets
function families.names()
  local types, presets = {}, {}
  for i, family in ipairs(all) do
    types[i] = family.model_type
    for name in pairs(family.presets) do
      presets[#presets + 1] = name
    end
  end
  table.sort(presets)
  return table.concat(types, ", "), table.concat(presets, ", ")
end

---Adds a family of the decoder, which `z.models.load` and `--model` then take.
---@param description zlua.Description
function families.register(description)
  local family = from_description(description)
  if families.of_type(family.model_type) then
    check.fail("z.models.register: there is already a family called %s", family.model_type)
  end
  for name, values in pairs(family.presets) do
    local is_new = type(name) == "string"
      and type(values) == "table"
      and not families.of_preset(name)
    check.that(
      is_new,
      name,
      "z.models.register",
      "each preset",
      "a new name for a table of settings"
    )
  end
  all[#all + 1] = family
end

for name in
  ("llama qwen2 qwen3 qwen3_moe mistral mixtral gemma2 gemma3_text phi3 smollm3 olmo2 granite"):gmatch(
    "%S+"
  )
do
  families.register((require("zlua.models.described." .. name)))
end

return families
