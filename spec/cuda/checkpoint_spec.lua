local device = require "spec.support.device"

device.describe(
  "on a GPU,",
  function() device.repeat_spec("spec/checkpoint/background_spec.lua") end
)
