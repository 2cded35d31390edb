-- Gradients go straight to where they are summed, with no kernel that only moves or clears them.
local native = require "zlua.native"
local z = require "zlua"

local function moves_in_backward(y)
  local gradient = z.ones(y:shape())
  local before = native.launches()
  y:backward(gradient)
  local after = native.launches()
  return { after.fill - before.fill, after.copy - before.copy, after.add - before.add }
end

local function leaf(...) return z.randn(...):requires_grad(true) end

describe("backward", function()
  it("adds the gradients of a shared input inside its products and its norm", function()
    local x = leaf(4, 8):tanh():relu()
    local base = moves_in_backward(z.linear(x, leaf(8, 8)))
    x = leaf(4, 8):tanh():relu()
    local h = z.layer_norm(x, leaf(8), leaf(8))
    local y = z.linear(h, leaf(8, 8), leaf(8)) * z.linear(h, leaf(8, 8)) * x
    assert.same(base, moves_in_backward(y))
  end)

  it("joins the pieces of a split without zeros, and for free if they lie together", function()
    local function moves(join) return moves_in_backward(join(leaf(2, 6):relu():split(2, 2))) end
    assert.same({ 0, 3, 0 }, moves(function(parts) return parts[1] * parts[2] * parts[3] end))
    assert.same({ 0, 0, 0 }, moves(function(parts) return z.cat(parts, 2) end))
  end)

  it("sums slices that overlap, leave gaps or come in any order, as ones of a leaf", function()
    math.randomseed(12)
    local seen = { touching = 0, overlapping = 0, apart = 0 }
    for _ = 1, 200 do
      local ranges = {}
      for i = 1, math.random(4) do
        local first = math.random(4)
        ranges[i] = { math.random(8) == 1 and 1 or 2, first, math.random(0, 5 - first) }
        local last = ranges[i - 1]
        local gap = last and math.max(first - last[2] - last[3], last[2] - first - ranges[i][3])
        local kind = gap and (gap == 0 and "touching" or gap < 0 and "overlapping" or "apart")
        if kind then seen[kind] = seen[kind] + 1 end
      end
      local also_whole = math.random(0, 2)
      local function gradient(through)
        local x = z.ones(4, 4):requires_grad(true)
        local y, terms = through(x), {}
        if also_whole == 1 then terms[1] = y:flatten() end
        for _, range in ipairs(ranges) do
          terms[#terms + 1] = y:narrow(unpack(range)):flatten()
        end
        if also_whole == 2 then terms[#terms + 1] = y:flatten() end
        local all = z.cat(terms)
        all:backward(z.arange(all:numel()):to("float32"))
        return x:grad():totable()
      end
      assert.same(gradient(function(x) return x end), gradient(z.clone))
    end
    assert.is_true(math.min(seen.touching, seen.overlapping, seen.apart) > 20)
  end)

  it("makes LoRA's result and gradients with products alone", function()
    local layer = z.nn.Module:extend("Holder")()
    layer.inner = z.nn.Linear(8, 8)
    z.lora(layer, { rank = 2, alpha = 6, targets = { "inner" } })
    local x, gradient = leaf(4, 8), z.ones(4, 8)
    local before = native.launches()
    layer.inner(x):backward(gradient)
    for kernel, count in pairs(native.launches()) do
      assert.equal(kernel == "matmul" and 8 or 0, count - before[kernel], kernel)
    end
  end)
end)
