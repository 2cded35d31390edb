-- How one block of a decoder differs from Llama's, as a family's description gives it.
local check = require "zlua.base.check"
local Module = require("zlua.nn.module").Module
local settings = require "zlua.models.settings"
local tables = require "zlua.base.tables"

---@class zlua.ExpertTraits
---@field count integer
---@field active integer how many a token goes through
---@field width integer the inner size of each
---@field renormalize boolean? the chosen experts' probabilities, to a sum of 1
---@field jitter number? in training, the inputs are multiplied by noise this far from 1

---@class zlua.Traits
---@field window integer? how many of the latest positions attention sees
---@field rope zlua.RopeSettings|false|nil the config's by default
---@field score_scale number? 1 / sqrt(head_dim) by default
---@field score_cap number?
---@field qk_norms "head"|"all"|nil whether the norms of q and k take each head, or all together
---@field qkv_bias boolean? `attention_bias` by default, as is `output_bias`
---@field output_bias boolean?
---@field mlp_bias boolean? `mlp_bias` by default
---@field fused boolean? one `qkv_proj` and one `gate_up_proj`
---@field activation "silu"|"gelu"|nil
---@field branch_scale number?
---@field dropout number? of each branch
---@field experts zlua.ExpertTraits?
---@field names table<string, string|false> of the parts; false for a norm that is not there
---@field offset_norms boolean? they multiply by 1 + weight
---@field embedding_scale number?
---@field logit_scale number?
---@field logit_cap number?

local most_experts = 2 ^ 12

-- A part is a field of its block or its MLP, beside these and those of any module.
local own_fields =
  " self_attn names rope recompute branch_scale branch_dropout gate_up_proj is_gelu "

local function is_name(value)
  if type(value) ~= "string" or not value:find("^%a[%w_]*$") then return "a name" end
  if Module[value] or own_fields:find(" " .. value .. " ") then
    return "a name that is not taken"
  end
end

local function or_false(test)
  return function(value) return value ~= false and test(value) or nil end
end

local rules = {
  { "window", or_false(settings.count(2 ^ 53)) },
  { "rope", or_false(settings.object) },
  { "score_scale", settings.positive },
  { "score_cap", settings.positive },
  { "qk_norms", settings.one_of("head", "all") },
  { "qkv_bias", settings.boolean },
  { "output_bias", settings.boolean },
  { "mlp_bias", settings.boolean },
  { "fused", settings.boolean },
  { "activation", settings.one_of("silu", "gelu"), "silu" },
  { "branch_scale", settings.positive },
  { "dropout", settings.fraction },
  { "experts", or_false(settings.object) },
  { "names", settings.object, {} },
  { "offset_norms", settings.boolean },
  { "embedding_scale", settings.positive },
  { "logit_scale", settings.positive },
  { "logit_cap", settings.positive },
}

local name_rules = {
  { "before_attention", or_false(is_name), "input_layernorm" },
  { "after_attention", or_false(is_name), false },
  { "before_mlp", or_false(is_name), "post_attention_layernorm" },
  { "after_mlp", or_false(is_name), false },
  { "mlp", is_name, "mlp" },
  { "gate", is_name, "gate_proj" },
  { "up", is_name, "up_proj" },
  { "down", is_name, "down_proj" },
}

local function read(given, own_rules, origin)
  local keys = {}
  for i, rule in ipairs(own_rules) do
    keys[i] = rule[1]
  end
  return settings.read(check.options(given, origin, unpack(keys)), own_rules, origin)
end

local function read_names(given, origin)
  local names, roles = read(given, name_rules, origin), {}
  for _, role in ipairs(tables.sorted_keys(names)) do
    local name = names[role]
    if roles[name] then
      check.fail("%s: %s and %s are both named %s", origin, roles[name], role, name)
    end
    if name then roles[name] = role end
  end
  return names
end

local function read_experts(given, origin)
  local count = type(given.count) == "number" and given.count or 1
  local experts = read(given, {
    { "count", settings.count(most_experts) },
    { "active", settings.count(count) },
    { "width", settings.count(2 ^ 22) },
    { "renormalize", settings.boolean },
    { "jitter", settings.fraction },
  }, origin)
  if not (experts.count and experts.active and experts.width) then
    check.fail("%s: experts need a count, how many are active, and a width", origin)
  end
  return experts
end

---Checks what a description's `block` returned, and fills in Llama's ways.
---@param given table?
---@param config zlua.DecoderConfig
---@param origin string for messages
---@return zlua.Traits
return function(given, config, origin)
  local traits = read(given, rules, origin)
  traits.names, traits.window = read_names(traits.names, origin), traits.window or nil
  traits.experts = traits.experts and read_experts(traits.experts, origin) or nil
  local main = config.rope_parameters.full_attention or config.rope_parameters
  if traits.rope == nil then traits.rope = main end
  if
    traits.rope
    and traits.rope ~= main
    and traits.rope ~= config.rope_parameters.sliding_attention
  then
    check.fail("%s: rope must be false, or settings from config.rope_parameters", origin)
  end
  for trait, key in pairs {
    qkv_bias = "attention_bias",
    output_bias = "attention_bias",
    mlp_bias = "mlp_bias",
  } do
    if traits[trait] == nil then traits[trait] = config[key] end
  end
  return traits
end
