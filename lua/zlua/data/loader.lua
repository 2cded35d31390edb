-- Batches of token sequences. A step's batch depends only on the seed and the step, so it is the
-- same on any number of ranks, and the step is all the position that a loader has.
local agree = require "zlua.data.agreement"
local check = require "zlua.check"
local examples = require "zlua.data.examples"
local files = require "zlua.io.files"
local native = require "zlua.native"
local new_encoder = require "zlua.data.encoder"
local packed = require "zlua.data.packed"
local wording = require "zlua.wording"

local most_default_tokens = 4096 -- in a micro-batch

---One epoch's samples, numbered from 0.
---@class zlua.Samples
---@field tokens integer
---@field samples integer
---@field description string
---@field digest fun(): string as checkpoints store it
---@field contents fun(): string a hash of all that has been read, for ranks to compare
---@field is_agreed boolean? once they have
---@field read fun(samples: integer[]): zlua.Tensor, zlua.Tensor
---@field labelled (fun(sample: integer): integer)? nil if each has `seq` labels

-- `place` counts the samples of the whole run, from 0.
local function sample_at(loader, place)
  local sample, epoch = place % loader.samples, math.floor(place / loader.samples)
  return loader.shuffle and native.shuffle(sample, loader.samples, loader.seed, epoch) or sample
end

---Some of a step's samples. Nothing is read until `read` is called.
---@class zlua.MicroBatch
---@field package loader zlua.Loader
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

---@return zlua.Tensor ids int64 [samples, width], where the width is at most `seq`
---@return zlua.Tensor labels the token after each of them, or -100 where it is not to be learnt
function MicroBatch:read()
  local samples = {}
  for i = 1, self.count do
    samples[i] = sample_at(self.loader, self.first + i - 1)
  end
  if not self.failures then return self.loader.source.read(samples) end
  local ok, ids, labels = pcall(self.loader.source.read, samples)
  if ok then return ids, labels end
  if not files.is_refusal(ids) then error(ids, 0) end
  table.insert(self.failures, tostring(ids))
  ids = native.ops.zeros({ self.count, self.loader.seq }, { dtype = "int64" })
  return ids, ids - 100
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
---@field source zlua.Samples
---@field package shuffle boolean
---@field package seed integer
---@field package total number samples in the run
local Loader = {}
Loader.__index = Loader

local function count_labels(loader, first, stop)
  if not loader.source.labelled then return (stop - first) * loader.seq end
  local count = 0
  for place = first, stop - 1 do
    count = count + loader.source.labelled(sample_at(loader, place))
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
    data = self.source.digest(),
  }
end

---Goes on from a state, unless the batches would be different ones.
---@param state zlua.LoaderState
function Loader:restore(state)
  local caller, show = "restore", wording.exact
  check.that(type(state) == "table", state, caller, "the state", "a table")
  local step = check.integer(state.step, caller, "the state's step", 0)
  local size = state.micro_batch
    and check.integer(state.micro_batch, caller, "the state's micro_batch", 1)
  local now = self:state()
  for _, key in ipairs { "seq", "batch", "seed", "shuffle" } do
    if state[key] ~= now[key] then
      files.refuse("cannot resume: %s was %s, and is now %s", key, show(state[key]), show(now[key]))
    end
  end
  if state.data ~= now.data or state.samples ~= now.samples then
    local format =
      "cannot resume: the data set has changed, from %s samples with hash %s to %d with %s"
    files.refuse(format, show(state.samples), show(state.data), now.samples, now.data)
  end
  self.step = step
  if size and not self.is_micro_batch_given then self.micro_batch = size end
end

local kinds = { bin = "a token file", jsonl = "JSON Lines", ndjson = "JSON Lines" }

local function kind_of(file, is_named)
  local extension = (file:match("%.(%w+)$") or ""):lower()
  return kinds[is_named and extension == "json" and "jsonl" or extension] or "text"
end

-- Returns the source, and whether its tokens are bytes of plain text.
local function open_source(path, seq, vocab_size, options)
  local paths = files.under(path)
  local kind = paths[1] and kind_of(paths[1], paths[1] == path) or "text"
  for _, file in ipairs(paths[1] ~= path and paths or {}) do
    if kind_of(file) == kinds.bin then
      files.refuse(
        "a folder holds text or JSON Lines, but %s is a token file; name that file",
        file
      )
    elseif kind_of(file) ~= kind then
      local format = "a folder's files must be of one kind, but %s is %s and %s is %s"
      files.refuse(format, paths[1], kind, file, kind_of(file))
    end
  end
  if kind == kinds.bin or kind == "text" and not options.tokenizer then
    return packed.open_plain(path, paths, kind == "text", seq, vocab_size), kind == "text"
  end
  local open = kind == "text" and packed.open_text or examples.open
  return open(path, paths, seq, new_encoder(options.tokenizer, options.eos, vocab_size)), false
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

local keys =
  { "seq", "batch", "micro_batch", "epochs", "shuffle", "seed", "vocab_size", "tokenizer", "eos" }

---@param path string text or JSON Lines, as a file or a folder, or a .bin token file
---@param options zlua.LoaderOptions
---@return zlua.Loader
return function(path, options)
  local caller = "z.data.Loader"
  check.that(type(path) == "string", path, caller, "the path", "a string")
  options = check.options(options, caller, unpack(keys))
  local seq = check.integer(options.seq, caller, "seq", 1)
  local batch = check.integer(options.batch or 1, caller, "batch", 1, 2 ^ 24)
  local loader = {
    path = path,
    seq = seq,
    batch = batch,
    micro_batch = options.micro_batch
      and check.integer(options.micro_batch, caller, "micro_batch", 1),
    is_micro_batch_given = options.micro_batch and true or false,
    step = 0,
    shuffle = check.boolean(options.shuffle, caller, "shuffle", true),
    seed = check.integer(options.seed or 0, caller, "seed", 0),
    total = math.huge,
  }
  local epochs = options.epochs and check.number(options.epochs, caller, "epochs", 0, 2 ^ 24)
  local vocab_size = check.integer(options.vocab_size or (2 ^ 32), caller, "vocab_size", 1)
  local tokenizer = options.tokenizer
  local is_tokenizer = type(tokenizer) == "table" and tokenizer.encode_packed
  check.that(not tokenizer or is_tokenizer, tokenizer, caller, "tokenizer", "a z.data.Tokenizer")
  if options.eos then check.integer(options.eos, caller, "eos", 0, 2 ^ 31 - 1) end
  loader.source, loader.is_text = open_source(path, seq, vocab_size, options)
  loader.tokens, loader.samples = loader.source.tokens, loader.source.samples
  if epochs then
    loader.total = math.ceil(epochs * loader.samples)
    loader.steps = math.ceil(loader.total / batch)
  end
  return setmetatable(loader, Loader)
end
