-- ranks: 1 2
-- Masters, moments and summed gradients that lie in several buffers, as a GPU's do.
local native = require "zlua.native"
local z = require "zlua"

local Model = z.nn.Module:extend("Model")
function Model:init()
  self.layers = {}
  for i = 1, 40 do
    self.layers[i] = z.nn.Linear(7, 7)
  end
end
function Model:forward(x)
  for _, layer in ipairs(self.layers) do
    x = x + layer(x):tanh()
  end
  return x
end

-- No parameter has more than one slab, so only the pages differ between the grains.
local function train(grain, sharding, optimizer_name)
  jit.flush()
  native.configure { slab_elements = grain }
  z.seed(5)
  local model = Model()
  z.shard(model, sharding)
  local matrices, vectors = {}, {}
  for _, parameter in ipairs(model:parameters()) do
    table.insert(parameter:dim() == 2 and matrices or vectors, parameter)
  end
  local groups =
    { { params = matrices, weight_decay = 0.1 }, { params = vectors, weight_decay = 0 } }
  local options = { lr = 0.01, clip = 1, momentum = optimizer_name == "SGD" and 0.9 or nil }
  local optimizer, result, before = z.optim[optimizer_name](groups, options), {}, nil
  for step = 1, 3 do
    before = native.launches()
    z.accumulate(
      { 1, 2, 3 },
      function(j) return model(z.full({ 2, 7 }, j / step)):square():mean() end
    )
    result[#result + 1] = model.layers[20].weight:grad():totable()
    result[#result + 1] = optimizer:step()
    z.no_grad(function() model.layers[3].weight[2] = step / 8 end)
  end
  for _, parameter in ipairs(model:parameters()) do
    result[#result + 1] = parameter:master():totable()
  end
  local after, kernel = native.launches(), optimizer_name:lower()
  return result, after[kernel] - before[kernel], after.sum_squares - before.sum_squares
end

describe("a chunk in pages", function()
  for stage = 0, 3 do
    local precision, name = stage < 2 and "fp32" or "bf16", stage % 2 == 0 and "SGD" or "AdamW"
    it(
      ("has a whole one's bits at stage %d, in %s with %s"):format(stage, precision, name),
      function()
        local sharding = { stage = stage, precision = precision, chunk_size = "1MiB" }
        local whole, updates, sums = train(false, sharding, name)
        local paged, paged_updates = train(100, sharding, name)
        assert.same_bits(whole, paged)
        -- The 80 parameters take a launch for each rule, and one for each 32 of their norms.
        assert.is_true(updates <= 2 and sums <= 3 and paged_updates >= 11)
      end
    )
  end
end)
