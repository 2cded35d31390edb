-- ranks: 2
local harness = require "spec.memory.harness"
local native = require "zlua.native"
local z = require "zlua"

after_each(harness.reset)

describe("frozen weights that do not fit", function()
  it("go to the spill disk once, as shards, and never as replicas", function()
    local layers = {}
    for i = 1, 12 do
      layers[i] = z.nn.Linear(512, 512, { bias = false }) -- a shard is one unit, and a replica two
      layers[i].weight:requires_grad(false)
    end
    local model = z.nn.Sequential(layers)
    z.shard(model, { stage = 3, strategy = "per_tensor", blocks = 4 })
    harness.room_for(13)
    local function steps(count)
      for _ = 1, count do
        z.iteration(
          "step",
          function() model(z.ones(1, 512):requires_grad(true)):sum():backward() end
        )
      end
      native.settle()
    end
    steps(3)
    local traffic = harness.counted(steps, 3)
    assert.is_true(traffic.bytes_read >= 3 * harness.unit)
    assert.equal(0, traffic.bytes_written)
  end)
end)
