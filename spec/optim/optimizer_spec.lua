-- ranks: 1 3
local fixtures = require "spec.fixtures.optimizers"
local toy = require "spec.support.toy"
local z = require "zlua"

local AdamW, SGD = z.optim.AdamW, z.optim.SGD

local cases = {
  { "adamw", AdamW },
  { "adamw_tuned", AdamW, { lr = 0.1, betas = { 0.8, 0.9 }, eps = 1e-2, weight_decay = 0.3 } },
  { "adamw_clipped", AdamW, { lr = 0.1, eps = 1e-2, clip = 0.01 } },
  {
    "adamw_groups",
    function(model, options)
      local slow = { params = { model.p2 }, lr_scale = 0.25, weight_decay = 0 }
      return AdamW({ { params = { model.p1 } }, slow }, options)
    end,
    { lr = 0.1, weight_decay = 0.2 },
  },
  { "sgd", SGD, { lr = 0.1 } },
  { "sgd_momentum", SGD, { lr = 0.1, momentum = 0.9, weight_decay = 0.1 } },
  { "sgd_nesterov", SGD, { lr = 0.1, momentum = 0.9, nesterov = true } },
  { "sgd_clipped", SGD, { lr = 0.1, momentum = 0.5, weight_decay = 0.1, clip = 0.5 } },
}

describe("an optimizer", function()
  for _, case in ipairs(cases) do
    it("matches PyTorch, unsharded and in one chunk at every stage: " .. case[1], function()
      for _, sharding in ipairs { false, 0, 1, 2, 3 } do
        local model, norms = toy.vectors(5, 3), {}
        if sharding then z.shard(model, { stage = sharding, chunk_size = 32 }) end
        local optimizer = case[2](model, case[3])
        for step = 1, 5 do
          local loss = (model.p1 * step):sin():sum()
          if step ~= 2 then loss = loss + model.p2:cos():sum() * model.p1:mean() end
          loss:backward()
          norms[step] = optimizer:step()
        end
        assert.close(
          fixtures[case[1]],
          { norms = norms, p1 = model.p1:totable(), p2 = model.p2:totable() }
        )
      end
    end)
  end

  it("takes a rate for one step, and clears or discards gradients", function()
    local model = toy.vectors(1)
    z.shard(model)
    local optimizer = SGD(model, { lr = 1 })
    for _, options in ipairs { { lr = 0.25 }, { lr = 0 }, {} } do
      model.p1:backward()
      assert.same({ 1, false }, { optimizer:step(options) })
      assert.is_nil(model.p1:grad())
    end
    model.p1:backward()
    optimizer:zero_grad()
    assert.equal(0, optimizer:step())
    assert.equal(-0.25, model.p1:item())
  end)

  it("stops after a long run of skipped steps", function()
    local model = toy.vectors(2)
    z.shard(model)
    local optimizer = AdamW(model)
    local function step()
      z.sum(model.p1 * (0 / 0)):backward()
      return select(2, optimizer:step())
    end
    for _ = 1, 19 do
      assert.is_true(step())
    end
    assert.fails(step, "20 steps in a row were skipped: the gradient of p1")
    assert.same({ 1, 2 }, model.p1:totable())
  end)

  it("refuses bad options and parameters", function()
    local model = toy.vectors(2)
    assert.fails(function() AdamW(model, { lr = -1 }) end, "lr")
    assert.fails(function() AdamW(model, { betas = { 0.9, 1 } }) end, "second beta")
    assert.fails(function() AdamW(model, { weight_decy = 0 }) end, "weight_decay")
    assert.fails(function() SGD(model, { nesterov = true }) end, "momentum")
    assert.fails(function() SGD { model.p1, model.p1 } end, "listed twice")
    assert.fails(function() SGD { model.p1 * 2 } end, "cannot be trained")
    assert.fails(function() SGD {} end, "no parameters")
  end)
end)

describe("z.accumulate", function()
  it("refuses what is not a loss, itself, and a step inside it", function()
    local model = toy.vectors(2)
    z.shard(model)
    local function inside(fn)
      return function() z.accumulate({ 1 }, fn) end
    end
    assert.fails(inside(function() return model.p1 end), "a loss of one element")
    assert.fails(inside(inside(print)), "inside itself")
    assert.fails(inside(function() SGD(model):step() end), "z.accumulate")
    assert.equal(0, z.accumulate({}, error))
    assert.equal(9, z.accumulate({ 1, 2 }, function(scale) return model.p1:sum() * scale end))
    assert.same({ 3, 3 }, model.p1:grad():totable())
  end)
end)
