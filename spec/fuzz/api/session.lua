-- zlua session.lua SEED ROUNDS, in a folder from spec.faults.job.make_inputs.
-- A round calls every target a few times. Arguments that got a new kind of answer are kept, and later
-- ones are mutations of them. Each call is written to ./calls first, so a crash can be traced.
local z = require "zlua"

local ffi = require "ffi"
local native = require "zlua.native"
local pick = require("spec.support.fuzz").pick
local scenes = require "spec.fuzz.api.scenes"
local targets = require "spec.fuzz.api.targets"
local values = require "spec.fuzz.api.values"

ffi.cdef "unsigned alarm(unsigned);"

local seed, rounds = tonumber(arg[1]), tonumber(arg[2])
local seconds_for_a_call, most_resident, calls_in_a_row = 60, 2 ^ 30, 12
local random, log = math.random, assert(io.open("calls", "w"))
local current, fuel, calls, accepted = nil, 0, 0, 0

local function pack(...) return { n = select("#", ...), ... } end

local function show(value, depth)
  if getmetatable(value) == "zlua.Tensor" then
    local ok, shape = pcall(native.Tensor.shape, value)
    if not ok then return "finalized" end
    return ("%s[%s]"):format(value:dtype(), table.concat(shape, ","))
  end
  if type(value) == "string" then return (("%q"):format(value:sub(1, 20)):gsub("\n", "n")) end
  if type(value) == "number" or not value or value == true then return tostring(value) end
  if type(value) == "userdata" and type(getmetatable(value)) == "string" then
    return getmetatable(value)
  end
  if type(value) ~= "table" then return type(value) end
  if getmetatable(value) or depth > 2 then return "object" end
  local parts = {}
  for i = 1, math.min(value.n == nil and #value or tonumber(value.n) or 0, 8) do
    parts[i] = show(value[i], depth + 1)
  end
  for _, key in ipairs(depth > 0 and targets.sorted_keys(value) or {}) do
    parts[#parts + 1] = key .. "=" .. show(value[key], depth + 1)
  end
  return "{" .. table.concat(parts, " ") .. "}"
end

-- A target's options are learnt from its own check of them.
local check_options = native.check_options
function native.check_options(options, caller, ...)
  if current and ... and not current.target.options then current.target.options = { ... } end
  return check_options(options, caller, ...)
end

local function mutate(target)
  local base = target.kept[1] and random(8) > 1 and pick { pick(target.kept), target.best }
    or pack()
  local arguments = pack(unpack(base, 1, base.n))
  for _ = 1, random(base.n == 0 and 3 or random(2)) do
    local at =
      random(random(2) == 1 and arguments.n + 1 or math.max(arguments.n, 1), arguments.n + 1)
    at = math.min(random(2) == 1 and at or random(at), 8)
    local options = arguments[at]
    if target.options and random(3) == 1 then
      options = type(options) == "table" and not getmetatable(options) and values.like(options)
      options = type(options) == "table" and not getmetatable(options) and options or {}
      options[pick(target.options)] = values.any()
      arguments[at] = options
    else
      arguments[at] = values.like(options)
    end
    arguments.n = math.max(arguments.n, at)
  end
  if target.kind and (base.n == 0 or random(2) == 1) then
    arguments[1] = values.of_kind(target.kind)
  end
  return arguments
end

local function learn(target, arguments, ok, ...)
  local failure = not ok and (type(...) == "table" and rawget(..., "message") or ...)
  local answer = type(failure) == "string"
      and failure:gsub(", not .*", ""):gsub("%A", ""):sub(1, 99)
    or tostring(ok)
  if not target.answers[answer] then
    target.answers[answer] = true
    table.insert(target.kept, arguments)
  end
  if type(failure) == "string" then log:write("    ", failure:sub(1, 200), "\n") end
  if not ok then return end
  target.best, target.accepted, accepted = arguments, true, accepted + 1
  for i = 1, math.min(select("#", ...), 3) do
    targets.discover(target.name, (select(i, ...)))
    values.keep((select(i, ...)))
  end
  return ...
end

local function finish(outer, ...)
  current = outer
  return ...
end

local function call(target, arguments)
  target.kept, target.answers = target.kept or {}, target.answers or {}
  arguments = arguments or mutate(target)
  local outer = current
  current, calls = { target = target, arguments = arguments }, calls + 1
  log:write(outer and "  within: " or "", target.name, " ", show(arguments, 0), "\n")
  log:flush()
  return finish(
    outer,
    learn(target, arguments, pcall(target.fn, unpack(arguments, 1, arguments.n)))
  )
end

function values.again(repeats)
  fuel = fuel - 1
  if fuel < 0 or not current then return end
  if repeats and current.target.fn ~= scenes.train then
    return call(current.target, current.arguments)
  end
  -- Calls on the objects in use are the likeliest to do harm.
  local target = pick(targets)
  for _ = 1, random(0, 8) do
    if not target.kind or target.kind == "zlua.Tensor" then target = pick(targets) end
  end
  return call(target)
end

-- Calls change the settings, and a large budget would let a wild size take the machine's memory.
local function restore_settings()
  z.memory.configure { ram = "16MiB", reserve = 0, policy = "belady" }
  z.set_threads(2)
end

local function run(target, arguments)
  ffi.C.alarm(seconds_for_a_call)
  fuel = pick { 4, 30, 250 }
  call(target, arguments)
  -- A write that failed in the background is reported once, by whichever call comes next.
  if not pcall(restore_settings) then restore_settings() end
end

-- Tries the commonest shapes of call until one works, so that its mutations get past the first check.
local function find_opening(target)
  local x, ids = z.rand(3, 3), z.zeros(3, { dtype = "int64" })
  local self = target.kind and values.of_kind(target.kind)
  local openings = {
    { 2, 3 },
    { x, 1, 1, 1 },
    { x, 1, ids },
    { x, x, x },
    { x, 1, 2 },
    { x, ids },
    { x, x },
    { x, 1 },
    { x },
    { x, { 9 } },
    { 2 },
    { z.nn.Linear(3, 3) },
    { values.callback() },
    {},
  }
  for _, opening in ipairs(openings) do
    if target.best then return end
    local arguments = pack(unpack(opening))
    if self and target.kind ~= "zlua.Tensor" then arguments = pack(self, unpack(opening)) end
    run(target, arguments)
  end
end

local function restock()
  values.forget()
  -- Collections take most of the time, so the heap is kept small.
  for _, target in ipairs(targets) do
    target.kept, target.answers, target.best = nil, nil, nil
  end
  for i, value in ipairs(scenes.stock()) do
    targets.discover("stock " .. i, value)
  end
end

math.randomseed(seed)
restore_settings()
local examples, train = scenes.examples(), { name = "a scene of training", fn = scenes.train }
restock()
for _ = 1, rounds do
  for i, target in ipairs(targets) do
    local example = examples[target.name]
    if example then run(target, pack(unpack(example))) end
    find_opening(target)
    for _ = 1, calls_in_a_row do
      run(target)
    end
    if i % 10 == 5 then run(train, pack()) end
    if i % 10 == 0 then values.finalize_one() end
    if i % 40 == 0 then restock() end
    assert(z.memory.stats().peak_resident < most_resident, "memory ran away")
  end
end

local reached = 0
for _, target in ipairs(targets) do
  reached = reached + (target.accepted and 1 or 0)
end
assert(train.accepted, "no scene of training got to its end")
print(
  ("\n%d calls, %d accepted; %d targets, %d reached"):format(calls, accepted, #targets, reached)
)
