-- What one rank reports of a spec file: a line of JSON per event, written at once so that it
-- survives a crash. An event has a `kind` (start, fail, skip, stop or done), and may have a `test`
-- and a `message`.
local json = require "dkjson"

local journal = {}

local function path_of(folder, rank) return ("%s/rank-%d.jsonl"):format(folder, rank) end

---@alias zlua.JournalEvent { kind: string, test: string?, message: string? }

---@param folder string
---@param rank integer
---@param event zlua.JournalEvent
function journal.append(folder, rank, event)
  local file = assert(io.open(path_of(folder, rank), "a"))
  assert(file:write(json.encode(event), "\n"))
  file:close()
end

---@param folder string
---@param rank integer
---@return zlua.JournalEvent[]
function journal.read(folder, rank)
  local events = {}
  local file = io.open(path_of(folder, rank))
  if not file then return events end
  for line in file:read("*a"):gmatch("(.-)\n") do
    events[#events + 1] = json.decode(line)
  end
  file:close()
  return events
end

return journal
