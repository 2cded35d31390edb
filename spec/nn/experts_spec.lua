-- ranks: 1 2 3
local native = require "zlua.native"
local z = require "zlua"
local nn = z.nn

local width, count = 5, 6

local function integers(values) return z.tensor(values, { dtype = "int64" }) end

-- It has a parameter that is broadcast, and draws random numbers.
local Expert = nn.Module:extend("Expert")

function Expert:init(dropout)
  self.norm, self.up, self.down = nn.RMSNorm(width), nn.Linear(width, 7), nn.Linear(7, width)
  self.gain, self.drop, self.rows = nn.Parameter(z.rand(width) + 0.5), nn.Dropout(dropout), {}
end

function Expert:forward(x)
  table.insert(self.rows, x:size(1))
  return self.down(self.drop(self.up(self.norm(x)):gelu())) * self.gain
end

local Routed = nn.Module:extend("Routed")

function Routed:init(dropout)
  local modules = {}
  for i = 1, count do
    modules[i] = Expert(dropout)
  end
  self.gate, self.experts, self.drop =
    nn.Linear(width, count), nn.Experts(modules), nn.Dropout(dropout)
end

function Routed:forward(x, choices)
  return self.drop(self.experts(x, choices, self.gate(x):softmax(-1):gather(-1, choices)))
end

-- Every expert on every row.
function Routed:dense(x, choices)
  local weights, sum = self.gate(x):softmax(-1), 0
  for i, expert in ipairs(self.experts) do
    sum = sum + expert(x) * weights:narrow(-1, i, 1) * choices:eq(i - 1):sum(-1, true)
  end
  return sum
end

local function routed(dropout)
  z.seed(3)
  return Routed(dropout or 0)
end

-- Micro-batch j of a step chooses among few experts, and none chooses the last.
local function batch(step, j)
  local choices, rows = {}, 1 + (j + step) % 4
  for i = 1, rows do
    choices[i] = { (j + step) % 5, (j + step + 1 + i % 2) % 5 }
  end
  return {
    x = (z.arange(rows * width) * (j + 0.3)):sin():reshape(rows, width),
    choices = integers(choices),
  }
end

local function train(model, options)
  local optimizer, figures = z.optim.AdamW(model, { lr = 0.05, weight_decay = 0.1, clip = 1 }), {}
  local function loss(own)
    local y = options.recompute and z.recompute(model, own.x, own.choices)
      or (options.dense and model.dense or model.forward)(model, own.x, own.choices)
    return (y - own.x):square():sum()
  end
  for step = 1, 3 do
    local batches = {}
    for j = 1, step == 2 and 1 or 5 do
      batches[j] = batch(step, j)
    end
    figures[step] = {
      z.accumulate(batches, loss, { group = options.group, wave = options.wave }),
      (optimizer:step()),
    }
  end
  for name, parameter in model:named_parameters() do
    figures[name] = parameter:totable()
  end
  return figures
end

local function alone() return z.dist.Group({ tp = z.dist.size() }).dp end

