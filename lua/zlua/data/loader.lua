-- Batches of token sequences. A step's batch depends only on the seed and the step, so it is the
-- same on any number of ranks, and a loader has no position to keep.
local check = require "zlua.check"
local files = require "zlua.io.files"
local native = require "zlua.native"

local most_default_tokens = 4096 -- in a micro-batch

---Some of a step's samples. Nothing is read until `read` is called.
---@class zlua.MicroBatch
---@field package loader zlua.Loader
---@field package first integer its first sample's place in the run, from 0
---@field package count integer
local MicroBatch = {}
MicroBatch.__index = MicroBatch

---@return zlua.Tensor ids int64 [samples, seq]
---@return zlua.Tensor labels the token after each of them
function MicroBatch:read()
  local loader, firsts = self.loader, {}
  for i = 1, self.count do
    local place = self.first + i - 1
    local sample, epoch = place % loader.samples, math.floor(place / loader.samples)
    if loader.shuffle then sample = native.shuffle(sample, loader.samples, loader.seed, epoch) end
    firsts[i] = sample * loader.seq
  end
  local rows = files.need(loader.source:read(firsts, loader.seq + 1))
  return rows:narrow(2, 1, loader.seq), rows:narrow(2, 2, loader.seq)
end

---@class zlua.Loader
---@field tokens integer in the data
---@field samples integer in one epoch
---@field steps integer? in all, if `epochs` was given
---@field is_text boolean whether the tokens are bytes of text
---@field seq integer
---@field batch integer
---@field package micro_batch integer?
---@field package source zlua.Tokens
---@field package shuffle boolean
---@field package seed integer
---@field package total number samples in the run
local Loader = {}
Loader.__index = Loader

---The micro-batches of a step, for `z.accumulate`.
---@param step integer from 1
---@param group zlua.ProcessGroup? the ranks that they will be dealt to, by default all
---@return zlua.MicroBatch[]
---@return integer labelled how many tokens of them all have a label
function Loader:micro_batches(step, group)
  -- A dry run may take more steps than the data has.
  if native.is_dry() then step = 1 end
  check.integer(step, "micro_batches", "the step", 1, not native.is_dry() and self.steps or nil)
  local share = math.ceil(self.batch / native.ProcessGroup.size(group or native.process_group()))
  local size = self.micro_batch
    or math.max(1, math.min(share, math.floor(most_default_tokens / self.seq)))
  local first = (step - 1) * self.batch
  local stop = math.min(first + self.batch, math.max(self.total, 1))
  local list = {}
  for place = first, stop - 1, size do
    local count = math.min(size, stop - place)
    list[#list + 1] = setmetatable({ loader = self, first = place, count = count }, MicroBatch)
  end
  return list, (stop - first) * self.seq
end

local function extension(path) return (path:match("%.(%w+)$") or ""):lower() end

local function open_source(path, vocab_size, tokenizer)
  local source, count, is_text = native.tokens(vocab_size), 0, true
  for _, file in ipairs(files.under(path)) do
    is_text = extension(file) ~= "bin"
    if not is_text and file ~= path then
      files.refuse("a folder is read as text, but %s is a token file; name that file", file)
    elseif extension(file) == "jsonl" then
      files.refuse("%s is JSON Lines, which zlua cannot read; give text or a .bin file", file)
    elseif is_text and tokenizer then
      local format = "%s is text, and zlua cannot run the tokenizer in %s; give a .bin token file"
      files.refuse(format, file, tokenizer.folder)
    end
    count = files.need(source:add(file, is_text))
  end
  return source, count, is_text
end

---@class zlua.LoaderOptions
---@field seq integer tokens in a sample
---@field batch integer? samples in a step, over all ranks (1)
---@field micro_batch integer? a rank's share by default, up to 4096 tokens
---@field epochs number? without it the steps never end
---@field shuffle boolean? true by default
---@field seed integer?
---@field vocab_size integer? ids from this one up are refused
---@field tokenizer zlua.Tokenizer? the model's

local keys =
  { "seq", "batch", "micro_batch", "epochs", "shuffle", "seed", "vocab_size", "tokenizer" }

---@param path string a text file, a folder of them, or a .bin token file
---@param options zlua.LoaderOptions
---@return zlua.Loader
return function(path, options)
  local caller = "z.data.Loader"
  check.that(type(path) == "string", path, caller, "the path", "a string")
  options = check.options(options, caller, unpack(keys))
  local seq = check.integer(options.seq, caller, "seq", 1)
  local batch = check.integer(options.batch or 1, caller, "batch", 1, 2 ^ 24)
  local loader = {
    seq = seq,
    batch = batch,
    micro_batch = options.micro_batch
      and check.integer(options.micro_batch, caller, "micro_batch", 1),
    shuffle = check.boolean(options.shuffle, caller, "shuffle", true),
    seed = check.integer(options.seed or 0, caller, "seed", 0),
    total = math.huge,
  }
  local epochs = options.epochs and check.number(options.epochs, caller, "epochs", 0, 2 ^ 24)
  local vocab_size = check.integer(options.vocab_size or (2 ^ 32), caller, "vocab_size", 1)
  loader.source, loader.tokens, loader.is_text = open_source(path, vocab_size, options.tokenizer)
  if loader.tokens == 0 then files.refuse("%s is empty", path) end
  if loader.tokens <= seq then
    local format = "%s is too short: it has %d tokens, and one sequence of %d needs %d"
    files.refuse(format, path, loader.tokens, seq, seq + 1)
  end
  loader.samples = math.floor((loader.tokens - 1) / seq)
  if epochs then
    loader.total = math.ceil(epochs * loader.samples)
    loader.steps = math.ceil(loader.total / batch)
  end
  return setmetatable(loader, Loader)
end
