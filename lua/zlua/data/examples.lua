-- Samples from JSON Lines, each of its own length and with its own labels.
--
-- In the cache a sample is its ids, with the top bit set on those that are labels. The index has
-- four words for each: where it starts (low, then high), its tokens, and its labels.
local cache = require "zlua.data.cache"
local chat = require "zlua.data.chat"
local files = require "zlua.io.files"
local native = require "zlua.native"
local text = require "zlua.data.text"
local z = require "zlua.tensor"

local label_bit, ignored, word_bytes, entry_words = 2 ^ 31, -100, 4, 4
local width_multiple = 8
local most_listed = 2 ^ 15 -- tokens in Lua's tables at once, which are outside the budget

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
    local ids = native.unpack_words(bytes:sub((first - 1) * word_bytes + 1, last * word_bytes))
    encoder:check(ids, place)
    local labelled = 0
    for _, answer in ipairs(answers) do
      for at = math.max(answer.first, first + 1), math.min(answer.last, last) do
        ids[at - first + 1], labelled = ids[at - first + 1] + label_bit, labelled + 1
      end
    end
    write(native.pack_words(ids))
    local start = counts.tokens
    write_index(native.pack_words { start % 2 ^ 32, math.floor(start / 2 ^ 32), #ids, labelled })
    counts.samples, counts.tokens = counts.samples + 1, start + #ids
    counts.labelled, counts.longest = counts.labelled + labelled, math.max(counts.longest, #ids)
    if #ids <= seq then counts.padded = counts.padded + 1 end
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

local function string_field(row, key)
  if type(row[key]) ~= "string" then files.refuse('"%s" must be a string', key) end
  return row[key]
end

local function kind_of(row)
  if row.messages ~= nil then return "messages" end
  if row.prompt ~= nil and row.completion ~= nil then return "completion" end
  if row.text ~= nil then return "text" end
  local keys = {}
  for key in pairs(row) do
    keys[#keys + 1] = ("%q"):format(key:sub(1, 40))
  end
  table.sort(keys)
  local found = #keys == 0 and "no value but null"
    or table.concat(keys, ", ", 1, math.min(#keys, 8))
  files.refuse('a row needs "text", "prompt" and "completion", or "messages"; this has %s', found)
end

-- Returns a function from a line to its texts, a function that finishes their ids, and its kind.
local function new_parser(encoder)
  local format
  local function add_ends(pieces)
    pieces[1], pieces[2] = encoder.before .. pieces[1], pieces[2] .. encoder:ending("the data")
  end
  local function leave_empty() end
  local function unlabel_headers(pieces) chat.unlabel_headers(format, pieces) end

  return function(line)
    line = line:gsub("^\239\187\191", "") -- files that were joined keep their marks
    if not line:find("^%s*{") then files.refuse("each line must be one JSON object, in braces") end
    local row, problem = native.json_decode(line)
    if not row then files.refuse("bad JSON: %s", tostring(problem):gsub("^line %d+: ", "")) end
    ---@cast row table
    local kind = kind_of(row)
    if kind == "completion" then
      return { string_field(row, "prompt"), string_field(row, "completion") }, add_ends, kind
    elseif kind == "text" then
      return { "", string_field(row, "text") }, row.text == "" and leave_empty or add_ends, kind
    elseif row.tools and (type(row.tools) ~= "table" or next(row.tools)) then
      files.refuse('the row has "tools", and zlua does not support tools')
    elseif not encoder.tokenizer then
      files.refuse("messages need a tokenizer with a chat template, and the model has none")
    end
    format = format or chat.format(encoder.tokenizer)
    return chat.render(format, row.messages), unlabel_headers, kind
  end
end

local function convert(paths, seq, encoder, write, write_index)
  text.make_way_for_lines(paths, text.byte_cost + encoder.byte_cost)
  local parse = new_parser(encoder)
  local write_example, counts = new_writer(encoder, seq, write, write_index)
  for _, path in ipairs(paths) do
    text.each_line(path, function(line, number)
      local place = ("%s:%d"):format(path, number)
      files.make_way(place, native.json_cost(line) + text.byte_cost * #line)
      local ok, texts, finish, kind = pcall(parse, line)
      if not ok then files.refuse("%s: %s", place, tostring(texts)) end
      encoder:add(texts, place, function(pieces)
        finish(pieces)
        write_example(pieces, kind == "text", place)
      end)
    end)
  end
  encoder:flush()
  return counts
end

local function describe(counts)
  local split = counts.split > 0 and (", %d split"):format(counts.split) or ""
  return ("%d examples, %d tokens, %d labelled; %d cut%s, %d dropped, %d padded"):format(
    counts.rows,
    counts.tokens,
    counts.labelled,
    counts.cut,
    split,
    counts.dropped,
    counts.padded
  )
end

local function to_tensors(rows, width)
  local all_ids, all_labels = {}, {}
  for i, row in ipairs(rows) do
    local ids, labels = {}, {}
    for at = 1, width do
      local following = row[at + 1] or 0
      ids[at] = (row[at] or 0) % label_bit
      labels[at] = following >= label_bit and following - label_bit or ignored
    end
    all_ids[i], all_labels[i] = ids, labels
  end
  return z.tensor(all_ids, { dtype = "int64" }), z.tensor(all_labels, { dtype = "int64" })
end

---@param path string
---@param paths string[] the files under it
---@param seq integer
---@param encoder zlua.Encoder
---@return zlua.Samples
function examples.open(path, paths, seq, encoder)
  local words, summary = cache.open(
    paths,
    { "examples", encoder.settings, seq },
    function(write, write_index) return convert(paths, seq, encoder, write, write_index) end
  )
  local counts = summary.counts
  if counts.rows == 0 then files.refuse("%s is empty", path) end
  if counts.samples == 0 then
    files.refuse("%s has nothing to train on: none of its %d rows has an answer", path, counts.rows)
  end
  local function entry(sample)
    return unpack(files.need(words:list(counts.tokens + sample * entry_words, entry_words)))
  end
  return {
    tokens = counts.tokens,
    samples = counts.samples,
    description = describe(counts),
    digest = function() return summary.body end,
    contents = function() return summary.body end,
    labelled = function(sample) return (select(4, entry(sample))) end,
    read = function(chosen)
      local starts, lengths = {}, {}
      local longest = native.is_dry() and counts.longest or 0 -- a plan must fit them all
      for i, sample in ipairs(chosen) do
        local low, high, length = entry(sample)
        starts[i], lengths[i], longest = low + high * 2 ^ 32, length, math.max(longest, length)
      end
      local width = math.min(seq, math.ceil((longest - 1) / width_multiple) * width_multiple)
      local ids, labels, rows = {}, {}, {}
      for i = 1, #chosen do
        rows[#rows + 1] = files.need(words:list(starts[i], lengths[i]))
        if i == #chosen or #rows * width >= most_listed then
          ids[#ids + 1], labels[#labels + 1] = to_tensors(rows, width)
          rows = {}
        end
      end
      if #ids == 1 then return ids[1], labels[1] end
      return z.cat(ids), z.cat(labels)
    end,
  }
end

return examples
