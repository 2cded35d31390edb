-- A trace for Perfetto, in Chrome's JSON format. The ranks send their events to rank 0 in blocks.
local dist = require "zlua.dist"
local files = require "zlua.io.files"
local native = require "zlua.native"
local process = require "zlua.io.process"
local records = require "zlua.pictures.records"

local perfetto = { most_steps = 3 }

local shared_bytes, least_bytes = 2 ^ 24, 2 ^ 21 -- for a step's events: over all ranks, and for one
local round_bytes, clock_rounds = 2 ^ 15, 16
local opening, ending = '{"displayTimeUnit":"ms","traceEvents":[\n', "\n]}\n"

local lanes = { "steps", "waves", "turns", "compute", "stall" }
for _, entry in ipairs(records.background) do
  lanes[#lanes + 1] = entry.lane
end
local lane_titles = {
  stall = "stalls",
  host = "compute on the CPU",
  uploads = "transfers: uploads",
  downloads = "transfers: downloads",
  reads = "transfers: reads",
  writes = "transfers: writes",
  ["gpu collectives"] = "GPU collectives",
}

local function gather(numbers)
  return native.gather_numbers(native.process_group(), numbers, "write a trace")
end

-- How far this rank's clock is ahead of rank 0's. Nobody leaves a collective before everybody has
-- entered it, which bounds that from both sides. Ranks on one host share a clock, and get 0.
local function clock_offset()
  local least, most = -math.huge, math.huge
  for _ = 1, clock_rounds do
    local entered = native.seconds()
    local first_entered = gather({ entered })[1]
    local left = native.seconds()
    local first_left = gather({ left })[1]
    least, most = math.max(least, entered - first_left), math.min(most, left - first_entered)
  end
  return least <= 0 and most >= 0 and 0 or (least + most) / 2
end

-- A name may have been cut inside a character.
local function quoted(text)
  return native.json_encode(text) or native.json_encode((text:gsub("[\128-\255]", "?")))
end

-- Yields this rank's events of one step. Each begins with a comma.
local function yield_events(trace, recording, origin)
  local rank = dist.rank()
  local function nanoseconds(time) return math.floor(math.max(time - origin, 0) * 1e9) end
  local function yield(phase, name, format, ...)
    local head = (',\n{"ph":"%s","pid":%d,"name":%s,'):format(phase, rank + 1, quoted(name))
    coroutine.yield(head .. format:format(...) .. "}")
  end

  local function slice(lane, name, category, from, to, bytes)
    -- A thread's id is unique over the processes, and is not that of any.
    local thread = trace.threads[lane]
    if not thread.id then
      thread.id = dist.size() + rank * #lanes + thread.order
      yield(
        "M",
        "thread_name",
        '"tid":%d,"args":{"name":"%s"}',
        thread.id,
        lane_titles[lane] or lane
      )
    end
    from, to = nanoseconds(from), nanoseconds(to)
    local arguments = bytes > 0 and (',"args":{"bytes":%d}'):format(bytes) or ""
    local format = '"tid":%d,"cat":"%s","ts":%.3f,"dur":%.3f%s'
    yield("X", name, format, thread.id, category, from / 1e3, (to - from) / 1e3, arguments)
  end

  if trace.steps == 0 then yield("M", "process_name", '"args":{"name":"rank %d"}', rank) end
  local title = ("step %d%s"):format(recording.step, recording.is_cut and " (cut short)" or "")
  slice("steps", title, "step", recording.began, recording.ended, 0)
  for lane, name, detail, from, to, bytes in records.intervals() do
    if lane ~= "place" then
      local title_of_slice = (lane == "stall" or lane == "waves") and detail .. ": " .. name or name
      slice(lane, title_of_slice, detail or lane, from, to, bytes)
    end
  end
  local shown = {}
  for time, level in records.levels() do
    for _, tier in ipairs(records.tiers) do
      local text = files.need(native.json_encode(level[tier]))
      if text ~= shown[tier] and (shown[tier] or text:find("[1-9]")) then
        local at = nanoseconds(math.max(time, recording.began)) / 1e3
        yield("C", tier .. " bytes:", '"ts":%.3f,"args":%s', at, text)
        shown[tier] = text
      end
    end
  end
end

-- Collective. Every rank's text, end to end.
local function join(text)
  local lengths, longest = gather { #text }, 0
  for _, length in ipairs(lengths) do
    longest = math.max(longest, math.ceil(length / 4) * 4)
  end
  if longest == 0 then return nil end
  local padded = native.pack_words(gather(native.unpack_words(text .. (" "):rep(longest - #text))))
  local texts = {}
  for i, length in ipairs(lengths) do
    texts[i] = padded:sub((i - 1) * longest + 1, (i - 1) * longest + length)
  end
  return table.concat(texts)
end

---@class zlua.PerfettoTrace
---@field path string? on rank 0
---@field steps integer
---@field is_cut boolean
---@field failure string?
---@field package file file*?
---@field package origin number? on rank 0's clock
---@field package threads table<string, { order: integer, id: integer? }>
local Trace = {}
Trace.__index = Trace

-- The file is whole after each write. A failure is kept for later, since the ranks are mid-exchange.
local function append(trace, text)
  if not trace.file or trace.failure then return end
  local _, failure = trace.file:write(text, ending)
  trace.failure = failure or select(2, trace.file:seek("cur", -#ending))
end

---Collective. Adds the last profile's records.
---@param recording zlua.Recording
function Trace:add(recording)
  local offset = clock_offset()
  self.origin = self.origin or dist.all_reduce(recording.began - offset, { op = "min" })
  local next_event = coroutine.wrap(
    function() yield_events(self, recording, self.origin + offset) end
  )
  local room = math.max(shared_bytes / dist.size(), least_bytes)
  local is_done, is_cut = false, recording.is_cut
  repeat
    local block, size = {}, 0
    while not is_done and size < round_bytes / dist.size() do
      local event = next_event()
      block[#block + 1], size = event, size + #(event or "")
      is_cut = is_cut or size > room
      is_done = not event or size > room
    end
    room = room - size
    local text = join(table.concat(block))
    append(self, text or "")
    collectgarbage() -- a rank that has finished still gets the others' blocks
  until not text
  self.steps = self.steps + 1
  self.is_cut = dist.all_reduce(is_cut and 1 or 0) > 0 or self.is_cut
end

local function temporary_folder()
  local folder = process.variable("TMPDIR") or "/tmp"
  folder = ("%s/zlua-%s-%d"):format(folder, os.date("%Y%m%d-%H%M%S"), native.seconds() * 1e6 % 1e6)
  files.need(native.make_folder(folder))
  return folder
end

---Collective.
---@param folder string? a new temporary one by default
---@return zlua.PerfettoTrace
function perfetto.open(folder)
  local trace = setmetatable({ steps = 0, is_cut = false, threads = {} }, Trace)
  for order, lane in ipairs(lanes) do
    trace.threads[lane] = { order = order }
  end
  files.on_first_rank(function()
    trace.path = (folder or temporary_folder()) .. "/trace.json"
    local file, message = io.open(trace.path, "wb")
    trace.file = files.need(file, ("cannot write %s"):format(message))
    append(
      trace,
      opening .. '{"ph":"M","pid":1,"name":"process_sort_index","args":{"sort_index":0}}'
    )
  end)
  return trace
end

return perfetto
