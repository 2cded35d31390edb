-- Every case with tensors cut into slabs, as very large ones are.
local harness = require "spec.ops.harness"
local native = require "zlua.native"

local function check_all(size, slab_elements, pattern, tolerance)
  native.configure { slab_elements = slab_elements }
  local count = 0
  for _, case in ipairs(harness.cases) do
    local expected = case.expected and case.expected[size]
    if expected and case.code:find(pattern) then
      harness.aspect(
        case.name,
        function()
          harness.match_fixture(assert, expected, harness.run(case, harness.sizes[size]), tolerance)
        end
      )
      count = count + 1
    end
  end
  assert.is_true(count > 0)
end

describe("in slabs", function()
  after_each(function()
    jit.flush() -- a compiled trace may hold a tensor
    native.configure { slab_elements = false }
  end)

  for _, elements in ipairs { 1, 4, 7 } do
    it(("of %d elements, small cases match PyTorch"):format(elements), function()
      check_all("small", elements, "")
      assert.is_true(native.slabs(native.ops.zeros(7, 3)) > 1)
    end)
  end

  it("cases without rows match PyTorch", function() check_all("no_rows", 4, "") end)

  for _, op in ipairs { "embedding", "linear%(", "_cross_entropy", "copy_" } do
    it("large cases match PyTorch: " .. op, function() check_all("large", 700, op, 1e-4) end)
  end
end)
