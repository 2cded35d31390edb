-- Every case on halves, against float32 on the same rounded inputs.
local harness = require "spec.ops.harness"

-- A rounding is half of `spacing`, and a composed op makes several.
local SPACINGS_ALLOWED = 4
local spacing = { bfloat16 = 2 ^ -7, float16 = 2 ^ -10 }

local function largest(record)
  local most = 1
  for _, value in ipairs(record) do
    if math.abs(value) < math.huge then most = math.max(most, math.abs(value)) end
  end
  return most
end

local function run(case, ...)
  local dtypes = { ... }
  return harness.run(case, harness.sizes.small, function(x)
    for _, dtype in ipairs(x:dtype() == "float32" and dtypes or {}) do
      x = x:to(dtype)
    end
    return x
  end)
end

for _, dtype in ipairs { "bfloat16", "float16" } do
  describe("an op on " .. dtype, function()
    for _, case in ipairs(harness.cases) do
      local out_of_range = dtype == "float16" and case.code:find "2 ^ %-30"
      if case.inputs:find "[fcputs]%[" and not out_of_range then
        it(case.name, function()
          local expected, actual = run(case, dtype, "float32"), run(case, dtype)
          assert.equal(#expected, #actual)
          for i, record in ipairs(expected) do
            local scale = largest(record)
            for j = 1, math.max(#record, #actual[i]) do
              record[j], actual[i][j] = record[j] / scale, actual[i][j] / scale
            end
            if not record.input then
              actual[i].title = actual[i].title:gsub("^" .. dtype, "float32")
            end
            if not record.input then record.title = record.title:gsub("^" .. dtype, "float32") end
          end
          assert.close(expected, actual, SPACINGS_ALLOWED * spacing[dtype])
        end)
      end
    end
  end)
end
