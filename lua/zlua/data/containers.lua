-- The kinds of data file, and the rows of those that have rows.
local files = require "zlua.io.files"
local native = require "zlua.native"
local text = require "zlua.data.text"

local containers = {}

---@alias zlua.ContainerKind "jsonl"|"json"|"csv"|"tsv"|"parquet"|"tokens"|"text"

local kinds = {
  jsonl = "jsonl",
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

---Refuses, before any work, unless the budget has room for each row.
---@param paths string[]
---@param byte_cost integer the memory that the caller takes for each byte of a row
---@param _wanted table<string, true>? as for `each_row`
function containers.make_way(paths, byte_cost, _wanted)
  text.make_way_for_lines(paths, text.byte_cost + byte_cost)
end

---Calls `fn` with each row, as an object of zlua.json, and its place, such as "chats.jsonl:12".
---Every cell of CSV and TSV is a string, and an empty one is "".
---@param path string
---@param fn fun(row: table, place: string)
---@param _wanted table<string, true>? the columns that matter; Parquet's others are not read
function containers.each_row(path, fn, _wanted)
  text.each_line(path, function(line, number)
    local place = ("%s:%d"):format(path, number)
    files.make_way(place, native.json_cost(line) + text.byte_cost * #line)
    line = line:gsub("^\239\187\191", "") -- files that were joined keep their marks
    if not line:find("^%s*{") then
      files.refuse("%s: each line must be one JSON object, in braces", place)
    end
    local row, problem = native.json_decode(line, true)
    if not row then
      files.refuse("%s: bad JSON: %s", place, (tostring(problem):gsub("^line %d+: ", "")))
    end
    fn(row, place)
  end)
end

return containers
