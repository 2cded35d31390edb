-- ranks: 1 2
local z = require "zlua"
local nn = z.nn

describe("assert.gradients", function()
  local function leaf(...) return z.randn(...):requires_grad(true) end

  -- Scales by `factor`, with a gradient that is multiplied by `errors`.
  local function scale(x, factor, errors)
    return z.Function {
      forward = function(_, input) return input * factor end,
      backward = function(_, gradient) return gradient * factor * z.tensor(errors) end,
    }(x)
  end

  local function refuses(text, ...)
    local arguments = { ... }
    assert.fails(function() assert.gradients(unpack(arguments)) end, text)
  end

  local Net = nn.Module:extend("Net")
  function Net:init(errors)
    self.up, self.down, self.errors = nn.Linear(4, 16), nn.Linear(16, 2), errors
  end
  function Net:forward(x) return scale(self.down(self.up(x):relu():dropout(0.25)), 1, self.errors) end

  before_each(function() z.seed(1) end)

  it("names the element that is wrong, however small the gradients", function()
    for _, factor in ipairs { 1e-6, 1, 1e6 } do
      local function wrong(_, x) return scale(x, factor, { { 1, 1, 1 }, { 1, 1.05, 1 } }) end
      refuses("at input 2[2][2]: backward gives", wrong, { 7, leaf(2, 3) })
      assert.gradients(function(x) return scale(x, factor, 1) end, { leaf(2, 3) })
    end
    refuses("gives nan", function(x) return scale(x, 1, { 1, 0 / 0 }) end, { leaf(2) })
    refuses(
      "input 2[1]: backward gives 0",
      function(a, b) return a * b:detach() end,
      { leaf(2), leaf(2) }
    )
  end)

  it("accepts kinks, several results and a gradient of zero", function()
    local near_zero = z.tensor { 1e-4, -1e-4, 1 }
    assert.gradients(
      function(x) return x:relu(), { x:softmax(-1) } end,
      { near_zero:requires_grad(true) }
    )
    assert.gradients(function(x, shift) return (x + shift):softmax(-1) end, { leaf(5), leaf(1) })
  end)

  it("checks a module's parameters, sharded or not, and leaves them as they were", function()
    for _, sharded in ipairs { false, true } do
      local net, wrong, x = Net(1), Net { 1, -1 }, z.randn(8, 4)
      if sharded then z.shard(net, { stage = 3 }) end
      if sharded then z.shard(wrong, { stage = 3 }) end
      local before = net.up.weight:totable()
      assert.gradients(net, { x })
      assert.same_bits(before, net.up.weight)
      assert.equal(0, net.up.weight:grad():abs():sum():item())
      assert.matches(
        "at %a+%.%a+%[%d+%]",
        tostring(select(2, pcall(assert.gradients, wrong, { x })))
      )
    end
  end)

  it("passes a language model, with its layers split between the ranks", function()
    local model = z.models.load("spec/fixtures/llama")
    z.dist.distribute(model, z.models.layout(model), z.dist.Group { tp = z.dist.size() }.tp)
    assert.gradients(model, { z.tensor({ { 1, 2, 3 } }, { dtype = "int64" }) }, { elements = 1 })
  end)

  it("refuses a check that could not fail", function()
    refuses("nothing to check", z.exp, { z.ones(2) })
    refuses("no result depends", function(x) return x:detach() end, { leaf(2) })
    refuses("the inputs must be a list", z.exp, leaf(2))
  end)
end)
