-- What the list of cases cannot say: sharing, printing, meta tensors and the exported names.
local z = require "zlua"

local function meta(fn) return z.init({ device = "meta" }, fn) end

describe("a tensor", function()
  it("is indexed and assigned by row, from 1 or from the end", function()
    local x = z.zeros(3, 2)
    x[1], x[-1] = 5, z.tensor { 1, 2 }
    x[2][2] = 7
    assert.same({ { 5, 5 }, { 0, 7 }, { 1, 2 } }, x:totable())
    assert.equal(3, #x)
    assert.fails(function() x.name = 1 end, "t[i] = value: position must be a whole number")
  end)

  it("shares its elements with its views, and not with its copies", function()
    local x = z.zeros(2, 2)
    local views = { x:view(4), x:t(), x:flatten(), x:unsqueeze(1):squeeze(), x:chunk(1)[1] }
    local copies = { x:clone(), x:repeated(1, 1), x:flip(1), x:pad { 0, 0 }, z.stack { x } }
    x:fill_(1)
    for i = 1, 5 do
      assert.same({ 4, 0 }, { views[i]:sum():item(), copies[i]:sum():item() })
    end
  end)

  it("can be updated by hand, in place", function()
    local w = z.nn.Parameter(z.tensor { 1, -2 })
    w:square():sum():backward()
    z.no_grad(function() assert.equal(w, w:sub_(w:grad() * 0.25)) end)
    w:grad():zero_()
    assert.same({ { 0.5, -1 }, { 0, 0 } }, { w:totable(), w:grad():totable() })
  end)

  it("gives the gradient of a tied maximum to the first, and half of it at a bound", function()
    local x = z.tensor({ 1, 2, 2 }):requires_grad(true)
    x:max():backward()
    assert.same({ 0, 1, 0 }, x:grad():totable())
    x:grad():zero_()
    x:clamp(1, 3):sum():backward()
    assert.same({ 0.5, 1, 1 }, x:grad():totable())
  end)

  it("has methods that work on values inside a meta context", function()
    local x = z.tensor { { 1, 2 }, { 3, 4 } }
    local y = meta(function() return x:tril():flip(1):pad { 1, 0 } end)
    assert.same({ { 0, 3, 4 }, { 0, 1, 0 } }, y:totable())
  end)

  it("that is meta gives its shape to initializers, and refuses other uses", function()
    assert.equal("meta", meta(function() return z.randn_like(z.ones(2)) * 2 + 1 end):device())
    assert.fails(function() meta(z.ones):mean() end, "mean: a [] tensor is meta")
    assert.fails(function() meta(z.ones):zero_() end, "zero_: a [] tensor is meta")
  end)

  it("has one gather for its elements and, without arguments, for its chunk", function()
    local layer = z.nn.LayerNorm(3)
    z.shard(layer, { stage = 3 })
    layer.weight:gather()
    assert.same({ 1, 1 }, layer.weight:gather(1, z.arange(2)):totable())
    layer.weight:release()
  end)

  it("keeps internal ops out of the public names", function()
    assert.is_nil(z.argtopk)
    assert.is_nil(z.ones(1).argtopk)
    assert.is_nil(z.copy_)
  end)
end)

describe("tostring", function()
  it("shows a scalar or a vector on one line", function()
    assert.equal("tensor float32 []: 0.33333", tostring(z.tensor(1 / 3)))
    assert.equal(
      "tensor float32 [3]: {nan, -inf, 1e-07}",
      tostring(z.tensor { 0 / 0, -1 / 0, 1e-7 })
    )
    assert.equal("tensor bool [2]: {true, false}", tostring(z.tensor { true, false }))
    assert.equal("parameter float32 [1]: {1}", tostring(z.nn.Parameter(z.ones(1))))
  end)

  it("aligns the rows of a matrix", function()
    local x = z.tensor { { 1, -2.5 }, { 30, 4 } }
    assert.equal("tensor float32 [2, 2]\n{{   1, -2.5},\n {  30,    4}}", tostring(x))
  end)

  it("leaves out the middle of a large tensor", function()
    local text = tostring(z.arange(1000000))
    assert.equal("tensor int64 [1000000]: {0, 1, 2, ..., 999997, 999998, 999999}", text)
    assert.is_true(#tostring(z.ones(1):expand(50, 50, 50, 50, 50, 50, 50, 50)) < 10000)
  end)

  it("does not read a sharded parameter, or a view of one", function()
    local layer = z.nn.Linear(2, 3)
    z.shard(layer, { stage = 3 })
    assert.equal("parameter float32 [3, 2] (sharded)", tostring(layer.weight))
    assert.equal("tensor float32 [2] (sharded)", tostring(layer.weight[1]))
  end)

  it("shows only the shape when there are no values", function()
    assert.equal("tensor float32 [2] (meta)", tostring(meta(function() return z.ones(2) end)))
    assert.equal("tensor float32 [0, 3]", tostring(z.ones(0, 3)))
  end)
end)

describe("rope", function()
  it("stores its result by position, so that joining the heads is a view", function()
    local turned = z.rope(z.ones(2, 3, 5, 4), z.ones(5, 2), z.zeros(5, 2))
    assert.same({ 2, 5, 12 }, turned:transpose(2, 3):view(2, 5, -1):shape())
  end)
end)
