-- Samples from rows, each of its own length and with its own labels.
--
-- In the cache a sample is a run of its ids, with the top bit set on those that are labels, and the
-- count of those.
local native = require "zlua.native"
local open_rows = require "zlua.data.row_cache"
local rows = require "zlua.data.rows"

local word_bytes = 4

local examples = {}

-- An example is a list of pieces of packed ids, of which the even ones are answers. This gives the
-- places of its labels, as ranges from 1. The first token is never one, since nothing predicts it.
local function answers_of(pieces)
  local answers, count = {}, 0
  for i, piece in ipairs(pieces) do
    local first, last = math.max(count + 1, 2), count + #piece / word_bytes
    if i % 2 == 0 and first <= last then answers[#answers + 1] = { first = first, last = last } end
    count = last
  end
  return answers
end

-- Which tokens to keep, of `room` at most. The end goes, unless all the answers would go with it.
local function cut(answers, room)
  local answer, last = answers[1], 0
  if answer.first <= room then
    for _, kept in ipairs(answers) do
      if kept.first <= room then last = math.min(kept.last, room) end
    end
    return 1, last
  end
  local fits = answer.last - answer.first + 1 < room
  last = fits and answer.last or answer.first - 1 + math.floor(room / 2)
  return last - room + 1, last
end

local function new_writer(job)
  local encoder, seq, counts = job.encoder, job.options.seq, job.counts
  counts.labelled, counts.longest = 0, 0
  counts.cut, counts.split, counts.dropped, counts.padded = 0, 0, 0, 0

  local function write_sample(bytes, answers, first, last, place)
    local bounds, labelled, length = {}, 0, last - first + 1
    for _, answer in ipairs(answers) do
      local from, to = math.max(answer.first - first, 1), math.min(answer.last - first + 1, length)
      if from < to then
        bounds[#bounds + 1], bounds[#bounds + 2], labelled = from, to, labelled + to - from
      end
    end
    local ids = bytes:sub((first - 1) * word_bytes + 1, last * word_bytes)
    local words, highest = native.label_words(ids, bounds)
    encoder:check({ highest }, place)
    job.write(words, labelled)
    counts.samples = counts.samples + 1
    counts.labelled, counts.longest = counts.labelled + labelled, math.max(counts.longest, length)
    if length <= seq then counts.padded = counts.padded + 1 end
  end

  local function write_example(pieces, is_document, place)
    local answers, bytes = answers_of(pieces), table.concat(pieces)
    if #answers == 0 then
      counts.dropped = counts.dropped + 1
      return
    end
    local stop = answers[#answers].last
    if is_document then
      for first = 1, stop - 1, seq do
        write_sample(bytes, answers, first, math.min(first + seq, stop), place)
      end
    else
      local first, last = cut(answers, seq + 1)
      write_sample(bytes, answers, first, last, place)
    end
    local outcome = is_document and "split" or "cut"
    if stop > seq + 1 then counts[outcome] = counts[outcome] + 1 end
  end
  return write_example
end

local function leave() end

-- Returns an example's texts, and a function that finishes their ids.
local function render(job, example)
  if example.form == "chat" then
    return job.render(example)
  elseif example.form == "ids" then
    local own = rows.pieces(example)
    return {}, function(pieces) table.move(own, 1, #own, 1, pieces) end
  elseif example.form == "rejected" or example.form == "document" and example.texts[2] == "" then
    return {}, leave
  end
  return example.texts, function(pieces) job.encoder:add_ends(pieces) end
end

local function start(job)
  local write_example, counts = new_writer(job), job.counts
  return function(row)
    local example, passed_over = job.read(row)
    counts.passed_over = counts.passed_over or passed_over
    counts.has_label_0 = counts.has_label_0 or example.has_label_0 or nil
    if example.form == "pair" then counts.pairs = (counts.pairs or 0) + 1 end
    if example.form == "rejected" then counts.rejected = (counts.rejected or 0) + 1 end
    local texts, finish = render(job, example)
    local is_document = example.form == "document" or example.ids and not example.is_label
    return function(place)
      job.encoder:add(texts, place, function(pieces)
        finish(pieces)
        write_example(pieces, is_document, place)
      end)
      if example.ids then job.encoder:flush() end -- which does not know how large they are
    end
  end
end

local function describe(counts, filling)
  local line = ("%d examples, %d tokens, %d labelled; %d cut%s, %d dropped%s, %s"):format(
    counts.rows,
    counts.tokens,
    counts.labelled,
    counts.cut,
    counts.split > 0 and (", %d split"):format(counts.split) or "",
    counts.dropped,
    counts.rejected and (' (%d whose "label" is false)'):format(counts.rejected) or "",
    filling
  )
  if counts.has_label_0 then line = line .. ' (rows whose "label" is 0, not false, are learnt)' end
  if counts.has_chats and counts.pairs then
    line = ("%s (%d with a plain prompt, outside the chat template)"):format(line, counts.pairs)
  end
  if not counts.passed_over then return line end
  local format = '%s (from "text"; --columns text= would read "%s")'
  return format:format(line, counts.passed_over)
end

---@class zlua.Examples: zlua.Samples
---@field describe_with fun(filling: string): string the description, with other words on padding

---@param ... any as row_cache.lua takes them
---@return zlua.Examples
function examples.open(...)
  local cached = open_rows({ name = "examples", layouts = rows.examples, start = start }, ...)
  local counts = cached.counts
  return {
    tokens = counts.tokens,
    samples = counts.samples,
    widest = counts.longest - 1,
    description = describe(counts, counts.padded .. " padded"),
    describe_with = function(filling) return describe(counts, filling) end,
    digest = cached.digest,
    contents = cached.digest,
    size = function(sample)
      local length, labelled = cached.entry(sample)
      return length - 1, labelled
    end,
    examples = function(sample) return { cached.words(sample) } end,
  }
end

return examples
