-- Every case at its small and empty sizes.
local harness = require "spec.ops.harness"
local native = require "zlua.native"
local z = require "zlua"

local aspect, run, small = harness.aspect, harness.run, harness.sizes.small
local instruction_sets, absent_sets = harness.float_sets()
local usual_set = z.machine().instruction_set

local function transposed(x) return x:dim() < 2 and x or x:transpose(1, -1):clone():transpose(1, -1) end

-- Every other element of the last dim, at an offset, with NaN between float32 ones.
local function sliced(x)
  if x:dim() == 0 then return z.stack({ x, x })[2] end
  local shape = x:shape()
  shape[#shape] = 2 * shape[#shape] + 3
  local whole = z.full(shape, x:dtype() == "float32" and 0 / 0 or 1, { dtype = x:dtype() })
  return whole:narrow(-1, 2, x:size(-1), 2):copy_(x)
end

local function padded(x) return x:dim() == 0 and x or x:pad({ 1, 2 }, 1):narrow(-1, 2, x:size(-1)) end

local function expanded_along(dim)
  return function(x) return x:numel() <= 1 and x or x:narrow(dim, 1, 1):expand(x:shape()) end
end

local function check_layouts(case)
  local plain = run(case, small)
  for name, layout in pairs { transposed = transposed, sliced = sliced, padded = padded } do
    aspect(name, function() assert.close(plain, run(case, small, layout)) end)
  end
  if case.code:find "_%(" then return end -- an expanded tensor cannot be written
  for _, dim in ipairs { 1, -1 } do
    local expanded = expanded_along(dim)
    local copied = run(case, small, function(x) return expanded(x):clone() end)
    aspect("expanded", function() assert.close(copied, run(case, small, expanded)) end)
  end
end

local function check_slopes(case)
  -- A tie has no slope, and a detached value hides one.
  if case.inputs:find "t%[" or case.code:find "detach" then return end
  local result = run(case, small)
  if not result[#result].input then return end
  local function forward(...) return harness.forward(case, small, { ... }) end
  assert.gradients(forward, harness.inputs(case, small), { elements = 1000 })
end

-- Where PyTorch refuses an empty input, zlua may refuse it or have an answer.
local function check_empty(case, size)
  local ok, result = pcall(run, case, harness.sizes[size])
  local expected = case.expected and case.expected[size]
  if expected or case.random then
    assert(ok, result)
    if expected then harness.match_fixture(assert, expected, result) end
  elseif not ok then
    assert.matches(": [%w_%[%]]+: ", result)
    assert.not_matches(" zlua/", " " .. result) -- a built-in module, and not a checkout's folder
  end
end

describe("an op", function()
  after_each(function() native.configure { instruction_set = usual_set } end)

  for _, case in ipairs(harness.cases) do
    it(case.name, function()
      assert(case.expected or case.random, "no fixture; run spec/fixtures/make_ops.py")
      local first = case.random and run(case, small)
      for _, set in ipairs(instruction_sets) do
        native.configure { instruction_set = set }
        aspect(set, function()
          if first then return assert.close(first, run(case, small)) end
          harness.match_fixture(assert, case.expected.small, run(case, small))
        end)
        aspect(set .. " layouts", function() check_layouts(case) end)
        for _, size in ipairs(case.scales and { "no_rows", "no_columns" } or {}) do
          aspect(set .. " " .. size, function() check_empty(case, size) end)
        end
      end
      aspect("two passes", function() assert.close(run(case, small), run(case, small, nil, 2)) end)
      aspect("finite differences", function() check_slopes(case) end)
    end)
  end

  for _, set in ipairs(absent_sets) do
    it("runs on " .. set, function() pending("this processor has no " .. set) end)
  end
end)

describe("the list of cases", function()
  local function cases_calling(name)
    local found = {}
    for _, case in ipairs(harness.cases) do
      if case.code:find("[.:]" .. name .. "%f[^%w_]") then found[#found + 1] = case end
    end
    return found
  end

  it("has every op and every function on tensors", function()
    local missing = {}
    for _, names in ipairs { native.ops, require "zlua.tensor" } do
      for name in pairs(names) do
        if not cases_calling(name)[1] then missing[#missing + 1] = name end
      end
    end
    assert.same({}, missing)
  end)

  it("takes a gradient through every op that has one", function()
    local missing = {}
    for name, differentiable in pairs(native.differentiable) do
      local covered = not differentiable
      for _, case in ipairs(cases_calling(name)) do
        local result = not covered and case.inputs:find "[fp]%[" and run(case, small)
        covered = covered or result and result[#result].input
      end
      if not covered then missing[#missing + 1] = name end
    end
    assert.same({}, missing)
  end)
end)
