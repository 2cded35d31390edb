-- The rows of Parquet, which the program in runtime/parquet prints as JSON Lines.
local files = require "zlua.io.files"
local json_rows = require "zlua.data.json_rows"
local native = require "zlua.native"
local process = require "zlua.io.process"
local text = require "zlua.data.text"

local MiB = 2 ^ 20
-- What the reader has resident beyond the limit that it is given, and the least limit that works.
local code_bytes, least_limit = 28 * MiB, 22 * MiB
local usual_pages = 24 * MiB
local batch_bytes = 16 * MiB -- the least for this process, which tokenizes while the reader runs

local parquet = {}

local function how_to_get(reason)
  local format = "Parquet needs DuckDB's library, 1.3 or later (%s). Put libduckdb.so, from"
    .. " duckdb.org, in %s or on LD_LIBRARY_PATH, or run: micromamba create -p %s/duckdb"
    .. " -c conda-forge libduckdb"
  local folder = native.parquet_reader():match("(.*)/")
  return format:format(reason, folder, folder)
end

local function start_reader(source, limit, wanted)
  local words = { native.parquet_reader(), ("%d"):format(limit), unpack(native.json_keys(wanted)) }
  local command = ("exec %s <%s 2>/dev/null"):format(process.quote(words), process.quote(source))
  return (files.need(io.popen(command)))
end

---@return string? advice nil unless DuckDB's library is missing
function parquet.lack()
  local pipe = start_reader("/dev/null", 2 ^ 30, {})
  local report = pipe:read("*a")
  pipe:close()
  if report:find("^%zdamaged") then return nil end
  return how_to_get(report:match("^%zlibrary ([^\n]*)") or "its reader does not run")
end

-- Runs the reader on `source`, and returns the word and the rest of its report.
local function run(path, source, limit, sink)
  local pipe, report = start_reader(source, limit, sink.wanted or {}), nil
  local function next_block()
    local block = not report and pipe:read(2 ^ 14) or nil
    local stop = block and block:find("\0", 1, true)
    if block and not stop then return block end
    report = report or block and block:sub(stop + 1) .. (pipe:read(1024) or "") or ""
    if not report:find("^done") then error(report, 0) end -- before half a row can be blamed
    return block and block:sub(1, stop - 1)
  end
  local function place_of(line) return ("%s (row %d)"):format(path, line) end
  local ok, failure = pcall(json_rows.split, next_block, true, place_of, sink)
  pipe:close()
  if not ok and failure ~= report then error(failure, 0) end
  local word, rest = tostring(report):match("^(%a*) ?([^\n]*)")
  if word == "library" then files.refuse("%s: %s", path, how_to_get(rest)) end
  if word == "damaged" then
    local reason = rest:gsub(" ?[\"']/dev/stdin[\"']", ""):gsub("[^ -~]", "?")
    files.refuse("%s is damaged, or is Parquet that DuckDB cannot read: %s", path, reason)
  end
  if word == "" then files.refuse("%s: %s ended before it did", path, native.parquet_reader()) end
  return word, tonumber(rest)
end

-- Only the reader can tell what a file takes, so until it has, a refusal promises nothing.
local function make_way(path, needed, offer, meaning)
  local fits, problem = native.make_way(needed, offer)
  if not fits then files.refuse("%s: %s", path, (tostring(problem):gsub("would do$", meaning))) end
end

-- The reader gets all the room there is. Returns that limit, and what it really took.
local function measure(path, source, sink)
  local needed = code_bytes + least_limit
  make_way(path, needed, needed + usual_pages + batch_bytes, "does for most Parquet files")
  while true do
    local limit = math.max(needed, native.headroom()) - code_bytes
    local word, bytes = run(path, source, limit, sink)
    if word == "done" then return limit, bytes end
    if limit > 1024 * MiB + 2 * bytes then -- far more than the file's own account of itself
      files.refuse("%s is damaged, or the system has too little memory to read it", path)
    end
    local for_group = least_limit + bytes
    needed = code_bytes + (for_group > limit and for_group or 2 * limit)
    make_way(path, needed, needed + batch_bytes, "holds a whole row group, and less may do")
  end
end

-- DuckDB has to seek, so a compressed file is unpacked first, on the spill disk.
local function unpack_to(target, start, read)
  local _, free = native.spill_space()
  files.write_all(target, function()
    local block = start or read()
    start, free = nil, free - 2 * #block
    if free < 0 then files.refuse("%s would take over half of the disk's free space", target) end
    return block ~= "" and block or nil
  end)
end

local function last_word(file) return file:seek("end", -4) and file:read(4) end

local limits = {} -- in which files have been read, by their stamps and columns

---@param path string
---@param sink zlua.RowSink
---@return integer cost
function parquet.read(path, sink)
  local stamp = select(3, files.need(native.path_kind(path))) --[[@as string]]
  local source, key, peak = path, stamp .. files.need(native.json_encode(sink.wanted)), 0
  local ok, failure = pcall(function()
    text.reading(path, function(read, size)
      local start = read()
      if start:sub(1, 4) ~= "PAR1" then
        text.refuse_other_formats(path, start)
        files.refuse("%s is %s", path, start == "" and "empty" or "not Parquet, or is encrypted")
      end
      if size then return end
      source = files.fresh(native.spill_space() .. "/zlua-unpacked-parquet")
      unpack_to(source, start, read)
    end)
    if files.using(source, "rb", last_word) ~= "PAR1" then
      files.refuse("%s is truncated: it does not end as Parquet does", path)
    end
    if not sink.take or not limits[key] then
      limits[key], peak = measure(path, source, { wanted = sink.wanted, weigh = sink.weigh })
    end
    if sink.take and run(path, source, limits[key], sink) ~= "done" then
      files.refuse("%s: the system has too little memory to read it", path)
    end
  end)
  if source ~= path then os.remove(source) end
  if not ok then error(failure, 0) end
  return peak + batch_bytes
end

return parquet
