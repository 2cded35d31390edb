local toy = require "spec.support.toy"
local z = require "zlua"

local function leaf(values) return z.tensor(values):requires_grad(true) end

local function doubling(backward, forward)
  forward = forward or function(_, x) return x * 2 end
  return z.Function { name = "double", forward = forward, backward = backward }
end

describe("z.Function", function()
  it("takes plain arguments, gives several results, and passes zeros for an unused one", function()
    local unused
    local both = z.Function {
      forward = function(ctx, a, scale, b)
        ctx:save(a, nil, b)
        ctx.scale = scale
        return a * b * scale, a + b
      end,
      backward = function(ctx, product, sum)
        local a, _, b = ctx:saved()
        unused = sum:totable()
        return product * b * ctx.scale + sum, nil, product * a * ctx.scale + sum
      end,
    }
    local a, b = leaf { 2 }, leaf { 3 }
    both(a, 10, b):backward()
    assert.same({ 30, 20, { 0 } }, { a:grad():item(), b:grad():item(), unused })
    z.add(both(a, 1, b)):backward()
    assert.same({ 34, 23 }, { a:grad():item(), b:grad():item() })
  end)

  it("may write to a gradient that another op also gets", function()
    local x = z.ones(1):requires_grad(true)
    local triple = z.Function {
      forward = function(_, input) return input * 3 end,
      backward = function(_, gradient) return gradient:mul_(3) end,
    }
    local doubled = x * 2
    local sum = doubled + triple(x)
    sum:backward()
    assert.equal(5, x:grad():item())
  end)

  it("takes nil as no gradient", function()
    local x = leaf { 1 }
    doubling(function() end)(x:exp()):backward()
    assert.is_nil(x:grad())
  end)

  it("may return its input, and save its result", function()
    local x = leaf { 3 }
    local reverse = doubling(
      function(ctx, gradient) return -gradient * ctx:saved() end,
      function(ctx, input)
        ctx:save(input)
        return input
      end
    )
    reverse(x):backward()
    assert.equal(-3, x:grad():item())
  end)

  it("refuses bad results, and passes errors on", function()
    local x = leaf { 1 }
    local function fails(message, ...)
      local fn = doubling(...)
      assert.fails(function() fn(x):backward() end, message)
    end
    fails("double: backward returned a gradient of shape [2]", function() return z.ones(2) end)
    fails("a tensor or nil", function() return 1 end)
    fails("in backward", function() error("in backward") end)
    fails("in forward", print, function() error("in forward") end)
    fails("forward's result", print, function() return 1 end)
    fails("forward's results", print, function(_, input) return input, "more" end)
    fails("ctx:save", print, function(ctx) ctx:save(1) end)
    assert.is_nil(x:grad())
    assert.is_true(x:exp():requires_grad())
  end)

  it("refuses a saved value that has been written, and a second pass", function()
    local function identity(_, gradient) return gradient end
    local kept = z.ones(1)
    local y = doubling(identity, function(ctx, x)
      ctx:save(kept)
      return x
    end)(leaf { 1 })
    kept:copy_(z.zeros(1))
    assert.fails(function() y:backward() end, "written")
    y = doubling(identity)(leaf { 1 })
    y:backward()
    assert.fails(function() y:backward() end, "retain_graph")
  end)
end)

describe("z.recompute", function()
  local function chain(x)
    for _ = 1, 8 do
      x = x:tanh()
    end
    return x:sum()
  end

  it("keeps no activations, and gives the same bits", function()
    local function run(call)
      z.seed(1)
      local x = z.randn(256, 256):requires_grad(true)
      local before = toy.held().used
      local loss = call(chain, x)
      local kept = toy.held().used - before
      loss:backward()
      return x:grad(), kept
    end
    local expected, all = run(function(fn, x) return fn(x) end)
    local actual, kept = run(z.recompute)
    assert.same_bits(expected, actual)
    assert.is_true(all >= 8 * 2 ^ 18 and kept < 2 ^ 18)
  end)

  it("follows tensors in closures, and passes any values in and out", function()
    local weight, calls = leaf { 2 }, 0
    local result, word = z.recompute(function(scale, _, text)
      calls = calls + 1
      return { value = (weight * scale):square() }, text
    end, 3, nil, "word")
    result.value:backward { retain_graph = true }
    assert.same({ 36, 2, "word" }, { weight:grad():item(), calls, word })
    result.value:backward()
    assert.equal(72, weight:grad():item())
  end)

  it("updates running statistics once", function()
    local function run(call)
      local norm, x = z.nn.BatchNorm(2), leaf { { 1, 2 }, { 3, 8 }, { 0, 1 } }
      z.add(call(norm, x):exp():sum(), call(norm, x * 2):exp():sum()):backward()
      return { norm.running_mean, norm.running_var, x:grad() }
    end
    assert.same_bits(run(function(fn, x) return fn(x) end), run(z.recompute))
  end)

  it("refuses an input that has been written", function()
    local x, shift = leaf { 1 }, z.ones(1)
    local y = z.recompute(function() return (x + shift):square() end)
    shift:copy_(z.zeros(1))
    assert.fails(function() y:backward() end, "written since the forward pass")
  end)

  it("refuses a function that reads another tensor the second time", function()
    local x = leaf { 1 }
    for _ = 1, 2 do
      x = z.recompute(function() return (x + 1):square() end)
    end
    assert.fails(function() x:backward() end, "pass it as an argument")
    x = nil -- luacheck: ignore
  end)

  it("refuses a function that runs other ops the second time", function()
    local x, times = leaf { 1 }, 2
    local y = z.recompute(function()
      local value = x
      for _ = 1, times do
        value = value:exp()
      end
      return value
    end)
    times = 1
    assert.fails(function() y:backward() end, "same ops")
  end)

  it("repeats random numbers, and leaves later ones as they would have been", function()
    local function run(call)
      z.seed(3)
      local x = z.ones(64):requires_grad(true)
      call(function() return (z.dropout(x, 0.5) * z.randn(64)):square():sum() end):backward()
      return { x:grad(), z.randn(2), z.dropout(z.ones(16), 0.5) }
    end
    assert.same_bits(run(function(fn) return fn() end), run(z.recompute))
  end)
end)
