local device = require "spec.support.device"

device.describe("on a GPU,", function()
  device.repeat_spec("spec/ops/encoded_spec.lua")
  device.repeat_spec("spec/models/quantized_spec.lua")
end)
