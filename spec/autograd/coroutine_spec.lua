local z = require "zlua"

local function leaf(value) return z.full({ 64 }, value):requires_grad(true) end
local function is_recording() return (leaf(1) * 2):requires_grad() end

describe("a coroutine", function()
  it("keeps its z.no_grad to itself while it is suspended", function()
    local resume = coroutine.wrap(function()
      z.no_grad(function()
        coroutine.yield(is_recording())
        coroutine.yield(is_recording())
      end)
      return is_recording()
    end)
    assert.same({ false, true, false, true }, { resume(), is_recording(), resume(), resume() })
  end)

  it("otherwise runs in the context of the one that resumed it", function()
    local inner = coroutine.wrap(function()
      while true do
        coroutine.yield(is_recording())
      end
    end)
    local outer = coroutine.wrap(function()
      z.no_grad(function() coroutine.yield(inner()) end)
    end)
    assert.same({ true, false, false, true }, { inner(), z.no_grad(inner), outer(), inner() })
  end)

  it("inherits from the nearest, though that one has run no op since it was resumed", function()
    local inner = coroutine.create(function()
      while true do
        coroutine.yield(is_recording())
      end
    end)
    local outer = coroutine.wrap(function()
      z.no_grad(function()
        for _ = 1, 2 do
          coroutine.yield(select(2, coroutine.resume(inner)))
        end
      end)
    end)
    assert.is_false(outer())
    local hooked = z.nn.Module()
    hooked:hook {}
    function hooked.forward() return is_recording(), outer() end
    assert.same({ true, false }, { coroutine.wrap(function() return hooked() end)() })
    outer()
  end)

  it("does not keep alive a module that holds it", function()
    local alive = setmetatable({}, { __mode = "k" })
    local function start()
      local model = z.nn.Module()
      function model.forward() coroutine.yield() end
      alive[model], model.stream = true, coroutine.wrap(function() model() end)
      model.stream()
    end
    start()
    collectgarbage()
    collectgarbage()
    assert.is_nil(next(alive))
  end)

  it("leaves z.no_grad when its stack overflows", function()
    local function forever() return z.no_grad(tostring, 1) .. forever() end
    local function padded(depth) return (depth == 0 and forever() or padded(depth - 1)) .. "" end
    for depth = 0, 12 do
      assert.fails(function() padded(depth) end, "overflow")
      assert.is_true(is_recording())
    end
  end)

  it("may yield inside z.recompute, while another draws numbers", function()
    local function gradients(wrap)
      z.seed(3)
      local leaves, resumes = { leaf(2), leaf(3) }, {}
      local function body(x)
        x = z.dropout(x * x, 0.5)
        coroutine.yield()
        return (z.dropout(x, 0.5) * x):sum()
      end
      for i, x in ipairs(leaves) do
        resumes[i] = coroutine.wrap(function() return wrap(body, x) end)
        resumes[i]()
      end
      local loss = resumes[1]() + resumes[2]()
      loss:backward()
      return { leaves[1]:grad():totable(), leaves[2]:grad():totable() }
    end
    assert.same_bits(gradients(function(body, x) return body(x) end), gradients(z.recompute))
  end)

  it("may be abandoned inside a sharded module and z.recompute", function()
    local model = z.nn.Linear(2, 2)
    z.shard(model)
    local forward = model.forward
    function model:forward(x) return coroutine.yield(forward(self, x)) end
    coroutine.wrap(z.recompute)(model, z.ones(2))
    model.forward = nil
    model(z.ones(2)):sum():backward()
    assert.same({ 1, 1 }, model.bias:grad():totable())
    z.optim.SGD(model, { lr = 1 }):step()
  end)

  it("names the module that failed by its own path", function()
    local paused, model = z.nn.Module(), z.nn.Sequential(z.nn.Linear(2, 2))
    function paused.forward() coroutine.yield() end
    coroutine.wrap(function() paused() end)()
    assert.fails(function() model(z.ones(3)) end, "(in 1)")
  end)
end)
