-- Waves: micro-batches that take turns at each stretch of the model, so that a weight is fetched
-- once for them all. Where they give way follows from the model alone, so all ranks agree.
local check = require "zlua.check"
local native = require "zlua.native"

local wave = {}

---The widest wave that any z.accumulate could have run, since the planner set this to 1.
wave.widest = 1

-- A module is one stretch unless it has more slabs than this, or more of the model than that.
local most_slabs, largest_share = 8, 1 / 4

---@class zlua.Wave
---@field is_cancelled boolean?
---@field sizes table<zlua.Module, integer> how many weights each module has

local signal = {} -- what a micro-batch yields
local cancellation = setmetatable({}, {
  __tostring = function() return "another micro-batch of this wave has failed" end,
})

---Lets the others of the wave run, if this coroutine is one of a wave and can yield here.
---@param carried zlua.Carried
function wave.give_way(carried)
  if not carried.wave or carried.is_unbroken then return end
  if not carried.wave.is_cancelled and coroutine.isyieldable() and native.next_stretch() then
    coroutine.yield(signal)
  end
  if carried.wave.is_cancelled then error(cancellation) end
end

---Gives way before a module's call, unless that is part of a stretch which has begun.
---@param carried zlua.Carried
---@param module zlua.Module
---@param count_weights fun(module: zlua.Module, sizes: table<zlua.Module, integer>): integer
---@return boolean is_unbroken whether the whole call is one stretch
function wave.enter(carried, module, count_weights)
  local sizes = carried.wave.sizes
  local total = count_weights(carried.outermost, sizes)
  local size = count_weights(module, sizes)
  if size > 0 then wave.give_way(carried) end
  return size > 0 and size <= math.min(most_slabs * native.slab_elements(), largest_share * total)
end

local function start(state, fn, index)
  native.carried().wave = state
  return fn(index)
end

---Calls `fn(1)` to `fn(count)`, taking turns. After an error, it unwinds them all and raises that.
---@generic T
---@param count integer
---@param fn fun(index: integer): T
---@param numbers integer[] of the micro-batches, for a profile
---@return T[]
function wave.run(count, fn, numbers)
  if count == 1 then return { fn(1) } end
  local state, results, running = { sizes = setmetatable({}, { __mode = "k" }) }, {}, {}
  local failure
  local function cancel(problem)
    if not state.is_cancelled then failure = problem end
    state.is_cancelled = true
  end
  for index = 1, count do
    running[index] = { index = index, thread = coroutine.create(start), stretch = 0 }
  end
  while running[1] do
    local waiting = {}
    for turn, member in ipairs(running) do
      if member.stretch > 0 or not state.is_cancelled then
        native.take_turn(turn == 1, turn == #running)
        local began = native.profile_now()
        local ok, result = coroutine.resume(member.thread, state, fn, member.index)
        native.profile_turn(began, numbers[member.index], member.stretch)
        member.stretch = member.stretch + 1
        if not ok then
          cancel(result)
        elseif coroutine.status(member.thread) == "dead" then
          results[member.index] = result
        elseif result == signal then
          waiting[#waiting + 1] = member
        else
          cancel(select(2, pcall(check.fail, "z.accumulate: a function cannot yield in a wave")))
        end
      end
    end
    running = waiting
  end
  native.take_turn(true, true)
  if state.is_cancelled then error(failure, 0) end
  return results
end

return wave
