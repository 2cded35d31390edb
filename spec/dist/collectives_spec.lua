-- ranks: 1 2 3 4
local toy = require "spec.support.toy"
local z = require "zlua"

local dist, rank, ranks = z.dist, z.dist.rank(), z.dist.size()

describe("collectives", function()
  local expected = { sum = ranks * (ranks + 1) / 2, mean = (ranks + 1) / 2, max = ranks, min = 1 }

  it("all_reduce numbers, and tensors that do not divide by the ranks", function()
    local pattern = z.tensor { { 1, 2, 3, 4, 5 }, { 6, 7, 8, 9, 10 } }
    for _, op in ipairs { "sum", "mean", "max", "min" } do
      local own = (pattern * (rank + 1)):transpose(1, 2)
      assert.equal(expected[op], dist.all_reduce(rank + 1, { op = op }))
      assert.close((pattern * expected[op]):transpose(1, 2), dist.all_reduce(own, { op = op }))
      assert.equal(rank + 1, own:totable()[1][1])
    end
  end)

  it("keep integers and doubles exact, and take scalars and empty tensors", function()
    assert.equal(ranks * (2 ^ 40 + 1), dist.all_reduce(2 ^ 40 + 1))
    assert.same({ ranks * (2 ^ 40 + 1) }, dist.all_reduce(toy.integers { 2 ^ 40 + 1 }):totable())
    assert.equal(ranks, dist.all_reduce(z.tensor(1)):item())
    assert.same({ 0, 3 }, dist.all_reduce(z.ones(0, 3)):shape())
    assert.same({ ranks, 0 }, dist.all_gather(z.ones(0)):shape())
  end)

  it("add in order of rank", function()
    local values = { 2 ^ 24, 1, 1, -2 ^ 24 }
    assert.equal(ranks < 4 and 2 ^ 24 or 0, dist.all_reduce(z.tensor(values[rank + 1])):item())
  end)

  it("let no rank's NaN get lost in a max or min", function()
    for _, op in ipairs { "max", "min" } do
      for _, bad in ipairs { 0, ranks - 1 } do
        local own = rank == bad and 0 / 0 or 1
        assert.same_bits(0 / 0, dist.all_reduce(own, { op = op }))
        assert.same_bits(0 / 0, dist.all_reduce(z.tensor(own), { op = op }))
      end
    end
  end)

  it("all_gather in order of rank", function()
    local numbers, rows = {}, {}
    for i = 1, ranks do
      numbers[i], rows[i] = i - 1, { i - 1, 7 }
    end
    assert.same(numbers, dist.all_gather(rank))
    assert.same(rows, dist.all_gather(z.tensor { rank, 7 }):totable())
  end)

  it("broadcast from any root", function()
    dist.barrier()
    for root = 0, ranks - 1 do
      assert.equal(root, dist.broadcast(rank, { root = root }))
      assert.same({ root, 7 }, dist.broadcast(z.tensor { rank, 7 }, { root = root }):totable())
    end
  end)

  it("take a sharded parameter, and give results without a gradient", function()
    local model = toy.vectors(3)
    z.shard(model)
    assert.same({ ranks, 2 * ranks, 3 * ranks }, dist.all_reduce(model.p1):totable())
    assert.same({ 1, 2, 3 }, dist.all_gather(model.p1):totable()[ranks])
    assert.is_false(dist.broadcast(model.p1):requires_grad())
  end)

  it("refuse bad arguments before they communicate", function()
    if rank == 0 then
      assert.fails(function() dist.all_reduce("1") end, "a number or a tensor")
      assert.fails(function() dist.all_reduce(1, { op = "product" }) end, "op")
      assert.fails(function() dist.broadcast(1, { root = ranks }) end, "root")
      assert.fails(function() dist.barrier { group = 1 } end, "group")
    end
    assert.equal(ranks, dist.all_reduce(1))
  end)
end)

describe("random numbers", function()
  it("are the same on every rank, except for dropout's masks", function()
    z.seed(5)
    local drawn, mask = z.randn(4), z.dropout(z.ones(64), 0.5)
    assert.same_bits(dist.broadcast(drawn), drawn)
    assert.equal(rank == 0, dist.broadcast(mask):eq(mask):all():item())
  end)

  it("differ between micro-batches and between calls of z.accumulate", function()
    local function draw()
      return z.no_grad(
        z.accumulate,
        { 1, 2 },
        function(j) return z.rand(1) * (j == 1 and 1 or -1) end
      )
    end
    local first = draw()
    assert.not_equal(0, first)
    assert.not_equal(first, draw())
  end)
end)
