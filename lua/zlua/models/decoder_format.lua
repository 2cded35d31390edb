-- Making a family of the decoder from its description: its config.json, its tensors' names, and
-- how it is split over ranks.
local check = require "zlua.base.check"
local Decoder = require "zlua.models.decoder"
local files = require "zlua.io.files"
local read_traits = require "zlua.models.traits"
local rope = require "zlua.models.rope"
local settings = require "zlua.models.settings"
local tables = require "zlua.base.tables"

---@class zlua.Description
---@field model_type string as in config.json
---@field architecture string the class of transformers that loads an export
---@field defaults table<string, any>? for keys that config.json lacks, where they are not Llama's
---@field settings table<string, string|any[]>? its own keys, each with a kind or a list of choices
---@field aliases table<string, string>? another name under which a key may be found
---@field block? fun(config: zlua.DecoderConfig, number: integer): zlua.Traits of a block, from 1
---@field lora_targets string[]?
---@field presets table<string, table>?

---@class zlua.DecoderConfig
---@field model_type string
---@field vocab_size integer
---@field hidden_size integer
---@field intermediate_size integer
---@field num_hidden_layers integer
---@field num_attention_heads integer
---@field num_key_value_heads integer
---@field head_dim integer
---@field max_position_embeddings integer
---@field rms_norm_eps number
---@field initializer_range number
---@field attention_dropout number
---@field tie_word_embeddings boolean
---@field pad_token_id integer?
---@field rope_parameters zlua.RopeSettings
---@field [string] any the family's own

local caller = "z.models.register"
local most_experts = 2 ^ 16 -- of all the layers

local common_rules = {
  { "vocab_size", settings.count(2 ^ 24), 32000 },
  { "hidden_size", settings.count(2 ^ 20), 4096 },
  { "intermediate_size", settings.count(2 ^ 22), 11008 },
  { "num_hidden_layers", settings.count(1024), 32 },
  { "num_attention_heads", settings.count(2 ^ 12), 32 },
  { "num_key_value_heads", settings.count(2 ^ 12), nullable = true },
  { "head_dim", settings.count(2 ^ 12) },
  { "max_position_embeddings", settings.count(2 ^ 24), 2048 },
  { "rms_norm_eps", settings.fraction, 1e-6 },
  { "initializer_range", settings.fraction, 0.02 },
  { "attention_dropout", settings.fraction, 0 },
  { "hidden_act", settings.one_of("silu", "swish"), "silu" },
  { "tie_word_embeddings", settings.boolean, false },
  { "layer_types", settings.list_of(settings.one_of("full_attention")) },
  { "rope_theta", settings.positive, 10000 },
  { "is_causal", settings.one_of(true) },
  { "bos_token_id", settings.anything, nullable = true },
  { "eos_token_id", settings.anything, nullable = true },
  { "pad_token_id", settings.whole, nullable = true },
}

local kinds = {
  count = settings.count(2 ^ 31),
  whole = settings.whole,
  positive = settings.positive,
  fraction = settings.fraction,
  dropout = settings.fraction,
  boolean = settings.boolean,
  wholes = settings.list_of(settings.whole),
  layer_flags = settings.list_of(settings.one_of(0, 1)),
  layer_types = settings.list_of(settings.one_of("full_attention", "sliding_attention")),
  ignored = settings.anything,
}

local function own_rule(key, kind)
  if type(kind) == "table" and kind[1] ~= nil then return { key, settings.one_of(unpack(kind)) } end
  local name, mark = tostring(kind):match("^(.-)(%??)$")
  local choices = table.concat(tables.sorted_keys(kinds), ", ")
  check.that(
    kinds[name],
    kind,
    caller,
    "the setting " .. key,
    "a list of choices, or one of " .. choices
  )
  local rule = { key, kinds[name], nullable = mark == "?" }
  rule.is_by_layer, rule.is_float =
    name:find("^layer_") ~= nil, name == "positive" or kinds[name] == settings.fraction
  return rule
end

local function dropouts_of(description)
  local keys, own = { "attention_dropout" }, description.settings or {}
  for _, key in ipairs(tables.sorted_keys(own)) do
    if own[key] == "dropout" or own[key] == "dropout?" then table.insert(keys, key) end
  end
  return keys
end

local function rules_of(description)
  local rules, places, defaults = {}, {}, description.defaults or {}
  for i, rule in ipairs(common_rules) do
    rules[i], places[rule[1]] = { rule[1], rule[2], rule[3], nullable = rule.nullable }, i
  end
  for _, key in ipairs(tables.sorted_keys(description.settings or {})) do
    check.that(type(key) == "string", key, caller, "each key of settings", "a string")
    places[key] = places[key] or #rules + 1
    rules[places[key]] = own_rule(key, description.settings[key])
  end
  for _, key in ipairs(tables.sorted_keys(defaults)) do
    if not places[key] then
      check.fail("%s: %s has a default, but no kind in settings", caller, tostring(key))
    end
    rules[places[key]][3] = defaults[key]
  end
  for key, alias in pairs(description.aliases or {}) do
    if not places[key] then
      check.fail("%s: %s has an alias, but no kind in settings", caller, tostring(key))
    end
    rules[places[key]].alias = alias
  end
  settings.read(defaults, rules, caller)
  return rules
end

