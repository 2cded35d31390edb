-- The fused kernels, against the same GPU's float32 attention, which op_large_spec.lua compares with
-- PyTorch's.
local device = require "spec.support.device"
local z = require "zlua"

-- Of the largest expected element: a few roundings to the dtype.
local TOLERANCES = { bfloat16 = 2 ^ -6, float16 = 2 ^ -9 }
local RESULTS = { "out", "dq", "dk", "dv" }

-- [batch, heads, positions, width], stored by position as a model's projections leave it.
local function heads_of(dtype, batch, heads, positions, width)
  return (z.randn(batch, positions, heads, width) * 1.5):to(dtype):transpose(2, 3)
end

-- A row of positions for each list of the documents' lengths.
local function positions_of(...)
  local rows = {}
  for i, lengths in ipairs { ... } do
    rows[i] = {}
    for _, length in ipairs(lengths) do
      for position = 0, length - 1 do
        table.insert(rows[i], position)
      end
    end
  end
  return z.tensor(rows, { dtype = "int64" })
end

-- q, k, v and the gradient of the result.
local function inputs_of(dtype, width, case)
  z.seed(width)
  local batch, heads, groups = case.batch or 1, case.heads or 1, case.groups or 1
  local queries, keys = case.queries, case.keys or case.queries
  return {
    heads_of(dtype, batch, heads, queries, width),
    heads_of(dtype, batch, groups, keys, width),
    heads_of(dtype, batch, groups, keys, width),
    heads_of(dtype, batch, heads, queries, width),
  }
end

local function options_of(case)
  return {
    causal = case.causal ~= false,
    window = case.window,
    softcap = case.softcap,
    scale = case.scale,
    dropout = case.dropout,
    positions = case.documents and positions_of(unpack(case.documents)),
  }
end

local function map(list, change)
  local changed = {}
  for i, item in ipairs(list) do
    changed[i] = change(item)
  end
  return changed
end

local function widened(x) return x:to("float32") end
local function leaf_of(x) return x:detach():requires_grad(true) end

local function results_of(inputs, options)
  local q, k, v = leaf_of(inputs[1]), leaf_of(inputs[2]), leaf_of(inputs[3])
  z.seed(1) -- for dropout
  local out = z.attention(q, k, v, options)
  out:backward(inputs[4])
  return { widened(out:detach()), q:grad(), k:grad(), v:grad() }
end

-- As a share of the largest expected element. On the host, since a maximum is slow on the emulator.
local function largest_error(expected, found)
  local off, largest = 0, 0
  found = found:flatten():totable()
  for i, value in ipairs(expected:flatten():totable()) do
    local difference = math.abs(found[i] - value)
    if difference ~= difference then return difference end
    off, largest = math.max(off, difference), math.max(largest, math.abs(value))
  end
  return off / largest
end

-- Returns the results, and how many of cuBLAS's products the emulator saw them take.
local function check_against_float32(inputs, options)
  local function products() return device.emulator and device.emulator.count("products") or 0 end
  local before = products()
  local results = results_of(inputs, options)
  local taken = products() - before
  for i, expected in ipairs(results_of(map(inputs, widened), options)) do
    local off = largest_error(expected, results[i])
    assert(off < TOLERANCES[inputs[1]:dtype()], ("%s is off by %g"):format(RESULTS[i], off))
  end
  return results, taken
end

local function check_fused(inputs, options)
  local results, products = check_against_float32(inputs, options)
  assert.equal(0, products, "the general path was taken")
  return results
end

local function assert_equal_tensors(a, b)
  for i, name in ipairs(RESULTS) do
    assert.equal(0, largest_error(a[i], b[i]), name .. " differs")
  end
end

