-- The rows of JSON Lines and of JSON arrays.
local files = require "zlua.io.files"
local native = require "zlua.native"
local text = require "zlua.data.text"

local json_rows = {}

---@param blocks fun(): string?
---@param by_line boolean whether a row outside an array ends with its line
---@param place_of fun(line: integer, index: integer?): string
---@param sink zlua.RowSink
function json_rows.split(blocks, by_line, place_of, sink)
  local rows, parts = native.json_rows(by_line, text.longest), {}
  local line, index, place = 1, 0, nil ---@type integer, integer, any
  local function give(source)
    local row, problem = native.json_decode(source, true)
    if not row then
      local own_line, reason = tostring(problem):match("^line (%d+): (.*)")
      files.refuse("%s: bad JSON: %s", place_of(line + own_line - 1, index), reason)
    end
    sink.take(row, place)
  end
  local function feed(block)
    local used = 0
    while used < #block do
      local stop, start, first_line, number, size, cost, is_whole = rows:next(block, used)
      if not stop then files.refuse("%s: %s", place_of(first_line), start) end
      if not start then return end
      ---@cast stop integer
      used, line, index = stop, first_line, number
      place = place or place_of(line, index)
      sink.weigh(place, size, cost)
      if sink.take then parts[#parts + 1] = block:sub(start, stop) end
      if is_whole and sink.take then
        give(parts[2] and table.concat(parts) or parts[1])
        parts = {}
      end
      if is_whole then place = nil end
    end
  end
  for block in blocks do
    feed(block)
  end
  feed("\n")
  if not rows:is_closed() then
    local format = "%s: bad JSON: the file ends before %s is closed; it may be truncated"
    files.refuse(format, place_of(line, index), place and "the row" or "the array")
  end
end

---@param path string
---@param by_line boolean
---@param sink zlua.RowSink
---@return integer cost
function json_rows.read(path, by_line, sink)
  local function place_of(line, index)
    return ((index or 0) > 0 and "%s:%d (row %d)" or "%s:%d"):format(path, line, index)
  end
  local function bad_place(line) return place_of(line) .. ": bad JSON" end
  return text.reading(
    path,
    function(read) json_rows.split(text.blocks(path, read, bad_place), by_line, place_of, sink) end
  )
end

return json_rows
