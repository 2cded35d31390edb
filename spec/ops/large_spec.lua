-- Every case at a size that fills kernel tiles, leaves tails and keeps several threads busy.
local harness = require "spec.ops.harness"
local native = require "zlua.native"
local z = require "zlua"

local aspect, run, sizes = harness.aspect, harness.run, harness.sizes
local machine = z.machine()
local instruction_sets = harness.float_sets()
local LONG_SUM_TOLERANCE = 1e-4

-- Much quicker than the assertion, which only has to explain a difference.
local function assert_same_bits(a, b)
  assert.equal(#a, #b)
  for i, record in ipairs(a) do
    local other, same = b[i], true
    for j = 1, #record do
      if record[j] ~= other[j] or 1 / record[j] ~= 1 / other[j] then same = false end
    end
    if not same then assert.same_bits(record, other) end
  end
end

describe("a large op", function()
  after_each(
    function()
      native.configure { instruction_set = machine.instruction_set, threads = machine.threads }
    end
  )

  for _, case in ipairs(harness.cases) do
    if case.scales then
      it(case.name, function()
        for _, set in ipairs(instruction_sets) do
          native.configure { instruction_set = set, threads = 1 }
          local result = run(case, sizes.large)
          aspect(set, function()
            if case.random then return end
            harness.match_fixture(assert, case.expected.large, result, LONG_SUM_TOLERANCE)
          end)
          if machine.gpu then return end
          native.configure { threads = 3 }
          aspect(
            set .. " on 3 threads",
            function() assert_same_bits(result, run(case, sizes.large)) end
          )
        end
      end)
    end
  end
end)
