-- Samples cut from one long run of tokens, all labelled: a token file, or text end to end.
local cache = require "zlua.data.cache"
local containers = require "zlua.data.containers"
local files = require "zlua.io.files"
local label_bit = require("zlua.data.batch").label_bit
local native = require "zlua.native"
local text = require "zlua.data.text"

local stream = {}

-- The end is what is held out, since neighbouring samples share their documents.
local function samples_of(tokens, count, name, seq, split, digest)
  if count == 0 then files.refuse("%s is empty", name) end
  if count <= seq then
    local format = "%s is too short: it has %d tokens, and one sequence of %d needs %d"
    files.refuse(format, name, count, seq, seq + 1)
  end
  local first, samples = 0, math.floor((count - 1) / seq)
  if split then
    local held = split.held_of(samples)
    first, samples = split.is_held and samples - held or 0, split.is_held and held or samples - held
    count = samples * seq + 1
  end
  local function digest_once()
    digest = digest or files.need(tokens:digest())
    return split and native.digest_text(("%s %d %d"):format(digest, first, samples)) or digest
  end
  return {
    tokens = count,
    samples = samples,
    widest = seq,
    description = ("%d tokens, %d samples"):format(count, samples),
    digest = digest_once,
    contents = function() return native.digest_text(digest_once() .. tokens:hashes()) end,
    size = function() return seq, seq end,
    examples = function(sample)
      local words = files.need(tokens:list((first + sample) * seq, seq + 1))
      for i = 2, #words do
        words[i] = words[i] + label_bit
      end
      return { words }
    end,
    read = function(chosen)
      local firsts = {}
      for i, sample in ipairs(chosen) do
        firsts[i] = (first + sample) * seq
      end
      local rows = files.need(tokens:read(firsts, seq + 1))
      return rows:narrow(2, 1, seq), rows:narrow(2, 2, seq)
    end,
  }
end

---Whether the files hold their tokens already, as ids or as bytes of text.
---@param source zlua.DataSource
---@param options zlua.LoaderOptions
---@return boolean
function stream.is_plain(source, options)
  if source.kind == "rows" or source.kind == "text" and options.tokenizer then return false end
  for _, path in ipairs(source.paths) do
    if source.kind == "text" then
      if text.is_compressed(path) then return false end
    elseif select(2, containers.kind(path)) then
      files.refuse("%s is compressed, and a token file is read in any order; unpack it", path)
    end
  end
  return true
end

local widths = { uint16 = 2, uint32 = 4 }

---@param source zlua.DataSource that is plain
---@param options zlua.LoaderOptions
---@param split zlua.Split?
---@return zlua.Samples
function stream.open_plain(source, options, split)
  local tokens, count, is_text = native.tokens(options.vocab_size), 0, source.kind == "text"
  for _, path in ipairs(source.paths) do
    count = files.need(tokens:add(path, is_text, widths[options.token_dtype]))
  end
  return samples_of(tokens, count, source.name, options.seq, split)
end

local function tokenize(paths, encoder, write)
  local is_first = true
  for _, path in ipairs(paths) do
    local function put(bytes)
      encoder:check(native.unpack_words(bytes), path)
      write(bytes)
    end
    local before -- the last piece
    text.each_piece(path, encoder, function(piece)
      local lead = ""
      if not before then
        local separator = is_first and "" or encoder:ending(path)
        lead = (separator == encoder.after and "" or separator) .. encoder.before
      end
      encoder:add({ piece }, path, function(ids) put(lead .. ids[1]) end, before)
      is_first, before = false, piece
    end)
    if before then encoder:add({}, path, function() put(encoder.after) end) end
  end
  encoder:flush()
  return {}
end

---Text, through the cache.
---@param source zlua.DataSource
---@param seq integer
---@param encoder zlua.Encoder
---@param split zlua.Split?
---@return zlua.Samples
function stream.open_text(source, seq, encoder, split)
  local tokens, summary = cache.open(
    source.paths,
    { "text", encoder.settings },
    function(write) return tokenize(source.paths, encoder, write) end
  )
  return samples_of(tokens, summary.words, source.name, seq, split, summary.body)
end

return stream
