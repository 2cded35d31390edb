local device = require "spec.support.device"
local native = require "zlua.native"
local z = require "zlua"

device.describe("the gpu tier", function()
  device.use()
  local UNIT = 2 ^ 19 -- bytes

  it("keeps Gemini's residents through ten uses, over ram", function()
    local parameters = {}
    for i = 0, 2 do
      parameters[i] = z.nn.Parameter(z.full({ UNIT / 4 }, i))
      native.evict(parameters[i])
    end
    collectgarbage()
    native.settle()
    native.forget_traces()
    local budget = z.memory.stats().gpu.reserve + math.floor(2.8 * UNIT)
    z.memory.configure { gpu = budget, policy = "auto" }

    local residents = {}
    local function iteration()
      for _, number in ipairs { 0, 1, 2, 0, 1 } do
        z.memory.use({ parameters[number] }, native.settle)
        local here = ""
        for i = 0, 2 do
          if parameters[i]:tier() ~= "ram" then here = here .. i end
          assert.not_equal("disk", parameters[i]:tier())
        end
        residents[#residents + 1] = here
      end
    end
    z.iteration("visit", iteration)
    z.iteration("visit", iteration)
    assert.same({ "0", "01", "12", "02", "12", "01", "01", "02", "02", "12" }, residents)
    for i = 0, 2 do
      assert.equal(i * UNIT / 4, parameters[i]:sum():item())
    end
  end)

  it("refuses a budget that the device or an op cannot meet", function()
    assert.fails(function() z.memory.configure { gpu = "4096GiB" } end, "that the GPU has free")
    z.memory.configure { gpu = z.memory.stats().gpu.reserve + UNIT }
    assert.fails(function() z.ones(UNIT) end, "GPU")
    assert.equal(3, z.ones(3):sum():item())
  end)
end)
