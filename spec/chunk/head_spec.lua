-- ranks: 1 2
-- The fused head on ranks whose micro-batches differ in length and in how many labels they have.
local native = require "zlua.native"
local z = require "zlua"

local CLASSES, WIDTH = 43, 6

local Model = z.nn.Module:extend("Model")
function Model:init()
  self.embedding, self.mix = z.nn.Embedding(CLASSES, WIDTH), z.nn.Linear(WIDTH, WIDTH)
end
function Model:forward(ids) return self.mix(self.embedding(ids)) end

-- Rows, and how many of the last have a label. Each pair is one round on two ranks.
local lengths = { { 40, 40 }, { 3, 3 }, { 0, 0 }, { 25, 9 }, { 17, 0 }, { 1, 1 } }

local function batch_of(length)
  local ids = z.arange(length[1]):clamp(0, CLASSES - 1)
  local labels = (CLASSES - 1 - ids):masked_fill(ids:lt(length[1] - length[2]), -100)
  return ids, labels
end

local function train(sharding, group, loss_of)
  z.seed(3)
  local model = Model()
  sharding.group = group
  z.shard(model, sharding)
  local loss = z.accumulate(lengths, function(length)
    local ids, labels = batch_of(length)
    return loss_of(model(ids), model.embedding.weight, labels)
  end, { group = group })
  return { loss, model.embedding.weight:grad():totable(), model.mix.weight:grad():totable() }
end

local function fused(x, weight, labels)
  return z.linear_cross_entropy(x, weight, labels, { reduction = "sum" })
end

local function plain(x, weight, labels)
  return z.cross_entropy(z.linear(x, weight), labels, { reduction = "sum" })
end

describe("the fused head", function()
  setup(function() native.configure { slab_elements = 60 } end) -- 5 slabs, in tiles of 6 rows
  local alone = z.dist.Group({ tp = z.dist.size() }).dp

  for stage = 0, 3 do
    it(("has one rank's bits at stage %d, whatever rows each rank has"):format(stage), function()
      local sharding = { stage = stage, chunk_size = 240, blocks = 2 }
      local result = train(sharding, native.process_group(), fused)
      assert.same_bits(train({}, alone, fused), result)
      assert.close(train({}, alone, plain), result, 1e-4)
    end)
  end

  it("does so with an adapter too, whose slabs end elsewhere, and keeps to tiles", function()
    local function run(group, loss_of)
      z.seed(3)
      local model = Model()
      model.up = z.nn.Parameter(z.randn(CLASSES, 4))
      z.shard(model, { chunk_size = 240, blocks = 3, group = group })
      local loss = z.accumulate(lengths, function(length)
        local ids, labels = batch_of(length)
        local x = model(ids)
        return loss_of(x, model.embedding.weight, labels, x:narrow(2, 1, 4), model.up):sum()
      end, { group = group })
      return { loss, model.up:grad():totable(), model.mix.weight:grad():totable() }
    end
    local function unfused(x, weight, labels, hidden, up)
      local logits = z.linear(x, weight) + z.linear(hidden, up)
      return z.cross_entropy(logits, labels, { reduction = "sum" })
    end
    local result = run(native.process_group(), native.ops.adapted_cross_entropy)
    local before = native.launches().loss_scan
    assert.same_bits(run(alone, native.ops.adapted_cross_entropy), result)
    assert.is_true(native.launches().loss_scan - before > 50)
    assert.close(run(alone, unfused), result, 1e-4)
  end)

  it("makes no logits for rows without a label", function()
    local function tiles(rows, labelled)
      local before = native.launches().loss_scan
      fused(z.ones(rows, WIDTH), z.ones(CLASSES, WIDTH), select(2, batch_of { rows, labelled }))
      return native.launches().loss_scan - before
    end
    assert.same({ 5, 5, 0 }, { tiles(6, 6), tiles(42, 6), tiles(42, 0) })
    assert.is_true(tiles(42, 42) > 30)
  end)
end)
