-- Generating tokens one at a time, with a key-value cache.
local check = require "zlua.check"
local dist = require "zlua.dist"
local files = require "zlua.io.files"
local inference = require "zlua.nn.inference"
local native = require "zlua.native"
local parts = require "zlua.models.language_model"
local shard = require "zlua.shard"
local z = require "zlua.tensor"

local caller = "z.models.generate"
local longest_pass = 512 -- tokens of the prompt, which bounds the activations

---Each attention layer's keys and values so far.
---@class zlua.Cache
---@field length integer the positions that it holds
---@field total integer those of the whole text so far, which may come in several passes
---@field package capacity integer
---@field package layers table<zlua.Module, zlua.Tensor[]>
local Cache = {}
Cache.__index = Cache

---Stores a layer's next keys and values, and returns all of them.
---@param layer zlua.Module
---@param ... zlua.Tensor [batch, heads, positions, width]
---@return zlua.Tensor ...
function Cache:extend(layer, ...)
  local stores, whole = self.layers[layer] or {}, {}
  self.layers[layer] = stores
  for i, new in ipairs { ... } do
    local batch, heads, positions, width = unpack(new:shape())
    stores[i] = stores[i]
      or z.zeros(batch, heads, self.capacity, width, { dtype = new:dtype() })
        :redistribute(new:spec())
    stores[i]:narrow(3, self.length + 1, positions):copy_(new)
    whole[i] = stores[i]:narrow(3, 1, self.length + positions)
  end
  return unpack(whole)
end

-- Counted apart from the runtime's draws, which generating must not disturb.
local function uniform(seed, index) return native.shuffle(index, 2 ^ 48, seed, 0) / 2 ^ 48 end

-- That of `z.seed`, on the first of the ranks that split the same layers, since they must agree.
local function default_seed(model)
  local own = native.random_state()
  shard.share_random_state(model)
  local seed = native.random_state()[1]
  native.set_random_state(own)
  return seed % 2 ^ 53
end

local function pick(logits, options, index)
  local highest = logits:max():item()
  if highest - highest ~= 0 then files.refuse("the model's logits are not finite") end
  if options.temperature == 0 then return logits:argmax(1):item() end
  local best, ids = logits:topk(math.min(options.top_k, #logits))
  local sums = ((best - best[1]) / options.temperature):softmax(1):cumsum(1)
  local kept = math.min(sums:lt(options.top_p):sum():item() + 1, #sums)
  local target = uniform(options.seed, index) * sums[kept]:item()
  return ids[math.min(sums:le(target):sum():item() + 1, kept)]:item()
end

local function last_logits(model, ids, cache)
  local function head(x, weight) return parts.logits(model, x:select(2, -1), weight) end
  return model(z.tensor({ ids }, { dtype = "int64" }), head, cache)[1]:to("float32")
end

---@class zlua.GenerateOptions
---@field tokens integer? the most to make: 50, or as many as the model has positions for
---@field temperature number? 1 by default; 0 always takes the likeliest token
---@field top_k integer? choose among this many of the likeliest
---@field top_p number? and among the fewest whose probabilities add up to this
---@field seed integer? by default the one given to `z.seed`
---@field stop integer[]? ids that end the text and are not returned; by default the model's
---@field on_token fun(id: integer)? called with each as it is made

local function read_options(model, prompt, options)
  options = check.options(
    options,
    caller,
    "tokens",
    "temperature",
    "top_k",
    "top_p",
    "seed",
    "stop",
    "on_token"
  )
  local stop_ids, stops = options.stop or model.stop_ids or {}, {}
  check.that(type(stop_ids) == "table", stop_ids, caller, "stop", "a list of ids")
  for _, id in ipairs(native.is_dry() and {} or stop_ids) do -- a plan is for the longest text
    stops[id] = true
  end
  local tokens = check.integer(options.tokens or 50, caller, "tokens", 0)
  return {
    tokens = math.min(tokens, model.positions - #prompt + 1),
    temperature = check.number(options.temperature or 1, caller, "temperature", 0),
    top_k = check.integer(options.top_k or model.vocab_size, caller, "top_k", 1),
    top_p = check.number(options.top_p or 1, caller, "top_p", 0, 1),
    seed = check.integer(options.seed or default_seed(model), caller, "seed", 0),
    on_token = options.on_token and check.callable(options.on_token, caller, "on_token"),
    stops = stops,
  }
end

---Collective. Ranks may give different prompts and options, but for those that split the same
---layers. One that has finished keeps in step with the rest.
---@param model zlua.Module from `z.models.load`
---@param prompt integer[] token ids
---@param options zlua.GenerateOptions?
---@return integer[] ids the new ones
return function(model, prompt, options)
  check.that(
    type(model) == "table" and model.features,
    model,
    caller,
    "the model",
    "one that z.models.load made"
  )
  local fits = type(prompt) == "table" and #prompt >= 1 and #prompt <= model.positions
  check.that(fits, prompt, caller, "the prompt", ("a list of 1 to %d ids"):format(model.positions))
  local chosen = read_options(model, prompt, options)
  local cache =
    setmetatable({ length = 0, capacity = #prompt + chosen.tokens - 1, layers = {} }, Cache)
  local made, going = {}, chosen.tokens > 0
  cache.total = #prompt
  local function add(id)
    made[#made + 1], cache.total = id, cache.total + 1
    -- LongRoPE turns a long text otherwise, from its first token on.
    if cache.total - 1 == model.longest_short then cache.length = 0 end
    if chosen.on_token then chosen.on_token(id) end
  end
  while dist.all_reduce(going and 1 or 0) > 0 do
    local ids = { 0 }
    for i = 1, going and math.min(longest_pass, cache.total - cache.length) or 0 do
      local position = cache.length + i
      ids[i] = position > #prompt and made[position - #prompt] or prompt[position]
    end
    local logits = inference(caller, model, last_logits, model, ids, going and cache or nil)
    if going and cache.length == cache.total then
      local id = pick(logits, chosen, #made)
      if not chosen.stops[id] then add(id) end
      -- Later tokens need no more memory than the second, so a dry run only repeats that.
      while native.is_dry() and #made >= 2 and #made < chosen.tokens do
        add(id)
      end
      going = not chosen.stops[id] and #made < chosen.tokens
    end
  end
  return made
end
