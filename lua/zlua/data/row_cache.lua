-- Going through a source's rows once, and keeping what is made of them in the cache.
--
-- The body is runs of words. The index has four for each run: where it starts (low, then high), its
-- length, and a count of the maker's own.
local cache = require "zlua.data.cache"
local chat = require "zlua.data.chat"
local containers = require "zlua.data.containers"
local files = require "zlua.io.files"
local native = require "zlua.native"
local rows = require "zlua.data.rows"

local revision = 3 -- raise it when the same rows give other tokens
local word_bytes, entry_words = 4, 4

---What is made of rows.
---@class zlua.RowKind
---@field name string
---@field layouts zlua.RowLayouts
---@field keeps_all boolean? whether it needs the columns that no layout names
---@field start fun(job: zlua.RowJob): fun(row: table): fun(place: string) reads a row, and then adds it

---@class zlua.RowJob
---@field options zlua.LoaderOptions
---@field encoder zlua.Encoder
---@field counts table<string, any> for the summary, which has little room
---@field read fun(row: table): any, string? by the kind's layouts
---@field render fun(example: zlua.Example, generation_prompt: boolean?): string[], fun(pieces: string[]) a chat
---@field write fun(words: string, count: integer) a run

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

local function new_job(options, encoder, write, write_index)
  local counts, render_chat = { rows = 0, samples = 0, tokens = 0 }, nil
  local job = { options = options, encoder = encoder, counts = counts }
  function job.render(example, generation_prompt)
    if not encoder.tokenizer then
      files.refuse("messages need a tokenizer with a chat template, and the model has none")
    end
    counts.has_chats = true
    render_chat = render_chat
      or chat.prepare(encoder.tokenizer, { template = options.chat_template })
    return render_chat(example.messages, example.tools, example.is_learnt, generation_prompt)
  end
  function job.write(words, count)
    local start, length = counts.tokens, #words / word_bytes
    write(words)
    write_index(native.pack_words { start % 2 ^ 32, math.floor(start / 2 ^ 32), length, count })
    counts.tokens = start + length
  end
  return job
end

local function convert(kind, source, split, job)
  local wanted, seen, counts = rows.wanted(job.options.columns), {}, job.counts
  wanted["*"] = kind.keeps_all
  job.encoder:leave_room(containers.make_way(source.paths, job.encoder.byte_cost, wanted))
  job.read = rows.reader(kind.layouts, job.options.columns, seen)
  local is_chosen, parse = new_chooser(source, split, wanted), kind.start(job)
  for _, path in ipairs(source.paths) do
    containers.each_row(path, function(row, place)
      if not is_chosen() then return end
      local ok, add = pcall(parse, row)
      if not ok then files.refuse("%s: %s", place, tostring(add)) end
      counts.rows = counts.rows + 1
      add(place)
    end, wanted)
  end
  job.encoder:flush()
  counts.columns = 0 -- a bit for each that a row had
  for i, name in ipairs(rows.names) do
    counts.columns = counts.columns + (seen[name] and 2 ^ i or 0)
  end
  return counts
end

---@class zlua.CachedRows
---@field counts table<string, any>
---@field digest fun(): string
---@field entry fun(run: integer): length: integer, count: integer
---@field words fun(run: integer, first: integer?, count: integer?): integer[] all of it by default

---@param kind zlua.RowKind
---@param source zlua.DataSource of rows
---@param options zlua.LoaderOptions
---@param encoder zlua.Encoder
---@param split zlua.Split?
---@param seen table<string, true> gets those of the options' `columns` that a row had
---@return zlua.CachedRows
return function(kind, source, options, encoder, split, seen)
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
    { kind.name, encoder.settings, settings },
    function(...) return convert(kind, source, split, new_job(options, encoder, ...)) end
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
  local function entry(run)
    return unpack(files.need(words:list(counts.tokens + run * entry_words, entry_words)))
  end
  return {
    counts = counts,
    digest = function() return summary.body end,
    entry = function(run) return select(3, entry(run)) end,
    words = function(run, first, count)
      local low, high, length = entry(run)
      return (files.need(words:list(low + high * 2 ^ 32 + (first or 0), count or length)))
    end,
  }
end
