-- ranks: 1 2
-- The loss scale belongs to the process, so each test goes on from the last one's.
local toy = require "spec.support.toy"
local z = require "zlua"

local scale, is_last_rank = z.optim.loss_scale, z.dist.rank() == z.dist.size() - 1
local first_scale = scale()

-- Returns a model, its optimizer, and a backward pass that gives each element that gradient.
-- The negation is there so that the gradient passes through a half.
local function prepare(precision, options)
  local model = toy.vectors(3)
  z.shard(model, { precision = precision })
  local function backward(gradient) z.mul(model.p1:neg():to("float32"):sum(), -gradient):backward() end
  return model, z.optim.AdamW(model, options or { lr = 0.01 }), backward
end

describe("the loss scale", function()
  it("starts at 65536", function() assert.equal(65536, first_scale) end)

  it("keeps a gradient that float16 would lose", function()
    local model, _, backward = prepare("fp16")
    backward(2 ^ -30)
    assert.equal(0, z.tensor(2 ^ -30):to("float16"):item())
    assert.same({ 2 ^ -30, 2 ^ -30, 2 ^ -30 }, model.p1:grad():totable())
  end)

  it("halves on every rank at each overflow on one, until the gradient fits", function()
    local _, optimizer, backward = prepare("fp16")
    local gradient, start = 2 ^ 17 / scale(), scale() -- the largest float16 is under 2 ^ 16
    for _, expected in ipairs { { true, start / 2 }, { true, start / 4 }, { false, start / 4 } } do
      backward(is_last_rank and gradient or 0)
      local _, skipped = optimizer:step()
      assert.same(expected, { skipped, scale() })
    end
  end)

  it("doubles after 1000 clean steps, counted from the last overflow", function()
    local _, optimizer, backward = prepare("fp16")
    backward(math.huge)
    optimizer:step()
    local start = scale()
    for step = 1, 1001 do
      backward(2 ^ -10)
      optimizer:step()
      assert.equal(step < 1000 and start or 2 * start, scale())
    end
  end)

  it("is divided out as it was at each backward", function()
    local model, optimizer, backward = prepare("fp16")
    local _, other_optimizer, other_backward = prepare("fp16")
    local start = scale()
    backward(2 ^ -4)
    other_backward(math.huge)
    other_optimizer:step()
    assert.equal(start / 2, scale())
    backward(2 ^ -4)
    assert.same({ 0.125, 0.125, 0.125 }, model.p1:grad():totable())
    assert.close(0.125 * math.sqrt(3), (optimizer:step()))
  end)

  it("shows in no leaf's gradient, and in no leaf's hook", function()
    local model = prepare("fp16")
    local x, seen = z.ones(3):requires_grad(true), {}
    local hook = model.p1:hook(function(gradient) seen = gradient:totable() end)
    z.div((model.p1 * x):sum(), 16):backward()
    hook:remove()
    assert.same({ 1 / 16, 2 / 16, 3 / 16 }, x:grad():totable())
    assert.same({ 1 / 16, 1 / 16, 1 / 16 }, seen)
  end)
end)

for _, precision in ipairs { "fp32", "bf16", "fp16" } do
  describe("a step in " .. precision, function()
    it("is skipped on all ranks, and leaves weights, moments and the counter", function()
      local function run(poison)
        local model, optimizer, backward = prepare(precision)
        for step = 1, 3 do
          backward(2 ^ -(4 + step))
          optimizer:step()
          if poison and step == 1 then
            local before = scale()
            backward(is_last_rank and poison or 0)
            local _, skipped, reason = optimizer:step()
            assert.same({ true, "the gradient of p1 is not finite" }, { skipped, reason })
            assert.equal(precision == "fp16" and before / 2 or before, scale())
          end
        end
        return model.p1:master():totable()
      end
      assert.same_bits(run(), run(math.huge))
      assert.same_bits(run(), run(0 / 0))
    end)

    it("clips by the gradient's true norm", function()
      local model, _, backward = prepare(precision)
      backward(2 ^ -4)
      local norm = z.optim.SGD(model, { lr = 1, clip = 0.01 }):step()
      local moved = 2 ^ -4 * 0.01 / (norm + 1e-6)
      assert.close(2 ^ -4 * math.sqrt(3), norm)
      assert.close({ 1 - moved, 2 - moved, 3 - moved }, model.p1:master(), 1e-6)
    end)
  end)
end

-- Last, since it ruins the scale.
for _, precision in ipairs { "fp32", "bf16", "fp16" } do
  it("the 20th skip in a row is an error in " .. precision, function()
    local model, optimizer, backward = prepare(precision)
    for _ = 1, 19 do
      backward(0 / 0)
      assert.is_true((select(2, optimizer:step())))
    end
    backward(0 / 0)
    assert.fails(function() optimizer:step() end, "20 steps in a row were skipped")
    assert.same({ 1, 2, 3 }, model.p1:master():totable())
  end)
end
