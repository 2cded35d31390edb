local device = require "spec.support.device"
local tuning = require "spec.train.tuning"

device.describe("on a GPU,", function()
  for _, case in ipairs {
    { "dpo", "--optimizer muon --batch 2 --seq 64" },
    { "grpo", "--batch 1 --group 4 --tokens 24 --lora 2 --quantize nf4 --kl 0.1" },
  } do
    it(case[1] .. ".lua follows the CPU", function()
      local line = ("%s --steps 2 --precision fp32 %s --device "):format(
        tuning.lines[case[1]],
        case[2]
      )
      local expected = tuning.run(tuning.place(), line .. "cpu")
      assert.close(
        expected,
        (tuning.run(tuning.place(), line .. "cuda", { env = device.env() })),
        1e-3
      )
      assert.is_true(expected[1].grad_norm + expected[2].grad_norm > 0)
    end)
  end
end)
