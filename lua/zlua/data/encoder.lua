-- Turns texts into packed uint32 ids in batches, which keep a tokenizer's threads busy. With no
-- tokenizer the bytes are the ids.
local files = require "zlua.io.files"
local native = require "zlua.native"
local tokenizers = require "zlua.data.tokenizer"
local wording = require "zlua.base.wording"

local least_batch, most_batch = 2 ^ 14, 2 ^ 19 -- in bytes
local bytes_per_job = 64 -- what keeping track of one counts as

---@class zlua.Encoder
---@field tokenizer zlua.Tokenizer?
---@field before string the packed ids that start a document
---@field after string those that the tokenizer puts at its end
---@field settings table what decides the ids, for the cache's key
---@field byte_cost integer the most memory that a byte of text takes, until its ids are written
---@field package batch_bytes integer
---@field package eos integer?
---@field package vocab_size integer
---@field package texts string[]
---@field package befores table<integer, string> what some of the texts follow
---@field package jobs { count: integer, place: string, done: fun(pieces: string[]) }[]
---@field package bytes integer
local Encoder = {}
Encoder.__index = Encoder

---What ends a document or a completion: the end-of-text token, or nothing if bytes are the tokens.
---@param place string that needs it
---@return string packed
function Encoder:ending(place)
  if not self.tokenizer then return "" end
  if not self.eos then
    local format = "%s needs an end-of-text token, and %s names no eos_token or eos_token_id"
    files.refuse(format, place, self.tokenizer.folder)
  end
  return native.pack_words { self.eos }
end

---Starts a prompt as a document starts. Text that was prepared for another trainer often does already.
---@param packed string
---@param following string? the ids after it
---@return string
function Encoder:started(packed, following)
  local whole = packed .. (following or "")
  return whole:sub(1, #self.before) == self.before and packed or self.before .. packed
end

---Likewise, and ends its completion.
---@param pieces string[] the two, which are changed
function Encoder:add_ends(pieces)
  local ending = self:ending("the data")
  pieces[1] = self:started(pieces[1], pieces[2])
  if pieces[2]:sub(-#ending) ~= ending then pieces[2] = pieces[2] .. ending end
end

local advice = "; if tokens were added, z.models.resize_vocabulary(model, %d) gives them rows"

---Refuses ids that the model does not have.
---@param ids integer[]
---@param place string
function Encoder:check(ids, place)
  for _, id in ipairs(ids) do
    if id >= self.vocab_size then
      local size = self.tokenizer and self.tokenizer:size() or 0
      files.refuse(
        "%s: a token has id %d, but the vocabulary is 0 to %d%s",
        place,
        id,
        self.vocab_size - 1,
        id < size and advice:format(size) or ""
      )
    end
  end
end

local function encode(tokenizer, texts, befores)
  if tokenizer then return tokenizers.encode_after(tokenizer, texts, befores) end
  local packed = {}
  for i, text in ipairs(texts) do
    packed[i] = text:gsub(".", "%0\0\0\0")
  end
  return packed
end

local function slice(list, first, count)
  local part = {}
  for i = 1, count do
    part[i] = list[first + i - 1]
  end
  return part
end

---Sizes the batches by the budget's room, less what a reader will take, in this process or another.
---@param bytes integer
function Encoder:leave_room(bytes)
  local affordable = (native.headroom() - bytes) / 2 / self.byte_cost
  self.batch_bytes = math.max(least_batch, math.min(affordable, most_batch))
end

---Finishes all that was added.
function Encoder:flush()
  local texts, befores, jobs, first = self.texts, self.befores, self.jobs, 1
  local cost = self.byte_cost * self.bytes
  self.texts, self.befores, self.jobs, self.bytes = {}, {}, {}, 0
  if #jobs > 0 then files.make_way(jobs[1].place, cost) end
  local all_encoded, packed = pcall(encode, self.tokenizer, texts, befores)
  for _, job in ipairs(jobs) do
    local pieces = all_encoded and slice(packed, first, job.count)
    if not pieces then -- one at a time, to say which is at fault
      local ok, result = pcall(
        encode,
        self.tokenizer,
        slice(texts, first, job.count),
        slice(befores, first, job.count)
      )
      if not ok then files.refuse("%s: %s", job.place, wording.without_place(result)) end
      pieces = result
    end
    job.done(pieces)
    first = first + job.count
  end
end

---Calls `done` with each text's packed ids, now or later, in the order of adding.
---@param texts string[] of which each goes on from the last
---@param place string where they are from, for errors
---@param done fun(pieces: string[])
---@param before string? what the first goes on from
function Encoder:add(texts, place, done, before)
  local bytes = bytes_per_job
  for _, text in ipairs(texts) do
    bytes = bytes + #text
  end
  if self.bytes + bytes > self.batch_bytes then self:flush() end
  for i, text in ipairs(texts) do
    table.insert(self.texts, text)
    self.befores[#self.texts] = texts[i - 1] or before
  end
  self.jobs[#self.jobs + 1] = { count = #texts, place = place, done = done }
  self.bytes = self.bytes + bytes
  if self.bytes >= self.batch_bytes then self:flush() end
end

---Counts what the last `done` holds, beside its texts, toward the size of the batch.
---@param bytes integer
function Encoder:note_held(bytes) self.bytes = self.bytes + math.ceil(bytes / self.byte_cost) end

---@param tokenizer zlua.Tokenizer?
---@param eos integer? for a tokenizer that names none
---@param vocab_size integer
---@return zlua.Encoder
return function(tokenizer, eos, vocab_size)
  local encoder = { before = "", after = "", texts = {}, befores = {}, jobs = {}, bytes = 0 }
  encoder.tokenizer, encoder.vocab_size = tokenizer, vocab_size
  encoder.settings = { vocab_size = vocab_size }
  if tokenizer then
    local named, before, after = tokenizer:settings(), tokenizer:affixes()
    encoder.before, encoder.after = native.pack_words(before), native.pack_words(after)
    encoder.eos = named.eos_token and tokenizer:id(named.eos_token) or eos
    encoder.settings.tokenizer = { tokenizer:fingerprint(), named }
    encoder.settings.eos = encoder.eos
    encoder.settings.is_amended = tokenizers.is_amended(tokenizer) or nil
  end
  encoder.byte_cost = tokenizers.byte_cost(tokenizer)
  setmetatable(encoder, Encoder):leave_room(0)
  return encoder
end
