-- Products and attention in bfloat16, which some instruction sets make with instructions of their
-- own. amx_spec.lua runs this file again on a model of AMX.
local harness = require "spec.ops.harness"
local native = require "zlua.native"
local z = require "zlua"

local machine = z.machine()

local function halves(x) return x:to "bfloat16" end
local function floats(x) return x:to "float32" end
local function with_columns_contiguous(x) return x:t():clone():t() end

-- Sums of their products are exact in float32, in any order, but not in bfloat16.
local function whole_numbers(...) return (z.rand(...) * 15 - 7):floor() end

local function results_of(fn, inputs, convert, dout)
  local leaves = {}
  for i, input in ipairs(inputs) do
    leaves[i] = convert(input):clone():requires_grad(true)
  end
  local out = fn(unpack(leaves));
  (floats(out) * dout):sum():backward()
  local results = { out:detach() }
  for i, leaf in ipairs(leaves) do
    results[i + 1] = leaf:grad()
  end
  return results
end

local function is_same(a, b) return a:dtype() == b:dtype() and a:ne(b):sum():item() == 0 end

local present, absent = harness.instruction_sets()

for _, set in ipairs(absent) do
  it("bfloat16 runs on " .. set, function() pending("this processor has no " .. set) end)
end

for _, set in ipairs(present) do
  describe("in bfloat16 on " .. set .. ",", function()
    before_each(function()
      native.configure { instruction_set = set, threads = 1 }
      z.seed(3)
      math.randomseed(3)
    end)
    after_each(
      function()
        native.configure { instruction_set = machine.instruction_set, threads = machine.threads }
      end
    )

    it("a product is its exact sum rounded once, in any layout", function()
      local reached = { odd = 0, carried = 0, in_place = 0, rounded = 0 }
      local shapes =
        { { 1, 1, 1 }, { 96, 64, 64 }, { 400, 1568, 290 }, { 7, 33, 1700 }, { 5, 0, 3 } }
      for _ = 1, 12 do
        table.insert(shapes, { math.random(70), math.random(1100), math.random(140) })
      end
      for number, shape in ipairs(shapes) do
        local rows, depth, columns = unpack(shape)
        local a, b = whole_numbers(rows, depth), whole_numbers(depth, columns)
        local exact = a:matmul(b)
        native.configure { threads = number % 3 + 1 }
        for _, left in ipairs { halves(a), with_columns_contiguous(halves(a)) } do
          for _, right in ipairs { halves(b), with_columns_contiguous(halves(b)) } do
            assert(is_same(halves(exact), left:matmul(right)), table.concat(shape, " x "))
          end
        end
        for name, holds in pairs {
          odd = depth % 2 == 1,
          carried = depth > 768,
          in_place = depth % 32 == 0 and rows >= 48,
          rounded = not is_same(exact, floats(halves(exact))),
        } do
          reached[name] = reached[name] + (holds and 1 or 0)
        end
      end
      for name, count in pairs(reached) do
        assert(count >= 2, name)
      end
    end)

    it("a linear layer has the exact result and gradients, rounded once", function()
      local inputs = { whole_numbers(830, 37), whole_numbers(801, 37), whole_numbers(801) }
      local dout = whole_numbers(830, 801)
      local exact = results_of(z.linear, inputs, floats, dout)
      for i, result in ipairs(results_of(z.linear, inputs, halves, dout)) do
        assert(is_same(halves(exact[i]), halves(result)), i)
      end
    end)

    it("a product reads nothing beside its operands", function()
      local a, b = whole_numbers(50, 64), whole_numbers(64, 21)
      local function among_nans(x)
        local all = z.full({ x:size(1) + 40, x:size(2) + 40 }, 0 / 0, { dtype = "bfloat16" })
        return all:narrow(1, 2, x:size(1)):narrow(2, 2, x:size(2)):copy_(x)
      end
      for _, depth in ipairs { 31, 64 } do
        local left, right = a:narrow(2, 1, depth), b:narrow(1, 1, depth)
        local exact = halves(left:matmul(right))
        assert.same_bits(exact, among_nans(left):matmul(among_nans(right)))
        assert.same_bits(exact, among_nans(left:t()):t():matmul(among_nans(right:t()):t()))
      end
    end)

    it("a row has the same bits among any number of rows, on any threads", function()
      local x, weight = halves(z.randn(210, 807)), halves(z.randn(211, 807))
      local all = z.linear(x, weight)
      assert.close(
        z.linear(floats(x), floats(weight)):narrow(1, 1, 9),
        floats(all):narrow(1, 1, 9),
        2 ^ -8
      )
      for _, rows in ipairs { 1, 2, 7, 33, 48, 208, 209 } do
        native.configure { threads = rows % 3 + 1 }
        assert(is_same(all:narrow(1, 2, rows), z.linear(x:narrow(1, 2, rows), weight)), rows)
      end
    end)

    for _, format in ipairs { "nf4", "int8" } do
      it("a base in " .. format .. " gives the bits of a rounded copy", function()
        for _, shape in ipairs { { 7, 3 }, { 37, 896 }, { 810, 100 } } do
          local values, results = z.randn(shape), {}
          local x, dout = z.randn(13, shape[2]), z.randn(13, shape[1])
          for i, is_quantized in ipairs { false, true } do
            local layer = z.nn.Linear(shape[2], shape[1], { bias = false })
            layer.weight = z.nn.Parameter(values:clone())
            z.quantize(layer, { format = format })
            local copy = halves(layer.weight:clone())
            z.shard(layer, { precision = "bf16" })
            local decodings = native.launches().decode
            results[i] = results_of(
              function(input) return z.linear(input, is_quantized and layer.weight or copy) end,
              { x },
              halves,
              dout
            )
            if z.machine().multiplies_bfloat16 then
              assert.equal(decodings, native.launches().decode)
            end
          end
          assert.same_bits(results[1], results[2])
        end
      end)
    end

    it("attention follows float32, with the same bits on any threads", function()
      local positions = z.cat { z.arange(70), z.arange(200), z.arange(31) }:unsqueeze(1)
      for _, case in ipairs {
        { 301, 64, { causal = true } },
        { 301, 21, { causal = true, positions = positions } },
        { 130, 32, { causal = true, window = 90, softcap = 3 } },
        { 77, 8, { dropout = 0.2 } },
        { 1, 85, { causal = true } },
      } do
        local queries, width, options = unpack(case)
        local function random(heads, rows) return floats(halves(z.randn(1, heads, rows, width))) end
        local inputs, dout =
          { random(2, queries), random(1, 301), random(1, 301) }, random(2, queries)
        local function attend(convert, threads)
          native.configure { threads = threads }
          return results_of(function(q, k, v)
            z.seed(4)
            return z.attention(q, k, v, options)
          end, inputs, convert, dout)
        end
        local wide, narrow = attend(floats, 1), attend(halves, 1)
        local shared_wide, shared_narrow = attend(floats, 5), attend(halves, 5)
        for i, expected in ipairs(wide) do
          local miss = (floats(narrow[i]) - expected):abs():max() / expected:abs():max()
          assert.close(0, miss:item(), 2 ^ -6)
          assert.is_true(is_same(expected, shared_wide[i]))
          assert.is_true(is_same(narrow[i], shared_narrow[i]))
        end
      end
    end)

    it("a block launches no copy to widen its activations", function()
      if not z.machine().multiplies_bfloat16 then return pending(set .. " widens for products") end
      local function leaf(...) return halves(z.randn(...)):requires_grad(true) end
      local x, weight, bias = leaf(9, 32), leaf(32, 32), leaf(32)
      local copies = native.launches().copy
      local y = z.linear(z.layer_norm(x, bias, bias), weight, bias)
      y = x + z.swiglu(y:gelu(), z.rms_norm(y, bias))
      assert.equal("bfloat16", y:dtype())
      assert.equal(copies, native.launches().copy)
    end)
  end)
end