local function configure(rules, values, origin)
  local config = settings.read(values, rules, origin)
  local heads, layers = config.num_attention_heads, config.num_hidden_layers
  config.num_key_value_heads = config.num_key_value_heads or heads
  config.head_dim = config.head_dim or math.floor(config.hidden_size / heads)
  if heads % config.num_key_value_heads ~= 0 then
    local format = "%s: num_key_value_heads (%d) must divide num_attention_heads (%d)"
    files.refuse(format, origin, config.num_key_value_heads, heads)
  elseif math.abs((config.pad_token_id or 0) + 0.5) > config.vocab_size then
    files.refuse("%s: pad_token_id (%d) is outside the vocabulary", origin, config.pad_token_id)
  end
  for _, rule in ipairs(rules) do
    local list = rule.is_by_layer and config[rule[1]]
    if list and #list < layers then
      files.refuse("%s: %s has %d entries, for %d layers", origin, rule[1], #list, layers)
    end
  end
  -- Some versions of transformers 4 would apply the default to a model that uses none.
  if config.use_sliding_window == false then config.sliding_window = values.sliding_window end
  rope.configure(config, values, origin)
  return config
end

local function traits_of(description, config, origin)
  local all, experts, each = {}, 0, nil
  for number = 1, config.num_hidden_layers do
    local place = ("%s: block %d"):format(origin, number)
    all[number] =
      read_traits(description.block and description.block(config, number), config, place)
    local count = all[number].experts and all[number].experts.count
    if count and each and count ~= each then
      files.refuse("%s has %d experts, and an earlier one %d", place, count, each)
    end
    experts, each = experts + (count or 0), count or each
    if experts > most_experts then
      files.refuse("%s: the model has over %d experts", origin, most_experts)
    end
  end
  return all
end

local function complete(rules, members)
  for _, rule in ipairs(rules) do
    local key = rule[1]
    -- transformers would take the default for a missing key, and refuse 30 for 30.0.
    if rule.nullable and rule[3] ~= nil then members[key] = members[key] or "null" end
    if rule.is_float and members[key] then members[key] = members[key]:gsub("^%d+$", "%0.0") end
  end
  -- transformers 4 warns of RoPE's numbers that are not spelt as floats.
  for _, key in ipairs { "rope_scaling", "rope_parameters" } do
    for _, name in ipairs(members[key] and { "factor", "beta_fast", "beta_slow" } or {}) do
      members[key] = members[key]:gsub("(" .. name .. '": %d+)([,\n])', "%1.0%2")
    end
  end
end

-- Attention is split by key-value heads, an MLP by its inner features, and the rest by vocabulary.
-- Each layer counts in those heads, so that whichever refuses a tp names the degrees that work.
local function layout(config, all_traits)
  local units = config.num_key_value_heads
  local column, row = { "column", units = units }, { "row", units = units }
  local gathered = { "column", units = units, gather = true }
  local modes = { embed_tokens = "row" } ---@type table<string, string|table>
  for _, traits in ipairs(all_traits) do
    local names, attention = traits.names, "layers.*.self_attn."
    local mlp = ("layers.*.%s.%s"):format(names.mlp, traits.experts and "experts.*." or "")
    local spans_heads = traits.qk_norms == "all"
    if traits.fused then -- only sections of one size can be cut alike
      local is_even = units == config.num_attention_heads and not spans_heads
      modes[attention .. "qkv_proj"] = is_even and { "column", units = units, sections = 3 }
        or gathered
      modes[mlp .. "gate_up_proj"] = { "column", units = units, sections = 2 }
    else
      modes[attention .. "q_proj"] = spans_heads and gathered or column
      modes[attention .. "k_proj"] = spans_heads and gathered or column
      modes[attention .. "v_proj"], modes[mlp .. names.gate], modes[mlp .. names.up] =
        column, column, column
    end
    modes[attention .. "o_proj"], modes[mlp .. names.down] = row, row
  end
  return modes
end

local function checked(description)
  local keys = {
    "model_type",
    "architecture",
    "defaults",
    "settings",
    "aliases",
    "block",
    "lora_targets",
    "presets",
  }
  check.that(type(description) == "table", description, caller, "the description", "a table")
  check.options(description, caller, unpack(keys))
  for i, key in ipairs(keys) do
    local value, kind =
      description[key], i <= 2 and "string" or key == "block" and "function" or "table"
    check.that(type(value) == kind or value == nil and i > 2, value, caller, key, "a " .. kind)
  end
  return description
end

---@param description zlua.Description
---@return zlua.Family
return function(description)
  local rules = rules_of(checked(description))
  local model_type, architecture = description.model_type, description.architecture
  local Class = Decoder:extend((architecture:gsub("ForCausalLM$", "")))
  local function traits(config) return traits_of(description, config, "the model's config") end
  return {
    model_type = model_type,
    Model = function(config) return Class(config, traits(config)) end,
    presets = description.presets or {},
    dropouts = dropouts_of(description),
    prefix = "model.",
    tied = { head = "lm_head.weight", embedding = "embed_tokens.weight" },
    lora_targets = description.lora_targets or { "q_proj", "v_proj" },
    layout = function(config) return layout(config, traits(config)) end,
    complete = function(members) complete(rules, members) end,
    configure = function(values, origin)
      local config = configure(rules, values, origin)
      config.model_type, config.architectures = model_type, { architecture }
      traits_of(description, config, origin)
      return config
    end,
    stored_as = function(name) -- files count layers and experts from 0
      return name:gsub("%.(%d+)%f[.]", function(number) return "." .. number - 1 end), false
    end,
    is_ignored = function(name) return name:find("rotary_emb%.inv_freq$") ~= nil end,
  }
end
