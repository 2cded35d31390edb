-- Arguments for the calls: wrong, wild, closed, or left by earlier calls.
local native = require "zlua.native"
local pick = require("spec.support.fuzz").pick
local targets = require "spec.fuzz.api.targets"
local z = require "zlua"

local random = math.random

-- `again` is set by the caller: it makes a call, or repeats the one in progress.
local values = { again = nil }

local small = { 0, 1, 1, 1, 2, 2, 2, 3, 3, 4, -1, -2, 0.5 }
local wild =
  { 2 ^ 31 - 1, 2 ^ 31, 2 ^ 32 + 1, 2 ^ 40, 2 ^ 52, 2 ^ 53, 2 ^ 62, 2 ^ 63, 2 ^ 64, 1e308 }
for _, number in ipairs { -2 ^ 31, -2 ^ 63, math.huge, -math.huge, 0 / 0, 1e-320, 65, 1025 } do
  wild[#wild + 1] = number
end
local dtypes = { "float32", "int64", "bool", "bfloat16", "float16" }
local texts =
  { "", "\0", "a\0b", "%s%n%", "\255\254", ("x"):rep(5000), "7", "4KiB", "1e30GiB", "-1B" }
local names = { "model", "text.txt", "saved", "out", "trace", ".", "no/such", "cpu", "meta", "lru" }

local kinds, by_kind = {}, {}

local function forever()
  local loop = {}
  loop[1], loop.next = loop, loop
  return loop
end

local function nested(depth)
  local value = 1
  for _ = 1, depth do
    value = { value }
  end
  return value
end

local abyss = nested(5000)

local function raise() error("raised on purpose") end

local oddities = {
  function() return nil end,
  function() return random(2) == 1 end,
  function() return {} end,
  forever,
  function() return pick { nested(9), abyss } end,
  function() return setmetatable({}, { __index = raise, __call = raise, __tostring = raise }) end,
  function() return { [2 ^ 31] = 1, [0] = 1, [true] = 1 } end,
  function() return newproxy(true) end,
  function() return io.stdin end,
  function() return coroutine.create(raise) end,
  function() return require("ffi").new("int64_t", 2) end,
}

local misdeeds = {
  raise,
  function() error(values.any()) end,
  function() return values.any(), values.any() end,
  function() coroutine.yield() end,
  function() collectgarbage() end,
  function() return values.again() end,
  function() return values.again() end,
  function() return coroutine.wrap(values.again)() end,
  function() return values.again(true) end,
}

-- Acts as `honest` does, or returns its arguments, but now and then misbehaves first or instead.
function values.callback(honest)
  local misdeed, odds, goes_on = pick(misdeeds), pick { 1, 0.3, 0.03 }, random(2) == 1
  return function(...)
    if random() < odds then
      if not goes_on then return misdeed() end
      misdeed()
    end
    if honest then return honest(...) end
    return ...
  end
end

-- A policy, a scheduler or a table of hooks, some of whose functions misbehave.
function values.spoil(honest)
  local spoilt = {}
  for _, key in ipairs(targets.sorted_keys(honest)) do
    local spoils = type(honest[key]) == "function" and random(2) == 1
    spoilt[key] = spoils and values.callback(honest[key]) or honest[key]
  end
  return spoilt
end

function values.policy()
  return values.spoil(
    pick { z.policy.belady, z.policy.offload, z.policy.auto(), z.policy.static() }
  )
end

function values.scheduler() return values.spoil(z.chunk.schedulers.prefetch()) end

function values.hooks()
  local hooks = {}
  for _, event in ipairs { "forward", "backward", "iteration" } do
    hooks["pre_" .. event], hooks["post_" .. event] = function() end, function() end
  end
  return values.spoil(hooks)
end

-- A view or a meta tensor can be of any size, and work on all of it would rightly take for ever.
local function is_large(value)
  local ok, count = pcall(native.Tensor.numel, value)
  if ok then return count > 5000 end
  local is_module, parameters = pcall(z.nn.Module.parameters, value)
  for _, parameter in ipairs(is_module and parameters or {}) do
    if is_large(parameter) then return true end
  end
  return false
end

function values.keep(value)
  local is_object = type(value) == "userdata" or type(value) == "table" or type(value) == "function"
  if not is_object or is_large(value) then return end
  local kind = targets.kind_of(value)
  if not by_kind[kind] then
    kinds[#kinds + 1], by_kind[kind] = kind, {}
  end
  local list = by_kind[kind]
  list[#list < 24 and #list + 1 or random(#list)] = value
end

function values.forget()
  kinds, by_kind = {}, {}
end

function values.of_kind(kind) return by_kind[kind] and pick(by_kind[kind]) end

-- As when another finalizer revives an object after its own has run.
function values.finalize_one()
  local value = values.of_kind(pick(kinds))
  local finalize = type(value) == "userdata" and rawget(debug.getmetatable(value) or {}, "__gc")
  if finalize and value ~= io.stdin then finalize(value) end
end

local function number() return pick(random(4) == 1 and wild or small) end

local function list_of(make)
  local list = {}
  for i = 1, random(0, 3) do
    list[i] = make()
  end
  return list
end

local function tensor() return values.of_kind("zlua.Tensor") end

local function object() return values.of_kind(pick(kinds)) end

local makers = {
  number,
  number,
  number,
  tensor,
  tensor,
  tensor,
  object,
  object,
  function() return list_of(pick { number, number, tensor, object, values.any }) end,
  function() return pick(pick { dtypes, texts, names, names }) end,
  function() return pick(oddities)() end,
  function() return values.callback() end,
  function() return pick { values.policy, values.scheduler, values.hooks }() end,
}

function values.any() return (pick(makers)()) end

-- Often one of the same kind, since that reaches further.
function values.like(value)
  if random(3) == 1 then return values.any() end
  if type(value) == "number" then return number() end
  if type(value) == "function" then return values.callback(value) end
  if type(value) ~= "table" or getmetatable(value) then
    return values.of_kind(targets.kind_of(value)) or values.any()
  end
  local copy, keys = table.move(value, 1, #value, 1, {}), targets.sorted_keys(value)
  for _, key in ipairs(keys) do
    copy[key] = value[key]
  end
  local key = keys[1] and pick(keys) or random(#value + 1)
  copy[key] = values.like(value[key])
  return copy
end

return values
