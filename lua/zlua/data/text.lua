-- Text files as streams: decompressed, and without a byte-order mark or the CR of each CRLF.
local files = require "zlua.io.files"
local native = require "zlua.native"
local tokenizers = require "zlua.data.tokenizer"

local block_bytes = 2 ^ 14

local text = {}

---The most memory that a byte takes in all the copies that are made of it before it is encoded.
text.byte_cost = 16

---The bytes of a row, or of a stretch that a tokenizer cannot cut.
text.longest = 8 * 2 ^ 20

---Calls `fn` with a function that gives the file's next bytes, or "" at its end, and with its
---size unless it is compressed.
---@param path string
---@param fn fun(read: (fun(): string), size: integer?)
---@return integer cost the memory that decompressing it took
function text.reading(path, fn)
  local inflow = files.need(native.open_inflow(path))
  local ok, failure = pcall(fn, function() return (files.need(inflow:read())) end, inflow:size())
  local cost = inflow:cost()
  inflow:close()
  if not ok then error(failure, 0) end
  return cost
end

local unpack_it = "; unpack it, or use gzip or zstd"
local other_formats = {
  { "^\255\254%z%z", "UTF-32 text; save it as UTF-8" },
  { "^\255\254", "UTF-16 text; save it as UTF-8" },
  { "^\254\255", "UTF-16 text; save it as UTF-8" },
  { "^%z?%Z%z%Z%z%Z%z", "UTF-16 text, or not text; save it as UTF-8" },
  { "^\31\139", "compressed twice; unpack it once" },
  { "^%(\181\47\253", "compressed twice; unpack it once" },
  { "^BZh%d1AY&SY", "compressed with bzip2" .. unpack_it },
  { "^\2537zXZ%z", "compressed with xz" .. unpack_it },
  { "^PK\3\4", "a zip archive or a workbook; unpack it, or save it as CSV" },
  { "^" .. ("."):rep(257) .. "ustar[%z ][0 ][0%z]", "a tar archive; unpack it" },
  { "^PAR1\21", "Parquet; end its name with .parquet" },
  { "^ARROW1%z", "an Arrow file; save it as Parquet" },
  { "^\255\255\255\255", "an Arrow file, or not text; save it as Parquet" },
  { "^version https://git%-lfs", "only a Git LFS pointer; fetch the file with 'git lfs pull'" },
}

---Refuses a file that starts as something other than UTF-8 text does.
---@param path string
---@param start string its first block
function text.refuse_other_formats(path, start)
  for _, format in ipairs(other_formats) do
    if start:find(format[1]) then files.refuse("%s is %s", path, format[2]) end
  end
end

---Refuses a file that is of another format.
---@param path string
---@return boolean
function text.is_compressed(path)
  local is_compressed = false
  text.reading(path, function(read, size)
    text.refuse_other_formats(path, read())
    is_compressed = not size
  end)
  return is_compressed
end

---An iterator over the text in blocks, none of them empty.
---@param path string
---@param read fun(): string
---@param place_of (fun(line: integer): string)? for a refusal; with it the text must be UTF-8, and blocks have whole characters
---@return fun(): string?
function text.blocks(path, read, place_of)
  local held, offset, line = "", 0, 1
  local function next_block()
    local more = read()
    local block = held .. more
    if block == "" then return nil end
    if offset == 0 then text.refuse_other_formats(path, block) end
    local size = #block
    if place_of then
      local valid, newlines = native.valid_utf8(block)
      size, line = valid, line + newlines
      if #block - valid > (more == "" and 0 or 3) then
        local format = "%s: the text is not valid UTF-8 at byte offset %d; save it as UTF-8"
        files.refuse(format, place_of(line), offset + valid)
      end
    end
    if more ~= "" and block:sub(size, size) == "\r" then size = size - 1 end
    local has_mark = offset == 0 and size >= 3 and block:sub(1, 3) == "\239\187\191"
    held, offset = block:sub(size + 1), offset + size
    block = block:sub(has_mark and 4 or 1, size)
    if block == "" then return next_block() end
    return block:find("\r", 1, true) and block:gsub("\r\n", "\n") or block
  end
  return next_block
end

---Calls `fn` with pieces that give the whole file's tokens, if each is encoded after the last.
---@param path string
---@param encoder zlua.Encoder
---@param fn fun(piece: string)
function text.each_piece(path, encoder, fn)
  local tokenizer, byte_cost = encoder.tokenizer, text.byte_cost + encoder.byte_cost
  text.reading(path, function(read, file_size)
    local most = math.min(file_size or math.huge, text.longest + block_bytes)
    local parts, size, left = {}, 0, 0
    local function give(is_last)
      local pending = table.concat(parts)
      local used = tokenizer and not is_last and tokenizers.last_cut(tokenizer, pending) or size
      left = size - used
      if left > text.longest then
        local format = "%s has over %s of text with no break at which to tokenize it"
        files.refuse(format, path, native.size_text(text.longest))
      end
      if used > 0 then fn(pending:sub(1, used)) end
      parts, size = { pending:sub(used + 1) }, left
    end
    for block in text.blocks(path, read, tokenizer and function() return path end) do
      parts[#parts + 1], size = block, size + #block
      -- A long stretch may go on to the limit, and by then its copies are resident as well.
      local offer = left > block_bytes and (byte_cost + text.byte_cost) * most or 0
      files.make_way(path, byte_cost * size, offer)
      -- Waiting for as much again keeps the time linear when nothing can be cut off.
      if size >= 2 * left or size > text.longest then give(false) end
    end
    give(true)
  end)
end

return text