device.describe("fused attention", function()
  device.use()

  -- Each width has kernels with and without a cap, whose tiles are at most 128 by 128.
  for _, dtype in ipairs { "bfloat16", "float16" } do
    for _, width in ipairs { 64, 96, 128, 256 } do
      for name, case in pairs {
        ["over several ragged tiles"] = { queries = 147 },
        ["with a cap, split heads and more keys than queries"] = {
          heads = 2,
          queries = 37,
          keys = 101,
          softcap = 4,
        },
      } do
        it(
          ("in %s of width %d is right %s"):format(dtype, width, name),
          function() check_fused(inputs_of(dtype, width, case), options_of(case)) end
        )
      end
    end
  end

  for _, case in ipairs {
    { "whole tiles", 64, queries = 256 },
    { "one query", 128, batch = 2, heads = 4, groups = 2, queries = 1, keys = 130 },
    { "no mask", 64, heads = 2, groups = 2, queries = 70, keys = 131, causal = false },
    { "no mask, and fewer keys than queries", 96, queries = 131, keys = 5, causal = false },
    { "a scale of its own", 64, queries = 40, scale = 0.03 },
    { "a window within a tile", 64, heads = 2, queries = 300, window = 7 },
    { "a window over several tiles", 128, queries = 270, window = 130 },
    { "keys that have left every window", 256, queries = 20, keys = 200, window = 33 },
    {
      "documents",
      64,
      batch = 2,
      queries = 300,
      documents = { { 1, 127, 140, 32 }, { 129, 171 } },
    },
    { "documents after other keys", 96, queries = 70, keys = 200, documents = { { 65, 5 } } },
    {
      "documents, a window and a cap",
      256,
      queries = 150,
      documents = { { 100, 50 } },
      window = 60,
      softcap = 50,
    },
    -- 7 heads in runs of 1, 2, 2 and 2.
    { "uneven splits", 64, heads = 14, groups = 2, queries = 3, keys = 3600, window = 70 },
    { "heads that are not split", 64, heads = 3, queries = 5, keys = 16400, window = 70 },
  } do
    it("is right with " .. case[1], function()
      local dtype = case[2] == 64 and "bfloat16" or "float16"
      check_fused(inputs_of(dtype, case[2], case), options_of(case))
    end)
  end

  it("stays finite in float16 where only the unscaled gradient of a score would not", function()
    -- Each key has a probability of 1/2, and dout . v is 2^18 for one and -2^18 for the other.
    local signs = z.tensor({ 1, -1 }):view(1, 1, 2, 1):expand(1, 1, 2, 64)
    local q, dout = z.zeros(1, 1, 1, 64), z.full({ 1, 1, 1, 64 }, 1024)
    local inputs = map({ q, signs, signs * 4, dout }, function(x) return x:to("float16") end)
    assert.close(z.full({ 1, 1, 1, 64 }, 2 ^ 15), results_of(inputs, {})[2])
  end)

  it("takes q, k and v from one projection", function()
    local all = heads_of("bfloat16", 2, 4, 40, 64)
    local inputs = all:split({ 2, 1, 1 }, 2)
    inputs[4] = heads_of("bfloat16", 2, 2, 40, 64)
    local apart = results_of(map(inputs, function(x) return x:clone() end), { causal = true })
    assert_equal_tensors(apart, check_fused(inputs, { causal = true }))
  end)

  local function check_alone(inputs, case, together, sequence)
    local function own(x) return x:narrow(1, sequence, 1) end
    local options = options_of(case)
    options.positions = own(options.positions)
    assert_equal_tensors(map(together, own), results_of(map(inputs, own), options))
  end

  it("gives the same bits twice, and alone as in a batch", function()
    local case = { batch = 2, heads = 3, queries = 140, documents = { { 140 }, { 30, 110 } } }
    local inputs = inputs_of("bfloat16", 64, case)
    local together = results_of(inputs, options_of(case))
    assert_equal_tensors(together, results_of(inputs, options_of(case)))
    check_alone(inputs, case, together, 2)
  end)

  -- The partial dk and dv of one sequence take 24 MiB.
  local crowded = {
    batch = 3,
    heads = 12,
    queries = 3,
    keys = 1024,
    documents = { { 3 }, { 1, 2 }, { 2, 1 } },
  }

  it("gives those bits too if the workspace holds only part of the batch", function()
    local inputs = inputs_of("float16", 256, crowded)
    check_alone(inputs, crowded, results_of(inputs, options_of(crowded)), 3)
  end)

  it("makes one launch forward, and three backward or four with split heads", function()
    if not device.emulator then return pending(device.only_emulated) end
    local function launches(run, ...)
      local before = device.emulator.count("kernels")
      local result = run(...)
      return device.emulator.count("kernels") - before, result
    end
    for _, case in ipairs {
      { 3, queries = 9 },
      { 3, queries = 9, window = 2, documents = { { 4, 5 } } },
      { 4, queries = 9, heads = 2 },
    } do
      local q, k, v, dout = unpack(inputs_of("bfloat16", 64, case))
      local forward, out = launches(z.attention, leaf_of(q), k, v, options_of(case))
      local handing_over = launches(out.backward, leaf_of(q):transpose(1, 1), dout)
      assert.same({ 1, case[1] }, { forward, launches(out.backward, out, dout) - handing_over })
    end
  end)

  describe("leaves to the general path", function()
    local function check_general(inputs, case)
      local _, products = check_against_float32(inputs, options_of(case))
      if device.emulator then assert.is_true(products > 0) end
    end

    for _, case in ipairs {
      { "an odd width", 40, queries = 20, window = 5, softcap = 4, documents = { { 12, 8 } } },
      { "dropout", 64, queries = 20, dropout = 0.25 },
      { "a negative scale", 64, queries = 20, scale = -0.1 },
      { "a cap too large for its tanh", 64, queries = 20, softcap = 1e7 },
    } do
      it(case[1], function() check_general(inputs_of("float16", case[2], case), case) end)
    end

    it("long sequences, whose blocks it skips if the documents are short", function()
      if not device.emulator then return pending(device.only_emulated) end
      local function launches(documents)
        local case = { queries = 1024, documents = { documents } }
        local q, k, v = unpack(inputs_of("float32", 2, case))
        local before = device.emulator.count("kernels")
        z.attention(q, k, v, options_of(case))
        return device.emulator.count("kernels") - before
      end
      assert.is_true(launches { 200, 200, 200, 200, 224 } < launches { 1024 })
    end)

    it("rows that are not aligned", function()
      local case = { queries = 20 }
      for _, layout in ipairs { { width = 72, first = 2 }, { width = 68, first = 1 } } do
        local function cut(x) return x:narrow(4, layout.first, 64) end
        check_general(map(inputs_of("bfloat16", layout.width, case), cut), case)
      end
    end)
  end)
end)
