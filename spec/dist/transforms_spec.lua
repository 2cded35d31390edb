-- ranks: 1 2 4 6
local native = require "zlua.native"
local z = require "zlua"

local Shard, Replicate = z.dist.Shard, z.dist.Replicate
local rank, ranks = z.dist.rank(), z.dist.size()

local function counting(...)
  local x = z.zeros(...)
  return z.arange(x:numel()):to("float32"):reshape(x:shape())
end

local function traffic(fn)
  local before = z.dist.stats()
  fn()
  local spent = z.dist.stats()
  for key, value in pairs(before) do
    spent[key] = spent[key] - value
  end
  return spent
end

local function silence()
  return { all_reduces = 0, all_gathers = 0, all_to_alls = 0, bytes_sent = 0 }
end

if ranks == 4 then
  describe("0 to 15 by rows, on four ranks,", function()
    local tiles_of_a = {
      { { 0, 1 }, { 4, 5 } },
      { { 2, 3 }, { 6, 7 } },
      { { 8, 9 }, { 12, 13 } },
      { { 10, 11 }, { 14, 15 } },
    }
    local cases = {
      { { 1, 2 }, { 2, 2 }, tiles_of_a[rank + 1] },
      { { 2, 1 }, { 2, 2 }, tiles_of_a[({ 1, 3, 2, 4 })[rank + 1]] },
      { { 1 }, { 4 }, { { 4 * rank, 4 * rank + 1, 4 * rank + 2, 4 * rank + 3 } } },
      { { 2 }, { 4 }, { { rank }, { rank + 4 }, { rank + 8 }, { rank + 12 } } },
    }

    for _, case in ipairs(cases) do
      it("has the right tiles along dims " .. table.concat(case[1], ", "), function()
        local whole, spec = counting(4, 4), Shard(case[1], case[2])
        local x = whole:redistribute(spec)
        assert.same(case[3], x:tile():totable())
        assert.equal(4, x:tile():view(-1):size(1)) -- which only a contiguous tensor allows
        assert.same({ 4, 4 }, x:shape())
        assert.same(whole:totable(), x:totable())
        assert.equal(spec, x:spec())
        for _, other in ipairs(cases) do
          assert.same(other[3], x:redistribute(Shard(other[1], other[2])):tile():totable())
        end
      end)
    end

    it("gathers the gradients of its tiles", function()
      local x = counting(4, 4):requires_grad(true)
      x:redistribute(Shard({ 1, 2 }, { 2, 2 })):backward(z.full({ 2, 2 }, rank + 1))
      assert.same(
        { { 1, 1, 2, 2 }, { 1, 1, 2, 2 }, { 3, 3, 4, 4 }, { 3, 3, 4, 4 } },
        x:grad():totable()
      )
    end)

    it("slices the gradient of the whole, with no sum", function()
      local x = z.zeros(4, 4):redistribute(Shard({ 1, 2 }, { 2, 2 })):requires_grad(true)
      local whole = x:redistribute(Replicate())
      assert.same(silence(), traffic(function() whole:backward(counting(4, 4)) end))
      assert.same(tiles_of_a[rank + 1], x:grad():tile():totable())
    end)
  end)
end

describe("a spec", function()
  it("compares by value, once its negative dims are resolved", function()
    assert.equal(Replicate(), z.ones(2):spec())
    assert.equal(Shard({ 2 }, { ranks }), Shard({ 2 }, { ranks }, z.dist.Group()))
    assert.are_not.equal(Shard({ 1 }, { ranks }), Shard({ 2 }, { ranks }))
    assert.are_not.equal(Shard({ 1, 2 }, { 1, ranks }), Shard({ 2, 1 }, { ranks, 1 }))
    assert.are_not.equal(Shard({ 1 }, { ranks }), Replicate())
    local spec = z.ones(ranks, ranks, ranks):redistribute(Shard({ -1 }, { ranks })):spec()
    assert.equal(Shard({ 3 }, { ranks }), spec)
    assert.equal(spec, Shard({ -1 }, { ranks }))
    assert.are_not.equal(Shard({ -2 }, { ranks }), spec)
  end)
end)

describe("a grid of ranks", function()
  it("has consecutive tensor-parallel groups, and data-parallel ones tp apart", function()
    local members = {
      ["1 by 1"] = { tp = { { 0 } }, dp = { { 0 } } },
      ["2 by 1"] = { tp = { { 0 }, { 1 } }, dp = { { 0, 1 } } },
      ["2 by 2"] = { tp = { { 0, 1 } }, dp = { { 0 }, { 1 } } },
      ["4 by 2"] = { tp = { { 0, 1 }, { 2, 3 } }, dp = { { 0, 2 }, { 1, 3 } } },
      ["6 by 2"] = { tp = { { 0, 1 }, { 2, 3 }, { 4, 5 } }, dp = { { 0, 2, 4 }, { 1, 3, 5 } } },
      ["6 by 3"] = { tp = { { 0, 1, 2 }, { 3, 4, 5 } }, dp = { { 0, 3 }, { 1, 4 }, { 2, 5 } } },
    }
    for tp = 1, 3 do
      local expected = members[ranks .. " by " .. tp]
      if expected then
        local grid = z.dist.Group { tp = tp }
        assert.same(expected.tp[grid.dp:rank() + 1], z.dist.all_gather(rank, { group = grid.tp }))
        assert.same(expected.dp[grid.tp:rank() + 1], z.dist.all_gather(rank, { group = grid.dp }))
      end
    end
  end)
end)

