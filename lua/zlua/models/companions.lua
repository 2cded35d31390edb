-- The files that go with exported weights: the tokenizer and the template that they were trained
-- with, and the tokens at which generation stops.
local config_text = require "zlua.models.config_text"
local kept = require "zlua.models.kept"
local origins = require "zlua.models.origin"
local tables = require "zlua.base.tables"
local tokenizers = require "zlua.data.tokenizer"

local companions = {}

-- llama.cpp reads no generation_config.json. It stops at `eos_token`, and at tokens with these names.
local known_to_llama_cpp = {
  ["<|im_end|>"] = true,
  ["<|eot_id|>"] = true,
  ["<|end|>"] = true,
  ["<end_of_turn>"] = true,
  ["<|endoftext|>"] = true,
}

local function edit(by_name, name, change)
  local members = config_text.split(by_name[name] and kept.read(by_name[name]) or "{}")
  local before = config_text.join(members)
  change(members)
  local after = config_text.join(members)
  if after ~= before then by_name[name] = { text = after .. "\n" } end
end

local function replace_template(by_name, template)
  for name in pairs(by_name) do
    if name:find("%.jinja$") then by_name[name] = nil end
  end
  by_name["chat_template.jinja"] = { text = template }
  edit(by_name, "tokenizer_config.json", function(members) members.chat_template = nil end)
end

local function rename_end(by_name, tokenizer, tuning)
  local settings = tokenizer:settings()
  local ending = tuning.stop_ids[1] and tokenizer:decode { tuning.stop_ids[1] }
  if not ending or ending == settings.eos_token or known_to_llama_cpp[ending] then return end
  if (tuning.template or settings.chat_template or ""):find("eos_token") then return end
  local function change(members) config_text.update(members, { eos_token = ending }) end
  edit(by_name, "tokenizer_config.json", change)
  if by_name["special_tokens_map.json"] then edit(by_name, "special_tokens_map.json", change) end
end

local function add_stop_ids(by_name, model, tuning)
  local ids = origins.join_ids(model.stop_ids or {}, tuning and tuning.stop_ids or {})
  if table.concat(ids, " ") == table.concat(origins.of(model).stop_ids or {}, " ") then return end
  local is_new = not by_name[origins.generation_name]
  edit(by_name, origins.generation_name, function(members)
    members._from_model_config = nil -- with which transformers may prefer config.json
    config_text.update(members, { eos_token_id = ids })
    for _, key in ipairs(is_new and { "bos_token_id", "pad_token_id" } or {}) do
      config_text.update(members, { [key] = model.config[key] })
    end
  end)
end

---@param model zlua.Module
---@param staged fun(name: string): string
---@param is_whole boolean whether the folder is a model's, and not an adapter's
function companions.write(model, staged, is_whole)
  local origin, tokenizer, by_name = origins.of(model), model.tokenizer, {}
  local tokenizer_files = tokenizer == origin.tokenizer and origin.tokenizer_files
    or tokenizer and origins.keep_tokenizer(tokenizer)
  for _, originals in ipairs { tokenizer_files or {}, origin.other_files } do
    for name, original in pairs(originals) do
      by_name[name] = original
    end
  end
  local tuning = tokenizer and rawget(tokenizer, "tuning")
  if tuning and tuning.template then replace_template(by_name, tuning.template) end
  if tuning and is_whole then rename_end(by_name, tokenizer, tuning) end
  add_stop_ids(by_name, model, tuning)
  for _, name in ipairs(tables.sorted_keys(by_name)) do
    kept.write(by_name[name], staged(name))
  end
end

---@param name string of a file in an export's folder
---@return boolean
function companions.has_name(name)
  for _, own in ipairs { origins.generation_name, unpack(tokenizers.file_names) } do
    if name == own then return true end
  end
  return name:find("^additional_chat_templates/.*%.jinja$") ~= nil
end

return companions
