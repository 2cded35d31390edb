-- Waves: micro-batches that take turns at each stretch of the model, so that a weight is fetched
-- once for them all. Where they give way follows from the model alone, so all ranks agree.
local check = require "zlua.base.check"
local execution = require "zlua.execution"
local native = require "zlua.native"
local parts = require "zlua.nn.parts"

local wave = {}

---The widest wave that training could have used, since the planner set this to 1.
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
  if not carried.wave.is_cancelled and execution.can_yield() and native.next_stretch() then
    coroutine.yield(signal)
  end
  if not carried.wave.is_cancelled then return end
  if carried.was_cancelled then coroutine.yield() end -- it caught the error, so it is abandoned
  carried.was_cancelled = true
  error(cancellation)
end

local function is_one_stretch(module, model, sizes)
  local most = most_slabs * native.slab_elements()
  local size = parts.count_weights(module, sizes)
  return size > 0 and size <= math.min(most, largest_share * parts.count_weights(model, sizes))
end

---Gives way before the call of a module that is not inside a stretch, if it has weights.
---@param carried zlua.Carried
---@param module zlua.Module
---@return boolean is_unbroken whether the whole call is one stretch
function wave.enter(carried, module)
  local sizes = carried.wave.sizes
  if parts.count_weights(module, sizes) > 0 then wave.give_way(carried) end
  return is_one_stretch(module, carried.outermost, sizes)
end

-- How often a call of the module gives way, if the modules inside it are each called once.
local function count_turns(module, model, sizes)
  if parts.count_weights(module, sizes) == 0 then return 0 end
  local turns = 1
  for _, inner in ipairs(is_one_stretch(module, model, sizes) and {} or parts.children(module)) do
    turns = turns + count_turns(inner, model, sizes)
  end
  return turns
end

---Gives way as a call of the module would, to keep level with micro-batches that do call it.
---@param carried zlua.Carried
---@param module zlua.Module
function wave.pass_over(carried, module)
  if not carried.wave or carried.is_unbroken then return end
  for _ = 1, count_turns(module, carried.outermost, carried.wave.sizes) do
    wave.give_way(carried)
  end
end

---The stretch that each parameter will be used in, if the model's modules are called as they nest.
---@param model zlua.Module
---@return table<zlua.Tensor, zlua.Module>
function wave.stretches(model)
  local stretches, sizes, prefix = {}, {}, nil
  local modules, names = parts.find(model, "module")
  for i, module in ipairs(modules) do
    if not (prefix and names[i]:sub(1, #prefix) == prefix) then
      local is_whole = is_one_stretch(module, model, sizes)
      prefix = is_whole and names[i] .. "." or nil
      for _, parameter in ipairs(is_whole and module:parameters() or parts.own_parameters(module)) do
        stretches[parameter] = stretches[parameter] or module
      end
    end
  end
  return stretches
end

local function start(state, fn, index)
  native.carried().wave = state
  return fn(index)
end

---Calls `fn(1)` to `fn(#numbers)`, taking turns. After an error, it unwinds them all and raises that.
---@generic T
---@param numbers integer[] of the micro-batches, for a profile
---@param fn fun(index: integer): T
---@return T[]
function wave.run(numbers, fn)
  if #numbers == 1 then return { fn(1) } end
  local state, results, running = { sizes = setmetatable({}, { __mode = "k" }) }, {}, {}
  local failure
  local function cancel(problem)
    if not state.is_cancelled then failure = problem end
    state.is_cancelled = true
  end
  for index = 1, #numbers do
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
