local harness = require "spec.ops.harness"
local native = require "zlua.native"

it("every kernel in the table is reached by a case, but for the optimizers' own", function()
  for _, case in ipairs(harness.cases) do
    harness.run(case, harness.sizes.small)
  end
  local unreached = {}
  for name, count in pairs(native.launches()) do
    if count == 0 then unreached[#unreached + 1] = name end
  end
  table.sort(unreached)
  assert.same({ "adamw", "ordered_sum", "sgd", "sum_squares" }, unreached)
end)
