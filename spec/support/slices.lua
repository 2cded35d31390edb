-- Reads a Perfetto trace's slices, and checks that those of a lane never overlap.
local files = require "zlua.io.files"

---@param path string
---@return table<string, table[]>[] slices by rank, from 1, and by lane
return function(path)
  local ranks, lanes = {}, {}
  for _, event in ipairs(files.read_json(path, 2 ^ 25).traceEvents) do
    if event.name == "thread_name" then
      ranks[event.pid], lanes[event.tid] = ranks[event.pid] or {}, {}
      ranks[event.pid][event.args.name] = lanes[event.tid]
    elseif event.ph == "X" then
      local lane = lanes[event.tid]
      local last = lane[#lane] or { ts = 0, dur = 0 }
      assert(event.dur >= 0 and event.ts >= last.ts + last.dur - 1e-4, event.name .. " overlaps")
      lane[#lane + 1] = event
    end
  end
  return ranks
end
