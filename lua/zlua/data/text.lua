-- Text files as streams, without a byte-order mark or the CR of each CRLF.
local files = require "zlua.io.files"
local native = require "zlua.native"

local block_bytes = 2 ^ 14
local longest = 8 * 2 ^ 20 -- line, or stretch that a tokenizer cannot cut

local text = {}

---The most memory that a byte takes in all the copies that are made of it before it is encoded.
text.byte_cost = 16

local function refuse_line(path, number)
  files.refuse("%s:%d: the line is past the limit of %s", path, number, native.size_text(longest))
end

-- Gives `take` the text so far and whether that is all; it returns how many bytes it has used.
local function stream(path, byte_cost, take)
  files.using(path, "rb", function(file)
    local pending, held, is_first = "", "", true
    local most = math.min(file:seek("end") or longest, longest + block_bytes)
    file:seek("set")
    repeat
      -- Reading as much again keeps the time linear when nothing is taken.
      local amount = math.max(block_bytes, math.min(#pending, longest - #pending))
      local cost = byte_cost * math.min(#pending + amount, most)
      -- A long stretch may go on to the limit, and by then its copies are resident as well.
      files.make_way(
        path,
        cost,
        #pending > block_bytes and (byte_cost + text.byte_cost) * most or 0
      )
      local block = file:read(amount)
      local is_last = block == nil
      block = held .. (block or "")
      if is_first then
        if block:find("^\255\254") or block:find("^\254\255") then
          files.refuse("%s is UTF-16 text; save it as UTF-8", path)
        end
        block, is_first = block:gsub("^\239\187\191", ""), false
      end
      held = not is_last and block:sub(-1) == "\r" and "\r" or ""
      block = block:sub(1, #block - #held)
      pending = pending .. (block:find("\r", 1, true) and block:gsub("\r\n", "\n") or block)
      pending = pending:sub(take(pending, is_last) + 1)
    until is_last
  end)
end

---Refuses JSON Lines, before any work, unless the budget has room for each line.
---@param paths string[]
---@param byte_cost integer the memory that a line takes for each byte, besides its JSON
function text.make_way_for_lines(paths, byte_cost)
  local place, cost = "", 0
  local longest_stored = longest + #"\239\187\191\r"
  for _, path in ipairs(paths) do
    local line = files.need(native.dearest_line(path, byte_cost, longest_stored))
    if line.size > longest_stored then refuse_line(path, line.number) end
    if line.cost > cost then
      place, cost = ("%s:%d"):format(path, line.number), line.cost
    end
  end
  files.make_way(place, cost)
end

---Calls `fn` with each line that is not blank, and its number.
---@param path string
---@param fn fun(line: string, number: integer)
function text.each_line(path, fn)
  local number = 1
  stream(path, text.byte_cost, function(pending, is_last)
    local used = 0
    while used < #pending do
      local newline = pending:find("\n", used + 1, true)
      local stop = newline and newline - 1 or #pending
      if stop - used > longest then refuse_line(path, number) end
      if not newline and not is_last then break end
      local line = pending:sub(used + 1, stop)
      if line:find("%S") then fn(line, number) end
      used, number = stop + 1, number + 1
    end
    return used
  end)
end

---Calls `fn` with pieces whose tokens, end to end, are those of the whole file.
---@param path string
---@param encoder zlua.Encoder
---@param fn fun(piece: string)
function text.each_piece(path, encoder, fn)
  stream(path, text.byte_cost + encoder.byte_cost, function(pending, is_last)
    local used = is_last and #pending or encoder.tokenizer:safe_cut(pending)
    if #pending - used > longest then
      local format = "%s has over %s of text with no break at which to tokenize it"
      files.refuse(format, path, native.size_text(longest))
    end
    if used > 0 then fn(pending:sub(1, used)) end
    return used
  end)
end

return text
