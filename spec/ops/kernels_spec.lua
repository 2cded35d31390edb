local harness = require "spec.ops.harness"
local native = require "zlua.native"

-- The optimizers' kernels, the encodings' and the waves' are no op's, and have specs of their own.
it("every kernel in the table that an op launches is reached by a case", function()
  for _, case in ipairs(harness.cases) do
    harness.run(case, harness.sizes.small)
  end
  local unreached = {}
  for name, count in pairs(native.launches()) do
    if count == 0 then unreached[#unreached + 1] = name end
  end
  table.sort(unreached)
  assert.same(
    { "adamw", "decode", "encode", "ordered_sum", "pack", "sgd", "sum_squares" },
    unreached
  )
end)
