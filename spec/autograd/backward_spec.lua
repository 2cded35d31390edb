local native = require "zlua.native"
local z = require "zlua"

local function leaf(values) return z.tensor(values):requires_grad(true) end

describe("backward", function()
  it("adds up over uses and over calls", function()
    local x = leaf { 1, 2 }
    assert.is_nil(x:grad())
    z.sum(x * x + x):backward()
    assert.same({ 3, 5 }, x:grad():totable())
    z.mul(x, 2):backward(z.tensor { 10, 100 })
    assert.same({ 23, 205 }, x:grad():totable())
  end)

  it("never writes into the gradient it was given, or shares one between leaves", function()
    local a, b, given = leaf { 1 }, leaf { 1 }, z.tensor { 5 }
    z.add(a, b):backward(given)
    a:backward(given)
    assert.same({ 10, 5, 5 }, { a:grad():item(), b:grad():item(), given:item() })
  end)

  it("passes a graph again only with retain_graph", function()
    local x = leaf { 3 }
    local loss = x * x * x
    loss:backward { retain_graph = true }
    loss:backward()
    assert.fails(function() loss:backward() end, "retain_graph")
    assert.equal(54, x:grad():item())
  end)

  it("refuses a value written since it was saved, before changing any gradient", function()
    local x, other, factor = leaf { 3 }, leaf { 1 }, z.tensor { 2, 2 }
    local loss = (x * factor):sum() + other
    factor:narrow(1, 2, 1):copy_(z.zeros(1))
    assert.fails(function() loss:backward() end, "written")
    assert.is_nil(other:grad())
  end)

  it("refuses a weight that an optimizer has stepped since", function()
    local x = leaf { 3 }
    local stale = x * x
    x:backward()
    z.optim.SGD({ x }):step()
    assert.fails(function() stale:backward() end, "written")
  end)

  it("says why it cannot start", function()
    assert.fails(function() leaf({ 1, 2 }):backward() end, "needs a gradient")
    assert.fails(function() leaf({ 1, 2 }):backward(z.ones(3)) end, "shape is [3]")
    assert.fails(function() leaf({ 1 }):detach():backward() end, "depends on nothing")
  end)

  it("needs no call to the collector", function()
    local x, most = z.ones(256, 1024):requires_grad(true), 0
    for i = 1, 500 do
      local loss = (x * x):relu():sum()
      assert.equal(256 * 1024, loss:item())
      if i % 5 == 0 then loss:backward() end
      most = math.max(most, z.memory.stats().ram.used)
    end
    assert.is_true(most < 128 * 2 ^ 20, z.memory.format(most)) -- of more than 1 GiB made
  end)

  it("works in and across coroutines", function()
    local x = leaf { 3 }
    local produce = coroutine.wrap(function()
      coroutine.yield(z.recompute(function() return x * x * x end))
    end)
    local loss = produce()
    produce()
    produce = nil -- luacheck: ignore
    collectgarbage()
    coroutine.wrap(function() loss:backward() end)()
    assert.equal(27, x:grad():item())
  end)
end)

describe("z.no_grad", function()
  it("nests, passes values through, and is restored after an error", function()
    local x, failure = leaf { 1 }, {}
    local function recording() return (x * 2):requires_grad() end
    local function inner(...) return z.no_grad(recording), recording(), ... end
    assert.same({ false, false, nil, 4 }, { z.no_grad(inner, nil, 4) })
    assert.equal(failure, select(2, pcall(z.no_grad, error, failure)))
    assert.is_true(recording())
  end)

  it("stops runaway recursion with an error", function()
    for _, wrapper in ipairs { z.no_grad, z.recompute } do
      local function forever() return wrapper(forever) end
      assert.fails(forever, "nested more than")
    end
  end)
end)

describe("a gradient hook", function()
  it("gets each pass's gradient, in order of registration, until it is removed", function()
    local x = leaf { 1 }
    local first = x:hook(function(gradient) return gradient + 1 end)
    local second = x:hook(function(gradient) return gradient * 10 end)
    z.add(x, x):backward()
    assert.equal(30, x:grad():item())
    first:remove()
    first:remove()
    x:backward()
    second:remove()
    x:backward()
    assert.equal(41, x:grad():item())
  end)

  it("leaves the runtime usable after it fails", function()
    local x = leaf { 1, 2 }
    local cases = {
      ["my own"] = function() error("my own") end,
      ["shape [3]"] = function() return z.ones(3) end,
      ["a tensor or nil"] = function() return 5 end,
      ["another backward"] = function() x:sum():backward() end,
      ["inside backward"] = function() z.optim.SGD({ x }):step() end,
    }
    for message, fn in pairs(cases) do
      local hook = x:hook(fn)
      assert.fails(function() x:exp():sum():backward() end, message)
      hook:remove()
      assert.equal(0, native.census().pins)
    end
    x:sum():backward()
    assert.same({ 1, 1 }, x:grad():totable())
  end)

  local function collect()
    for _ = 1, 4 do
      collectgarbage()
      z.zeros(1) -- an op releases what was found
    end
  end

  it("is collected with the model that it refers to", function()
    for _, prepare in ipairs { function() end, z.shard } do
      local alive = setmetatable({}, { __mode = "k" })
      local function train()
        local model = z.nn.Linear(2, 2)
        alive[model] = true
        model.weight:hook(function(gradient) return gradient * model.bias:numel() end)
        prepare(model)
        local optimizer = z.optim.SGD(model)
        model(z.ones(1, 2)):sum():backward()
        collect()
        optimizer:step()
      end
      train()
      collect()
      assert.is_nil(next(alive))
    end
  end)

  it("lasts for as long as its leaf, a tape or another name for the leaf does", function()
    local calls = 0
    local function hook(x)
      x:hook(function() calls = calls + 1 end)
      return x
    end
    local function hooked_after(use)
      local x = leaf { 1 }
      local result = use(x)
      hook(x)
      return result
    end
    local roots = {
      hook(leaf { 1 }),
      hook(leaf { 1 }):exp(),
      hooked_after(z.exp),
      hook(leaf { 1 }):to("float32"),
    }
    for pass = 1, 2 do
      for _, root in ipairs(roots) do
        collect()
        root:backward { retain_graph = true }
      end
      assert.equal(pass * #roots, calls)
    end
  end)

  it("lets go of the parameter that it refers to when it is removed", function()
    local x = leaf { 2 }
    local hook = x:hook(function(gradient) return gradient + x end)
    x:backward()
    assert.equal(3, x:grad():item())
    hook:remove()
  end)
end)
