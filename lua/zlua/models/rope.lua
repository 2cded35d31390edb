-- Rotary position embeddings: their settings in a config.json, and the tables that those give.
local files = require "zlua.io.files"
local settings = require "zlua.models.settings"
local tables = require "zlua.base.tables"
local z = require "zlua.tensor"

local rope = {}

---@class zlua.RopeSettings
---@field rope_type "default"|"linear"|"llama3"|"yarn"|"longrope"
---@field rope_theta number
---@field partial_rotary_factor number?
---@field factor number?
---@field original_max_position_embeddings number?
---@field [string] any those of one type

local original = "original_max_position_embeddings"

-- A key that ends in ? may be left out.
local keys_of = {
  default = {},
  linear = { "factor" },
  llama3 = { "factor", "low_freq_factor", "high_freq_factor", original },
  yarn = {
    "factor?",
    original,
    "attention_factor?",
    "beta_fast?",
    "beta_slow?",
    "truncate?",
    "mscale?",
    "mscale_all_dim?",
  },
  longrope = { "short_factor", "long_factor", "factor?", original, "attention_factor?" },
}
local factors = settings.list_of(settings.positive)
local tests = { short_factor = factors, long_factor = factors, truncate = settings.boolean }

local function turned_width(scaling, config)
  return math.floor(config.head_dim * (scaling.partial_rotary_factor or 1))
end

local function check_fit(scaling, config, origin)
  local width = turned_width(scaling, config)
  if width % 2 ~= 0 or width == 0 then
    local what = width == config.head_dim and "head_dim" or "head_dim times partial_rotary_factor"
    files.refuse("%s: %s is %d, and RoPE needs pairs of elements", origin, what, width)
  elseif scaling.rope_type == "llama3" and scaling.high_freq_factor <= scaling.low_freq_factor then
    files.refuse("%s: high_freq_factor must be above low_freq_factor", origin)
  elseif scaling.rope_type == "yarn" and scaling.rope_theta <= 1 then
    files.refuse("%s: yarn RoPE needs a rope_theta above 1", origin)
  elseif scaling.rope_type == "longrope" and scaling[original] <= 1 then
    files.refuse("%s: longrope RoPE needs an %s above 1", origin, original)
  end
  for _, key in ipairs { "short_factor", "long_factor" } do
    if scaling[key] and #scaling[key] ~= width / 2 then
      files.refuse(
        "%s: %s has %d numbers, and RoPE needs %d",
        origin,
        key,
        #scaling[key],
        width / 2
      )
    end
  end
  return scaling
end

