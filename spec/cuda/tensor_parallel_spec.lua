local device = require "spec.support.device"

local on_cpu = require "spec.dist.jobs"()(1, {})

local function figures(result) return { result.losses, result.norms } end

for ranks, cases in pairs {
  [2] = { ["tp 2"] = { tp = 2 } },
  [4] = { ["tp 4"] = { tp = 4 }, ["tp 2 x dp 2"] = { tp = 2, recompute = true } },
} do
  device.describe(("training on %d GPUs, with dropout,"):format(ranks), function()
    local plan = require "spec.dist.jobs"(device.env())
    for name, options in pairs(cases) do
      options.device = "cuda"
      local run = plan(ranks, options)
      it(("at %s matches one CPU rank over ten steps"):format(name), function()
        assert.same({ 48 / options.tp, 16 }, run().tile)
        assert.close(figures(on_cpu()), figures(run()), 1e-4)
        assert.close(on_cpu().weights, run().weights, 1e-4)
      end)
    end
    if ranks == 4 then
      local folder = require("spec.support.scratch").folder()
      local function on_gpus(options)
        options.device, options.batch, options.steps = "cuda", 10, options.steps or 4
        options.precision = "bf16"
        return plan(4, options)
      end
      local one, two = on_gpus { blocks = 2 }, on_gpus { replicas = 2, steps = 2, save = folder }
      local resumed = on_gpus { replicas = 4, load = folder }
      local unordered = on_gpus { replicas = 2, ordered = false }
      it("has the same bits with replicas, and through a checkpoint", function()
        assert.equal(0, two().sent_by_save)
        assert.same_bits(one().weights, resumed().weights)
      end)
      it(
        "sums halves by NCCL, within each replica and then between them",
        function() assert.close(figures(one()), figures(unordered()), 3e-2) end
      )
      it("waits for no check once a step repeats the last", function()
        assert.is_true(one().checked.checks > 20)
        assert.equal(0, one().checked.awaited)
      end)
    end
    if ranks == 2 then
      local run = plan(ranks, { device = "cuda", tp = 2, precision = "bf16", steps = 2 })
      it("in bf16 stays within 3e-2 of fp32", function()
        assert.close({ unpack(on_cpu().losses, 1, 2) }, run().losses, 3e-2)
        assert.close({ unpack(on_cpu().norms, 1, 2) }, run().norms, 3e-2)
      end)
    end
  end, ranks)
end
