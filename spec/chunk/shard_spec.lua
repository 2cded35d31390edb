-- ranks: 1 3 4
local native = require "zlua.native"
local toy = require "spec.support.toy"
local z = require "zlua"

local nn, rank, ranks = z.nn, z.dist.rank(), z.dist.size()
local mean_rank = (ranks + 1) / 2 -- of rank + 1

local held = toy.held

for stage = 0, 3 do
  describe("stage " .. stage, function()
    local sharding = { stage = stage, chunk_size = 400, blocks = 3 }

    it("keeps only its share of what it shards", function()
      local before, model = held(), nn.Module()
      local bytes = 4 * 12 * 1024
      model.weight = nn.Parameter(z.ones(bytes / 4))
      z.shard(model, { stage = stage })
      local optimizer = z.optim.AdamW(model)
      model.weight:sum():backward()
      model.weight:release()
      local function share(from) return stage >= from and bytes / ranks or bytes end
      assert.equal(share(2), held().gradient - before.gradient)
      optimizer:step()
      assert.equal(share(3), held().parameter - before.parameter)
      assert.equal(2 * share(1), held().optimizer - before.optimizer)
      assert.equal(0, held().gradient - before.gradient)
    end)

    it("sums the mean over ranks over k backward passes", function()
      local plain, model = toy.model(), toy.model()
      z.shard(model, sharding)
      for pass = 1, 3 do
        model(toy.batch(10 * pass + rank)):backward()
        for other = 0, ranks - 1 do
          z.div(plain(toy.batch(10 * pass + other)), ranks):backward()
        end
        if pass > 1 then assert.close(toy.gradients(plain), toy.gradients(model)) end
      end
    end)

    it("gives a hook the complete local gradient, and reduces its replacement", function()
      local model, seen = toy.vectors(3, 2), {}
      z.shard(model, sharding)
      model.p1:hook(function(gradient)
        seen[#seen + 1] = gradient:totable()
        return gradient * 10
      end)
      z.sum(model.p1 * rank + model.p1 + model.p2:sum()):backward()
      assert.same({ { rank + 1, rank + 1, rank + 1 } }, seen)
      assert.close(z.full({ 3 }, 10 * mean_rank), model.p1:grad())
      assert.close({ 3, 3 }, model.p2:grad())
    end)

    it("writes the shards with copy_, through a view too", function()
      local model = toy.vectors(3, 5)
      z.shard(model, sharding)
      z.no_grad(function()
        model.p1:copy_(z.tensor { 9, 8, 7 })
        model.p2:narrow(1, 2, 3):copy_(z.zeros(3))
      end)
      model.p1:release()
      assert.same({ p1 = { 9, 8, 7 }, p2 = { 4, 0, 0, 0, 8 } }, toy.weights(model))
    end)

    it("lets two optimizers share a chunk", function()
      local function train(sharded)
        local model = toy.vectors(3, 5)
        if sharded then z.shard(model, sharding) end
        local adam = z.optim.AdamW({ model.p1 }, { lr = 0.1 })
        local sgd = z.optim.SGD({ model.p2 }, { lr = 0.01, momentum = 0.5 })
        local norms = {}
        for step = 1, 3 do
          z.mul(model.p1:sum(), model.p2:sum()):backward()
          norms[step] = { adam:step(), step ~= 2 and sgd:step() }
        end
        return { norms, toy.weights(model) }
      end
      assert.close(train(false), train(true))
    end)

    it("starts ranks that were seeded differently from rank 0's values", function()
      local function build(seed)
        z.seed(seed)
        local model = nn.Linear(3, 5)
        model.noise = nn.Buffer(z.randn(2))
        return model
      end
      local first, model = build(0), build(rank)
      z.shard(model, sharding)
      assert.same_bits({ toy.weights(first), first.noise }, { toy.weights(model), model.noise })
    end)

    it("fills a meta model with the values it would have had", function()
      local before = held().parameter
      local model = z.init({ device = "meta" }, toy.model)
      assert.equal(before, held().parameter)
      assert.equal("meta", model.embedding.weight:device())
      z.shard(model, sharding)
      assert.same_bits(toy.weights(toy.model()), toy.weights(model))
    end)

    it("goes on after a hook raises in the middle of backward", function()
      local plain, model = toy.model(), toy.model()
      z.shard(model, sharding)
      local hook = model.blocks[1].up:hook { pre_backward = function() error("stop here") end }
      assert.fails(function() model(toy.batch(1)):backward() end, "stop here")
      assert.equal(0, native.census().pins)
      hook:remove()
      z.optim.SGD(model):zero_grad()
      model(toy.batch(2)):backward()
      plain(toy.batch(2)):backward()
      assert.close(toy.gradients(plain), toy.gradients(model))
    end)
  end)
end

describe("z.shard", function()
  local function layout(group)
    local names = {}
    for i, chunk in ipairs(group:chunks()) do
      names[i] = table.concat(chunk:info().parameters, " ")
    end
    return names
  end

  it("shares chunks when bucketed, and not when per_tensor", function()
    assert.same(
      { "p1 p2", "p3", "p4" },
      layout(z.shard(toy.vectors(2, 3, 9, 1), { chunk_size = 20 }))
    )
    assert.same({ "p1", "p2" }, layout(z.shard(toy.vectors(1, 1), { strategy = "per_tensor" })))
  end)

  it("searches for the chunk size with the least padding", function()
    -- Chunks of 10 or 11 elements take four blocks; chunks of 12 fill three exactly.
    local group = z.shard(toy.vectors(10, 2, 10, 2, 6, 6))
    assert.same({ "p1 p2", "p3 p4", "p5 p6" }, layout(group))
    assert.equal(48, group:pool():info().block_size)
  end)

  it("takes empty, scalar and integer parameters", function()
    local model = toy.vectors(0, 2)
    model.scalar, model.counts = nn.Parameter(z.tensor(3)), nn.Parameter(toy.integers { 4, 5 })
    z.shard(model)
    z.sum(model.p2 * model.scalar + model.p1:sum()):backward()
    z.optim.SGD(model, { lr = 1 }):step()
    assert.same({ p1 = {}, p2 = { -2, -1 }, scalar = 0, counts = { 4, 5 } }, toy.weights(model))
  end)

  it(
    "gives frozen parameters no gradient or optimizer memory, and trains them once unfrozen",
    function()
      local before, model = held(), toy.vectors(12, 12000)
      model.p2:requires_grad(false)
      z.shard(model)
      local optimizer = z.optim.SGD(model, { lr = 1, momentum = 0.5 })
      local function backward() z.add(model.p1:sum(), model.p2:sum()):backward() end
      backward()
      assert.is_true(held().gradient - before.gradient < 1000)
      optimizer:step()
      assert.is_true(held().optimizer - before.optimizer < 1000)
      assert.equal(13, model.p2:totable()[1])
      model.p2:requires_grad(true)
      backward()
      optimizer:step()
      assert.equal(12, model.p2:totable()[1])
    end
  )

  it("refuses to leave an unfrozen or added parameter untrained", function()
    local model = toy.vectors(2, 2)
    model.p2:requires_grad(false)
    z.shard(model)
    local optimizer = z.optim.SGD { model.p1 }
    model.p2:requires_grad(true)
    assert.fails(function() optimizer:step() end, "p2 was unfrozen after z.shard")
    model.p2:requires_grad(false)
    model.late = nn.Parameter(z.ones(2))
    assert.fails(function() optimizer:step() end, "late was added after z.shard")
  end)

  it("trains an added parameter, on several ranks once it is sharded too", function()
    local model = toy.vectors(2)
    z.shard(model)
    local optimizer = z.optim.SGD(model, { lr = 1 })
    model.late = nn.Parameter(z.ones(2))
    local function loss() return (model.p1 * model.late):sum() end
    if ranks > 1 then
      assert.fails(function() z.accumulate({ 1 }, loss) end, "is not sharded")
      loss():backward()
      assert.fails(function() optimizer:step() end, "late")
      optimizer:zero_grad()
      z.shard(model)
    end
    loss():backward()
    optimizer:step()
    assert.same({ p1 = { 0, 1 }, late = { 0, -1 } }, toy.weights(model))
  end)

  it("makes an optimizer that has already stepped refuse, rather than lose its moments", function()
    local model = toy.vectors(4)
    local optimizer = z.optim.SGD(model, { lr = 1, momentum = 0.5 })
    model.p1:sum():backward()
    optimizer:step()
    z.shard(model)
    model.p1:sum():backward()
    assert.fails(function() optimizer:step() end, "p1")
  end)

  it("starts meta models that were seeded differently from rank 0's values", function()
    local function build(seed)
      z.seed(seed)
      return nn.Linear(3, 5)
    end
    local first, model = build(0), z.init({ device = "meta" }, function() return build(rank) end)
    z.shard(model, { stage = 0 })
    assert.same_bits(toy.weights(first), toy.weights(model))
  end)

  it("keeps in step with a rank whose batch is empty", function()
    z.seed(0)
    local model = nn.Linear(3, 2)
    z.shard(model, { strategy = "per_tensor" })
    model(z.ones(rank == 0 and 0 or 1, 3)):sum():backward()
    local share = (z.dist.size() - 1) / z.dist.size()
    assert.close({ share, share }, model.bias:grad())
  end)

  it("changes nothing when it refuses a model", function()
    local model = toy.vectors(2, 2)
    model.p2:sum():backward()
    assert.fails(function() z.shard(model, { strategy = "per_tensor" }) end, "p2 has a gradient")
    assert.fails(function() model.p1:state() end, "in no chunk")
    assert.fails(function() z.shard(nn.Module()) end, "no parameters")
    assert.fails(function() z.shard(model, { stages = 1 }) end, "stage")
  end)
end)
