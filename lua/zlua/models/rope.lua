-- Rotary position embeddings: their settings in a config.json, and the frequencies that those give.
local files = require "zlua.io.files"
local settings = require "zlua.models.settings"

local rope = {}

---@class zlua.RopeSettings
---@field rope_type "default"|"linear"|"llama3"
---@field rope_theta number
---@field factor number?
---@field low_freq_factor number?
---@field high_freq_factor number?
---@field original_max_position_embeddings number?

local needed = {
  default = {},
  linear = { "factor" },
  llama3 = { "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings" },
}

---Reads either spelling: transformers 5 has one object where 4 had a base and a scaling.
---@param values table a config.json
---@param origin string
---@return zlua.RopeSettings
function rope.read(values, origin)
  settings.read(
    values,
    { { "rope_scaling", settings.object }, { "rope_parameters", settings.object } },
    origin
  )
  local given = next(values.rope_scaling or {}) and values.rope_scaling
    or values.rope_parameters
    or {}
  local merged = setmetatable({
    rope_type = given.rope_type or given.type,
    rope_theta = given.rope_theta or values.rope_theta,
    partial_rotary_factor = given.partial_rotary_factor or values.partial_rotary_factor,
  }, { __index = given })
  local rules = {
    { "rope_type", settings.one_of("default", "linear", "llama3"), "default" },
    { "rope_theta", settings.positive, 10000 },
    { "partial_rotary_factor", settings.one_of(1) },
    { "full_attention", settings.absent }, -- settings for each type of layer
  }
  local kind = settings.read(merged, rules, origin).rope_type
  for _, key in ipairs(needed[kind]) do
    if merged[key] == nil then files.refuse("%s: %s RoPE needs a %s", origin, kind, key) end
    rules[#rules + 1] = { key, settings.positive }
  end
  local read = settings.read(merged, rules, origin)
  if kind == "llama3" and read.high_freq_factor <= read.low_freq_factor then
    files.refuse("%s: high_freq_factor must be above low_freq_factor", origin)
  end
  return read
end

-- Short waves are kept, long ones are slowed, and those between are blended.
local function llama3(frequency, scaling)
  local turns = scaling.original_max_position_embeddings * frequency / (2 * math.pi)
  local kept = (turns - scaling.low_freq_factor)
    / (scaling.high_freq_factor - scaling.low_freq_factor)
  kept = math.max(0, math.min(1, kept))
  return kept * frequency + (1 - kept) * frequency / scaling.factor
end

---@param scaling zlua.RopeSettings
---@param width integer of a head
---@return number[] frequencies in radians a position, one for each pair of elements
function rope.frequencies(scaling, width)
  local frequencies = {}
  for i = 1, width / 2 do
    local frequency = scaling.rope_theta ^ (-2 * (i - 1) / width)
    frequencies[i] = scaling.rope_type == "llama3" and llama3(frequency, scaling)
      or frequency / (scaling.factor or 1)
  end
  return frequencies
end

return rope
