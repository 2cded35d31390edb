local native = require "zlua.native"
local z = require "zlua"
local nn = z.nn

local function shapes(module)
  local found = {}
  for name, parameter in module:named_parameters() do
    found[name] = parameter:shape()
  end
  return found
end

describe("nn", function()
  before_each(function() z.seed(1) end)

  it("Linear computes x W' + b, with or without the bias", function()
    local layer = nn.Linear(4, 2)
    layer.weight:copy_(z.tensor { { 1, 2, 3, 4 }, { 5, 6, 7, 8 } })
    layer.bias:copy_(z.tensor { 10, 20 })
    assert.same({ 27, 61 }, layer(z.tensor { 1, 1, 2, 2 }):totable())
    assert.same({ weight = { 2, 4 } }, shapes(nn.Linear(4, 2, { bias = false })))
  end)

  it("Linear and Conv2d start uniform within 1 / sqrt(fan-in)", function()
    for _, layer in ipairs { nn.Linear(100, 400), nn.Conv2d(4, 400, 5) } do
      assert.close({ -0.1, 0.1 }, { layer.weight:min(), layer.weight:max() }, 1e-4)
      assert.close({ 0, 0.1 / math.sqrt(3) }, { layer.weight:mean(), layer.weight:std() }, 2e-3)
      assert.close(0.1, layer.bias:norm(math.huge), 3e-3)
    end
  end)

  it("Embedding starts normal, and looks rows up from 0", function()
    local layer = nn.Embedding(400, 100)
    assert.close({ 0, 1 }, { layer.weight:mean(), layer.weight:std() }, 0.025)
    assert.same_bits({ layer.weight[3] }, layer(z.tensor({ 2 }, { dtype = "int64" })))
  end)

  it("RMSNorm scales the last dim without centering it", function()
    assert.close({ { 0.25, 0.75 } }, nn.RMSNorm(2, { eps = 11 })(z.tensor { { 1, 3 } }))
    assert.same({ weight = { 2 } }, shapes(nn.RMSNorm(2)))
  end)

  it("LayerNorm normalizes the last dim", function()
    assert.close({ { -0.5, 0.5 } }, nn.LayerNorm(2, { eps = 3 })(z.tensor { { 1, 3 } }))
    assert.same({ weight = { 2 }, bias = { 2 } }, shapes(nn.LayerNorm(2)))
    assert.same({ weight = { 2 } }, shapes(nn.LayerNorm(2, { bias = false })))
  end)

  it("Dropout acts only in training", function()
    local layer, x = nn.Dropout(0.25), z.ones(10000)
    assert.close(0.25, layer(x):eq(0):mean(), 0.02)
    assert.same_bits(x, layer:eval()(x))
  end)

  it("Conv1d and Conv2d pass their options on", function()
    local line = nn.Conv1d(1, 1, 2, { stride = 2, padding = 1, bias = false })
    line.weight:copy_(z.tensor { 10, 1 })
    assert.same({ { { 1, 23 } } }, line(z.tensor { { { 1, 2, 3 } } }):totable())
    local plane = nn.Conv2d(3, 4, { 1, 2 }, { dilation = 2 })
    assert.same({ weight = { 4, 3, 1, 2 }, bias = { 4 } }, shapes(plane))
    assert.same({ 2, 4, 5, 3 }, plane(z.ones(2, 3, 5, 5)):shape())
  end)

  it("BatchNorm uses the batch in training, and its running statistics after", function()
    local layer = nn.BatchNorm(2, { eps = 0, momentum = 0.5 })
    local x = z.tensor { { { 1, 3 }, { 0, 0 } }, { { 1, 3 }, { 8, 8 } } }
    layer.weight:copy_(z.tensor { 1, 2 })
    layer.bias:copy_(z.tensor { 0, 10 })
    assert.close({ { { -1, 1 }, { 8, 8 } }, { { -1, 1 }, { 12, 12 } } }, layer(x))
    local running = { { 1, 2 }, { 0.5 + 2 / 3, 0.5 + 32 / 3 } }
    assert.close(running, { layer.running_mean, layer.running_var })
    assert.close({ { 1 / math.sqrt(7 / 6), 10 } }, layer:eval()(z.tensor { { 2, 2 } }))
    assert.close(running, { layer.running_mean, layer.running_var })
  end)

  it("BatchNorm's gradient passes through the batch's statistics", function()
    local x, incoming = z.randn(5, 3):requires_grad(true), z.randn(5, 3)
    local by_rows = x:detach():t():requires_grad(true)
    nn.BatchNorm(3)(x):backward(incoming)
    z.layer_norm(by_rows):backward(incoming:t())
    assert.close(by_rows:grad():t(), x:grad())
  end)

  it("the activations are their functions", function()
    local x = z.randn(1, 1, 2, 2)
    assert.same_bits(
      { x:relu(), x:leaky_relu(0.5), x:gelu { approximate = "tanh" }, x:silu(), x:tanh() },
      {
        nn.ReLU()(x),
        nn.LeakyReLU(0.5)(x),
        nn.GELU { approximate = "tanh" }(x),
        nn.SiLU()(x),
        nn.Tanh()(x),
      }
    )
    assert.same_bits(x:sigmoid(), nn.Sigmoid()(x))
    assert.close({ { x:max() } }, nn.Flatten()(nn.MaxPool2d(2)(x)))
    assert.close({ x:mean() }, nn.Flatten(1)(nn.AvgPool2d(2)(x)))
  end)

  it("Sequential runs modules and functions in order, and names the one that fails", function()
    local model = nn.Sequential(nn.Linear(2, 3), z.relu, nn.Linear(3, 1, { bias = false }))
    local x = z.randn(4, 2)
    assert.same_bits(model[3](model[1](x):relu()), model(x))
    assert.same(
      { ["1.weight"] = { 3, 2 }, ["1.bias"] = { 3 }, ["3.weight"] = { 1, 3 } },
      shapes(model)
    )
    assert.fails(function() nn.Sequential { z.relu, nn.Linear(5, 1) }(x) end, "(in 2)")
  end)

  local function small_network()
    return nn.Sequential {
      nn.Conv2d(1, 4, 3, { padding = 1 }),
      nn.BatchNorm(4),
      nn.ReLU(),
      nn.MaxPool2d(2),
      nn.Flatten(),
      nn.LayerNorm(16),
      nn.Linear(16, 3),
    }
  end

  it("a convolutional network learns with updates written by hand", function()
    local model, images, labels = small_network(), z.randn(12, 1, 4, 4), z.randint(0, 3, { 12 })
    for _ = 1, 150 do
      z.cross_entropy(model(images), labels):backward()
      for _, parameter in ipairs(model:parameters()) do
        parameter:sub_(parameter:grad() * 0.2):grad():zero_()
      end
    end
    assert.same_bits(labels, model:eval()(images):argmax(2))
  end)

  it("a convolutional network has the same gradients when it is sharded", function()
    local gradients = {}
    for i, device in ipairs { "cpu", "meta" } do
      z.seed(1)
      local model = z.init({ device = device }, small_network)
      if device == "meta" then z.shard(model, { stage = 3 }) end
      model(z.randn(5, 1, 4, 4)):square():mean():backward()
      gradients[i] = { model[1].weight:grad(), model[2].weight:grad(), model[2].running_var }
    end
    assert.same_bits(gradients[1], gradients[2])
  end)

  it("layers made without storage get the values that they would have had", function()
    local function build() return nn.Sequential(small_network(), nn.Embedding(3, 2)) end
    local eager = build():parameters()
    z.seed(1)
    for i, parameter in ipairs(z.init({ device = "meta" }, build):parameters()) do
      assert.equal("meta", parameter:device())
      native.materialize(parameter)
      assert.same_bits(eager[i], parameter)
    end
  end)

  it("a method that is called without its layer says so", function()
    local x = z.ones(2, 2)
    assert.fails(function() nn.BatchNorm(2).forward(x) end, "nn.BatchNorm: self must be a layer")
    assert.fails(function() nn.ReLU:forward(x) end, "nn.ReLU: self must be a layer")
    assert.fails(function() nn.Linear.init(2, 2) end, "nn.Linear: self must be a layer")
    assert.fails(function() nn.ReLU().hook {} end, "hook: self must be a module")
  end)

  it("layers refuse bad arguments", function()
    assert.fails(function() nn.Linear(4) end, "nn.Linear: the number of outputs must be")
    assert.fails(function() nn.Linear(4, 2, { biass = true }) end, "did you mean 'bias'?")
    assert.fails(function() nn.Embedding(0, 2) end, "nn.Embedding: the count must be")
    assert.fails(function() nn.LayerNorm(2, { eps = -1 }) end, "nn.LayerNorm: eps must be")
    assert.fails(function() nn.Dropout(2) end, "nn.Dropout: p must be a number from 0 to 1, not 2")
    assert.fails(function() nn.Conv2d(1, 1, { 3 }) end, "nn.Conv2d: the size must be")
    assert.fails(
      function() nn.BatchNorm(2)(z.ones(4, 3)) end,
      "must be [batch, 2, ...], not [4, 3]"
    )
    assert.fails(function() nn.BatchNorm(2)(z.ones(1, 2)) end, "several values for each channel")
    assert.fails(function() nn.Sequential(z.relu, nil, z.relu) end, "step 2 must be a function")
  end)
end)
