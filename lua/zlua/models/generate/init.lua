-- z.models.generate: a batch of texts that grow a token at a time.
local check = require "zlua.base.check"
local choose = require "zlua.models.generate.sampling"
local dist = require "zlua.dist"
local inference = require "zlua.nn.inference"
local iteration = require "zlua.execution.iteration"
local native = require "zlua.native"
local new_cache = require "zlua.models.generate.cache"
local parts = require "zlua.models.language_model"
local read_options = require "zlua.models.generate.options"
local z = require "zlua.tensor"

local caller = "z.models.generate"
local longest_pass = 512 -- tokens of the prompts, which bounds the activations
local least_saved = 32 -- tokens, for a shared beginning to be worth a pass of its own

---One prompt, and what has been made of it.
---@class zlua.Text
---@field number integer among the prompts
---@field ids integer[] the prompt's, and then those made
---@field made integer[]
---@field logprobs number[]
---@field most integer that may be made
---@field stream integer how many earlier prompts are the same, with the same seed
---@field padding integer the columns of the cache before it
---@field ending integer|false the id that stopped it

---@class zlua.Batch
---@field model zlua.Module
---@field options zlua.Generation
---@field rows zlua.Text[] those that are going, as the cache has them
---@field cache zlua.Cache?
---@field is_list boolean whether the prompts came as one

local function last_logits(model, ids, cache, positions)
  local function head(x, weight) return parts.logits(model, x:select(2, -1), weight) end
  return model(ids, head, cache, positions):to("float32")
end

-- Runs the cache's next columns for its first rows. The ranks take their passes together.
local function pass(batch, rows, columns)
  dist.all_reduce(1)
  local cache, ids, positions, is_padded = batch.cache, {}, {}, false
  cache.totals = {}
  for row = 1, rows do
    local text = batch.rows[row]
    ids[row], positions[row], cache.totals[row] = {}, {}, #text.ids
    for i = 1, columns do
      local place = cache.length + i - text.padding
      ids[row][i], positions[row][i] = text.ids[place] or 0, math.max(place - 1, 0)
    end
    is_padded = is_padded or text.padding > 0
  end
  local integers = { dtype = "int64" }
  positions = is_padded and z.tensor(positions, integers) or nil
  return iteration.run(caller, last_logits, batch.model, z.tensor(ids, integers), cache, positions)
end

local function longer_first(a, b) return #a.ids > #b.ids or #a.ids == #b.ids and a.number < b.number end

