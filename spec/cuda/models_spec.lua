-- ranks: 1 2
local device = require "spec.support.device"
local z = require "zlua"

device.describe(
  "on a GPU,",
  function() device.repeat_spec("spec/models/families_spec.lua") end,
  z.dist.size()
)
