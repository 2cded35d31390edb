-- Measuring the machine for the planner, with all ranks at it together, as in a job.
local dist = require "zlua.dist"
local dry = require "zlua.memory.dry"
local execution = require "zlua.execution"
local iteration = require "zlua.execution.iteration"
local native = require "zlua.native"

local ops = native.ops

-- Amounts per second, from the fastest of some tries.
local function rate(amount, tries, fn)
  local fastest = math.huge
  for _ = 1, tries do
    native.settle()
    local began = native.seconds()
    local result = fn()
    native.settle()
    fastest = math.min(fastest, native.seconds() - began)
    if result then native.discard(result) end
  end
  return amount / math.max(fastest, 1e-9)
end

local round_trips = 3

local function send_away(tensor, to_disk)
  for _ = 1, round_trips do
    ops.copy_(ops.select(tensor, 1, 1), 1)
    native.evict(tensor, to_disk)
    native.settle()
    native.use({ tensor }, {}, native.settle)
  end
end

-- A GPU is kept busy by several at once, or the wait for it would be most of the time.
local function queued_rate(amount, fn)
  local times = 8
  return rate(times * amount, 3, function()
    for _ = 1, times do
      native.discard(fn())
    end
  end)
end

local function measure_halves(rates, side)
  side = side - side % 8
  local function product_rate(columns)
    local x = ops.full({ side, side }, 0.5, { dtype = "bfloat16" })
    local weight = ops.narrow(x, 1, 1, columns)
    return queued_rate(2 * side * side * columns, function() return ops.linear(x, weight) end)
  end
  rates.half_flops, rates.misaligned_flops = product_rate(side), product_rate(side - 1)
end

-- How many ranks each host has, if all have the same number and they are consecutive.
local function ranks_per_host()
  local here = native.machine()
  local is_regular = dist.rank() % here.ranks_on_host == native.place_on_host()
  local own = is_regular and here.ranks_on_host or 0
  local least = dist.all_reduce(own, { op = "min" })
  return least == dist.all_reduce(own, { op = "max" }) and least > 0 and least or dist.size()
end

local function measure_links(rates, square)
  local function gathering(size, stride)
    local options = { group = native.process_group(size, stride) }
    local piece = ops.narrow(square, 1, 1, math.ceil(#square / size))
    return rate(
      4 * piece:numel() * (size - 1),
      4,
      function() return dist.all_gather(piece, options) end
    )
  end
  local near = ranks_per_host()
  if near > 1 then rates.network = gathering(near, 1) end
  if near == dist.size() then return end
  rates.ranks_per_host, rates.far_network = near, gathering(dist.size() / near, near)
end

local function measure(bytes, with_disk)
  local side = math.max(16, math.floor(math.sqrt(bytes / 4 / 4)))
  local square = ops.full({ side, side }, 0.5)
  local inner = ops.narrow(square, 2, 1, math.min(side, 768))
  local outer = ops.narrow(inner, 1, 1, math.min(side, 768))
  local size, one = side * side * 4, ops.ones()
  local function moving(to_disk)
    return rate(2 * round_trips * size, 1, function() send_away(square, to_disk) end)
  end
  local rates = {
    flops = rate(2 * side * outer:numel(), 4, function() return ops.matmul(inner, outer) end),
    memory = rate(3 * size, 4, function() return ops.add(square, square) end),
    launches = queued_rate(1, function() return ops.add(one, one) end),
    disk = with_disk and moving(true) or dry.nominal_rates.disk,
  }
  if native.machine().gpu then
    rates.link = moving(false)
    measure_halves(rates, side)
    local copy = ops.full({ side, side }, 0)
    rates.host_memory = rate(2 * size, 4, function() native.copy_in_ram(copy, square) end)
    native.discard(copy)
  elseif native.machine().multiplies_bfloat16 then
    local a, b = inner:to("bfloat16"), outer:to("bfloat16")
    rates.half_flops = rate(2 * side * outer:numel(), 4, function() return ops.matmul(a, b) end)
    native.discard(a)
    native.discard(b)
  end
  -- Ranks that are only imagined are taken to be on this host.
  rates.network = rates.memory / 4
  if dist.size() > 1 then measure_links(rates, square) end
  native.discard(square)
  return rates
end

---Collective.
---@param bytes number the most memory to use
---@param with_disk boolean
---@return zlua.Rates
return function(bytes, with_disk)
  local function run()
    return native.with_meta(
      false,
      execution.no_grad,
      measure,
      math.min(bytes, 64 * 2 ^ 20),
      with_disk
    )
  end
  return iteration.run("measuring the machine", run) -- which keeps it out of the job's trace
end
