-- Counting the library's live objects, to find leaks.
local native = require "zlua.native"

local census = {}

-- Compiled traces hold on to objects, and each finalizer in a chain needs a collection.
function census.take()
  jit.flush()
  local counts = native.census()
  repeat
    local previous, changed = counts, false
    collectgarbage()
    collectgarbage()
    counts = native.census()
    for kind, count in pairs(counts) do
      changed = changed or count ~= previous[kind]
    end
  until not changed
  return counts
end

-- A message, or nil if no count has grown.
function census.growth(before, after)
  local leaks = {}
  for kind, count in pairs(after) do
    local growth = count - (before[kind] or 0)
    if growth > 0 then leaks[#leaks + 1] = ("%s +%d"):format(kind, growth) end
  end
  table.sort(leaks)
  return leaks[1] and "leaked: " .. table.concat(leaks, ", ")
end

return census
