-- The rows of CSV and TSV. The first row that is not blank names the columns.
local files = require "zlua.io.files"
local native = require "zlua.native"
local text = require "zlua.data.text"

local most_columns, cell_cost = 2 ^ 14, 256
local most_byte_cost = 200 -- with any tokenizer

local csv = {}

-- Whichever the header has most of, or what Excel's line "sep=;" says, which then is blanked.
local function choose_separator(block, usual)
  local stated, rest = block:match("^sep=([%p\t])(\n.*)")
  if stated then return stated, rest end
  local header = block:gsub('"[^"]*"', "x"):match("%S[^\r\n]*") or ""
  local function count(mark) return select(2, header:gsub(mark, "")) end
  local best = usual
  for mark in (",\t;|"):gmatch(".") do
    if count(mark) > count(best) then best = mark end
  end
  return best, block
end

-- Gives `take` each block's cells, with the number of the next line after each row, and the bytes
-- of the cell that is still open. Returns the cost, and what stopped the parser, if anything did.
local function parse(path, usual, has_quotes, take)
  local reader, problem
  local cost = text.reading(path, function(read, size)
    local most_row_cost = most_byte_cost * math.min(size or math.huge, text.longest)
    local blocks = text.blocks(path, read, function(line) return path .. ":" .. line end)
    local separator, block = choose_separator(blocks() or "", usual)
    reader = files.need(native.csv(separator, has_quotes))
    while true do
      local items, open_bytes, is_sound = reader:feed(block)
      -- Its row is measured only when it ends, so the offer is for the longest there can be.
      files.make_way(path, 2 * open_bytes, open_bytes > 2 ^ 16 and most_row_cost or 0)
      take(items, open_bytes)
      if not is_sound then problem = block == "" and "unclosed" or "stray" end
      if problem or block == "" then break end
      block = blocks() or ""
    end
    reader:close()
  end)
  return cost, problem
end

local function read_header(cells, wanted, place)
  local spelling, is_exact, seen = {}, {}, {}
  for i, cell in ipairs(cells) do
    cells[i] = cell:match("%S.*") and cell:match("%S.*"):match(".*%S") or ""
    is_exact[cells[i]] = true
  end
  for name in pairs(wanted or {}) do
    local other = spelling[name:lower()]
    if not is_exact[name] and (not other or name < other) then spelling[name:lower()] = name end
  end
  for i, cell in ipairs(cells) do
    local name = not (wanted and wanted[cell]) and spelling[cell:lower()] or cell
    if seen[name] and name ~= "" and (not wanted or wanted[name]) then
      files.refuse("%s: two columns are named %q", place, name:sub(1, 40))
    end
    cells[i], seen[name] = name, true
  end
  return cells
end

local function give(names, cells, place, take)
  local row = native.json_object()
  for i, name in ipairs(names) do
    if name ~= "" then row[name] = cells[i] end
  end
  take(row, place)
end

-- Returns the cost, what stopped the parser, and where.
local function read_rows(path, usual, has_quotes, sink)
  local names, place = nil, path .. ":1"
  local cells, count, size, is_blank = {}, 0, 0, true
  local function end_row()
    if not names then
      names = read_header(cells, sink.wanted, place)
    elseif count ~= #names then
      local format = "%s: the header has %d columns and this row has %d; a cell with a separator"
        .. " or a newline in it needs quotes"
      files.refuse(format, place, #names, count)
    else
      sink.weigh(place, size, cell_cost * count)
      if sink.take then give(names, cells, place, sink.take) end
    end
  end
  local cost, problem = parse(path, usual, has_quotes, function(items, open_bytes)
    for _, item in ipairs(items) do
      if type(item) == "string" then
        count, size, is_blank = count + 1, size + #item, is_blank and not item:find("%S")
        if count > most_columns then
          files.refuse("%s: the row is past the limit of %d cells", place, most_columns)
        end
        if sink.take or not names then cells[count] = item end
      else
        if not is_blank then end_row() end
        cells, count, size, is_blank, place = {}, 0, 0, true, path .. ":" .. item
      end
    end
    sink.weigh(place, size + open_bytes, 0)
  end)
  return cost, problem, place
end

local problems = {
  unclosed = "a quoted cell is not closed before the file ends; it may be truncated",
  stray = 'text follows the closing quote of a cell; inside a quoted cell a quote is written ""',
}

---@param path string
---@param usual string the separator that its name implies
---@param sink zlua.RowSink
---@return integer cost
function csv.read(path, usual, sink)
  -- Much TSV is written with no quoting at all, which a stray quote gives away.
  local trial = { wanted = sink.wanted, weigh = sink.weigh }
  local has_quotes = usual ~= "\t" or select(2, read_rows(path, usual, true, trial)) ~= "stray"
  local cost, problem, place = read_rows(path, usual, has_quotes, sink)
  if problem then files.refuse("%s: %s", place, problems[problem]) end
  return cost
end

return csv
