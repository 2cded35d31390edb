-- ranks: 1 2
local device = require "spec.support.device"
local z = require "zlua"

device.describe(
  z.dist.size() == 1 and "on a GPU," or "on two GPUs, #long",
  function() device.repeat_spec("spec/models/families_spec.lua") end,
  z.dist.size()
)
