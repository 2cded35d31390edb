-- ranks: 1 2 3
local native = require "zlua.native"
local toy = require "spec.support.toy"
local z = require "zlua"
local nn = z.nn

local ranks = z.dist.size()

local function batches(count)
  local list = {}
  for j = 1, count do
    list[j] = toy.batch(j, 3 + j % 4)
  end
  return list
end

local function stack(layers)
  z.seed(1)
  local list = {}
  for i = 1, layers do
    list[i] = nn.Linear(6, 6)
  end
  return nn.Sequential(unpack(list))
end

local function run(model, count, wave, after)
  local inputs = {}
  for j = 1, count do
    inputs[j] = z.full({ 2, 6 }, j / 10)
  end
  return z.accumulate(inputs, function(x, j)
    local loss = model(x):sum()
    return after and after(loss, j) or loss
  end, { wave = wave })
end

describe("a wave", function()
  after_each(function()
    z.memory.configure { ram = "1GiB", reserve = 0 }
    toy.held()
  end)

  local function reuse(model) model.order = { 1, 2, 1 } end
  local function hook(model)
    model.blocks[1].up.weight:hook(function(gradient) return gradient * z.rand(11, 7) end)
    model.blocks[2]:hook { post_forward = function(_, y) return y + z.randn(7) end }
  end
  for _, case in ipairs {
    { "at stage 3", { chunk_size = 200, blocks = 3 } },
    { "at stage 1, with a block used twice", { stage = 1 }, reuse },
    { "at stage 0, with hooks that draw numbers", { stage = 0, chunk_size = 200 }, hook },
    { "in float16", { precision = "fp16", chunk_size = 100 } },
    {
      "with nested recomputation, first in first out",
      { chunk_size = 200, blocks = 3, scheduler = "fifo" },
      function(model) model.recompute = 2 end,
    },
    { "within a budget", { chunk_size = 200 }, nil, 12 * 1024 },
  } do
    local name, sharding, change, budget = unpack(case, 1, 4)
    it("changes no bit " .. name, function()
      local function train(wave)
        local model = toy.model(0.2)
        if change then change(model) end
        return toy.train(model, sharding, { micro_batches = 8, wave = wave, clip = 0.5 })
      end
      local expected = train(1)
      if budget then
        toy.held()
        z.memory.configure { ram = budget, reserve = 0 }
      end
      local written = z.memory.stats().bytes_written
      for _, wave in ipairs { 2, 3, 100 } do
        assert.same_bits(expected, train(wave))
      end
      assert.equal(budget ~= nil, z.memory.stats().bytes_written > written)
    end)
  end

  it("takes each micro-batch through a module before the next module, both ways", function()
    local model, events, running = stack(4), {}, {}
    z.shard(model)
    for i, layer in ipairs(model) do
      layer:hook {
        pre_forward = function() events[#events + 1] = i .. running[coroutine.running()] end,
        pre_backward = function() events[#events + 1] = "<" .. i end,
        post_backward = function() events[#events + 1] = ">" end,
      }
    end
    z.accumulate(batches(2 * ranks), function(_, j)
      running[coroutine.running()] = j <= ranks and "a" or "b"
      return model(z.ones(1, 6)):sum()
    end, { wave = 2 })
    assert.equal("1a1b2a2b3a3b4a4b<4><4><3><3><2><2><1><1>", table.concat(events))
  end)

  for _, scheduler in ipairs { "prefetch", "fifo" } do
    it("gathers a chunk once a pass, even if the pool is small, under " .. scheduler, function()
      local function gathers(wave)
        local model = nn.Sequential(stack(2), stack(2), stack(2), stack(2))
        local group = z.shard(model, { strategy = "per_tensor", blocks = 2, scheduler = scheduler })
        local optimizer, before = z.optim.SGD(model, { lr = 0.01 }), nil
        for _ = 1, 2 do
          before = group:stats().gathers
          run(model, 6 * ranks, wave)
          optimizer:step()
        end
        return group:stats().gathers - before
      end
      assert.is_true(gathers(1) >= 6 * 16)
      local count = gathers(6)
      assert.is_true(count <= 2 * 16, count .. " gathers")
    end)
  end

  for _, sharded in ipairs { true, false } do
    it(("keeps the order of the sums when tapes differ (sharded: %s)"):format(sharded), function()
      local function gradients(wave)
        local model, alone = stack(8), native.process_group(1, 1)
        if sharded then z.shard(model, { strategy = "per_tensor", group = alone }) end
        function model:forward(x, depth)
          for i = 1, depth do
            x = self[i](x):tanh()
          end
          return x
        end
        z.accumulate(
          { 8, 1, 5, 2, 7, 3 },
          function(depth) return model(z.full({ 2, 6 }, 1 / depth), depth):sum() end,
          { wave = wave, group = alone }
        )
        return toy.gradients(model)
      end
      assert.same_bits(gradients(1), gradients(6))
    end)
  end

  it("keeps ranks level when only some have an op between two stretches", function()
    local model = nn.Sequential(stack(4), stack(4))
    local second = model[2]
    function second:forward(x, scale) return nn.Sequential.forward(self, scale and x * scale or x) end
    function model:forward(x, scale) return self[2](self[1](x), scale) end
    z.shard(model, { strategy = "per_tensor", blocks = 2 })
    local function total(wave)
      return z.accumulate(
        { { 0.5 }, {}, {}, {}, {}, {} },
        function(batch) return model(z.ones(1, 6), batch[1]):sum() end,
        { wave = wave }
      )
    end
    assert.equal(total(1), total(2))
  end)

  it("keeps running statistics in order, or refuses", function()
    local function mean(wave, calls)
      local model = nn.Sequential(stack(1), nn.BatchNorm(6), stack(1), stack(1))
      z.shard(model)
      run(function(x) return calls == 1 and model(x) or model(x) - model(2 * x) end, 6, wave)
      return model[2].running_mean:totable()
    end
    assert.same_bits(mean(1, 1), mean(6, 1))
    assert.fails(function() mean(6, 2) end, "use a wave of 1")
  end)

  it("abandons a micro-batch that tries again after it was cancelled", function()
    local model, tries = stack(4), 0
    z.shard(model)
    local function attempt(_, j)
      if j > ranks then error("the second fails") end
      repeat
        tries = tries + 1
      until pcall(model, z.ones(1, 6))
    end
    assert.fails(function() z.accumulate(batches(2 * ranks), attempt, { wave = 2 }) end, "second")
    assert.equal(2, tries)
  end)

  it("lets micro-batches share a part of their tape", function()
    local function gradients(wave)
      local model = stack(4)
      z.shard(model)
      local shared = model[1].bias + 1
      run(model, 5, wave, function(loss, j) return loss * j + shared:sum() end)
      return toy.gradients(model)
    end
    assert.same_bits(gradients(1), gradients(5))
  end)

  it("evaluates to the same bits, and runs on where it cannot yield", function()
    local model = stack(4)
    z.shard(model)
    local expected = z.no_grad(run, model, 5, 1)
    assert.equal(expected, z.no_grad(run, model, 5, 4))
    assert.equal(expected, run(function(x) return z.memory.use({ x }, model, x) end, 5, 4))
  end)

  it("gives a seed that is set in a micro-batch to that one", function()
    local model = nn.Sequential(stack(2), nn.Dropout(0.5), stack(2), nn.Dropout(0.5), stack(4))
    z.shard(model)
    local function total(wave)
      return z.accumulate(batches(4), function(_, j)
        z.seed(j)
        return model(z.randn(2, 6)):sum()
      end, { wave = wave })
    end
    assert.equal(total(1), total(4))
  end)

  for _, event in ipairs { "pre_forward", "pre_backward" } do
    it("unwinds all its micro-batches after an error in " .. event, function()
      local model, calls, unwound = stack(4), 0, 0
      z.shard(model, { strategy = "per_tensor" })
      local expected = { run(model, 3 * ranks, 3), toy.gradients(model) }
      local optimizer = z.optim.SGD(model, { lr = 1 })
      local failing = model[3]:hook {
        [event] = function()
          calls = calls + 1
          if calls == 2 then error("no more") end
        end,
      }
      local function guarded(x)
        local ok, result = pcall(model, x)
        unwound = unwound + 1
        return ok and result or error(result, 0)
      end
      assert.fails(function() run(guarded, 3 * ranks, 3) end, "no more")
      assert.same({ 2, 3 }, { calls, unwound })
      failing:remove()
      optimizer:zero_grad()
      assert.same_bits(expected, { run(model, 3 * ranks, 3), toy.gradients(model) })
    end)
  end

  it("refuses what it cannot keep in order", function()
    local model = stack(4)
    z.shard(model)
    local function with(after)
      return function() run(model, 2 * ranks, 2, after) end
    end
    assert.fails(with(function(loss) loss:backward() end), "backward cannot run inside a wave")
    assert.fails(with(function() coroutine.yield() end), "cannot yield in a wave")
    assert.fails(with(function() run(model, 1) end), "inside itself")
    assert.fails(function() run(model, 2, 0) end, "wave")
  end)
end)

describe("a wave whose micro-batches differ in size", function()
  for _, precision in ipairs { "fp32", "bf16" } do
    it(
      "uses parameters alike on ranks that pack them and ranks that do not: " .. precision,
      function()
        native.configure { slab_elements = 12 }
        finally(function() native.configure { slab_elements = false } end)
        local function total(wave)
          local model, inputs = stack(4), {}
          z.shard(model, { precision = precision, chunk_size = 48, blocks = 2 })
          for j = 1, 2 * ranks do
            inputs[j] = z.full({ (j - 1) % ranks == 0 and 64 or 8, 6 }, j / 10)
          end
          local function loss(x) return model(x):to("float32"):mean() end
          return z.accumulate(inputs, loss, { wave = wave })
        end
        assert.equal(total(1), total(2))
      end
    )
  end
end)
