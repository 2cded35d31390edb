-- Samples from rows, each of its own length and with its own labels.
--
-- In the cache a sample is its ids, with the top bit set on those that are labels. The index has
-- four words for each: where it starts (low, then high), its tokens, and its labels.
local cache = require "zlua.data.cache"
local chat = require "zlua.data.chat"
local containers = require "zlua.data.containers"
local files = require "zlua.io.files"
local native = require "zlua.native"
local rows = require "zlua.data.rows"

local revision = 3 -- raise it when the same rows give other tokens
local word_bytes, entry_words = 4, 4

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

local function new_writer(encoder, seq, write, write_index)
  local counts = { rows = 0, samples = 0, tokens = 0, labelled = 0, longest = 0 }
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
    write(words)
    local start = counts.tokens
    write_index(native.pack_words { start % 2 ^ 32, math.floor(start / 2 ^ 32), length, labelled })
    counts.samples, counts.tokens = counts.samples + 1, start + length
    counts.labelled, counts.longest = counts.labelled + labelled, math.max(counts.longest, length)
    if length <= seq then counts.padded = counts.padded + 1 end
  end

  local function write_example(pieces, is_document, place)
    local answers, bytes = answers_of(pieces), table.concat(pieces)
    counts.rows = counts.rows + 1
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
  return write_example, counts
end

-- Text that was prepared for another trainer often has these already.
local function add_ends(encoder, pieces)
  local whole, ending = pieces[1] .. pieces[2], encoder:ending("the data")
  if whole:sub(1, #encoder.before) ~= encoder.before then
    pieces[1] = encoder.before .. pieces[1]
  end
  if pieces[2]:sub(-#ending) ~= ending then pieces[2] = pieces[2] .. ending end
end

local function leave() end

-- Returns a function from an example to its texts, and to a function that finishes their ids.
local function new_renderer(encoder, template)
  local render_chat
  local function finish_text(pieces) add_ends(encoder, pieces) end
  return function(example)
    if example.form == "chat" then
      if not encoder.tokenizer then
        files.refuse("messages need a tokenizer with a chat template, and the model has none")
      end
      render_chat = render_chat or chat.prepare(encoder.tokenizer, { template = template })
      return render_chat(example.messages, example.tools, example.is_learnt)
    elseif example.form == "ids" then
      local own = rows.pieces(example)
      return {}, function(pieces) table.move(own, 1, #own, 1, pieces) end
    elseif example.form == "rejected" or example.form == "document" and example.texts[2] == "" then
      return {}, leave
    end
    return example.texts, finish_text
  end
end

-- The same bytes are other rows under another extension.
local function containers_of(source)
  local kinds = {}
  for i, path in ipairs(source.paths) do
    kinds[i] = containers.kind(path)
  end
  return kinds
end

local function count_rows(source, wanted)
  local _, summary = cache.open(
    source.paths,
    { "rows", revision, containers_of(source) },
    function()
      local count = 0
      for _, path in ipairs(source.paths) do
        containers.each_row(path, function() count = count + 1 end, wanted)
      end
      return { rows = count }
    end
  )
  return summary.counts.rows
end

-- Returns a function that says whether to take the next row. Whole rows are held out, so no
-- document is on both sides, and the same ones for every seed.
local function new_chooser(source, split, wanted)
  if not split then
    return function() return true end
  end
  local count, number = count_rows(source, wanted), -1
  local held = split.held_of(count)
  return function()
    number = number + 1
    return (native.shuffle(number % count, count, 0, 0) < held) == split.is_held
  end
end

local function convert(source, options, encoder, split, write, write_index)
  local wanted = rows.wanted(options.columns)
  encoder:leave_room(containers.make_way(source.paths, encoder.byte_cost, wanted))
  local is_chosen = new_chooser(source, split, wanted)
  local write_example, counts = new_writer(encoder, options.seq, write, write_index)
  local seen, render = {}, new_renderer(encoder, options.chat_template)
  local read = rows.reader(options.columns, seen)
  local function parse(row)
    local example, passed_over = read(row)
    counts.passed_over = counts.passed_over or passed_over
    counts.has_chats = counts.has_chats or example.form == "chat" or nil
    counts.has_label_0 = counts.has_label_0 or example.has_label_0 or nil
    if example.form == "pair" then counts.pairs = (counts.pairs or 0) + 1 end
    if example.form == "rejected" then counts.rejected = (counts.rejected or 0) + 1 end
    return example, render(example)
  end
  for _, path in ipairs(source.paths) do
    containers.each_row(path, function(row, place)
      if not is_chosen() then return end
      local ok, example, texts, finish = pcall(parse, row)
      if not ok then files.refuse("%s: %s", place, tostring(example)) end
      local is_document = example.form == "document" or example.ids and not example.is_label
      encoder:add(texts, place, function(pieces)
        finish(pieces)
        write_example(pieces, is_document, place)
      end)
      if example.ids then encoder:flush() end -- which does not know how large they are
    end, wanted)
  end
  encoder:flush()
  counts.columns = 0 -- a bit for each that a row had, since the summary has little room
  for i, name in ipairs(rows.names) do
    counts.columns = counts.columns + (seen[name] and 2 ^ i or 0)
  end
  return counts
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

---@param source zlua.DataSource of rows
---@param options zlua.LoaderOptions
---@param encoder zlua.Encoder
---@param split zlua.Split?
---@param seen table<string, true> gets those of the options' `columns` that a row had
---@return zlua.Examples
function examples.open(source, options, encoder, split, seen)
  local settings = {
    revision = revision,
    containers = containers_of(source),
    seq = options.seq,
    columns = options.columns,
    template = options.chat_template and native.digest_text(options.chat_template),
    split = split and { split.fraction, split.is_held },
  }
  local words, summary = cache.open(
    source.paths,
    { "examples", encoder.settings, settings },
    function(...) return convert(source, options, encoder, split, ...) end
  )
  local counts = summary.counts
  if counts.rows == 0 then files.refuse("%s is empty", source.name) end
  if counts.samples == 0 then
    local part = split and split.is_held and " that are held out" or ""
    local format = "%s has nothing to train on: none of its %d rows%s has an answer"
    files.refuse(format, source.name, counts.rows, part)
  end
  if counts.has_chats and options.split ~= "validation" then
    chat.note_tuning(encoder.tokenizer, options.chat_template)
  end
  for i, name in ipairs(rows.names) do
    seen[name] = seen[name] or math.floor(counts.columns / 2 ^ i) % 2 == 1 or nil
  end
  local function entry(sample)
    return unpack(files.need(words:list(counts.tokens + sample * entry_words, entry_words)))
  end
  return {
    tokens = counts.tokens,
    samples = counts.samples,
    widest = counts.longest - 1,
    description = describe(counts, counts.padded .. " padded"),
    describe_with = function(filling) return describe(counts, filling) end,
    digest = function() return summary.body end,
    contents = function() return summary.body end,
    size = function(sample)
      local _, _, length, labelled = entry(sample)
      return length - 1, labelled
    end,
    examples = function(sample)
      local low, high, length = entry(sample)
      return { (files.need(words:list(low + high * 2 ^ 32, length))) }
    end,
  }
end

return examples
