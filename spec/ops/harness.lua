-- Reads cases.txt, and runs a case forward and backward. A result is a list of records, for the
-- outputs and then the inputs' gradients: { title = dtype and shape, elements... }.
local native = require "zlua.native"
local z = require "zlua"

local harness = {}

harness.sizes = {
  small = { N = 2, M = 3 },
  no_rows = { N = 0, M = 3 },
  no_columns = { N = 2, M = 0 },
  large = { N = 331, M = 317 }, -- enough for several threads, and a tail after every tile
}

harness.cases = {}
local fixtures = require "spec.fixtures.ops"
for line in io.lines "spec/ops/cases.txt" do
  local inputs, code, peer = line:match "^%s*([^#]-)%s*| (.-) | (.*)$"
  if inputs then
    local name = inputs .. " | " .. code
    harness.cases[#harness.cases + 1] = {
      name = name,
      inputs = inputs,
      code = code,
      fn = assert(loadstring("local z, ops, N, M, a, b, c, d = ... return " .. code, "=" .. code)),
      scales = name:find "%f[%w][NM]%f[%W]" ~= nil,
      random = peer == "random",
      expected = fixtures[name],
    }
  else
    assert(line == "" or line:find "^#", "not a case: " .. line)
  end
end

-- These formulas are also in spec/fixtures/make_ops.py.
local PERIOD, MOST_LISTED, GRADIENT_SLOT, DIGEST_SLOT = 1009, 16, 5, 4
local special = { 1, 1 / 0, 0, 0 / 0, -1 / 0, -1 / math.huge, -1, 1, 100, -100, 1e-40, 0.5 }

local function fraction(i, slot) return (((i - 1) * 389 + slot * 271) % PERIOD + 0.25) / PERIOD end

local kinds = {
  f = { value = function(u) return u * 4 - 2 end, gradient = true },
  c = { value = function(u) return u * 4 - 2 end },
  p = { value = function(u) return u * 2 + 0.25 end, gradient = true },
  u = { value = function(u) return u end },
  t = { value = function(u) return math.floor(u * 5) / 2 - 1 end, gradient = true },
  s = { value = function(_, i) return special[i] end },
  i = { value = function(u, _, limit) return math.floor(u * limit) end, dtype = "int64" },
  n = { value = function(u) return math.floor(u * 7) - 3 end, dtype = "int64" },
  b = { value = function(u) return u < 0.5 end, dtype = "bool" },
}

local function generate(kind, shape, slot, limit)
  local count, period = 1, {}
  for _, size in ipairs(shape) do
    count = count * size
  end
  for i = 1, math.min(count, PERIOD) do
    period[i] = kind.value(fraction(i, slot), i, limit)
  end
  local x = z.tensor(period, { dtype = kind.dtype })
  if count > PERIOD then x = x:repeated(math.ceil(count / PERIOD)):narrow(1, 1, count) end
  return x:reshape(shape)
end

local function append_elements(record, values)
  if type(values) ~= "table" then values = { values } end
  for _, value in ipairs(values) do
    if type(value) == "table" then
      append_elements(record, value)
    else
      record[#record + 1] = value == true and 1 or value or 0
    end
  end
  return record
end

local function record_of(x)
  local title = ("%s [%s]"):format(x:dtype(), table.concat(x:shape(), ", "))
  return append_elements({ title = title }, x:totable())
end

local function as_is(x) return x end

-- `layout` may give each input other strides.
function harness.inputs(case, sizes, layout)
  local inputs = {}
  for name, limit, dims in case.inputs:gmatch "(%a)(%w*)%[(.-)%]" do
    local shape, kind = {}, kinds[name]
    for size in dims:gmatch "%w+" do
      shape[#shape + 1] = sizes[size] or tonumber(size)
    end
    local x = generate(kind, shape, #inputs, sizes[limit] or tonumber(limit))
    x = (layout or as_is)(x):detach()
    inputs[#inputs + 1] = x:requires_grad(kind.gradient == true)
  end
  return inputs
end

function harness.forward(case, sizes, inputs)
  z.seed(7)
  local outputs = case.fn(z, native.ops, sizes.N, sizes.M, unpack(inputs))
  return type(outputs) == "table" and outputs or { outputs }
end

local function incoming_gradient(output, i)
  return generate(kinds.c, output:shape(), GRADIENT_SLOT + i - 1)
end

-- With `passes`, backward runs that many times on a kept graph, each with a share of the gradient.
function harness.run(case, sizes, layout, passes)
  layout, passes = layout or as_is, passes or 1
  local inputs = harness.inputs(case, sizes, layout)
  local outputs = harness.forward(case, sizes, inputs)
  local result = {}
  for i, output in ipairs(outputs) do
    result[i] = record_of(output)
    for pass = 1, output:requires_grad() and passes or 0 do
      local gradient = layout(incoming_gradient(output, i) / passes)
      output:backward(gradient, { retain_graph = pass < passes })
    end
  end
  for slot, input in ipairs(inputs) do
    if input:grad() then
      result[#result + 1] = record_of(input:grad())
      result[#result].input = slot
    end
  end
  return result
end

-- A long record stands in the fixture as its norm and its product with a fixed vector.
local function digest(record)
  local squares, product = 0, 0
  for i = 1, #record do
    squares = squares + record[i] ^ 2
    product = product + record[i] * (fraction(i, DIGEST_SLOT) * 4 - 2)
  end
  return math.sqrt(squares), product
end

function harness.match_fixture(assert, expected, result, tolerance)
  assert.equal(#expected, #result, "the number of outputs and gradients")
  local wanted, found = {}, {}
  for i, record in ipairs(result) do
    wanted[i], found[i] =
      { title = expected[i][1], unpack(expected[i], 2) }, { title = record.title }
    if #record <= MOST_LISTED then
      append_elements(found[i], record)
    else
      local norm, product = digest(record)
      local scale = math.max(1, expected[i][2] or 1)
      wanted[i][2], found[i][1], found[i][2] = (wanted[i][2] or 0) / scale, norm, product / scale
    end
  end
  assert.close(wanted, found, tolerance)
end

-- Runs a check, and says which one it was if it fails.
function harness.aspect(name, check)
  local ok, failure = pcall(check)
  if not ok then error(name .. ": " .. tostring(failure), 0) end
end

-- Those that this processor has, and the others. A GPU's ops use none of them.
local function sets_among(names)
  local present, absent, usual = {}, {}, z.machine().instruction_set
  if z.machine().gpu then return { usual }, absent end
  for _, name in ipairs(names) do
    table.insert(pcall(native.configure, { instruction_set = name }) and present or absent, name)
  end
  native.configure { instruction_set = usual }
  return present, absent
end

-- The other instruction sets share the float32 kernels of one of these.
function harness.float_sets() return sets_among { "portable", "avx2", "avx512" } end

function harness.instruction_sets()
  return sets_among { "portable", "avx2", "avx512", "avx512-bf16", "amx" }
end

return harness
