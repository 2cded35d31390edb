-- ranks: 1 3
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local toy = require "spec.support.toy"
local z = require "zlua"

local nn = z.nn

local masters = toy.masters

local function held()
  toy.held()
  native.settle()
  local stats = z.memory.stats()
  return stats.gpu or stats.ram
end

for _, half in ipairs { { "bf16", "bfloat16" }, { "fp16", "float16" } } do
  local precision, dtype = unpack(half)
  local function shard(model, stage)
    z.shard(model, { precision = precision, stage = stage, chunk_size = 400 })
    return model
  end

  describe("a model in " .. precision, function()
    for _, where in ipairs { z.machine().device, "meta" } do
      it("has exact masters and rounded weights, made on " .. where, function()
        local plain, model = toy.model(), shard(z.init({ device = where }, toy.model))
        assert.same_bits(toy.weights(plain), masters(model))
        local weight = model.embedding.weight
        assert.same({ dtype, "float32" }, { weight:dtype(), weight:master():dtype() })
        assert.same_bits(plain.embedding.weight:to(dtype), weight)
      end)
    end

    it("computes in halves, and keeps gradients in float32", function()
      local plain, model, batch = toy.model(), shard(toy.model()), toy.batch(1)
      assert.equal(dtype, model:features(batch.ids):dtype())
      z.div(plain(batch), 16):backward()
      z.div(model(batch), 16):backward()
      assert.equal("float32", model.embedding.weight:grad():dtype())
      assert.close(toy.gradients(plain), toy.gradients(model), 2e-3)
    end)

    for stage = 0, 3 do
      it("adds up updates too small for its weights, at stage " .. stage, function()
        local model = shard(toy.vectors(5), stage)
        local optimizer = z.optim.SGD(model, { lr = 2 ^ -10 })
        for step = 1, 64 do
          z.accumulate({ 1 }, function() return model.p1:to("float32"):sum() / 16 end)
          optimizer:step()
          if step == 1 then assert.same({ 1, 2, 3, 4, 5 }, model.p1:totable()) end
        end
        local expected = z.tensor { 1, 2, 3, 4, 5 } - 2 ^ -8
        assert.same_bits(expected, model.p1:master())
        assert.same_bits(expected:to(dtype), model.p1)
      end)
    end

    it("trains on from what is written to a weight, and keeps the other masters", function()
      local model = nn.Module()
      model.a, model.b = nn.Parameter(z.full({ 4 }, 0.1)), nn.Parameter(z.full({ 4 }, 0.3))
      shard(model)
      model.a:detach()[2]:copy_(8)
      assert.same_bits(z.tensor { 0.1, 8, 0.1, 0.1 }, model.a:master())
      model.a:copy_(z.tensor { 1, 2, 3, 4 })
      z.div(model.a:sum(), 4):backward()
      z.optim.SGD(model, { lr = 1 }):step()
      assert.close({ 0.75, 1.75, 2.75, 3.75 }, model.a:master())
      assert.same_bits(z.full({ 4 }, 0.3), model.b:master())
      assert.fails(function() model.b:master():zero_() end, "read-only")
    end)

    for stage = 0, 3 do
      it("adds up writes too small for its weights, at stage " .. stage, function()
        local model = shard(toy.vectors(3, 5), stage)
        local weight = model.p2
        for _ = 1, 32 do
          z.no_grad(function() weight:sub_(2 ^ -13):view(5, 1):sub_(2 ^ -13) end)
          weight:detach():copy_(weight:master() - 2 ^ -12)
        end
        weight:detach():copy_(weight:master())
        local expected = z.tensor { 4, 5, 6, 7, 8 } - 2 ^ -6
        assert.same_bits(expected, weight:master())
        assert.same_bits(expected:to(dtype), weight)
        assert.same({ 1, 2, 3 }, model.p1:master():totable())
      end)
    end

    it("keeps half the bytes, and no master of a frozen weight", function()
      local function bytes(name, frozen)
        local before, model = held(), nn.Module()
        model.weight = nn.Parameter(z.full({ 3 * 2 ^ 14 }, 0.1)):requires_grad(not frozen)
        z.shard(model, { precision = name })
        local stored = held()
        model.weight:gather()
        local gathered = held().parameter - before.parameter
        model.weight:release()
        local value = model.weight:master()[1]:item()
        return { stored.parameter - before.parameter, gathered, stored.optimizer - before.optimizer },
          value
      end
      local full = bytes("fp32")
      assert.equal(4 * 3 * 2 ^ 14 / z.dist.size(), full[1])
      assert.same({ full[1] / 2, full[2] / 2, full[1] }, (bytes(precision)))
      local frozen, value = bytes(precision, true)
      assert.same({ full[1] / 2, full[2] / 2, 0 }, frozen)
      assert.equal(z.tensor(0.1):to(dtype):item(), value)
    end)

    it("exports its masters", function()
      local function export(name)
        local model = z.init(
          { device = "meta" },
          function() return z.models.load "spec/fixtures/gpt2" end
        )
        local folder = scratch.shared(precision .. name)
        z.shard(model, { precision = name, chunk_size = "10KiB" })
        z.models.export(model, folder)
        return scratch.read(folder .. "/model.safetensors")
      end
      assert.is_true(export("fp32") == export(precision))
    end)

    it("has the same bits at every stage and chunk size", function()
      local function train(stage, chunk_size)
        local model = toy.model(0.1)
        local sharding = { precision = precision, stage = stage, chunk_size = chunk_size }
        local function loss(_, batch) return model(batch) / 64 end
        return {
          toy.train(model, sharding, { loss = loss, steps = 2, micro_batches = 2 }),
          masters(model),
        }
      end
      local expected = train(3, 400)
      for stage = 0, 2 do
        assert.same_bits(expected, train(stage, 10 ^ (stage + 2)))
      end
    end)
  end)
end