-- Puts the distinct texts first, from the longest down. Returns their count, and for each row the
-- one that has its text.
local function arrange(batch)
  local distinct, repeats, row_of, sources = {}, {}, {}, {}
  table.sort(batch.rows, longer_first)
  for _, text in ipairs(batch.rows) do
    local key = table.concat(text.ids, " ")
    if row_of[key] then
      table.insert(repeats, { text = text, source = row_of[key] })
    else
      table.insert(distinct, text)
      row_of[key], sources[#distinct] = #distinct, #distinct
    end
  end
  local count = #distinct
  for i, other in ipairs(repeats) do
    distinct[count + i], sources[count + i] = other.text, other.source
  end
  batch.rows = distinct
  return count, sources
end

local function is_long(model, length) return length > (model.longest_short or math.huge) end

local function common_length(a, b, most)
  local length = 0
  while length < most and a[length + 1] == b[length + 1] do
    length = length + 1
  end
  return length
end

-- Takes what an earlier call has worked out of the same beginning.
local function resume(batch, kept)
  local earlier, ids = kept.cache, batch.rows[1].ids
  kept.cache = nil
  if not earlier or kept.model ~= batch.model then return end
  local same = common_length(kept.ids, ids, math.min(earlier.length, #ids - 1))
  local is_alike = is_long(batch.model, earlier.length) == is_long(batch.model, #ids)
  if same > 0 and is_alike then batch.cache:take_over(earlier, same) end
end

-- Reads once what all the texts begin with, such as a system message. Returns its length.
local function share_beginning(batch, distinct)
  local longest, shortest = batch.rows[1].ids, batch.rows[distinct].ids
  local is_alike = is_long(batch.model, #longest) == is_long(batch.model, #shortest)
  local shared = distinct > 1 and is_alike and not native.is_dry() and #shortest - 1 or 0
  for row = 2, distinct do
    shared = common_length(longest, batch.rows[row].ids, shared)
  end
  if shared * (distinct - 1) < least_saved then return 0 end
  while batch.cache.length < shared do
    pass(batch, 1, math.min(longest_pass, shared - batch.cache.length))
  end
  for row = 2, distinct do
    batch.cache:copy_row(1, row, batch.rows[row].padding)
  end
  return shared
end

-- The rows whose own tokens have begun by the end of the next pass, and its columns.
local function next_pass(batch, distinct, length, shared)
  local done, rows = batch.cache.length, 0
  local columns = math.min(longest_pass, length - done)
  while rows < distinct do
    local before = batch.rows[rows + 1].padding + shared - done
    local fewer = math.max(1, math.min(columns, math.floor(longest_pass / (rows + 1))))
    if before >= fewer then return rows, math.min(before, columns) end
    rows, columns = rows + 1, fewer
  end
  return rows, columns
end

-- Fills a new cache with the texts so far, each distinct one once, and returns the next logits.
local function fill(batch)
  local distinct, sources = arrange(batch)
  local length, most_left = #batch.rows[1].ids, 0
  for _, text in ipairs(batch.rows) do
    text.padding, most_left = length - #text.ids, math.max(most_left, text.most - #text.made)
  end
  batch.cache = new_cache(#batch.rows, length + most_left - 1)
  if batch.options.cache then resume(batch, batch.options.cache) end
  local shared = share_beginning(batch, distinct)
  local logits
  repeat
    logits = pass(batch, next_pass(batch, distinct, length, shared))
  until batch.cache.length == length
  if distinct == #batch.rows then return logits end
  for row = distinct + 1, #batch.rows do
    batch.cache:copy_row(sources[row], row)
  end
  return logits:index_select(1, z.tensor(sources, { dtype = "int64" }) - 1)
end

-- Counted apart from the runtime's draws, which generating must not disturb.
local function uniform(batch, text)
  return native.shuffle(#text.made, 2 ^ 48, batch.options.seeds[text.number], text.stream) / 2 ^ 48
end

local function add(batch, text, id, logprob)
  if batch.options.stops[id] then
    text.ending = id
    return
  end
  local count = #text.made + 1
  text.ids[#text.ids + 1], text.made[count], text.logprobs[count] = id, id, logprob
  if batch.options.on_token then
    batch.options.on_token(id, unpack(batch.is_list and { text.number } or {}))
  end
  -- Later tokens need no more memory than the second, so a dry run only repeats that.
  if native.is_dry() and count >= 2 and count < text.most then
    return add(batch, text, id, logprob)
  end
end

-- Adds a token to each text. The last row takes the place of one that has finished.
local function grow(batch, logits)
  local rows, texts, uniforms = batch.rows, {}, {}
  for row, text in ipairs(rows) do
    texts[row], uniforms[row] = text.ids, uniform(batch, text)
  end
  local ids, logprobs = choose(logits, texts, uniforms, batch.options)
  for row, text in ipairs(rows) do
    add(batch, text, ids[row], logprobs and logprobs[row])
  end
  for row = #rows, 1, -1 do
    if rows[row].ending or #rows[row].made == rows[row].most then
      batch.cache:copy_row(#rows, row)
      rows[row] = rows[#rows]
      rows[#rows] = nil
    end
  end
end

-- LongRoPE turns a long text otherwise, from its first token on.
local function is_stale(batch)
  for _, text in ipairs(batch.rows) do
    if #text.ids - 1 == batch.model.longest_short then return true end
  end
  return not batch.cache
end

local function run(batch)
  while batch.rows[1] do
    grow(batch, is_stale(batch) and fill(batch) or pass(batch, #batch.rows, 1))
  end
  while dist.all_reduce(0) > 0 do
    iteration.run(caller, last_logits, batch.model, z.tensor({ { 0 } }, { dtype = "int64" }))
  end
end

local function read_texts(model, prompts, options)
  local texts, streams = {}, {}
  local expected = ("a list of 1 to %d ids"):format(model.positions)
  for number, prompt in ipairs(prompts) do
    local what = #prompts > 1 and "prompt " .. number or "the prompt"
    local fits = type(prompt) == "table" and #prompt >= 1 and #prompt <= model.positions
    check.that(fits, prompt, caller, what, expected)
    local ids = {}
    for i = 1, #prompt do
      ids[i] = check.integer(prompt[i], caller, "each id of " .. what, 0, model.vocab_size - 1)
    end
    local key = ("%.0f %s"):format(options.seeds[number], table.concat(ids, " "))
    streams[key] = (streams[key] or -1) + 1
    texts[number] = {
      number = number,
      ids = ids,
      made = {},
      logprobs = {},
      most = math.min(options.tokens, model.positions - #ids + 1, options.longest - #ids),
      stream = streams[key],
      ending = false,
    }
  end
  return texts
end

local function each(texts, field, is_batch)
  local values = {}
  for i, text in ipairs(texts) do
    values[i] = text[field]
  end
  return is_batch and values or values[1]
end

---Collective. Ranks may give different prompts and options, but for those that split the same
---layers. One that has finished keeps in step with the rest. Given a list of prompts, each result
---is a list with an item for each.
---@param model zlua.Module from `z.models.load`
---@param prompt integer[]|integer[][] token ids
---@param options zlua.GenerateOptions?
---@return any ids the new ones
---@return any logprobs of those, with that option
---@return any ending likewise: the id that stopped the text, or false
return function(model, prompt, options)
  local is_model = type(model) == "table" and model.features
  check.that(is_model, model, caller, "the model", "one that z.models.load made")
  local is_batch = type(prompt) == "table" and type(prompt[1]) == "table"
  local prompts = is_batch and prompt or { prompt or false }
  local chosen = read_options(model, options, #prompts)
  local texts, kept = read_texts(model, prompts, chosen), chosen.cache
  local batch = { model = model, options = chosen, rows = {}, is_list = is_batch }
  for _, text in ipairs(texts) do
    if text.most > 0 then table.insert(batch.rows, text) end
  end
  inference.evaluating(model, run, batch)
  if kept and batch.cache then
    kept.model, kept.cache, kept.ids = model, batch.cache, texts[1].ids
  end
  local made = each(texts, "made", is_batch)
  if not chosen.logprobs then return made end
  return made, each(texts, "logprobs", is_batch), each(texts, "ending", is_batch)
end