local function read_one(given, values, theta, config, origin)
  local kind = given.rope_type or given.type
  if kind == "su" or kind == "yarn" and given.long_factor then kind = "longrope" end -- older names
  local merged = setmetatable({
    rope_type = kind,
    rope_theta = given.rope_theta or theta,
    partial_rotary_factor = given.partial_rotary_factor or values.partial_rotary_factor,
  }, { __index = given })
  if kind == "yarn" or kind == "longrope" then
    merged[original] = values[original]
      or config[original]
      or given[original]
      or config.max_position_embeddings
  end
  local rules = {
    { "rope_type", settings.one_of("default", "linear", "llama3", "yarn", "longrope"), "default" },
    { "rope_theta", settings.positive },
    {
      "partial_rotary_factor",
      config.partial_rotary_factor and settings.fraction or settings.one_of(1),
    },
    { "full_attention", settings.absent }, -- settings for each type of layer
  }
  kind = settings.read(merged, rules, origin).rope_type
  for _, entry in ipairs(keys_of[kind]) do
    local key = entry:gsub("%?$", "")
    if merged[key] == nil and key == entry then
      files.refuse("%s: %s RoPE needs a %s", origin, kind, key)
    end
    rules[#rules + 1] = { key, tests[key] or settings.positive }
  end
  return check_fit(settings.read(merged, rules, origin), config, origin)
end

-- As transformers 4 has it, with the base and the fraction beside it.
local function as_scaling(parameters)
  if parameters.rope_type == "default" then return nil end
  local scaling = tables.merged(parameters, {})
  scaling.rope_theta, scaling.partial_rotary_factor = nil, nil
  if scaling.rope_type == "longrope" then -- Phi-3's config takes no other keys
    scaling.type, scaling.rope_type, scaling[original] = "longrope", nil, nil
  end
  return scaling
end

---Reads either spelling: transformers 5 has one object where 4 had a base and a scaling. Each
---ignores the other's, so the config gets both. One with a `rope_local_base_freq` gets settings for
---each type of layer.
---@param config zlua.DecoderConfig with the defaults that its family has
---@param values table a config.json
---@param origin string
function rope.configure(config, values, origin)
  local objects =
    { { "rope_scaling", settings.object, {} }, { "rope_parameters", settings.object, {} } }
  local spelt = settings.read(values, objects, origin)
  local given = next(spelt.rope_scaling) and spelt.rope_scaling or spelt.rope_parameters
  local main
  if config.rope_local_base_freq then
    local by_type = settings.read(spelt.rope_parameters, {
      { "full_attention", settings.object, given },
      { "sliding_attention", settings.object, {} },
    }, origin)
    local near =
      read_one(by_type.sliding_attention, values, config.rope_local_base_freq, config, origin)
    main = read_one(by_type.full_attention, values, config.rope_theta, config, origin)
    config.rope_parameters = { full_attention = main, sliding_attention = near } --[[@as table]]
    config.rope_local_base_freq = near.rope_theta
  else
    main = read_one(given, values, config.rope_theta, config, origin)
    config.rope_parameters = main
  end
  config.rope_theta, config.rope_scaling = main.rope_theta, as_scaling(main)
  if config.partial_rotary_factor then
    config.partial_rotary_factor = main.partial_rotary_factor or 1
  end
  if main.rope_type == "longrope" then config[original] = main[original] end
  -- Users add YaRN to a config as it is, and transformers 4 then warns of the positions.
  if main.rope_type == "yarn" and main.factor then
    local reach = math.min(math.floor(main.factor * main[original]), 2 ^ 24)
    config.max_position_embeddings = math.max(config.max_position_embeddings, reach)
  end
end

---@param config zlua.DecoderConfig
---@return integer? positions under LongRoPE, the most for which it has its short factors
function rope.longest_short(config)
  local scaling = config.rope_parameters
  return scaling.rope_type == "longrope" and scaling[original] or nil
end

local function clamp(fraction) return math.max(0, math.min(1, fraction)) end

local function yarn_bounds(scaling, width)
  local function pair_that_turns(turns, round)
    local pair = width
      * math.log(scaling[original] / (2 * math.pi * turns))
      / (2 * math.log(scaling.rope_theta))
    return scaling.truncate == false and pair or round(pair)
  end
  local low = math.max(pair_that_turns(scaling.beta_fast or 32, math.floor), 0)
  local high = math.min(pair_that_turns(scaling.beta_slow or 1, math.ceil), width - 1)
  return low, high == low and high + 0.001 or high
end

-- How far a pair's frequency goes from its own to that divided by the factor. In Llama 3's and
-- YaRN, short waves are kept, long ones are slowed, and those between are blended.
local function slowed_share(scaling, pair, frequency, width)
  if scaling.rope_type == "llama3" then
    local turns = scaling[original] * frequency / (2 * math.pi)
    return 1
      - clamp(
        (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
      )
  elseif scaling.rope_type == "yarn" then
    local low, high = yarn_bounds(scaling, width)
    return clamp((pair - low) / (high - low))
  end
  return scaling.rope_type == "linear" and 1 or 0
end

local function amplitude(scaling, factor)
  if scaling.attention_factor or factor <= 1 then return scaling.attention_factor or 1 end
  if scaling.rope_type == "longrope" then
    return math.sqrt(1 + math.log(factor) / math.log(scaling[original]))
  end
  if scaling.rope_type ~= "yarn" then return 1 end
  local function gain(scale) return 1 + 0.1 * scale * math.log(factor) end
  return scaling.mscale
      and scaling.mscale_all_dim
      and gain(scaling.mscale) / gain(scaling.mscale_all_dim)
    or gain(1)
end

---@param scaling zlua.RopeSettings
---@param config zlua.DecoderConfig
---@param positions zlua.Tensor
---@param is_long boolean
---@return zlua.Tensor[] tables the cosines and the sines, for each position and pair of elements
function rope.tables(scaling, config, positions, is_long)
  local width, frequencies = turned_width(scaling, config), {}
  local factor = scaling.factor
    or scaling[original] and config.max_position_embeddings / scaling[original]
    or 1
  local divisors = is_long and scaling.long_factor or scaling.short_factor or {}
  for pair = 0, width / 2 - 1 do
    local frequency = scaling.rope_theta ^ (-2 * pair / width)
    local slowed = slowed_share(scaling, pair, frequency, width)
    frequencies[pair + 1] = ((1 - slowed) * frequency + slowed * frequency / factor)
      / (divisors[pair + 1] or 1)
  end
  local angles, gain = positions:unsqueeze(-1) * z.tensor(frequencies), amplitude(scaling, factor)
  if gain == 1 then return { angles:cos(), angles:sin() } end
  return { angles:cos() * gain, angles:sin() * gain }
end

return rope
