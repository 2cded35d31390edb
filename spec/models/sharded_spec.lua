-- ranks: 1 3 4
local files = require "zlua.io.files"
local fixtures = require "spec.models.fixtures"
local lfs = require "lfs"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local z = require "zlua"

local fixture = "spec/fixtures/gpt2"
local expected = files.read_json(fixture .. "/expected.json")

local function ids() return z.tensor(expected.ids, { dtype = "int64" }) end

local function sharded(folder)
  local model = z.init({ device = "meta" }, function() return z.models.load(folder) end)
  z.shard(model, { stage = 3, chunk_size = "10KiB" })
  return model:eval()
end

local contents, names_in = fixtures.contents, fixtures.names_in

describe("a sharded model", function()
  after_each(function()
    fixtures.release()
    native.configure { slab_elements = false }
  end)

  for _, elements in ipairs { 100, 10000 } do
    it(("loads and exports transformers' own tensors, in slabs of %d"):format(elements), function()
      native.configure { slab_elements = elements }
      local model, folder = sharded(fixture), scratch.shared("slabs" .. elements) .. "/new/model"
      assert.close(expected.logits, model(ids()))
      z.models.export(model, folder)
      assert.same({ "config.json", "model.safetensors" }, names_in(folder))
      assert.same(contents(fixture), contents(folder))
    end)
  end

  it("keeps its head tied through training, export and load", function()
    local model, folder = sharded(fixture), scratch.shared("tied")
    local optimizer = z.optim.AdamW(model, { lr = 0.1, weight_decay = 0 })
    local unseen = 60 -- never an input, so only the head can change its row
    local before = model.wte.weight:totable()[unseen + 1]
    model:loss(ids(), ids()):backward()
    optimizer:step()
    z.models.export(model, folder)
    local loaded = z.models.load(folder):eval()
    assert.is_nil(contents(folder)["lm_head.weight"])
    assert.are_not.same(before, loaded.wte.weight:totable()[unseen + 1])
    assert.same_bits(model(ids()), loaded(ids()))
    loaded.wte.weight:copy_(0)
    assert.same(z.zeros(2, 3, 67):totable(), loaded(ids()):totable())
  end)

  it("carries tokenizer files over, even into the folder that it came from", function()
    local source = scratch.shared("source")
    z.models.export(sharded(fixture), source)
    if z.dist.rank() == 0 then scratch.write(source .. "/merges.txt", "a b\n") end
    z.dist.barrier()
    for _, folder in ipairs { scratch.shared("copy"), source } do
      z.models.export(sharded(source), folder)
      assert.equal("a b\n", scratch.read(folder .. "/merges.txt"))
      assert.same(contents(fixture), contents(folder))
    end
  end)

  it("fails on every rank if rank 0 cannot write, and keeps the earlier export", function()
    local model, folder = sharded(fixture), scratch.shared("blocked")
    z.models.export(model, folder)
    model.ln_f.bias:copy_(1)
    for _, name in ipairs { "/.model.safetensors.partial", "/.config.json.partial" } do
      if z.dist.rank() == 0 then lfs.mkdir(folder .. name) end
      assert.fails(function() z.models.export(model, folder) end, name .. ": Is a directory")
      z.dist.barrier()
      assert.same({ "config.json", "model.safetensors" }, names_in(folder))
      assert.same(contents(fixture), contents(folder))
      z.dist.barrier()
    end
    assert.fails(function() z.models.export(model, folder .. "/config.json/a") end, "is a file")
  end)

  for _, count in ipairs { 10, 2 } do
    it(("counts each of %d evaluation samples once"):format(count), function()
      local tokens = scratch.read(fixture .. "/tokens.bin"):sub(1, 2 * (16 * count + 5))
      local path = scratch.folder { ["a.bin"] = tokens } .. "/a.bin"
      local model, mean = sharded(fixture):train(), 0
      for i = 1, count do
        mean = mean + expected.sample_losses[i] / count
      end
      for _, batch in ipairs { 1, 4, 16 } do
        local data = z.data.Loader(path, { seq = 16, batch = batch, epochs = 1 })
        assert.close(mean, z.trainer.evaluate(model, data), 1e-6)
      end
      assert.is_true(model.h[1].attn.training)
    end)
  end
end)
