-- ranks: 1 2
local device = require "spec.support.device"
local toy = require "spec.support.toy"
local z = require "zlua"

device.describe("a chunk on a GPU", function()
  device.use()

  it("fits a private block of exactly its one parameter's size", function()
    local plain, model, private = toy.model(), toy.model(), {}
    for i, parameter in ipairs(model:parameters()) do
      private[i] = { size = 4 * parameter:numel(), dtype = "float32" }
    end
    local group = z.chunk.Group(z.chunk.Pool { blocks = 0, private = private })
    for _, parameter in ipairs(model:parameters()) do
      group:allocate({ parameter }, { fused = true })
    end
    z.chunk.Fetcher(group, "fifo"):attach(model)
    plain(toy.batch(1)):backward()
    model(toy.batch(1)):backward()
    assert.close(toy.gradients(plain), toy.gradients(model))
  end)

  it("starts each parameter at a multiple of 128 elements", function()
    local model = toy.vectors(3, 5, 1)
    local group = z.chunk.Group(z.chunk.Pool { block_size = 4 * 134, blocks = 1 })
    local function allocate(...) return group:allocate { ... } end
    assert.fails(function() allocate(model.p1, model.p2, model.p3) end, "1028 bytes do not fit")
    local chunk = allocate(model.p1, model.p2)
    assert.equal(133, chunk:info().used)
    assert.fails(function() chunk:append(model.p3) end, "room for 0 more")
  end)
end, z.dist.size())
