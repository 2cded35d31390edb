-- ranks: 1 2 3
local files = require "zlua.io.files"
local fixtures = require "spec.models.fixtures"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local sums = require "spec.fixtures.optimizers"
local toy = require "spec.support.toy"
local z = require "zlua"

after_each(function()
  native.configure { slab_elements = false }
  fixtures.release()
end)

local function momentum_sgd(whole)
  return z.optim.define {
    name = "Heavy",
    state = { "velocity" },
    whole = whole,
    options = { momentum = 0 },
    update = function(weights, gradient, state, settings)
      state.velocity = state.velocity * settings.momentum
        + gradient
        + weights * settings.weight_decay
      weights:sub_(state.velocity * settings.lr)
    end,
  }
end

local function train(model, optimizer, first, last, accumulate)
  accumulate = accumulate or z.accumulate
  local norms = {}
  for step = first, last do
    local batches = { toy.batch(step), toy.batch(10 + step), toy.batch(20 + step, 4) }
    model.order = step == 2 and { 2 } or { 1, 2 } -- so that some have no gradient
    accumulate(batches, function(batch) return model(batch) end)
    norms[#norms + 1] = optimizer:step()
  end
  return norms
end

local masters = toy.masters

local kinds = {
  ["a rule for elements"] = function(model)
    return momentum_sgd(false)(model, { lr = 0.05, momentum = 0.9, clip = 0.5 })
  end,
  Muon = function(model) return z.optim.Muon(model, { lr = 0.05, clip = 0.5 }) end,
}

describe("z.optim.define", function()
  for _, whole in ipairs { false, true } do
    it(("matches PyTorch's SGD at every stage, with whole = %s"):format(whole), function()
      for _, stage in ipairs { false, 0, 1, 2, 3 } do
        local model, norms = toy.vectors(5, 3), {}
        if stage then z.shard(model, { stage = stage, chunk_size = 32 }) end
        local options = { lr = 0.1, momentum = 0.5, weight_decay = 0.1, clip = 0.5 }
        local optimizer = momentum_sgd(whole)(model, options)
        for step = 1, 5 do
          local loss = (model.p1 * step):sin():sum()
          if step ~= 2 then loss = loss + model.p2:cos():sum() * model.p1:mean() end
          loss:backward()
          norms[step] = optimizer:step()
        end
        assert.close(
          sums.sgd_clipped,
          { norms = norms, p1 = model.p1:totable(), p2 = model.p2:totable() }
        )
      end
    end)
  end

  it("gives a rule its settings, and writes changes too small for a half to the master", function()
    local model, seen = toy.vectors(6), {}
    z.shard(model, { precision = "bf16" })
    local optimizer = z.optim.define {
      name = "Creep",
      options = { own = "kept", lr = 4 },
      update = function(weights, _, _, settings)
        seen = settings
        weights:add_(2 ^ -12)
      end,
    }({ { params = { model.p1 }, lr_scale = 0.5, weight_decay = 3 } })
    for _ = 1, 2 do
      model.p1:sum():backward()
      optimizer:step()
    end
    assert.same({ lr = 2, weight_decay = 3, step = 2, precision = "bfloat16", own = "kept" }, seen)
    assert.same_bits({ 1, 2, 3, 4, 5, 6 }, model.p1)
    assert.same_bits(z.arange(1, 7) + 2 ^ -11, model.p1:master())
  end)

  it("calls no rule for a step that is skipped", function()
    local model = toy.vectors(4)
    z.shard(model)
    local optimizer = z.optim.define { name = "Never", update = error }(model)
    z.sum(model.p1 / 0):backward()
    assert.is_true(select(2, optimizer:step()))
  end)

  it("refuses bad definitions, and rules that would lose their work", function()
    local function defining(fields)
      return function() z.optim.define(fields) end
    end
    assert.fails(defining { update = print }, "name")
    assert.fails(defining { name = "A" }, "update")
    assert.fails(defining { name = "A", update = print, state = { "a", "a" } }, "each of state")
    assert.fails(defining { name = "A", update = print, state = { a = 0 } }, "a list of names")
    assert.fails(defining { name = "A", update = print, hole = true }, "whole")
    assert.fails(function() momentum_sgd()(toy.vectors(2), { momentm = 1 }) end, "momentum")
    for message, update in pairs {
      ["in place"] = function(weights) return weights - 1 end,
      ["state.b, which is not listed"] = function(weights, _, state) state.b = weights end,
      ["like the weights, float32 [2], not float32 [7]"] = function(_, _, state)
        state.a = z.ones(7)
      end,
    } do
      local model = toy.vectors(2)
      model.p1:sum():backward()
      local optimizer = z.optim.define { name = "A", state = { "a" }, update = update }(model)
      assert.fails(function() optimizer:step() end, message)
      assert.same({ 1, 2 }, model.p1:totable())
    end
    local model = toy.vectors(2)
    local optimizer = momentum_sgd()(model)
    model.p1:sum():backward()
    optimizer:step()
    z.shard(model)
    model.p1:sum():backward()
    assert.fails(function() optimizer:step() end, "would lose its state")
  end)
end)

for _, name in ipairs { "a rule for elements", "Muon" } do
  local make = kinds[name]

  describe(name, function()
    it("gives one rank's bits at any stage, in any chunks, and across slabs", function()
      native.configure { slab_elements = 24 }
      local plain = toy.model()
      local expected = train(plain, make(plain), 1, 4, toy.accumulate_alone)
      assert.is_true(native.slabs(plain.blocks[1].up.weight) > 2)
      for stage = 0, 3 do
        local model = toy.model()
        z.shard(model, { stage = stage, chunk_size = 100 + 300 * stage })
        assert.same_bits(expected, train(model, make(model), 1, 4))
        assert.same_bits(toy.weights(plain), toy.weights(model))
      end
    end)

    it("resumes from a checkpoint in another layout, masters and all", function()
      native.configure { slab_elements = 24 }
      local folder, models = scratch.shared(name:gsub(" ", "-")), {}
      for i, stage in ipairs { 3, 0, 2 } do
        local model = toy.model()
        z.shard(model, { stage = stage, precision = "bf16", chunk_size = 100 * i })
        local job = { model = model, optimizer = make(model) }
        if i == 1 then
          train(model, job.optimizer, 1, 2)
          z.checkpoint.save(folder, job)
        else
          z.checkpoint.load(folder, job)
        end
        train(model, job.optimizer, 3, 4)
        models[i] = masters(model)
      end
      assert.same_bits(models[1], models[2])
      assert.same_bits(models[1], models[3])
    end)

    it("keeps one moment of a matrix, divided between the ranks", function()
      local layers = {}
      for i = 1, 6 do
        layers[i] = z.nn.Linear(192, 192, { bias = false })
      end
      local model = z.nn.Sequential(unpack(layers))
      z.shard(model, { precision = "fp32" })
      local optimizer = make(model)
      model(z.ones(1, 192)):sum():backward()
      optimizer:step()
      toy.held()
      local stats = z.memory.stats()
      assert.close(6 * 192 * 192 * 4 / z.dist.size(), (stats.gpu or stats).ram.optimizer, 0.1)
    end)
  end)
end

describe("z.optim.Muon", function()
  local function steps(options, folder)
    local model, group = fixtures.build(fixtures.llama, options)
    local outer, groups = require("zlua.optim.muon").outer_parameters(model), {}
    for _, parameter in model:named_parameters() do
      local decay = parameter:dim() == 2 and 0.1 or 0
      table.insert(
        groups,
        { params = { parameter }, weight_decay = decay, adamw = outer[parameter] }
      )
    end
    local job = { model = model, optimizer = z.optim.Muon(groups, { clip = 1 }) }
    local take, results = fixtures.trainer(model, group, 2, job.optimizer), {}
    for step = 1, 10 do
      results[step] = take()
      results[step].lr = nil
      if step == 5 then
        z.checkpoint.save(folder, job)
        z.checkpoint.load(folder, job)
      end
    end
    return results
  end
  local expected = files.read_json(fixtures.root .. "tuning/expected.json").muon

  it(
    "follows torch.optim.Muon beside AdamW",
    function() assert.close(expected, steps({}, scratch.shared("muon")), 1e-4) end
  )

  if z.dist.size() == 2 then
    it(
      "does so on whole matrices under tensor parallelism",
      function() assert.close(expected, steps({ tp = 2 }, scratch.shared("tiled")), 1e-4) end
    )
  end

  it("leaves a model's embeddings, head and vectors to AdamW", function()
    local results = {}
    for i, make in ipairs { z.optim.Muon, z.optim.AdamW } do
      z.seed(3)
      local model = z.nn.Module()
      model.words, model.inner, model.lm_head =
        z.nn.Embedding(5, 4), z.nn.Linear(4, 4), z.nn.Linear(4, 5)
      model.lm_head(model.inner(model.words(toy.integers { 1, 3 }))):sin():sum():backward()
      make(model, { lr = 0.1, weight_decay = 0.2 }):step()
      results[i] = toy.weights(model)
    end
    assert.is_not.close(results[1]["inner.weight"], results[2]["inner.weight"], 1e-2)
    results[1]["inner.weight"], results[2]["inner.weight"] = nil, nil
    assert.close(results[2], results[1])
  end)

  it("refuses a checkpoint in which a parameter had the other rule", function()
    local model, folder = z.nn.Linear(3, 3), scratch.shared("rules")
    z.shard(model)
    local optimizer = z.optim.Muon(model)
    model(z.ones(1, 3)):sum():backward()
    optimizer:step()
    z.checkpoint.save(folder, { model = model, optimizer = optimizer })
    optimizer = z.optim.Muon { { params = model:parameters(), adamw = true } }
    local function load() z.checkpoint.load(folder, { model = model, optimizer = optimizer }) end
    assert.fails(load, "it kept no exp_avg for weight")
  end)
end)
