-- Random draws and dropout. Each bound is about five standard errors, and the seeds are fixed.
local z = require "zlua"

local COUNT = 200000

local function share(mask) return mask:mean():item() end

describe("random", function()
  before_each(function() z.seed(1) end)

  it("rand starts with Philox4x32-10's published words for a zero key and counter", function()
    z.seed(0)
    local words = { 0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8 }
    for i, value in ipairs(z.rand(4):totable()) do
      assert.equal(math.floor(words[i] / 256) / 2 ^ 24, value)
    end
  end)

  it("a seed repeats its draws, which differ from each other and from another seed's", function()
    local first, second = z.randn(9), z.randn(9)
    assert.is_true(first:ne(second):all():item())
    z.seed(1)
    assert.same_bits(first, z.randn(9))
    z.seed(2)
    assert.is_true(first:ne(z.randn(9)):all():item())
  end)

  it("rand is uniform in [0, 1)", function()
    local x = z.rand(COUNT)
    assert.is_true(x:min():item() >= 0 and x:max():item() < 1)
    for _, point in ipairs { 0.1, 0.5, 0.8 } do
      assert.close(point, share(x:lt(point)), 0.006)
    end
  end)

  it("randn has the normal moments and tails, and unrelated neighbours", function()
    local x = z.randn(COUNT)
    assert.close({ 0, 1 }, { x:mean(), x:var() }, 0.016)
    assert.close({ 0, 3 }, { (x ^ 3):mean(), (x ^ 4):mean() }, 0.045)
    assert.close(0.0026998, share(x:abs():gt(3)), 0.0006)
    assert.close(0, (x:narrow(1, 1, COUNT - 1) * x:narrow(1, 2, COUNT - 1)):mean(), 0.012)
  end)

  it("randint draws each value of its range equally often", function()
    local x = z.randint(-2, 3, { COUNT })
    assert.close({ 0.2, 0.2, 0.2, 0.2, 0.2 }, z.one_hot(x + 2, 5):mean(1), 0.005)
  end)

  it("multinomial follows the weights, and never draws a zero", function()
    local weights = z.tensor { 0, 1, 0, 5, 4, 0 }
    local with = weights:multinomial(COUNT, { replacement = true })
    local without = weights:expand(COUNT / 4, 6):multinomial(3)
    for _, draws in ipairs { with, without:select(2, 1) } do
      assert.close({ 0, 0.1, 0, 0.5, 0.4, 0 }, z.one_hot(draws, 6):mean(1), 0.012)
      assert.is_true(weights:gather(1, draws):gt(0):all():item())
    end
    assert.is_true(without:sort():eq(z.tensor { 1, 3, 4 }):all():item())
  end)

  it("dropout zeroes a share p, scales the rest, and masks the gradient alike", function()
    local x = z.ones(COUNT):requires_grad(true)
    local y = x:dropout(0.2)
    assert.close(0.2, share(y:eq(0)), 0.005)
    assert.is_true(y:eq(0):logical_or(y:eq(1.25)):all():item())
    y:sum():backward()
    assert.is_true(x:grad():eq(y):all():item())
    assert.close(0.04, share((y + x:dropout(0.2)):eq(0)), 0.003)
  end)

  it("attention dropout zeroes a share p of the probabilities, afresh for each head", function()
    -- With the identity as its values, attention returns its probabilities.
    local q, k, v =
      z.randn(2, 2, 150, 150), z.randn(2, 2, 150, 150), z.eye(150):expand(2, 2, -1, -1)
    local plain, dropped = z.attention(q, k, v), z.attention(q, k, v, { dropout = 0.25 })
    local zero = dropped:eq(0)
    assert.close(0.25, share(zero), 0.008)
    assert.close(0, (plain:masked_fill(zero, 0) / 0.75 - dropped):norm(math.huge))
    assert.close(0.0625, share(zero:select(2, 1):logical_and(zero:select(2, 2))), 0.006)
  end)

  it("attention dropout has the gradients of the written-out formula, across tiles", function()
    local size, gradients = 150, {}
    local inputs, incoming = z.randn(3, 1, 2, size, size):unbind(), z.randn(1, 2, size, size)
    local options = { causal = true, dropout = 0.25 }
    z.seed(3)
    local kept = z.attention(inputs[1], inputs[2], z.eye(size):expand(1, 2, -1, -1), options):ne(0)
    local function fused(q, k, v)
      z.seed(3)
      return z.attention(q, k, v, options)
    end
    local function written_out(q, k, v)
      local scores = q:matmul(k:transpose(3, 4)) / math.sqrt(size)
      scores = scores:masked_fill(z.ones(size, size):triu(1):to("bool"), -math.huge)
      return (scores:softmax() * kept / 0.75):matmul(v)
    end
    for i, attend in ipairs { fused, written_out } do
      local all = z.stack(inputs):requires_grad(true)
      attend(unpack(all:unbind())):backward(incoming)
      gradients[i] = all:grad()
    end
    assert.close(gradients[2], gradients[1], 1e-4)
  end)
end)
