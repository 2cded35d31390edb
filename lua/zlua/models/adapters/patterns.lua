-- PEFT's rank_pattern and alpha_pattern: regular expressions that give some layers their own values.
local files = require "zlua.io.files"
local native = require "zlua.native"
local settings = require "zlua.models.settings"

local patterns = {}

patterns.highest_rank = 2 ^ 16
patterns.keys = { "rank_pattern", "alpha_pattern" }

local tests =
  { rank_pattern = settings.count(patterns.highest_rank), alpha_pattern = settings.positive }

---@alias zlua.Patterns { [1]: string, [2]: number }[] in order, each with its value

-- The first syntax in it that PCRE2 may not read as Python does.
local function foreign_syntax(pattern)
  for escape in pattern:gmatch("\\.") do
    if escape:find("%w") and not escape:find("[dDwWsSbBA]") then return escape end
  end
  pattern = pattern:gsub("\\.", "_"):gsub("%(%?<?[=!]", "("):gsub("%(%?:", "(")
  return pattern:match("%([?*].?")
    or pattern:match("%[:%a+:%]")
    or pattern:match("{[%d,]* ")
    or pattern:match("{,")
end

---@param key string
---@param values table<string, number>
---@param order string[] of their patterns
---@param origin string for messages
---@return zlua.Patterns
function patterns.read(key, values, order, origin)
  local list = {}
  for i, pattern in ipairs(order) do
    if type(pattern) ~= "string" then
      files.refuse("%s: %s must map patterns to numbers", origin, key)
    end
    local expected, foreign = tests[key](values[pattern]), foreign_syntax(pattern)
    if expected or values[pattern] ~= values[pattern] or values[pattern] == math.huge then
      files.refuse(
        "%s: %s needs %s for '%.60s'",
        origin,
        key,
        expected or "a finite number",
        pattern
      )
    elseif foreign then
      files.refuse(
        "%s: %s has '%.60s', and zlua cannot match its %.9s",
        origin,
        key,
        pattern,
        foreign
      )
    end
    list[i] = { pattern, values[pattern] }
  end
  return list
end

---The first pattern that matches the end of each name, from the start of one of its parts.
---@param config table
---@param key string
---@param names string[]
---@return table<string, { [1]: string, [2]: number }> entries by name
function patterns.match(config, key, names)
  local entries = {}
  for _, entry in ipairs(config[key]) do
    local matches, problem = native.match_starts(("(.*\\.)?(%s)$"):format(entry[1]), names)
    if not matches then files.refuse("%s has '%.60s', which fails: %s", key, entry[1], problem) end
    ---@cast matches -nil
    for i, name in ipairs(names) do
      entries[name] = entries[name] or matches[i] and entry or nil
    end
  end
  return entries
end

---A function that gives the rank and the scale for any of the names.
---@param config table
---@param names string[]
---@return fun(name: string): integer, number
function patterns.sizer(config, names)
  local ranks = patterns.match(config, "rank_pattern", names)
  local alphas = patterns.match(config, "alpha_pattern", names)
  return function(name)
    local rank = ranks[name] and ranks[name][2] or config.r
    local alpha = alphas[name] and alphas[name][2] or config.lora_alpha
    return rank, alpha / (config.use_rslora and math.sqrt(rank) or rank)
  end
end

return patterns
