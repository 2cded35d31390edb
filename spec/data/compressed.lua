-- Compressed files for the specs, and the rows that a file gives.
local command = require "spec.support.command"
local containers = require "zlua.data.containers"
local make = require "spec.support.files"
local scratch = require "spec.support.scratch"
local support = require "spec.data.support"
local z = require "zlua"

local compressed = {}

function compressed.gzip(bytes)
  local path = support.file("a", bytes)
  assert(command.run({ "gzip", path }).status == 0)
  return scratch.read(path .. ".gz")
end

local function block(kind, size, is_last, body)
  return make.pack("uint32_t", { size * 8 + kind * 2 + (is_last and 1 or 0) }):sub(1, 3) .. body
end

-- A frame as RFC 8878 lays it out: `bytes` as they are, then `runs` of 128 KiB of one byte.
function compressed.zstd(bytes, options)
  options = options or {}
  local parts = { "\40\181\47\253\0" .. string.char(((options.window_log or 17) - 10) * 8) }
  for first = 1, #bytes, 2 ^ 17 do
    local part = bytes:sub(first, first + 2 ^ 17 - 1)
    parts[#parts + 1] = block(0, #part, false, part)
  end
  local run = block(1, 2 ^ 17, false, options.byte or "a")
  return table.concat(parts) .. run:rep(options.runs or 0) .. block(0, 0, true, "")
end

-- Each as a line of JSON, and their places without the folder.
function compressed.rows(path, wanted)
  local rows, places = {}, {}
  containers.each_row(path, function(row, place)
    rows[#rows + 1], places[#rows + 1] = z.json.encode(row), place:match("[^/]*$")
  end, wanted)
  return rows, places
end

return compressed
