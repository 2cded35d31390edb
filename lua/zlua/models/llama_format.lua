-- Llama, Qwen2 and Qwen3 in a Hugging Face folder: config.json, tensors' names, and a preset.
local files = require "zlua.io.files"
local rope = require "zlua.models.rope"
local settings = require "zlua.models.settings"

---@class zlua.LlamaConfig
---@field model_type "llama"|"qwen2"|"qwen3"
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
---@field attention_bias boolean?
---@field mlp_bias boolean?
---@field tie_word_embeddings boolean
---@field pad_token_id integer?
---@field rope_parameters zlua.RopeSettings

local function all_full(value)
  for _, kind in ipairs(type(value) == "table" and value or { false }) do
    if kind ~= "full_attention" then return '"full_attention" for every layer' end
  end
end

local function rules_with(defaults, own_rules)
  return {
    { "vocab_size", settings.count(2 ^ 24), defaults.vocab_size },
    { "hidden_size", settings.count(2 ^ 20), 4096 },
    { "intermediate_size", settings.count(2 ^ 22), defaults.intermediate_size },
    { "num_hidden_layers", settings.count(1024), 32 },
    { "num_attention_heads", settings.count(2 ^ 12), 32 },
    { "num_key_value_heads", settings.count(2 ^ 12) },
    { "head_dim", settings.count(2 ^ 12), defaults.head_dim },
    { "max_position_embeddings", settings.count(2 ^ 24), defaults.positions },
    { "rms_norm_eps", settings.fraction, 1e-6 },
    { "initializer_range", settings.fraction, 0.02 },
    { "attention_dropout", settings.fraction, 0 },
    { "hidden_act", settings.one_of("silu", "swish"), "silu" },
    { "tie_word_embeddings", settings.boolean, false },
    { "layer_types", all_full },
    { "is_causal", settings.one_of(true) },
    { "bos_token_id", settings.anything },
    { "eos_token_id", settings.anything },
    { "pad_token_id", settings.whole },
    unpack(own_rules),
  }
end

local function configure(rules, values, origin)
  local config = settings.read(values, rules, origin)
  local heads = config.num_attention_heads
  config.num_key_value_heads = config.num_key_value_heads or heads
  config.head_dim = config.head_dim or math.floor(config.hidden_size / heads)
  if heads % config.num_key_value_heads ~= 0 then
    local format = "%s: num_key_value_heads (%d) must divide num_attention_heads (%d)"
    files.refuse(format, origin, config.num_key_value_heads, heads)
  elseif config.head_dim % 2 ~= 0 or config.head_dim == 0 then
    files.refuse("%s: head_dim is %d, and RoPE needs pairs of elements", origin, config.head_dim)
  elseif math.abs((config.pad_token_id or 0) + 0.5) > config.vocab_size then
    files.refuse("%s: pad_token_id (%d) is outside the vocabulary", origin, config.pad_token_id)
  end
  -- Each version of transformers ignores the other's spelling, so an export has both.
  local scaling = rope.read(values, origin)
  config.rope_theta, scaling.rope_theta = scaling.rope_theta, nil
  config.rope_scaling = scaling.rope_type ~= "default" and scaling or nil
  config.rope_parameters = rope.read(values, origin)
  return config
end

local function complete(members)
  -- Where it is missing, transformers takes a default window.
  if members.use_sliding_window then members.sliding_window = members.sliding_window or "null" end
  -- transformers 4 warns of a RoPE factor that is not spelt as a float.
  for _, key in ipairs { "rope_scaling", "rope_parameters" } do
    members[key] = members[key] and members[key]:gsub('(factor": %d+)([,\n])', "%1.0%2")
  end
end

-- Attention is split by key-value heads, the MLP by its inner features, and the rest by vocabulary.
-- Each layer counts in those heads, so that whichever refuses a tp names the degrees that work.
local function layout(config)
  local column = { "column", units = config.num_key_value_heads }
  local row = { "row", units = config.num_key_value_heads }
  return {
    embed_tokens = "row",
    ["layers.*.self_attn.q_proj"] = column,
    ["layers.*.self_attn.k_proj"] = column,
    ["layers.*.self_attn.v_proj"] = column,
    ["layers.*.self_attn.o_proj"] = row,
    ["layers.*.mlp.gate_proj"] = column,
    ["layers.*.mlp.up_proj"] = column,
    ["layers.*.mlp.down_proj"] = row,
    lm_head = not config.tie_word_embeddings and { "column", uneven = true } or nil,
  }
end

---@param model_type string
---@param architecture string
---@param rules table
---@param presets table?
---@return zlua.Family
local function family(model_type, architecture, rules, presets)
  return {
    model_type = model_type,
    Model = require "zlua.models.llama",
    presets = presets or {},
    dropouts = { "attention_dropout" },
    prefix = "model.",
    tied = { head = "lm_head.weight", embedding = "embed_tokens.weight" },
    lora_targets = { "q_proj", "v_proj" },
    layout = layout,
    complete = complete,
    configure = function(values, origin)
      local config = configure(rules, values, origin)
      config.model_type, config.architectures = model_type, { architecture }
      return config
    end,
    stored_as = function(name) -- files count layers from 0
      return name:gsub("^layers%.(%d+)", function(layer) return "layers." .. layer - 1 end), false
    end,
    is_ignored = function(name) return name:find("rotary_emb%.inv_freq$") ~= nil end,
  }
end

local attention_bias = { "attention_bias", settings.boolean, false }
local no_window = { "use_sliding_window", settings.one_of(false), false }

local llama = rules_with(
  { vocab_size = 32000, intermediate_size = 11008, positions = 2048 },
  { attention_bias, { "mlp_bias", settings.boolean, false } }
)
local qwen2 = rules_with(
  { vocab_size = 151936, intermediate_size = 22016, positions = 32768 },
  { no_window }
)
local qwen3 = rules_with(
  { vocab_size = 151936, intermediate_size = 22016, positions = 32768, head_dim = 128 },
  { attention_bias, no_window }
)

local smollm2 = {
  vocab_size = 49152,
  hidden_size = 576,
  intermediate_size = 1536,
  num_hidden_layers = 30,
  num_attention_heads = 9,
  num_key_value_heads = 3,
  max_position_embeddings = 8192,
  rms_norm_eps = 1e-5,
  rope_theta = 100000,
  tie_word_embeddings = true,
  bos_token_id = 0,
  eos_token_id = 0,
}

return {
  family("llama", "LlamaForCausalLM", llama, { ["smollm2-135m"] = smollm2 }),
  family("qwen2", "Qwen2ForCausalLM", qwen2),
  family("qwen3", "Qwen3ForCausalLM", qwen3),
}
