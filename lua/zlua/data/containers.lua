-- The kinds of data file, and the rows of those that have rows.
local csv = require "zlua.data.csv"
local files = require "zlua.io.files"
local json_rows = require "zlua.data.json_rows"
local native = require "zlua.native"
local parquet = require "zlua.data.parquet"
local text = require "zlua.data.text"

local containers = {}

---@alias zlua.ContainerKind "jsonl"|"json"|"csv"|"tsv"|"parquet"|"tokens"|"text"

local kinds = {
  jsonl = "jsonl",
  jsonlines = "jsonl",
  ndjson = "jsonl",
  json = "json",
  csv = "csv",
  tsv = "tsv",
  parquet = "parquet",
  bin = "tokens",
}
local compressions = { gz = true, gzip = true, zst = true, zstd = true }

---What a file's name says that it holds, under any compression and in any letter case.
---@param path string
---@return zlua.ContainerKind
---@return boolean is_compressed
function containers.kind(path)
  local stem, extension = path:lower():match("([^/]*)%.([^./]*)$")
  if not compressions[extension] then return kinds[extension] or "text", false end
  return kinds[stem:match("%.([^.]*)$")] or "text", true
end

---Where a reader sends a file's rows. Without `take` it only measures them, and keeps none.
---@class zlua.RowSink
---@field wanted table<string, true>? the columns that matter
---@field weigh fun(place: string, size: integer, cost: integer) a row so far: its bytes, and the memory of its values
---@field take fun(row: table, place: string)?

-- Each returns the memory that it holds while it reads, apart from the rows.
---@type table<string, fun(path: string, sink: zlua.RowSink): integer>
local readers = {
  jsonl = function(path, sink) return json_rows.read(path, true, sink) end,
  json = function(path, sink) return json_rows.read(path, false, sink) end,
  csv = function(path, sink) return csv.read(path, ",", sink) end,
  tsv = function(path, sink) return csv.read(path, "\t", sink) end,
  parquet = parquet.read,
}

local spans_lines = { json = true, csv = true, tsv = true }

local function read(path, wanted, weigh, take)
  local kind = containers.kind(path)
  local function weigh_within_limit(place, size, cost)
    if size > text.longest then
      local hint = spans_lines[kind] and ", or a quote or brace in it is not closed" or ""
      local unit, limit = kind == "jsonl" and "line" or "row", native.size_text(text.longest)
      files.refuse("%s: the %s is past the limit of %s%s", place, unit, limit, hint)
    end
    weigh(place, size, cost + text.byte_cost * size)
  end
  local reader = readers[kind] or files.refuse("%s has no rows", path)
  return reader(path, { wanted = wanted, weigh = weigh_within_limit, take = take })
end

---Refuses, before any work, unless the budget has room for each row.
---@param paths string[]
---@param byte_cost integer the memory that the caller takes for each byte of a row
---@param wanted table<string, true>? as for `each_row`
---@return integer cost the most that reading takes
function containers.make_way(paths, byte_cost, wanted)
  local worst_place, worst = "", 0
  for _, path in ipairs(paths) do
    local dearest_place, dearest = path, 0
    local held = read(path, wanted, function(place, size, cost)
      cost = cost + byte_cost * size
      if cost > dearest then
        dearest_place, dearest = place, cost
      end
    end)
    if held + dearest > worst then
      worst_place, worst = held > dearest and path or dearest_place, held + dearest
    end
  end
  files.make_way(worst_place, worst)
  return worst
end

---Calls `fn` with each row, as an object of zlua.json, and its place, such as "chats.jsonl:12".
---Every cell of CSV and TSV is a string, and an empty one is "". Parquet's nulls are left out.
---@param path string
---@param fn fun(row: table, place: string)
---@param wanted table<string, true>? the columns that matter, which a table may spell in any letter case; Parquet's others are not read, unless "*" is among them
function containers.each_row(path, fn, wanted)
  read(path, wanted, function(place, _, cost) files.make_way(place, cost) end, fn)
end

return containers
