-- Batches of token sequences. A step's batch depends only on the seed and the step, so it is the
-- same on any number of ranks, and the step is all the position that a loader has.
local agree = require "zlua.data.agreement"
local check = require "zlua.base.check"
local files = require "zlua.io.files"
local native = require "zlua.native"
local prompts = require "zlua.data.prompts"
local read_batch = require("zlua.data.batch").read
local rows = require "zlua.data.rows"
local sets = require "zlua.data.sets"
local wording = require "zlua.base.wording"

local most_default_tokens = 4096 -- in a micro-batch
local state_version = 2 -- 0.1.0 wrote none

-- `place` counts the samples of the whole run, from 0.
local function sample_at(loader, place)
  local function order(number, count)
    local sample, epoch = number % count, math.floor(number / count)
    return loader.shuffle and native.shuffle(sample, count, loader.seed, epoch) or sample
  end
  return loader.source.draw and loader.source.draw(place, order) or order(place, loader.samples)
end

---Some of a step's samples. Nothing is read until `read` is called.
---@class zlua.MicroBatch
---@field loader zlua.Loader
---@field package first integer its first sample's place in the run, from 0
---@field package count integer
---@field package failures table?
local MicroBatch = {}
MicroBatch.__index = MicroBatch

-- `z.accumulate` calls this, since making a loader is not collective. With a list of `failures`, a
-- read that fails adds to it and gives a batch without labels, so that the rank can keep in step.
function MicroBatch:__deal(group, failures)
  agree(self.loader, group)
  self.failures = failures
end

local function read(self)
  local loader, samples = self.loader, self:samples()
  if loader.rows == "prompts" then
    return prompts.read(loader.source, samples, loader.seed, self.first)
  end
  return read_batch(loader.source, samples, loader.seq, loader.rows == "preferences")
end

local function stand_in(self)
  local loader = self.loader
  if loader.rows == "prompts" then return prompts.stand_ins(self.count) end
  local count = self.count * (loader.rows == "preferences" and 2 or 1)
  local ids = native.ops.zeros({ count, loader.seq }, { dtype = "int64" })
  return ids, ids - 100, loader.source.is_packed and ids or nil
end

---@return integer[] numbers of its samples within the data, from 0
function MicroBatch:samples()
  local samples = {}
  for i = 1, self.count do
    samples[i] = sample_at(self.loader, self.first + i - 1)
  end
  return samples
end

---Of preferences, a sample has two rows: the chosen answer's, and then the rejected one's. Of
---prompts, the results are three lists instead: the prompts' ids, their rows, and a seed for each.
---@return any ids int64 [samples, width], where the width is at most `seq`
---@return any labels the token after each of them, or -100 where it is not to be learnt
---@return any positions of each id in its example, if examples share samples
function MicroBatch:read()
  if not self.failures then return read(self) end
  local ok, ids, labels, positions = pcall(read, self)
  if ok then return ids, labels, positions end
  if not files.is_refusal(ids) then error(ids, 0) end
  table.insert(self.failures, tostring(ids))
  return stand_in(self)
end

---@class zlua.Loader
---@field tokens integer in the data
---@field samples integer in one epoch
---@field steps integer? in all, if `epochs` was given
---@field step integer the last that was asked for, or 0
---@field is_text boolean whether the tokens are bytes of plain text
---@field seq integer
---@field batch integer
---@field package micro_batch integer? the size in force
---@field package is_micro_batch_given boolean
---@field path string
---@field rows "examples"|"preferences"|"prompts"
---@field source zlua.Samples
---@field package shuffle boolean
---@field package seed integer
---@field package mix string?
---@field package pack true?
---@field package val_split number?
---@field package total number samples in the run
local Loader = {}
Loader.__index = Loader

local function count_labels(loader, first, stop)
  if loader.source.read then return (stop - first) * loader.seq end
  local count = 0
  for place = first, stop - 1 do
    count = count + select(2, loader.source.size(sample_at(loader, place)))
  end
  return count
end

