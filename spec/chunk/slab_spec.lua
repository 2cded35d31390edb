-- ranks: 1 3
local native = require "zlua.native"
local toy = require "spec.support.toy"
local z = require "zlua"

describe("a slabbed parameter", function()
  setup(function() native.configure { slab_elements = 21 } end)
  local sharding = { strategy = "per_tensor", blocks = 2 }

  it("is spread over chunks, and never has to be gathered whole", function()
    local model = toy.model()
    local group = z.shard(model, sharding)
    assert.equal(5, select("#", group:chunk(model.embedding.weight)))
    assert.same_bits(toy.model()(toy.batch(1)), model(toy.batch(1)))
  end)

  for stage = 0, 3 do
    it("trains to the same bits at stage " .. stage, function()
      local model = z.init({ device = "meta" }, function() return toy.model(0.2) end)
      model.recompute = 1
      local actual = toy.train(model, { stage = stage, chunk_size = 100, blocks = 2 })
      assert.same_bits(toy.train(toy.model(0.2)), actual)
    end)
  end

  it("gives other ops a joined copy, and takes hooks", function()
    local function run(options)
      local model = toy.model()
      model.embedding.weight:hook(function(gradient) return gradient * 2 end)
      return toy.train(model, options, {
        loss = function(_, batch)
          local weight = model.embedding.weight
          return model(batch) + weight:tanh():mean() + weight:narrow(1, 3, 5):transpose(1, 2):sum()
        end,
      })
    end
    assert.same_bits(run(), run(sharding))
  end)

  it("is written by copy_, across the edges of its slabs", function()
    local function write(model)
      local weight = model.embedding.weight
      z.no_grad(function()
        weight:copy_(z.arange(91):to("float32"):reshape(13, 7))
        weight:narrow(1, 3, 5):narrow(2, 2, 2):copy_(z.zeros(5, 2))
      end)
      return weight
    end
    local model = toy.model()
    z.shard(model, sharding)
    assert.same_bits(write(toy.model()), write(model))
  end)

  it("is refused while some of its slabs are in no chunk", function()
    local weight = z.nn.Parameter(z.ones(6, 7))
    local group = z.chunk.Group(z.chunk.Pool { block_size = 84, blocks = 2 })
    group:allocate { { weight, 2 } }
    assert.fails(function() weight:sum() end, "only 1 of the 2 slabs")
    assert.fails(function() group:allocate { { weight, 3 } } end, "no slab 3")
    group:allocate { { weight, 1 } }
    assert.equal(42, weight:sum():item())
  end)
end)
