-- ranks: 1 2
local device = require "spec.support.device"
local z = require "zlua"

device.describe("on GPUs,", function()
  device.repeat_spec("spec/dist/collectives_spec.lua")

  it("NCCL's own all-reduce adds over the ranks", function()
    local ranks = z.dist.size()
    local function count() return device.emulator and device.emulator.count "kernels" or 0 end
    local x = z.tensor { 1, 2, 3 } * (z.dist.rank() + 1)
    local before = count()
    local sum = z.dist.all_reduce(x, { ordered = false })
    assert.is_true(count() - before <= 1)
    assert.close(z.tensor { 1, 2, 3 } * (ranks * (ranks + 1) / 2), sum, 0)
    assert.close(
      { ranks, 2 * ranks, 3 * ranks },
      z.dist.all_reduce(x, { op = "max", ordered = false })
    )
  end)
end, z.dist.size())
