-- Text files as streams, without a byte-order mark or the CR of each CRLF.
local files = require "zlua.io.files"
local native = require "zlua.native"

local block_bytes = 2 ^ 16
local longest = 8 * 2 ^ 20 -- line, or stretch that a tokenizer cannot cut

local text = {}

-- Gives `take` the text so far and whether that is all; it returns how many bytes it has used.
local function stream(path, take)
  files.using(path, "rb", function(file)
    local pending, held, is_first = "", "", true
    repeat
      -- Reading as much again keeps the time linear when nothing is taken.
      local block = file:read(math.max(block_bytes, math.min(#pending, longest - #pending)))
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

---Calls `fn` with each line that is not blank, and its number.
---@param path string
---@param fn fun(line: string, number: integer)
function text.each_line(path, fn)
  local number = 1
  stream(path, function(pending, is_last)
    local used = 0
    while used < #pending do
      local newline = pending:find("\n", used + 1, true)
      local stop = newline and newline - 1 or #pending
      if stop - used > longest then
        files.refuse(
          "%s:%d: the line is past the limit of %s",
          path,
          number,
          native.size_text(longest)
        )
      end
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
---@param tokenizer zlua.Tokenizer
---@param fn fun(piece: string)
function text.each_piece(path, tokenizer, fn)
  stream(path, function(pending, is_last)
    local used = is_last and #pending or tokenizer:safe_cut(pending)
    if #pending - used > longest then
      local format = "%s has over %s of text with no break at which to tokenize it"
      files.refuse(format, path, native.size_text(longest))
    end
    if used > 0 then fn(pending:sub(1, used)) end
    return used
  end)
end

return text
