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
