-- ranks: 1 2 3 4
local toy = require "spec.support.toy"
local z = require "zlua"

local nn, rank, ranks = z.nn, z.dist.rank(), z.dist.size()
local sharding = { stage = 3, chunk_size = 400, blocks = 2 }

-- Returns the sharded run's record.
local function assert_matches(prepare, options)
  local plain = toy.model()
  prepare(plain, false)
  local expected, model = toy.train(plain, nil, options), toy.model()
  prepare(model, true)
  local actual = toy.train(model, sharding, options)
  assert.same_bits(expected, actual)
  return actual
end

local function as_it_is() end

describe("sharded training", function()
  it("leaves an idle parameter alone, and trains it from its first use", function()
    local function add_idle(model) model.blocks[1].norm.idle = nn.Parameter(z.ones(3)) end
    local function loss(model, batch, step)
      return step < 3 and model(batch) or model(batch) + model.blocks[1].norm.idle:sum()
    end
    local name = "blocks.1.norm.idle"
    assert.same({ 1, 1, 1 }, assert_matches(add_idle, { loss = loss, steps = 2 }).weights[name])
    local record = assert_matches(add_idle, { loss = loss })
    assert.is_nil(record.gradients[2][name])
    -- Adam's first step moves by the rate, after the decay.
    assert.close({ 0.9899, 0.9899, 0.9899 }, record.weights[name], 1e-6)
  end)

  it("sums both uses of a tied weight, and stores and counts it once", function()
    local untied = toy.model()
    untied.head.weight = nn.Parameter(untied.embedding.weight)
    untied(toy.batch(1)):backward()
    local both = untied.embedding.weight:grad() + untied.head.weight:grad()

    local model, stored, elements, squares = toy.model(), 0, 0, 0
    for _, chunk in ipairs(z.shard(model, sharding):chunks()) do
      stored = stored + chunk:info().used
    end
    model(toy.batch(1)):backward()
    assert.close(both, model.head.weight:grad())
    for _, parameter in ipairs(model:parameters()) do
      elements, squares =
        elements + parameter:numel(), squares + parameter:grad():square():sum():item()
    end
    assert.same({ 463, 463 }, { elements, stored })
    assert.close(math.sqrt(squares), (z.optim.SGD(model):step()))
  end)

  for recompute = 0, 1 do
    it("applies one block three times, recomputing " .. recompute .. " levels", function()
      assert_matches(function(model, sharded)
        model.order, model.recompute = { 1, 1, 1 }, sharded and recompute or 0
      end)
    end)
  end

  it("lets a function read a weight without calling its module", function()
    assert_matches(as_it_is, {
      loss = function(model, batch)
        return model:features(batch.ids):matmul(model.blocks[1].down.weight):square():mean()
      end,
    })
  end)

  it("weighs every labelled token alike, however sequences are dealt", function()
    local sequences, ids, labels = {}, {}, {}
    for i, labelled in ipairs { 1, 3, 15, 0 } do
      local batch = toy.batch(i, 16)
      ids[i], labels[i] = batch.ids:totable(), batch.labels:totable()
      for position = labelled + 1, 16 do
        labels[i][position] = -100
      end
      sequences[i] = { ids = batch.ids, labels = toy.integers(labels[i]) }
    end
    local whole = { ids = toy.integers(ids), labels = toy.integers(labels) }
    local plain = toy.model()
    local mean = plain(whole)
    mean:backward()
    for _, batches in ipairs { { whole }, sequences } do
      local model = toy.model()
      z.shard(model, sharding)
      local total = z.accumulate(batches, function(batch) return model(batch, "sum") / 19 end)
      assert.close(mean:item(), total)
      assert.close(toy.gradients(plain), toy.gradients(model))
    end
  end)

  it("takes a loss with its own backward, under recomputation", function()
    local energy = z.Function {
      forward = function(ctx, x, weight)
        ctx:save(x, weight)
        return (x * weight):square():sum()
      end,
      backward = function(ctx, gradient)
        local x, weight = ctx:saved()
        local inner = 2 * gradient * x * weight
        return inner * weight, (inner * x):sum(1)
      end,
    }
    local function run(options, loss)
      return toy.train(toy.model(), options, {
        loss = function(model, batch)
          local function body() return loss(model:features(batch.ids), model.blocks[2].up.weight[1]) end
          return options and z.recompute(body) or body()
        end,
      })
    end
    local actual = run(sharding, energy)
    assert.same_bits(run(nil, energy), actual)
    local composed = run(nil, function(x, weight) return (x * weight):square():sum() end)
    assert.close(composed.gradients[1], actual.gradients[1], 1e-4)
  end)

  it(
    "clips at 0.01 with the one-rank norm on every rank",
    function() assert.is_true(assert_matches(as_it_is, { clip = 0.01 }).norms[1] > 1) end
  )

  it("skips a step whose gradient is infinite on one rank, and goes on", function()
    local function run(poisoned)
      local model = toy.model()
      z.shard(model, sharding)
      local optimizer = z.optim.AdamW(model, { lr = 0.01, clip = 1 })
      for step = 1, 4 do
        if step ~= 3 then
          model(toy.batch(step + rank)):backward()
          assert.is_false(select(2, optimizer:step()))
        elseif poisoned then
          local scale = rank == ranks - 1 and math.huge or 1
          z.add(model(toy.batch(step)), model.blocks[2].up.bias:sum() * scale):backward()
          local _, skipped, reason = optimizer:step()
          assert.is_true(skipped)
          assert.equal("the gradient of blocks.2.up.bias is not finite", reason)
        end
      end
      return toy.weights(model)
    end
    assert.same_bits(run(false), run(true))
  end)

  it("counts each evaluation sample once, and is not disturbed by evaluating", function()
    local function train(evaluate)
      local model = toy.model(0.3)
      z.shard(model, sharding)
      local optimizer = z.optim.AdamW(model)
      for step = 1, 3 do
        z.accumulate({ toy.batch(step) }, function(batch) return model(batch) end)
        optimizer:step()
        for count = 2, evaluate and 10 or 0, 8 do
          local total = z.iteration(
            "evaluate",
            z.no_grad,
            z.accumulate,
            z.ones(count):totable(),
            function(_, j) return model(toy.batch(j)) * 0 + 2 ^ j end
          )
          assert.equal(2 ^ (count + 1) - 2, total)
        end
      end
      return toy.weights(model)
    end
    assert.same_bits(train(false), train(true))
  end)
end)
