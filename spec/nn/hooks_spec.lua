local toy = require "spec.support.toy"
local z = require "zlua"

local nn = z.nn

local passes = { "pre_forward", "post_forward", "pre_backward", "post_backward" }
local iterations = { "pre_iteration", "post_iteration" }

local function watch(log, module, name, events)
  local functions = {}
  for _, event in ipairs(events or passes) do
    functions[event] = function() log[#log + 1] = name .. " " .. event end
  end
  return module:hook(functions)
end

local function drain(log)
  local text = table.concat(log, ", ")
  for i = #log, 1, -1 do
    log[i] = nil
  end
  return text
end

for _, sharded in ipairs { false, true } do
  describe(sharded and "hooks on a sharded model" or "hooks", function()
    local function build(...)
      local model = nn.Sequential(...)
      if sharded then z.shard(model, { strategy = "per_tensor", blocks = 2 }) end
      return model, {}
    end

    it("nest, and fire in backward for a module with integer inputs", function()
      local model, log = build(nn.Embedding(3, 2), nn.Linear(2, 1))
      watch(log, model, "all")
      watch(log, model[1], "a")
      watch(log, model[2], "b")
      local loss = model(toy.integers { 1 })
      assert.equal(
        "all pre_forward, a pre_forward, a post_forward, b pre_forward, b post_forward, all post_forward",
        drain(log)
      )
      loss:backward()
      assert.equal(
        "all pre_backward, b pre_backward, b post_backward, a pre_backward, a post_backward, all post_backward",
        drain(log)
      )
    end)

    it("fire in order of registration, once for each call", function()
      local model, log = build(nn.Linear(1, 1))
      watch(log, model[1], "1", { "pre_backward", "post_backward" })
      watch(log, model[1], "2", { "pre_backward", "post_backward" })
      model(model(z.ones(1, 1))):backward()
      local once = "1 pre_backward, 2 pre_backward, 1 post_backward, 2 post_backward"
      assert.equal(once .. ", " .. once, drain(log))
    end)

    it("replace arguments and results, until they are removed", function()
      local model = build(nn.Linear(1, 1, { bias = false }))
      z.no_grad(model[1].weight.copy_, model[1].weight, z.full({ 1, 1 }, 3))
      local hook = model[1]:hook {
        pre_forward = function(_, x) return x + 1 end,
        post_forward = function(_, y) return y * 10 end,
      }
      model[1]:hook { post_forward = function(_, y) return y + 1 end }
      local y = model(z.ones(1, 1))
      y:backward()
      assert.same({ 61, 20 }, { y:item(), model[1].weight:grad():item() })
      hook:remove()
      hook:remove()
      assert.equal(4, model(z.ones(1, 1)):item())
    end)

    it("may remove themselves while they run", function()
      local model, log = build(nn.Linear(1, 1))
      local once
      once = model:hook { pre_forward = function() once:remove() end }
      watch(log, model, "next", { "pre_forward" })
      model(model(z.ones(1, 1)))
      assert.equal("next pre_forward, next pre_forward", drain(log))
    end)

    it("mark iterations, which end at a step or with z.iteration", function()
      local model, log = build(nn.Linear(1, 1))
      local optimizer = z.optim.SGD(model)
      watch(log, model, "m", iterations)
      for _ = 1, 2 do
        model(model(z.ones(1, 1))):backward()
        assert.equal("m pre_iteration", drain(log))
        z.iteration("evaluate", model, z.ones(1, 1))
        assert.equal("m pre_iteration, m post_iteration", drain(log))
        optimizer:step()
        assert.equal("m post_iteration", drain(log))
      end
      assert.fails(function() z.iteration("evaluate", model, z.ones(5)) end, "linear")
      assert.equal("m pre_iteration, m post_iteration", drain(log))
    end)

    it("leave the model usable after an error in any event", function()
      local model = build(nn.Linear(1, 1), nn.Linear(1, 1))
      local optimizer = z.optim.SGD(model, { lr = 0 })
      local function step()
        model(z.ones(1, 1)):backward()
        return (optimizer:step())
      end
      local norm = step()
      for _, event in ipairs { iterations[1], iterations[2], unpack(passes) } do
        local hook = model[1]:hook { [event] = function() error("from " .. event) end }
        assert.fails(step, "from " .. event)
        hook:remove()
        optimizer:zero_grad()
        assert.equal(norm, step())
      end
    end)

    it("let go of a module that keeps its own result, once backward has passed it", function()
      local model = build(nn.Linear(1, 1))
      model:hook { post_forward = function(module, y) module.last = y end }
      assert.equal(model(z.ones(1, 1)), model.last)
      model.last:backward()
    end)

    it("do not disturb another model's step once theirs has been collected", function()
      local function run_and_drop() z.no_grad(build(nn.Linear(1, 1)), z.ones(1, 1)) end
      local optimizer = z.optim.SGD(toy.vectors(1))
      collectgarbage("stop")
      run_and_drop()
      jit.flush()
      collectgarbage()
      collectgarbage("restart")
      assert.equal(0, optimizer:step())
    end)

    it("refuse an unknown event", function()
      assert.fails(function() build(nn.Linear(1, 1)):hook { pre_foward = print } end, "pre_forward")
    end)
  end)
end
