-- The kernels that memory bounds, at shapes that reach their hard cases. Each must be close to the
-- CPU's float32, and have the same bits when its inputs are misaligned.
local device = require "spec.support.device"
local ffi = require "ffi"
local native = require "zlua.native"
local z = require "zlua"

local ops = native.ops

-- A result that is stored as a half is rounded by up to half of this.
local tolerances = { float32 = 2e-5, bfloat16 = 2 ^ -7, float16 = 2 ^ -10 }

-- Values from -4 to 4 that every dtype holds exactly.
local function numbers(salt, ...)
  local count, values, state = 1, {}, salt
  for _, size in ipairs { ... } do
    count = count * size
  end
  for i = 1, count do
    state = (state * 48271 + 11) % 2147483647
    values[i] = (state % 511 - 255) / 64
  end
  return { shape = { ... }, values = values }
end

local function integers(count, value_at)
  local values = {}
  for i = 1, count do
    values[i] = value_at(i)
  end
  return { shape = { count }, values = values, dtype = "int64" }
end

local function constant(input)
  input.dtype = "float32"
  return input
end

local function tensor_of(input, dtype, misaligned)
  local x = z.tensor(input.values, { dtype = input.dtype }):to(input.dtype or dtype)
  if misaligned then x = z.cat({ x:narrow(1, 1, 1), x }, 1):narrow(1, 2, #input.values) end
  return x:view(input.shape):detach()
end

local function elements(x) return x:detach():to("float32"):reshape(-1):totable() end

-- The elements of fn's result, and then of each input's gradient.
local function run(fn, inputs, dtype, misaligned)
  local tensors = {}
  for i, input in ipairs(inputs) do
    tensors[i] = tensor_of(input, dtype, misaligned):requires_grad(not input.dtype)
  end
  local out = fn(unpack(tensors))
  out:backward(tensor_of(numbers(99, unpack(out:shape())), out:dtype(), misaligned))
  local results = { elements(out) }
  for _, x in ipairs(tensors) do
    if x:requires_grad() then results[#results + 1] = elements(x:grad()) end
  end
  return results
end

local function on_the_cpu(...)
  native.set_device("cpu")
  local ok, results = pcall(run, ...)
  device.use()
  return assert(ok, results) and results
end

-- Much quicker than an assertion on tables, which only has to explain a difference.
local function compare(expected, actual, tolerance)
  assert.equal(#expected, #actual)
  for i, values in ipairs(expected) do
    assert.equal(#values, #actual[i])
    for j, value in ipairs(values) do
      local other = actual[i][j]
      if not tolerance then
        if value ~= other or 1 / value ~= 1 / other then
          assert.same_bits({ [i] = { [j] = value } }, { [i] = { [j] = other } })
        end
      elseif value ~= other then
        local near = math.abs(value - other) <= tolerance * math.max(1, math.abs(value))
        if not near then
          assert.close({ [i] = { [j] = value } }, { [i] = { [j] = other } }, tolerance)
        end
      end
    end
  end
end

local function check(fn, ...)
  local inputs = { ... }
  local expected = on_the_cpu(fn, inputs, "float32")
  for dtype, tolerance in pairs(tolerances) do
    local actual = run(fn, inputs, dtype)
    compare(expected, actual, tolerance)
    compare(actual, run(fn, inputs, dtype, true))
  end
end

local function launches(fn)
  local before = device.emulator.count("kernels")
  fn()
  return device.emulator.count("kernels") - before
end

device.describe("on a GPU,", function()
  device.use()

  describe("a norm", function()
    -- Rows that share a warp, fill several, and exceed a block, and rows that leave many parts.
    local shapes = { { 70, 5 }, { 150, 64 }, { 37, 128 }, { 19, 333 }, { 21, 576 }, { 18, 768 } }
    for _, shape in ipairs { { 9, 3584 }, { 9, 4099 }, { 3, 8200 }, { 600, 8 }, unpack(shapes) } do
      local rows, width = unpack(shape)
      it(("of %d rows of %d"):format(rows, width), function()
        check(z.layer_norm, numbers(1, rows, width), numbers(2, width), numbers(3, width))
        check(z.rms_norm, numbers(4, rows, width), numbers(5, width))
      end)
    end

    it("without a weight, or with a bias alone", function()
      check(z.layer_norm, numbers(1, 11, 264))
      check(
        function(x, bias) return z.layer_norm(x, nil, bias) end,
        numbers(1, 11, 264),
        numbers(2, 264)
      )
    end)

    it("centers a constant row to 0", function()
      for dtype in pairs(tolerances) do
        local x = ops.full({ 2, 776 }, 1000):to(dtype)
        assert.equal(0, z.layer_norm(x):abs():to("float32"):sum():item())
      end
    end)
  end)

  describe("a sum", function()
    local shapes =
      { { 1, 2100, 64 }, { 1, 300, 200 }, { 3, 530, 13 }, { 2, 5, 2056 }, { 2, 20000, 1 } }
    for _, shape in ipairs(shapes) do
      it(("along the middle of [%d, %d, %d]"):format(unpack(shape)), function()
        check(function(x) return x:sum(2) end, numbers(1, unpack(shape)))
      end)
    end

    it("in many parts is one launch", function()
      if not device.emulator then return pending(device.only_emulated) end
      local x = ops.ones(2100, 64)
      assert.equal(1, launches(function() x:sum(1) end))
    end)
  end)

  describe("a map", function()
    local function gelu_tanh(x) return x:gelu { approximate = "tanh" } end
    local unary = { gelu = ops.gelu, gelu_tanh = gelu_tanh, silu = ops.silu, relu = ops.relu }
    for name, fn in pairs(unary) do
      it(name, function() check(fn, numbers(1, 8 * 1100)) end)

      it(name .. " rounds a half as float32 does, from end to end", function()
        local values = { 1 / 0, -1 / 0, 0 / 0, 0, 6e4, -6e4, 200, -200 }
        for i = 1, 400 do
          values[#values + 1] = (i - 200) / 16
        end
        for _, dtype in ipairs { "bfloat16", "float16" } do
          local x = z.tensor(values):to(dtype)
          local expected, actual = elements(fn(x:to("float32")):to(dtype)), elements(fn(x))
          for i, value in ipairs(expected) do
            -- Relative even in the tails, as far as the dtype's normal numbers go.
            local scale = math.abs(value) < 1 and math.abs(value) or 1
            scale = math.max(scale, dtype == "float16" and 2 ^ -14 or 2 ^ -110)
            assert.close(value / scale, actual[i] / scale, tolerances[dtype])
          end
        end
      end)
    end

    for name, fn in pairs { add = ops.add, mul = ops.mul, swiglu = z.swiglu } do
      it(name, function()
        check(fn, numbers(1, 8 * 600), numbers(2, 8 * 600))
        check(fn, numbers(1, 1003), numbers(2, 1003))
      end)
    end

    it("rounds a cast to even", function()
      for dtype, spacing in pairs { bfloat16 = 2 ^ -7, float16 = 2 ^ -10 } do
        local values, expected = {}, {}
        for i = 1, 8 * 600 do
          local step = i % 100
          values[i], expected[i] = 1 + (step + 0.5) * spacing, 1 + (step + step % 2) * spacing
        end
        compare({ expected }, { elements(z.tensor(values):to(dtype)) })
      end
    end)
  end)

  for _, shape in ipairs { { 2, 3, 9, 64 }, { 1, 4, 5, 128 }, { 2, 1, 7, 22 } } do
    it(("RoPE turns [%d, %d, %d, %d]"):format(unpack(shape)), function()
      local batch, heads, positions, width = unpack(shape)
      check(
        function(x, cos, sin) return z.rope(x:transpose(2, 3), cos, sin) end,
        numbers(1, batch, positions, heads, width),
        constant(numbers(2, positions, width / 2)),
        constant(numbers(3, positions, width / 2))
      )
    end)
  end

  it("RoPE takes angles for each sequence", function()
    for _, half in ipairs { 3, 8 } do
      check(
        function(x, cos, sin) return z.rope(x:transpose(2, 3), cos, sin) end,
        numbers(1, 2, 5, 3, 2 * half),
        constant(numbers(2, 2, 5, half)),
        constant(numbers(3, 2, 5, half))
      )
    end
  end)

  it("RoPE takes rows of whole packs that lie at odd strides", function()
    check(
      function(x, cos, sin) return z.rope(x:narrow(4, 1, 16), cos, sin) end,
      numbers(1, 1, 3, 5, 17),
      constant(numbers(2, 5, 8)),
      constant(numbers(3, 5, 8))
    )
  end)

  describe("the loss", function()
    for _, classes in ipairs { 5, 72, 1001, 8 * 1100 } do
      it(("over %d classes"):format(classes), function()
        local labels = { 0, classes - 1, -100, 3, math.floor(classes / 2) }
        local logits = numbers(1, #labels, classes)
        for i = 1, classes - 1 do
          logits.values[classes + i] = -math.huge -- all of a row but its label
        end
        check(ops.cross_entropy, logits, integers(#labels, function(i) return labels[i] end))
      end)
    end
  end)

  describe("the embedding's backward adds in the order of the ids", function()
    local ROWS = 500
    local patterns = {
      { "rare ones", 700, 72, function(i) return i * 37 % ROWS end },
      { "one in ten the same", 8500, 8, function(i) return i % 10 == 0 and 7 or i * i % ROWS end },
      { "all the same", 1100, 40, function() return 3 end },
      { "a few, at an odd width", 45, 37, function(i) return i % 4 end },
    }
    for _, pattern in ipairs(patterns) do
      local name, count, width, id_at = unpack(pattern)
      it("with " .. name, function()
        local ids, terms = integers(count, id_at), numbers(1, count, width)
        -- Terms of many sizes, so that the order of a float32 sum shows.
        for i, value in ipairs(terms.values) do
          terms.values[i] = value * 2 ^ (i % 17 - 7)
        end
        local sums = ffi.new("float[?]", ROWS * width)
        for i, value in ipairs(terms.values) do
          local at = ids.values[math.ceil(i / width)] * width + (i - 1) % width
          sums[at] = sums[at] + value
        end
        for dtype in pairs(tolerances) do
          for _, misaligned in ipairs { false, true } do
            local table = ops.zeros(ROWS, width):to(dtype):requires_grad(true)
            z.embedding(tensor_of(ids), table):backward(tensor_of(terms, dtype, misaligned))
            local expected = {}
            for i = 1, ROWS * width do
              expected[i] = sums[i - 1]
            end
            local gradient = table:grad()
            compare({ elements(z.tensor(expected):to(gradient:dtype())) }, { elements(gradient) })
          end
        end
      end)
    end
  end)
end)
