-- A short soak test. scripts/soak runs a long one.
local soak = require "spec.soak.soak"

describe("random jobs", function()
  it("keep the four promises", function()
    local counts = {}
    for seed = 1, 3 do
      soak.task(seed, 5, counts)
    end
    for _, hard in ipairs {
      "stage 3 on several ranks",
      "least budget",
      "spilling",
      "evaluation",
      "jsonl",
      "kill",
      "resume",
      "fault",
    } do
      assert(counts[hard], "no job reached: " .. hard)
    end
  end)
end)
