-- Products and other ops on quantized weights have the bits that a float copy gives.
local harness = require "spec.ops.harness"
local native = require "zlua.native"
local z = require "zlua"

local function quantized(values, format)
  local layer = z.nn.Linear(values:size(2), values:size(1))
  layer.weight = z.nn.Parameter(values)
  return z.quantize(layer, { format = format })
end

describe("a worked case", function()
  it("of NF4 takes the nearest level, in blocks that run through the rows", function()
    local values = z.zeros(2, 40)
    values[1]:narrow(1, 1, 4):copy_(z.tensor { -4, 2, 0.1, 0.2 })
    values[2]:narrow(1, 24, 3):copy_(z.tensor { 3, 0.5, -0.25 })
    local weight = quantized(values, "nf4").weight
    assert.close({ -4, 4 * 0.44070983, 0, 4 * 0.0795803, 0 }, weight[1]:narrow(1, 1, 5), 1e-7)
    assert.close({ 4 * 0.72295684, 0.5, 0.5 * -0.52507305, 0 }, weight[2]:narrow(1, 24, 4), 1e-7)
  end)

  it("of int8 has a scale for each row, and rounds ties to even", function()
    local values =
      z.tensor { { 254, -1, 3, 5.1, -100 }, { 0, 0, 0, 0, 0 }, { -0.9921875, 0.5, 0.01, 0, 0 } }
    local expected =
      { { 254, 0, 4, 6, -100 }, { 0, 0, 0, 0, 0 }, { -0.9921875, 0.5, 0.0078125, 0, 0 } }
    assert.same(expected, quantized(values, "int8").weight:totable())
  end)

  it("with a value that is not finite does not hide it", function()
    for _, format in ipairs { "nf4", "int8" } do
      local weight = quantized(z.tensor { { 1, 0 / 0, 2 } }, format).weight
      assert.equal(0, weight:isfinite():sum():item())
    end
  end)
end)

local on_cpu = z.machine().device == "cpu"
local usual = z.machine().instruction_set

for _, instruction_set in ipairs(on_cpu and harness.float_sets() or { usual }) do
  describe("with " .. instruction_set .. ",", function()
    before_each(function() native.configure { instruction_set = instruction_set } end)
    after_each(function() native.configure { instruction_set = usual } end)

    for _, format in ipairs { "nf4", "int8" } do
      it("a product from " .. format .. " has the bits of one from floats", function()
        z.seed(1)
        -- Widths that fill blocks and do not, with blocks of the inner dim that end inside one.
        for _, shape in
          ipairs(
            on_cpu and { { 1, 1 }, { 7, 3 }, { 21, 100 }, { 70, 64 }, { 37, 896 }, { 400, 390 } }
              or { { 7, 3 }, { 21, 100 } }
          )
        do
          local layer = quantized(z.randn(shape), format)
          local weight, copy = layer.weight, layer.weight:clone()
          assert.same_bits(copy, quantized(copy, format).weight:clone())
          for _, rows in ipairs { 1, 2, 3, 8, 13 } do
            local x, dy = z.randn(rows, shape[2]), z.randn(rows, shape[1])
            assert.same_bits(z.linear(x, copy, layer.bias), layer(x))
            assert.same_bits(dy:matmul(copy), dy:matmul(weight))
          end
          local first = math.min(65, shape[2])
          local function corner(t)
            return t:narrow(1, 1, shape[1]):narrow(2, first, math.min(64, shape[2] - first + 1)):t()
          end
          local x = z.randn(1, corner(copy):size(1))
          assert.same_bits(x:matmul(corner(copy)), x:matmul(corner(weight)))
          assert.same_bits(corner(copy) * 2, corner(weight) * 2)
        end
      end)
    end
  end)
end
