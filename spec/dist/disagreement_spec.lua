local command = require "spec.support.command"
local device = require "spec.support.device"

local prelude = 'local z = require "zlua"; local rank = z.dist.rank(); z.set_device %q; '
  .. "local heads = z.nn.Module(); "
  .. "heads.a, heads.b, heads.c = z.nn.Linear(4, 4), z.nn.Linear(4, 4), z.nn.Linear(4, 4); "
  .. "local x = z.ones(1, 4)\n"

-- The source's first line is line 2. Each expected text must be shown exactly once.
local function stops_on(name, first)
  return function(ranks, source, ...)
    local options = { ranks = ranks, seconds = 30, env = name == "cuda" and device.env() or nil }
    local result = command.lua((first or "") .. prelude:format(name) .. source, options)
    assert.same({ 1, "" }, { result.status, result.stdout }, result.stderr)
    for _, pattern in ipairs { ... } do
      local _, count = result.stderr:gsub(pattern, "")
      assert.equal(1, count, pattern .. " in " .. result.stderr)
    end
  end
end

local function over_parameters(assert_stops)
  for _, options in ipairs {
    "strategy = 'per_tensor'",
    "chunk_size = 65536",
    "stage = 2, chunk_size = 65536",
    "stage = 1, chunk_size = 65536",
  } do
    it("different heads of equal size, with " .. options, function()
      -- With one chunk, the first call leaves both heads gathered.
      local source = [[z.shard(heads, { %s }); local y = heads.c(x)
        if rank == 0 then y = heads.a(y) end
        if rank == 1 then y = heads.b(y) end
        y:sum():backward()
        print(z.optim.SGD(heads):step())]]
      assert_stops(
        2,
        source:format(options),
        "ranks disagree",
        "rank 0 [^\n]*a%.%a+%)? at %S*snippet.lua:3",
        "rank 1 [^\n]*b%.%a+%)? at %S*snippet.lua:4"
      )
    end)
  end

  for _, sharding in ipairs { "nothing sharded", "z.shard" } do
    it("different heads under tensor parallelism, with " .. sharding, function()
      local source = [[z.dist.distribute(heads, { a = "row", b = "row" }); %s
        if rank == 0 then print(heads.a(x)) end
        if rank == 1 then print(heads.b(x)) end]]
      assert_stops(
        2,
        source:format(sharding == "z.shard" and "z.shard(heads)" or ""),
        "ranks disagree",
        "rank 0 used a%.weight at %S*snippet.lua:3, and rank 1 used b%.weight at %S*snippet.lua:4"
      )
    end)
  end

  it("three heads on four ranks", function()
    local source = [[z.shard(heads, { chunk_size = 65536 }); local y = heads.c(x)
      if rank % 3 == 0 then y = heads.a(y) end
      if rank == 1 then y = heads.b(y) end
      if rank == 2 then y = heads.c(y) end
      y:sum():backward()
      print(z.optim.SGD(heads):step())]]
    assert_stops(
      4,
      source,
      "ranks disagree",
      "ranks 0 and 3 used a%.%a+ at %S*snippet.lua:3, rank 1 used b%.%a+ at %S*snippet.lua:4, "
        .. "and rank 2 used c%.%a+ at %S*snippet.lua:5"
    )
  end)

  it("a head called once and three times", function()
    local source = [[z.shard(heads)
      for _ = 1, 1 + 2 * rank do x = heads.a(x) end
      x:sum():backward()
      print(z.optim.SGD(heads):step())]]
    assert_stops(2, source, "ranks disagree", "rank 1 used a%.%a+ at %S*snippet.lua:3")
  end)
end

describe("ranks that disagree stop with one reason:", function()
  local assert_stops = stops_on "cpu"
  over_parameters(assert_stops)

  it("different collectives", function()
    local source = [[
      if rank == 0 then z.dist.barrier() end
      if rank > 0 then z.dist.all_reduce(1) end
      print("passed")]]
    assert_stops(
      3,
      source,
      "ranks disagree",
      "rank 0 wants to wait at a barrier at %S*snippet.lua:2",
      "ranks 1 and 2 to all_reduce %(sum%) a number at %S*snippet.lua:3"
    )
  end)

  it("different shapes of one size", function()
    local source = "print(z.dist.all_reduce(rank == 0 and z.ones(2, 3) or z.ones(3, 2)))"
    assert_stops(2, source, "ranks disagree", "%[2, 3%]", "%[3, 2%]")
  end)

  it("more factions than a message has room for", function()
    local source = "print(z.dist.all_gather(z.ones(rank + 1)))"
    assert_stops(5, source, "ranks disagree", "rank 3 to [^,]*%[4%]", "yet other things: 1\n")
  end)

  it("one rank of twelve, which most hear of only through others", function()
    local source =
      [[local function gather() z.dist.all_gather(z.ones(rank == 7 and 2 or 1)):totable() end
      local _, problem = pcall(gather)
      if rank == 0 then error(problem, 0) end
      require("system").sleep(30)]]
    assert_stops(12, source, "ranks 0, 1, 2, 3 and 7 more want", "rank 7 to [^,]*%[2%]")
  end)

  it("different heads, thousands of uses before the next collective", function()
    local source = [[z.shard(heads, { stage = 1 })
      for i = 1, 2000 do heads[i == 300 and rank == 1 and "b" or "a"](x) end
      print(z.dist.all_reduce(1))]]
    assert_stops(2, source, "ranks disagree", "rank 1 used b%.%a+ at %S*snippet.lua:3")
  end)

  it("different models", function()
    local source = "heads.d = rank == 1 and z.nn.Linear(1, 1) or nil; z.shard(heads); print(1)"
    assert_stops(2, source, "ranks disagree", "shard 6 parameters", "shard 8 parameters")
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
      "ranks 0, 2 and 3 want to all_reduce[^\n]* at %S*snippet.lua:3, and rank 1 to leave the job"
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

device.describe("on GPUs, ranks that disagree stop with one reason:", function()
  local assert_stops = stops_on "cuda"
  over_parameters(assert_stops)

  it("a rank that breaks a habit, which the other has not waited for", function()
    local source = [[for step = 1, 3 do z.dist.barrier()
          local awaited = require("zlua.native").check_counts().awaited
          local all = z.dist.all_gather(z.ones(step == 3 and rank == 1 and 5 or 2))
          assert(step == 1 or require("zlua.native").check_counts().awaited == awaited)
          all:totable()
        end
        print "on"]]
    -- A late check would never run, since nothing waits for it.
    local promptly = 'require "zlua" require("zlua.native").configure { late = false } '
    stops_on("cuda", promptly)(
      2,
      source,
      "ranks disagree: rank 0 wants [^,]*%[2%]",
      "rank 1 to [^,]*%[5%]"
    )
  end)
end, 4)
