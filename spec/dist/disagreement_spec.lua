local command = require "spec.support.command"

local prelude = 'local z = require "zlua"; local rank = z.dist.rank(); '
  .. "local heads = z.nn.Module(); heads.a, heads.b = z.nn.Linear(4, 4), z.nn.Linear(4, 4); "
  .. "local x = z.ones(1, 4)\n"

-- The source's first line is line 2. Each expected text must be shown exactly once.
local function assert_stops(ranks, source, ...)
  local result = command.lua(prelude .. source, { ranks = ranks, seconds = 30 })
  assert.not_equal(0, result.status)
  assert.equal("", result.stdout)
  for _, pattern in ipairs { ... } do
    assert.equal(1, select(2, result.stderr:gsub(pattern, "")), pattern .. " in " .. result.stderr)
  end
end

describe("ranks that disagree stop with one reason:", function()
  it("different collectives", function()
    local source = [[
      if rank == 0 then z.dist.barrier() end
      if rank > 0 then z.dist.all_reduce(1) end
      print("passed")]]
    assert_stops(
      3,
      source,
      "ranks disagree",
      "barrier at %S*snippet.lua:2",
      "number at %S*snippet.lua:3"
    )
  end)

  it("different shapes of one size", function()
    local source = "print(z.dist.all_reduce(rank == 0 and z.ones(2, 3) or z.ones(3, 2)))"
    assert_stops(2, source, "ranks disagree", "%[2, 3%]", "%[3, 2%]")
  end)

  for _, options in ipairs {
    "strategy = 'per_tensor'",
    "chunk_size = 1000",
    "stage = 2, chunk_size = 1000",
  } do
    it("different heads of equal size, with " .. options, function()
      local source = "z.shard(heads, { "
        .. options
        .. [[ }); local y
        if rank == 0 then y = heads.a(x) end
        if rank == 1 then y = heads.b(x) end
        y:sum():backward()
        print(z.optim.SGD(heads):step())]]
      assert_stops(
        2,
        source,
        "ranks disagree",
        "rank 0 [^\n]*a%.%a+%)? at %S*snippet.lua:3",
        "rank 1 [^\n]*b%.%a+%)? at %S*snippet.lua:4"
      )
    end)
  end

  it("a head called once and three times", function()
    local source = [[z.shard(heads)
      for _ = 1, 1 + 2 * rank do x = heads.a(x) end
      x:sum():backward()
      print(z.optim.SGD(heads):step())]]
    assert_stops(2, source, "ranks disagree", "rank 1 used a%.%a+ at %S*snippet.lua:3")
  end)

  it("different models", function()
    local source = "heads.c = rank == 1 and z.nn.Linear(1, 1) or nil; z.shard(heads); print(1)"
    assert_stops(2, source, "ranks disagree", "shard 4 parameters", "shard 6 parameters")
  end)

  it("different numbers of micro-batches", function()
    local source = [[z.shard(heads)
      print(z.accumulate({ x, rank == 1 and x or nil }, function(y) return heads.a(y):sum() end))]]
    assert_stops(2, source, "ranks disagree")
  end)

  it("an early return", function()
    local source = [[if rank == 1 then return end
      print(z.dist.all_reduce(x))]]
    assert_stops(
      4,
      source,
      "ranks disagree",
      "rank 1 [%a ]*to leave the job",
      "at %S*snippet.lua:3"
    )
  end)

  it("an error in the middle of backward", function()
    local source = [[z.shard(heads, { strategy = "per_tensor" })
      heads.a.bias:hook(function() if rank == 2 then error("my own reason") end end)
      heads.b(heads.a(x)):sum():backward()
      print(z.optim.SGD(heads):step())]]
    assert_stops(3, source, "snippet.lua:3: my own reason")
  end)
end)
