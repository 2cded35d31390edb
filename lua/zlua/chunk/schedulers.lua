-- Schedulers choose which gathered chunk to drop and which to gather ahead. Every rank runs its own
-- copy and must get the same answers, so none may look at clocks, memory or the order of `pairs`.
local check = require "zlua.base.check"

---@class zlua.Scheduler
---@field add fun(id: integer) the chunk has become releasable
---@field remove fun(id: integer) it no longer is
---@field victim fun(next_use: fun(id: integer): number): integer? a releasable chunk, if there is one
---@field prefetch fun(upcoming: integer[]): integer[]? which of the next chunks to gather now

local schedulers = {}

-- The releasable chunks, oldest first, linked so that adding and removing take constant time.
local function queue()
  ---@type table<any, any>, table<any, any>
  local after, before = { ends = "ends" }, { ends = "ends" }
  local function add(id)
    if after[id] then return end
    local last = before.ends
    after[last], before[id], after[id], before.ends = id, last, "ends", id
  end
  local function remove(id)
    if not after[id] then return end
    after[before[id]], before[after[id]] = after[id], before[id]
    after[id], before[id] = false, false -- with nil, Lua would rebuild the tables again and again
  end
  local function following(_, id)
    id = after[id or "ends"]
    return id ~= "ends" and id or nil
  end
  return add, remove, following
end

---Drops the chunk that has been releasable longest, and gathers nothing ahead.
---@return zlua.Scheduler
function schedulers.fifo()
  local add, remove, following = queue()
  return {
    add = add,
    remove = remove,
    victim = function() return following() end,
    prefetch = function() end,
  }
end

---Drops the chunk whose next use is farthest, and gathers the next `depth` chunks ahead.
---@param options { depth: integer? }?
---@return zlua.Scheduler
function schedulers.prefetch(options)
  local depth = check.options(options, "the prefetch scheduler", "depth").depth or 2
  check.integer(depth, "the prefetch scheduler", "depth", 0, 8)
  local add, remove, following = queue()
  return {
    add = add,
    remove = remove,
    victim = function(next_use)
      local choice, farthest = nil, -1
      for id in following do
        local distance = next_use(id)
        if distance > farthest then
          choice, farthest = id, distance
        end
      end
      return choice
    end,
    prefetch = function(upcoming) return { unpack(upcoming, 1, math.min(depth, #upcoming)) } end,
  }
end

return schedulers
