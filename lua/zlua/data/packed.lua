-- Samples cut from one long run of tokens, all labelled: a token file, or text end to end.
local cache = require "zlua.data.cache"
local files = require "zlua.io.files"
local native = require "zlua.native"
local text = require "zlua.data.text"

local packed = {}

local function source(tokens, count, path, seq, digest)
  if count == 0 then files.refuse("%s is empty", path) end
  if count <= seq then
    local format = "%s is too short: it has %d tokens, and one sequence of %d needs %d"
    files.refuse(format, path, count, seq, seq + 1)
  end
  local samples = math.floor((count - 1) / seq)
  local function digest_once()
    digest = digest or files.need(tokens:digest())
    return digest
  end
  return {
    tokens = count,
    samples = samples,
    description = ("%d tokens, %d samples"):format(count, samples),
    digest = digest_once,
    contents = function() return native.digest_text(digest_once() .. tokens:hashes()) end,
    read = function(chosen)
      local firsts = {}
      for i, sample in ipairs(chosen) do
        firsts[i] = sample * seq
      end
      local rows = files.need(tokens:read(firsts, seq + 1))
      return rows:narrow(2, 1, seq), rows:narrow(2, 2, seq)
    end,
  }
end

---Files that hold their tokens already, as bytes of text or as ids.
---@param path string
---@param paths string[] the files under it
---@param is_text boolean
---@param seq integer
---@param vocab_size integer
---@return zlua.Samples
function packed.open_plain(path, paths, is_text, seq, vocab_size)
  local tokens, count = native.tokens(vocab_size), 0
  for _, file in ipairs(paths) do
    count = files.need(tokens:add(file, is_text))
  end
  return source(tokens, count, path, seq)
end

local function tokenize(paths, encoder, write)
  local is_first = true
  for _, path in ipairs(paths) do
    local function put(bytes)
      encoder:check(native.unpack_words(bytes), path)
      write(bytes)
    end
    local has_begun = false
    text.each_piece(path, encoder, function(piece)
      local lead = ""
      if not has_begun then
        local separator = is_first and "" or encoder:ending(path)
        lead = (separator == encoder.after and "" or separator) .. encoder.before
      end
      is_first, has_begun = false, true
      encoder:add({ piece }, path, function(ids) put(lead .. ids[1]) end)
    end)
    if has_begun then encoder:add({}, path, function() put(encoder.after) end) end
  end
  encoder:flush()
  return {}
end

---Text, through a tokenizer and the cache.
---@param path string
---@param paths string[] the files under it
---@param seq integer
---@param encoder zlua.Encoder
---@return zlua.Samples
function packed.open_text(path, paths, seq, encoder)
  local tokens, summary = cache.open(
    paths,
    { "text", encoder.settings },
    function(write) return tokenize(paths, encoder, write) end
  )
  return source(tokens, summary.words, path, seq, summary.body)
end

return packed