---The micro-batches of a step, for `z.accumulate`.
---@param step integer? from 1; by default the next
---@param group zlua.ProcessGroup? the ranks that they will be dealt to, by default all
---@return zlua.MicroBatch[]
---@return integer labelled how many tokens of them all have a label
function Loader:micro_batches(step, group)
  local share = math.ceil(self.batch / native.ProcessGroup.size(group or native.process_group()))
  local size = self.micro_batch
    or math.max(1, math.min(share, math.floor(most_default_tokens / self.seq)))
  if native.is_dry() then
    step = 1 -- a dry run may take more steps than the data has
  else
    step = check.integer(
      step == nil and self.step + 1 or step,
      "micro_batches",
      "the step",
      1,
      self.steps
    )
    self.step, self.micro_batch = step, size
  end
  local first = (step - 1) * self.batch
  local stop = math.min(first + self.batch, math.max(self.total, 1))
  local list = {}
  for place = first, stop - 1, size do
    local count = math.min(size, stop - place)
    list[#list + 1] = setmetatable({ loader = self, first = place, count = count }, MicroBatch)
  end
  return list, count_labels(self, first, stop)
end

---@return string line with the data's counts
function Loader:describe() return self.source.description end

---@class zlua.LoaderState
---@field step integer
---@field seq integer
---@field batch integer
---@field micro_batch integer? nil until a default has been resolved
---@field shuffle boolean
---@field seed integer
---@field samples integer
---@field mix string? the shares, with commas
---@field pack true?
---@field val_split number?
---@field version integer?
---@field data string a hash of the tokens

---The position, and all that decides the batches.
---@return zlua.LoaderState
function Loader:state()
  return {
    step = self.step,
    seq = self.seq,
    batch = self.batch,
    micro_batch = self.micro_batch,
    shuffle = self.shuffle,
    seed = self.seed,
    samples = self.samples,
    mix = self.mix,
    pack = self.pack,
    val_split = self.val_split,
    version = state_version,
    data = self.source.digest(),
  }
end

local function show(value) return value == nil and "not set" or wording.exact(value) end

local misreadings = "; if the files are the same, then zlua 0.1.0, which saved this run, misread "
  .. 'them (it ignored "weight", "label", "system" and all but the last --data, doubled a text\'s own '
  .. "first and last tokens, trained on a folder's test files, took tables for prose, and could take "
  .. "the wrong template or added tokens), so start a new run"

---Goes on from a state, unless the batches would be different ones.
---@param state zlua.LoaderState
function Loader:restore(state)
  local caller = "restore"
  check.that(type(state) == "table", state, caller, "the state", "a table")
  local step = check.integer(state.step, caller, "the state's step", 0)
  local size = state.micro_batch
    and check.integer(state.micro_batch, caller, "the state's micro_batch", 1)
  local now = self:state()
  for _, key in ipairs { "seq", "batch", "seed", "shuffle", "mix", "pack", "val_split" } do
    if state[key] ~= now[key] then
      files.refuse("cannot resume: %s was %s, and is now %s", key, show(state[key]), show(now[key]))
    end
  end
  if state.data ~= now.data or state.samples ~= now.samples then
    local format =
      "cannot resume: the data set has changed, from %s samples with hash %s to %d with %s%s"
    local why = state.version and "" or misreadings
    files.refuse(format, show(state.samples), show(state.data), now.samples, now.data, why)
  end
  self.step = step
  if size and not self.is_micro_batch_given then self.micro_batch = size end
end

---@class zlua.LoaderOptions
---@field seq integer tokens in a sample
---@field batch integer? samples in a step, over all ranks (1)
---@field micro_batch integer? a rank's share by default, up to 4096 tokens
---@field epochs number? without it the steps never end
---@field shuffle boolean? true by default
---@field seed integer?
---@field vocab_size integer? ids from this one up are refused
---@field tokenizer zlua.Tokenizer? the model's; without one, bytes are the tokens
---@field eos integer? the end-of-text id, for a tokenizer that names none
---@field chat_template string? a template's text, in place of the tokenizer's
---@field columns table<string, string>? by the usual name of a column, the rows' own
---@field token_dtype "uint16"|"uint32"|nil of a token file with no header
---@field mix number[]? each path's share of the samples
---@field rows "examples"|"preferences"|"prompts"|nil what the rows hold; examples by default
---@field pack boolean? whether examples share samples
---@field val_split number? the fraction of each source that is held out
---@field split "train"|"validation"|nil which side of that, or which of a folder's files

local caller = "z.data.Loader"
local keys = {
  "seq",
  "batch",
  "micro_batch",
  "epochs",
  "shuffle",
  "seed",
  "vocab_size",
  "tokenizer",
  "eos",
  "chat_template",
  "columns",
  "token_dtype",
  "mix",
  "rows",
  "pack",
  "val_split",
  "split",
}

local function checked_paths(given)
  local paths = type(given) == "table" and given or { given }
  for i = 1, math.max(#paths, 1) do
    check.that(type(paths[i]) == "string", given, caller, "the path", "a string, or a list of them")
  end
  return paths
end

local function checked_columns(given)
  local columns = {}
  for ours, theirs in pairs(check.options(given, caller .. "'s columns", unpack(rows.names))) do
    columns[ours] = check.that(type(theirs) == "string", theirs, caller, "each column", "a string")
  end
  return columns
end

local function checked_mix(given, count)
  check.that(type(given) == "table", given, caller, "mix", "a list of shares")
  if #given ~= count then
    files.refuse("mix has %s for %s", wording.count(#given, "share"), wording.count(count, "path"))
  end
  local mix = {}
  for i = 1, count do
    mix[i] = check.number(given[i], caller, "each share of mix", 1e-9, 1e15)
  end
  return mix
end

-- Those that decide the samples.
local function set_options(given, path_count)
  local tokenizer, template, fraction = given.tokenizer, given.chat_template, given.val_split
  local is_tokenizer = type(tokenizer) == "table" and tokenizer.encode_packed
  check.that(not tokenizer or is_tokenizer, tokenizer, caller, "tokenizer", "a z.data.Tokenizer")
  check.that(not template or type(template) == "string", template, caller, "chat_template", "text")
  local is_fraction = type(fraction) == "number" and fraction > 0 and fraction < 1
  check.that(not fraction or is_fraction, fraction, caller, "val_split", "above 0 and below 1")
  local held =
    check.choice(given.rows or "examples", caller, "rows", "examples", "preferences", "prompts")
  if given.pack and held ~= "examples" then
    files.refuse("%s cannot be packed, nor need they be: model:logprobs skips padding", held)
  end
  return {
    rows = held,
    seq = check.integer(given.seq, caller, "seq", 1),
    vocab_size = check.integer(given.vocab_size or (2 ^ 32), caller, "vocab_size", 1),
    tokenizer = tokenizer,
    eos = given.eos and check.integer(given.eos, caller, "eos", 0, 2 ^ 31 - 1),
    chat_template = template or nil,
    columns = checked_columns(given.columns),
    token_dtype = given.token_dtype
      and check.choice(given.token_dtype, caller, "token_dtype", "uint16", "uint32"),
    mix = given.mix and checked_mix(given.mix, path_count),
    pack = check.boolean(given.pack, caller, "pack", false),
    val_split = fraction or nil,
    split = check.choice(given.split or "train", caller, "split", "train", "validation"),
  }
end

---@param path string|string[] each a file, a folder, or hf://datasets/ORG/NAME
---@param options zlua.LoaderOptions
---@return zlua.Loader
return function(path, options)
  local paths = checked_paths(path)
  options = check.options(options, caller, unpack(keys))
  local of_set = set_options(options, #paths)
  local loader = {
    path = table.concat(paths, ", "),
    seq = of_set.seq,
    rows = of_set.rows,
    batch = check.integer(options.batch or 1, caller, "batch", 1, 2 ^ 24),
    micro_batch = options.micro_batch
      and check.integer(options.micro_batch, caller, "micro_batch", 1),
    is_micro_batch_given = options.micro_batch and true or false,
    step = 0,
    shuffle = check.boolean(options.shuffle, caller, "shuffle", true),
    seed = check.integer(options.seed or 0, caller, "seed", 0),
    total = math.huge,
    mix = of_set.mix and table.concat(of_set.mix, ","),
    pack = of_set.pack or nil,
    val_split = of_set.val_split,
  }
  local epochs = options.epochs and check.number(options.epochs, caller, "epochs", 0, 2 ^ 24)
  local source = sets.open(paths, of_set)
  loader.source, loader.is_text = source, source.is_text or false
  loader.tokens, loader.samples = source.tokens, source.samples
  if epochs then
    loader.total = math.ceil(epochs * loader.samples)
    loader.steps = math.ceil(loader.total / loader.batch)
  end
  return setmetatable(loader, Loader)
end
