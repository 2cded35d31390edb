-- One profiled step, boiled down to a fixed number of columns of time and of rows of chunks.
local ffi = require "ffi"
local records = require "zlua.pictures.records"
local waves = require "zlua.pictures.waves"

local timeline = { columns = 270, shades = 4 }

local columns, most_rows, most_waits = timeline.columns, 40, 8

---What a profiled step was.
---@class zlua.Recording
---@field step integer
---@field began number
---@field ended number
---@field stats zlua.MemoryStats as it began
---@field is_steady boolean
---@field is_cut boolean the records stop before its end

---@class zlua.Timeline
---@field recording zlua.Recording
---@field seconds number that the columns span
---@field tiers table<string, { peak: integer, [integer]: zlua.KindBytes }> the fullest moment of each column
---@field lanes table<string, { seconds: number, bytes: integer, [integer]: number }> the busy share of each column
---@field waits { at: number, seconds: number, cause: string, name: string, op: string? }[] the longest
---@field waves zlua.Waves
---@field chunks integer
---@field first_chunk integer
---@field chunks_in_row integer
---@field roles table<string, { cells: ffi.cdata*, name: string }[]> rows, by what the buffers hold

-- Returns the times as columns from 0, which are cut to the step.
local function span(line, from, to)
  local function position(time)
    return math.max(0, math.min(1, (time - line.recording.began) / line.seconds)) * columns
  end
  return position(from), position(to)
end

local function add_busy(line, key, from, to, bytes)
  local lane = line.lanes[key] or { seconds = 0, bytes = 0 }
  local first, last = span(line, from, to)
  line.lanes[key], lane.bytes = lane, lane.bytes + bytes
  lane.seconds = lane.seconds + (last - first) / columns * line.seconds
  for column = math.floor(first) + 1, math.ceil(last) do
    lane[column] = (lane[column] or 0) + math.min(last, column) - math.max(first, column - 1)
  end
end

local function add_wait(waits, wait)
  local place = #waits + 1
  while place > 1 and waits[place - 1].seconds < wait.seconds do
    place = place - 1
  end
  table.insert(waits, place, wait)
  waits[most_waits + 1] = nil
end

-- A cell is 0 for no bytes. Otherwise it counts up through the shades of each tier, slowest first:
-- the fastest tier that has some of the row's bytes, and their share.
local function cell_of(row)
  for speed, tier in ipairs(records.tiers) do
    if row[tier] > 0 then
      local share = row[tier] / (row.gpu + row.ram + row.disk)
      local shade = share == 1 and timeline.shades or math.ceil(share * (timeline.shades - 1))
      return (#records.tiers - speed) * timeline.shades + shade
    end
  end
  return 0
end

-- The highest cell wins a column, so that a short stay in a fast tier shows.
local function paint_until(line, row, time)
  local first, last = span(line, row.since, time)
  local cell = cell_of(row)
  for column = math.floor(first), last > first and math.ceil(last) - 1 or -1 do
    row.cells[column] = math.max(row.cells[column], cell)
  end
  row.since = time
end

local function chunk_of(name)
  local role, id = name:match("^([%a ]+) of chunk (%d+) %(")
  return role, tonumber(id)
end

local function add_place(line, name, tier, time, bytes)
  local role, id = chunk_of(name)
  if not role then return end
  local rows = line.roles[role] or {}
  local index = math.floor((id - line.first_chunk) / line.chunks_in_row) + 1
  local row = rows[index]
    or {
      gpu = 0,
      ram = 0,
      disk = 0,
      since = time,
      name = name,
      cells = ffi.new("uint8_t[?]", columns),
    }
  line.roles[role], rows[index] = rows, row
  paint_until(line, row, time)
  row[tier] = row[tier] + bytes
end

local function span_of(line, from, to)
  local first, last = span(line, from, to)
  return { seconds = to - from, first = first, last = last }
end

local function survey(line)
  local first, last, latest = math.huge, -math.huge, line.recording.began
  for lane, name, _, _, to in records.intervals() do
    if lane == "turns" then waves.survey(line.waves, name) end
    local _, id = chunk_of(lane == "place" and name or "")
    first, last, latest =
      math.min(first, id or first), math.max(last, id or last), math.max(latest, to)
  end
  local ended = line.recording.is_cut and latest or line.recording.ended
  line.seconds = math.max(ended - line.recording.began, 1e-9)
  line.first_chunk, line.chunks = first, math.max(0, last - first + 1)
  line.chunks_in_row = math.max(1, math.ceil(line.chunks / most_rows))
end

local function add_intervals(line)
  for lane, name, detail, from, to, bytes in records.intervals() do
    if lane == "place" then
      add_place(line, name, detail, from, bytes)
    elseif lane == "waves" then
      waves.add_pass(line.waves, name, detail, span_of(line, from, to))
    elseif lane == "turns" then
      waves.add_turn(line.waves, name, detail, span_of(line, from, to), columns)
    elseif lane == "stall" then
      add_busy(line, "stall " .. detail, from, to, 0)
      local at = from - line.recording.began
      add_wait(line.waits, { at = at, seconds = to - from, cause = detail, name = name })
    else
      add_busy(line, lane, from, to, detail == "check" and 0 or bytes)
      for _, wait in ipairs(line.waits) do
        if lane == "compute" then wait.op = wait.op or name end
      end
    end
  end
  for _, rows in pairs(line.roles) do
    for _, row in pairs(rows) do
      paint_until(line, row, math.huge)
    end
  end
end

-- What is left of the program's own thread.
local function add_runtime(line)
  add_busy(line, "runtime", 0, math.huge, 0)
  local rest = line.lanes.runtime
  for key, lane in pairs(line.lanes) do
    if key == "compute" or key:find("^stall") then
      rest.seconds = math.max(0, rest.seconds - lane.seconds)
      for column = 1, columns do
        rest[column] = math.max(0, rest[column] - (lane[column] or 0))
      end
    end
  end
end

local function total(bytes)
  return bytes and bytes.parameter + bytes.gradient + bytes.optimizer + bytes.activation or -1
end

local function add_level(line, level, from, to)
  local first, last = span(line, from, to)
  for name, tier in pairs(line.tiers) do
    local bytes = total(level[name])
    tier.peak = math.max(tier.peak, bytes)
    for column = math.floor(first) + 1, math.ceil(last) do
      if bytes > total(tier[column]) then tier[column] = level[name] end
    end
  end
end

---Reads the last profile's records.
---@param recording zlua.Recording
---@return zlua.Timeline
function timeline.read(recording)
  local tiers = { gpu = { peak = 0 }, ram = { peak = 0 }, disk = { peak = 0 } }
  local line = { recording = recording, tiers = tiers, lanes = {}, waits = {}, roles = {} }
  line.waves = waves.new()
  survey(line)
  add_intervals(line)
  add_runtime(line)
  local level, since = nil, 0
  for time, bytes in records.levels() do
    if level then add_level(line, level, since, time) end
    level, since = bytes, time
  end
  if level then add_level(line, level, since, math.huge) end
  return line
end

return timeline
