-- A short soak test. scripts/soak runs a long one.
local harness = require "spec.memory.harness"
local soak = require "spec.soak.soak"

describe("random jobs #long", function()
  local counts = {}

  local function assert_reached(...)
    for _, hard in ipairs { ... } do
      assert(counts[hard], "no job reached: " .. hard)
    end
  end

  setup(function()
    for seed = 1, 3 do
      soak.task(seed, 5, counts)
    end
  end)

  it("keep their bits through kills and faults", function()
    assert_reached("stage 3 on several ranks", "evaluation", "jsonl", "kill", "resume", "fault")
    assert_reached("experts", "a quantized base")
  end)

  it("keep to the least budget", function()
    if harness.sanitized then return pending(harness.why_no_sizes) end
    assert_reached("least budget", "spilling")
  end)
end)