describe("nn.Experts", function()
  it("trains as the weighted sum over all the experts does, idle ones included", function()
    local expected = train(routed(), { group = alone(), dense = true })
    assert.close(expected, train(routed(), { group = alone() }), 1e-4)
    local model = routed()
    z.shard(model)
    assert.close(expected, train(model, {}), 1e-4)
    assert.same({}, model.experts[count].rows)
    assert.is_true(
      math.abs(expected["experts.6.gain"][1] - routed().experts[count].gain[1]:item()) > 1e-3
    )
  end)

  for _, case in ipairs {
    { stage = 0 },
    { stage = 1, wave = 2 },
    { stage = 2, recompute = true },
    { stage = 3, blocks = 2 },
    { stage = 3, wave = 3, strategy = "per_tensor" },
    { stage = 3, wave = 2, recompute = true },
  } do
    it("gives one rank's bits, with dropout, at " .. native.json_encode(case), function()
      local plain, model = routed(0.3), routed(0.3)
      z.shard(plain, { group = alone() })
      z.seed(9)
      local expected = train(plain, { group = alone() })
      z.shard(model, { stage = case.stage, blocks = case.blocks, strategy = case.strategy })
      z.seed(9)
      assert.same(expected, train(model, case))
      local empty = 0
      for _, expert in ipairs(model.experts) do
        empty = empty + z.tensor(expert.rows):eq(0):sum():item()
      end
      assert.equal(z.dist.size() > 1, empty > 0)
    end)
  end

  it("gathers no expert that no rank needs, though the last iteration did", function()
    local model = routed()
    local group = z.shard(model, { chunk_size = "1MiB" })
    local optimizer = z.optim.SGD(model)
    for _, chosen in ipairs { { 0, 1, 2, 3, 4, 5 }, { 0, 1, 2, 3, 4, 5 }, { 3 }, { 1, 4 } } do
      local before = group:stats()
      model(z.ones(#chosen, width), integers(chosen):unsqueeze(2)):sum():backward()
      local after = group:stats()
      assert.same(
        { 1 + #chosen, 1 + #chosen },
        { after.gathers - before.gathers, after.reduces - before.reduces }
      )
      assert.close(z.zeros(width), model.experts[3].gain:grad() * (#chosen < count and 1 or 0))
      optimizer:step()
    end
    assert.is_true(group:stats().prefetched > 0)
  end)

  it("gives an idle expert its zeros though the chosen one is frozen", function()
    local experts, weights = nn.Experts { nn.ReLU(), nn.Linear(2, 2) }, z.ones(1, 1)
    experts(z.ones(1, 2), integers { { 0 } }, weights:requires_grad(true)):sum():backward()
    assert.same({ 0, 0 }, experts[2].bias:grad():totable())
  end)

  it("takes any leading dims, no rows, and an expert that is chosen twice", function()
    local model, x = routed(), z.randn(2, 2, width)
    local choices = integers { { { 1, 1 }, { 0, 5 } }, { { 4, 0 }, { 2, 1 } } }
    assert.close(model:dense(x, choices), model(x, choices), 1e-5)
    assert.close(model:dense(x[1][2], choices[1][2]), model(x[1][2], choices[1][2]), 1e-5)
    assert.same({ 0, width }, model(z.zeros(0, width), z.zeros(0, 2, { dtype = "int64" })):shape())
  end)

  it("refuses what does not fit", function()
    local experts, x, weights = routed().experts, z.ones(2, width), z.ones(2, 1)
    assert.fails(function() nn.Experts {} end, "a list of modules")
    assert.fails(function() nn.Experts { nn.ReLU(), 3 } end, "expert 2")
    assert.fails(function() nn.Experts { nn.ReLU(), nil, nn.ReLU(), nil } end, "expert 2")
    assert.fails(function() nn.Experts { nn.ReLU(), shared = nn.ReLU() } end, "expert 2")
    local uneven, each = nn.Experts { nn.ReLU(), nn.Linear(width, 3) }, integers { { 0 }, { 1 } }
    assert.fails(function() uneven(x, each, weights) end, "must return [1, 5], not [1, 3]")
    assert.fails(function() experts(x:to("int64"), each, weights) end, "input must hold floats")
    assert.fails(
      function() experts(x, integers { { 0 }, { 6 } }, weights) end,
      "choice 6 is outside 0 to 5"
    )
    assert.fails(function() experts(x, z.zeros(2, 1), weights) end, "must be int64")
    assert.fails(
      function() experts(x, integers { 0, 1 }, weights) end,
      "a list of choices for each row"
    )
    assert.fails(function() experts(x, integers { { 0 }, { 1 } }, x) end, "the choices' shape")
    local flat = nn.Experts { nn.Flatten(1) }
    assert.fails(
      function() flat(x, integers { { 0 }, { 0 } }, weights) end,
      "must return [2, outputs], not [10]"
    )
  end)
end)

it("an op uses a sharded parameter alike on a rank that has no rows", function()
  local model = nn.Module()
  model.vector, model.matrix = nn.Parameter(z.rand(width) + 1), nn.Parameter(z.rand(width, width))
  z.shard(model, { strategy = "per_tensor", blocks = 2 })
  local vector, matrix, rows = model.vector, model.matrix, z.dist.rank()
  for _, op in ipairs {
    function(x) return x * vector + vector - vector / x end,
    function(x) return x:maximum(vector) ^ vector end,
    function(x) return z.where(x:gt(vector), vector, x) end,
    function(x) return x:matmul(matrix) + z.linear(x, matrix, vector) end,
    function(x) return x:unsqueeze(2):matmul(matrix) + x:unsqueeze(2):matmul(matrix:unsqueeze(1)) end,
    function(x) return matrix:matmul(x:unsqueeze(3)) + x:unsqueeze(3) * matrix end,
    function(x) return z.layer_norm(x, vector, vector) + z.rms_norm(x, vector + 1) end,
    function(x) return z.cat({ x, vector:expand(rows, width) }, 2) end,
    function(x) return matrix:narrow(1, 1, rows) * x end,
    function(x) return z.embedding(x:to("int64"), matrix) end,
  } do
    op(z.ones(rows, width):requires_grad(true)):sum():backward()
    assert.equal(z.dist.size(), z.dist.all_reduce(1))
  end
end)
