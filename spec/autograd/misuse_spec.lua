-- Calls the core's functions with arguments of every kind, in a child job that must not crash.
local command = require "spec.support.command"

local job = [[
  local toy = require "spec.support.toy"
  local z = require "zlua"
  local nn = z.nn
  math.randomseed(1)
  local refused = 0
  for _ = 1, 60 do
    local model, loose = toy.vectors(3, 5), toy.vectors(2, 0)
    local group = z.shard(model, { strategy = "per_tensor", stage = math.random(0, 3) })
    local chunk, pool, optimizer = group:chunks()[1], group:pool(), z.optim.AdamW(model)
    local hook, tensor = model:hook {}, model.p1
    local meta = z.init({ device = "meta" }, function() return nn.Linear(2, 2) end)
    local cycle = {}
    cycle[1] = cycle
    local values = {
      false, true, 0, -1, 1, 0.5, 2 ^ 31, 2 ^ 53, -2 ^ 63, 1 / 0, 0 / 0, "", "compute", "1GiB",
      {}, cycle, { tensor }, { loose.p1 }, { { loose.p1, 2 ^ 40 } }, { { params = { meta.bias } } },
      { size = 2 ^ 60 }, { blocks = 2 ^ 40, block_size = 0 }, { private = { 1 } }, { stage = 0 },
      { group = pool }, { root = -1 }, { lr = 0 / 0 }, { fused = true }, { retain_graph = true },
      { device = "meta" }, { chunk_size = 0 }, { forward = error, backward = error },
      error, function(...) return ... end, function() return tensor:sum() end, io.stdout,
      newproxy(true), coroutine.create(error), model, loose, meta, meta.weight, nn.Module, group,
      chunk, pool, optimizer, hook, tensor, tensor:sum(), tensor:detach(), loose.p1, loose.p2,
      z.chunk.Pool {}, z.chunk.schedulers.fifo(), toy.integers { 1 },
    }
    local calls = {}
    local function add(owner, self, names)
      for name in names:gmatch("%S+") do
        calls[#calls + 1] = { assert(owner[name], name), self }
      end
    end
    add(z, nil, "shard accumulate iteration init no_grad recompute Function seed")
    add(z.chunk, nil, "Pool Group Fetcher")
    add(z.dist, nil, "all_reduce all_gather broadcast barrier")
    add(z.optim, nil, "AdamW SGD")
    add(z.optim.schedule, nil, "constant cosine")
    add(nn, nil, "Parameter Buffer")
    add(group, group, "allocate chunk chunks pool stats access release reduce transition")
    add(chunk, chunk, "append info")
    add(pool, pool, "info")
    add(hook, hook, "remove")
    add(optimizer, optimizer, "step zero_grad")
    add(model, model, "parameters named_parameters named_modules train eval hook extend")
    add(tensor, tensor, "backward grad hook requires_grad state gather release copy_ totable")
    local function any() return values[math.random(#values + 3)] end
    for _ = 1, 1000 do
      local call = calls[math.random(#calls)]
      local arguments = { math.random(3) > 1 and call[2] or any(), any(), any() }
      if not pcall(call[1], unpack(arguments, 1, math.random(0, 3))) then refused = refused + 1 end
    end
  end
  local x = z.tensor(3):requires_grad(true)
  x:square():backward()
  print(refused > 1000, x:grad():item(), require("zlua.native").census().pins)
]]

describe("wrong types and wild values", function()
  it(
    "raise errors, and leave the runtime usable",
    function() assert.same({ status = 0, stdout = "true\t6\t0\n", stderr = "" }, command.lua(job)) end
  )
end)

describe("a finalizer that runs as the state closes", function()
  it("may still run ops", function()
    local script = [[
      local z = require "zlua"
      guard = newproxy(true)
      getmetatable(guard).__gc = function() print(z.no_grad(z.ones, 2):sum():item()) end
      z.nn.Linear(2, 2)(z.ones(1, 2))]]
    -- What it makes is never finalized, which is not what this looks for.
    local env = { LSAN_OPTIONS = "detect_leaks=0" }
    local result = require("spec.support.command").lua(script, { env = env })
    assert.same({ 0, "2\n" }, { result.status, result.stdout })
  end)
end)

describe("a finalizer that enters zlua from a coroutine", function()
  it("does not disturb the call that it interrupts", function()
    local z = require "zlua"
    local u = z.ones(3)
    local function look() return u:dim() end
    for _ = 1, 20000 do
      getmetatable(newproxy(true)).__gc = function() coroutine.wrap(look)() end
      assert.is_string(select(2, pcall(z.matmul, u, z.ones(4))))
    end
  end)
end)
