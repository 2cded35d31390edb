-- Ctrl-C at the prompt. The first stops a line between two calls to zlua, where its state is whole;
-- the second stops it anywhere.
--
-- Ranks see Ctrl-C at different moments, and one may be waiting for another in a collective. So each
-- offers how far it has come, and goes on; all then stop after the first call that takes them beyond
-- the greatest offer.
local autograd = require "zlua.tensor.autograd"
local iteration = require "zlua.execution.iteration"
local native = require "zlua.native"

local notice_seconds = 1
local offer_seconds = 2 -- a rank that has not offered by then may need this one to go on

-- These only run a function of the user's, who may well loop inside it.
local transparent = {}
for _, fn in ipairs {
  pcall,
  xpcall,
  dofile,
  require,
  autograd.no_grad,
  iteration.run,
  native.iteration,
} do
  transparent[fn] = true
end

local calls = 0 -- collective ones, in this line

local bytes_before = 0 -- sent before this line

-- Grows as a line communicates, and is equal on ranks that are at the same place in it. Bytes sent
-- also show a model's gathers, but a broadcast makes them unequal, so calls take over once there are any.
local function progress()
  return calls > 0 and 2 ^ 52 + calls or native.traffic().bytes_sent - bytes_before
end

local function count_calls(owner, ...)
  for _, name in ipairs { ... } do
    local fn = owner[name]
    owner[name] = function(...)
      if not native.is_dry() then calls = calls + 1 end
      return fn(...)
    end
  end
end

local function pass(...) return ... end

-- Not tail calls, so that this frame marks the bottom of the line's stack.
local function run_line(chunk, finish) return pass(finish(chunk(pass))) end

local function is_users(frame)
  return transparent[frame.func] or frame.what ~= "C" and frame.source:sub(1, 6) ~= "=zlua/"
end

-- Whether the watcher was called from within the line, and whether from none but the user's code.
local function look_at_stack()
  local only_users = true
  for level = 3, math.huge do
    local frame = debug.getinfo(level, "Sf")
    if not frame then return coroutine.running() ~= nil, only_users end
    if frame.func == run_line then return level > 3, only_users end
    only_users = only_users and is_users(frame)
  end
end

---@param host zlua.ReplHost
---@return fun(chunk: function, finish: function, handler: function, meet: fun(problem: string?)): boolean, string
local function interrupt(host)
  local has_peers = native.process_group():size() > 1
  local offered, seen, stopping, forced, notice_time

  local function may_stop()
    local now = has_peers and progress() or 0
    if now == 0 then return true end
    if not offered then
      host.offer(now)
      offered, seen = true, now
    end
    if now == seen then return false end
    seen = now
    return now > (host.greatest(offer_seconds) or now)
  end

  local function watcher(presses)
    local in_line, only_users = look_at_stack()
    if not in_line then return nil end
    -- Once begun, it goes on raising: the line may catch errors.
    stopping = stopping or only_users and may_stop()
    if stopping and only_users then return "interrupted" end
    -- zlua's own code is broken into only once, so that it can tidy up after that error.
    if presses > 1 and (not forced or is_users(debug.getinfo(2, "Sf"))) then
      forced = true
      return "interrupted"
    end
    notice_time = notice_time or native.seconds() + notice_seconds
    if native.seconds() > notice_time and not forced and native.process_group():rank() == 0 then
      io.stderr:write("\nzlua: waiting for a safe place to stop; Ctrl-C again stops anywhere\n")
      notice_time = math.huge
    end
  end

  if has_peers then
    count_calls(native, "gather_numbers", "all_reduce", "all_gather", "broadcast")
    count_calls(native.Stepper, "step")
  end
  host.watch(watcher)

  -- Like xpcall of finish(chunk(identity)). `meet` then waits for the other ranks.
  return function(chunk, finish, handler, meet)
    calls, bytes_before = 0, native.traffic().bytes_sent
    offered, stopping, forced, notice_time = false, false, false, nil
    host.watch(watcher)
    local ok, result = xpcall(run_line, handler, chunk, finish)
    result = type(result) == "string" and result or "(the error has no message)"
    if has_peers then
      if not offered then host.offer(progress()) end
      meet(not ok and result or nil)
      host.greatest(math.huge)
    end
    host.watch(watcher)
    return ok, result
  end
end

return interrupt