describe("redistribute", function()
  local function along(dim) return Shard({ dim }, { ranks }) end

  it("sends nothing to replicate, to slice, or to keep a spec", function()
    assert.same(
      silence(),
      traffic(function()
        local x = counting(12, 12):redistribute(Replicate()):redistribute(along(2))
        x:redistribute(along(-1))
      end)
    )
  end)

  it("sends from shard to shard only what all-to-all must, both ways", function()
    local x, y = counting(12, 5, 24):redistribute(along(1)):requires_grad(true), nil
    local expected = silence()
    expected.all_to_alls, expected.bytes_sent = 1, 4 * x:numel() / ranks * (ranks - 1) / ranks
    assert.same(expected, traffic(function() y = x:redistribute(along(3)) end))
    assert.same(expected, traffic(function() y:backward(y:detach()) end))
    assert.same(x:totable(), x:grad():totable())
  end)

  it("makes a tile that is a copy, and keeps no larger tensor alive", function()
    local function held()
      for _ = 1, 3 do
        collectgarbage()
      end
      native.settle() -- a late stream holds what it has yet to read
      return z.memory.stats().ram.used
    end
    local before, whole = held(), { z.ones(12, 2 ^ 14) }
    local x = whole[1]:redistribute(along(1))
    whole[1]:zero_()
    whole[1] = nil
    assert.close(1, (held() - before) / (4 * 12 * 2 ^ 14 / ranks), 0.1)
    assert.equal(1, x:tile():min():item())
  end)

  it("records nothing under no_grad, which nests and is restored after an error", function()
    local x = counting(12, 12):requires_grad(true)
    local function records() return x:redistribute(along(1)):requires_grad() end
    z.no_grad(function()
      z.no_grad(function() assert.is_false(records()) end)
      assert.is_false(records())
    end)
    assert.fails(function() z.no_grad(x.redistribute, x, along(3)) end, "dim")
    assert.is_true(records())
  end)

  it("moves every dtype, and tensors that are strided or empty", function()
    for _, dtype in ipairs { "int64", "bool", "bfloat16", "float16" } do
      local whole = counting(12, 12):to(dtype):t()
      local x = whole:redistribute(along(1)):t():redistribute(along(1))
      assert.equal(dtype, x:dtype())
      assert.same(whole:t():totable(), x:totable())
    end
    local empty = z.zeros(0, 12):redistribute(along(2)):redistribute(along(1))
    assert.same({ 0, 12 }, empty:redistribute(Replicate()):shape())
  end)

  local function random_spec(dim_count)
    if math.random(5) == 1 then return Replicate(), {}, {} end
    local free, dims, parts, left = { 1, 2, 3, 4 }, {}, {}, ranks
    local count = math.random(math.min(3, dim_count))
    for i = 1, count do
      dims[i] = table.remove(free, math.random(dim_count - i + 1))
        - math.random(0, 1) * (dim_count + 1)
      repeat
        parts[i] = i == count and left or math.random(left)
      until left % parts[i] == 0
      left = left / parts[i]
    end
    return Shard(dims, parts), dims, parts
  end

  -- The rank in mixed radix, with the last dim's digit the least significant.
  local function tile_of(whole, dims, parts)
    local rest = rank
    for i = #dims, 1, -1 do
      local size = whole:size(dims[i]) / parts[i]
      whole, rest =
        whole:narrow(dims[i], rest % parts[i] * size + 1, size), math.floor(rest / parts[i])
    end
    return whole
  end

  it("takes random shapes through random chains of specs, and their gradients back", function()
    math.randomseed(5)
    for _ = 1, 40 do
      local shape = {}
      for dim = 1, math.random(ranks > 2 and 3 or 4) do
        shape[dim] = ranks * math.random(ranks > 2 and 2 or 3)
      end
      local whole, gradient = counting(shape), 0.5 - counting(shape)
      local first, first_dims, first_parts = random_spec(#shape)
      local leaf = whole:redistribute(first):detach():requires_grad(true)
      local x, dims, parts = leaf, nil, nil
      for _ = 1, math.random(4) do
        local spec
        spec, dims, parts = random_spec(#shape)
        x = x:redistribute(spec)
        assert.equal(spec, x:spec())
        assert.same(shape, x:shape())
        assert.same_bits(tile_of(whole, dims, parts), x:tile())
      end
      assert.same_bits(whole, x)
      x:backward(tile_of(gradient, dims, parts))
      assert.same_bits(tile_of(gradient, first_dims, first_parts), leaf:grad():tile())
    end
  end)
end)
