local device = require "spec.support.device"

device.describe("on a GPU,", function()
  device.repeat_spec("spec/precision/ops_spec.lua")
  device.repeat_spec("spec/precision/masters_spec.lua")
end)
