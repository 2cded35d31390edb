-- z.models.generate's options, and those that a generation_config.json gives.
local check = require "zlua.base.check"
local files = require "zlua.io.files"
local native = require "zlua.native"
local origins = require "zlua.models.origin"
local settings = require "zlua.models.settings"
local shard = require "zlua.chunk.shard"
local tables = require "zlua.base.tables"

local caller = "z.models.generate"

---@class zlua.GenerateOptions
---@field tokens integer? the most to make: 50, or as many as the model has positions for
---@field temperature number? 1 by default; 0 always takes the likeliest token
---@field top_k integer? choose among this many of the likeliest
---@field top_p number? and among the fewest whose probabilities add up to this
---@field min_p number? and among those with at least this fraction of the likeliest's probability
---@field repetition_penalty number? divides the logits of the tokens that the text has already
---@field generation_config boolean|string|nil take the defaults from the model's file, or from this one
---@field seed integer|integer[]|nil or one for each prompt; by default the one given to `z.seed`
---@field stop integer[]? ids that end the text and are not returned; by default the model's
---@field logprobs boolean? whether also to return log-probabilities, and the ids that ended the texts
---@field on_token fun(id: integer, prompt: integer?)? called with each as it is made
---@field cache table? in which a call on one prompt leaves its work, for the next to go on from

---With the defaults filled in.
---@class zlua.Generation: zlua.GenerateOptions
---@field tokens integer
---@field temperature number
---@field top_k integer
---@field top_p number
---@field min_p number
---@field repetition_penalty number
---@field longest number that a text may be, with its prompt
---@field seeds integer[]
---@field stops table<integer, true>

local function at_least_0(value)
  if type(value) ~= "number" or value < 0 then return "a number of at least 0" end
end

local function ids_test(value)
  return (type(value) == "table" and settings.list_of(settings.whole) or settings.whole)(value)
end

-- The defaults are transformers'. A setting that zlua lacks must be the one that does nothing.
local file_rules = {
  { "do_sample", settings.boolean, false },
  { "temperature", at_least_0, 1 },
  { "top_k", function(value) return at_least_0(value) or settings.whole(value) end, 50 },
  { "top_p", settings.fraction },
  { "min_p", settings.fraction },
  { "repetition_penalty", settings.positive },
  { "max_new_tokens", settings.count(2 ^ 31) },
  { "max_length", settings.count(2 ^ 31) },
  { "eos_token_id", ids_test },
}
for _, neutral in ipairs {
  { 0, "min_length min_new_tokens no_repeat_ngram_size epsilon_cutoff eta_cutoff penalty_alpha" },
  { 1, "num_beams num_beam_groups num_return_sequences typical_p guidance_scale" },
} do
  for key in neutral[2]:gmatch("%S+") do
    table.insert(file_rules, { key, settings.one_of(neutral[1]) })
  end
end
for _, key in ipairs {
  "bad_words_ids",
  "begin_suppress_tokens",
  "dola_layers",
  "exponential_decay_length_penalty",
  "forced_bos_token_id",
  "forced_eos_token_id",
  "force_words_ids",
  "max_time",
  "sequence_bias",
  "stop_strings",
  "suppress_tokens",
  "token_healing",
  "top_h",
  "watermarking_config",
} do
  table.insert(file_rules, { key, settings.absent })
end

local function from_file(model, given)
  check.that(given == true or type(given) == "string", given, caller, "generation_config", "a path")
  local values = given == true and origins.of(model).generation or nil
  if given == true and not values then
    files.refuse("the model has no %s to take settings from", origins.generation_name)
  end
  values = values or files.read_json(given)
  if values[1] ~= nil then files.refuse("%s is not a JSON object", given) end
  local config =
    settings.read(values, file_rules, given == true and origins.generation_name or given)
  return {
    tokens = config.max_new_tokens or config.max_length or 200,
    longest = not config.max_new_tokens and config.max_length or nil,
    temperature = config.do_sample and config.temperature or 0,
    top_k = config.top_k > 0 and config.top_k or nil,
    top_p = config.top_p,
    min_p = config.min_p,
    repetition_penalty = config.repetition_penalty,
  },
    origins.stop_ids_in(values.eos_token_id)
end

-- That of `z.seed`, on the first of the ranks that split the same layers, since they must agree.
local function default_seed(model)
  local own = native.random_state()
  shard.share_random_state(model)
  local seed = native.random_state()[1]
  native.set_random_state(own)
  return seed % 2 ^ 53
end

local function read_seeds(given, count)
  local is_list, seeds = type(given) == "table", {}
  check.that(
    not is_list or #given == count,
    given,
    caller,
    "seed",
    "a number, or one for each prompt"
  )
  for i = 1, count do
    seeds[i] = check.integer(is_list and given[i] or given, caller, "seed", 0)
  end
  return seeds
end

local keys = { "tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty" }
for _, key in ipairs { "generation_config", "seed", "stop", "logprobs", "on_token", "cache" } do
  table.insert(keys, key)
end

---@param model zlua.Module
---@param given zlua.GenerateOptions?
---@param count integer of prompts
---@return zlua.Generation
return function(model, given, count)
  given = check.options(given, caller, unpack(keys))
  local defaults, more_stops = {}, {}
  if given.generation_config then
    defaults, more_stops = from_file(model, given.generation_config)
  end
  local options = tables.merged(defaults, given)
  local stop_ids, stops = options.stop or model.stop_ids or {}, {}
  check.that(type(stop_ids) == "table", stop_ids, caller, "stop", "a list of ids")
  for _, ids in ipairs(native.is_dry() and {} or { stop_ids, more_stops }) do
    for _, id in ipairs(ids) do -- a plan is for the longest text
      stops[id] = true
    end
  end
  local cache = options.cache
  check.that(cache == nil or type(cache) == "table", cache, caller, "cache", "a table")
  if cache and count > 1 then check.fail("%s: a cache is for one prompt at a time", caller) end
  return {
    tokens = check.integer(options.tokens or 50, caller, "tokens", 0),
    temperature = check.number(options.temperature or 1, caller, "temperature", 0),
    top_k = check.integer(options.top_k or model.vocab_size, caller, "top_k", 1),
    top_p = check.number(options.top_p or 1, caller, "top_p", 0, 1),
    min_p = check.number(options.min_p or 0, caller, "min_p", 0, 1),
    repetition_penalty = check.number(
      options.repetition_penalty or 1,
      caller,
      "repetition_penalty",
      1e-6,
      1e6
    ),
    longest = not given.tokens and defaults.longest or math.huge,
    seeds = read_seeds(options.seed or default_seed(model), count),
    logprobs = check.boolean(options.logprobs, caller, "logprobs", false),
    on_token = options.on_token and check.callable(options.on_token, caller, "on_token"),
    cache = cache,
    stops = stops,
  }
end
