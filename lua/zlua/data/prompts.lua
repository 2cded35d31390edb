-- Samples from rows that only ask. Each keeps its whole row, for whatever judges the answers.
--
-- In the cache a sample is one run: its ids, which it counts, and then the row as JSON.
local files = require "zlua.io.files"
local json = require "zlua.io.json"
local native = require "zlua.native"
local open_rows = require "zlua.data.row_cache"
local rows = require "zlua.data.rows"

local word_bytes, words_at_once = 4, 2 ^ 12

local prompts = {}

local layouts = { needs = 'a "prompt"', { "prompt", read = rows.read_prompted } }

-- A prompt that is too long keeps its end, from which the answer goes on.
local function write_prompt(job, ids, row_text, place)
  local counts, most = job.counts, job.options.seq * word_bytes
  if ids == "" then files.refuse("%s: the prompt is empty", place) end
  counts.cut, ids = counts.cut + (#ids > most and 1 or 0), ids:sub(-most)
  job.encoder:check(native.unpack_words(ids), place)
  local length = #ids / word_bytes
  job.write(ids .. row_text .. (" "):rep(-#row_text % word_bytes), length)
  counts.samples, counts.ids = counts.samples + 1, counts.ids + length
  counts.longest = math.max(counts.longest, length)
end

local function start(job)
  job.counts.ids, job.counts.longest, job.counts.cut = 0, 0, 0
  return function(row)
    local prompt, row_text = job.read(row), json.encode(row)
    local is_text = type(prompt) == "string"
    local texts = is_text and { prompt }
      or job.render({ messages = prompt.messages, tools = prompt.tools }, true)
    return function(place)
      job.encoder:add(texts, place, function(pieces)
        local ids = table.concat(pieces)
        write_prompt(job, is_text and job.encoder:started(ids) or ids, row_text, place)
      end)
      job.encoder:note_held(#row_text)
    end
  end
end

---@param ... any as row_cache.lua takes them
---@return zlua.Samples
function prompts.open(...)
  local kind = { name = "prompts", layouts = layouts, start = start, keeps_all = true }
  local cached = open_rows(kind, ...)
  local counts = cached.counts
  return {
    tokens = counts.ids,
    samples = counts.samples,
    widest = counts.longest,
    description = ("%d prompts, %d tokens; %d cut"):format(counts.rows, counts.ids, counts.cut),
    digest = cached.digest,
    contents = cached.digest,
    size = function(sample) return select(2, cached.entry(sample)), 0 end,
    examples = function(sample)
      local length, count = cached.entry(sample)
      local pieces = {} -- since a list of words takes far more memory than their text
      for first = count, length - 1, words_at_once do
        local words = cached.words(sample, first, math.min(words_at_once, length - first))
        pieces[#pieces + 1] = native.pack_words(words)
      end
      return { cached.words(sample, 0, count), json.decode(table.concat(pieces)) }
    end,
  }
end

---@param source zlua.Samples
---@param chosen integer[]
---@param seed integer the loader's
---@param first integer the first sample's place in the run
---@return integer[][] prompts
---@return table[] rows
---@return integer[] seeds
function prompts.read(source, chosen, seed, first)
  local lists, own_rows, seeds = {}, {}, {}
  for i, sample in ipairs(chosen) do
    lists[i], own_rows[i] = unpack(source.examples(sample))
    seeds[i] = native.shuffle(first + i - 1, 2 ^ 52, seed, 0)
    for at = #lists[i] + 1, native.is_dry() and source.widest or 0 do -- a plan must fit them all
      lists[i][at] = 0
    end
  end
  return lists, own_rows, seeds
end

---What a rank goes on with after a failed read, to keep in step.
---@param count integer
---@return integer[][] prompts
---@return table[] rows
---@return integer[] seeds
function prompts.stand_ins(count)
  local lists, own_rows, seeds = {}, {}, {}
  for i = 1, count do
    lists[i], own_rows[i], seeds[i] = { 0 }, {}, 0
  end
  return lists, own_rows, seeds
end

return prompts
