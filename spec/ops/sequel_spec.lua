-- A CPU applies the op after a linear layer to each tile of the product, and packs a weight once for
-- a wave. Neither changes a bit. amx_spec.lua runs this file again on a model of AMX.
local harness = require "spec.ops.harness"
local native = require "zlua.native"
local z = require "zlua"

local machine = z.machine()

local function is_same(a, b) return a:ne(b):sum():item() == 0 end

local function sequels() return (select(2, native.launches())) end

-- Each takes the product and another tensor of its shape.
local fused = {
  gelu = function(y) return y:gelu { approximate = "tanh" } end,
  residual = function(y, other) return other + y end,
  swiglu = function(y, other) return z.swiglu(other, y) end,
}
local apart = {
  transposed = function(y) return y:t():relu() end,
  broadcast = function(y) return y + y[1] end,
  ["a part"] = function(y) return y:narrow(1, 2, #y - 1):exp() end,
}

local function check_sequels(dtype, rows, outputs, inputs)
  local weight, bias = z.randn(outputs, inputs):to(dtype), z.randn(outputs):to(dtype)
  local input, other = z.randn(rows, inputs):to(dtype), z.randn(rows, outputs):to(dtype)
  for _, group in ipairs { fused, apart } do
    for name, op in pairs(group) do
      local expected = op(z.linear(input, weight, bias):clone(), other)
      local before = sequels()
      assert(is_same(expected, op(z.linear(input, weight, bias), other)), name)
      local can_fuse = dtype == "float32" or z.machine().multiplies_bfloat16
      -- A late stream runs nothing in line.
      if not os.getenv("LUA_INIT") then
        assert.equal(group == fused and can_fuse and 1 or 0, sequels() - before, name)
      end
    end
  end
end

local function wave_of(wave, precision, format)
  z.seed(2)
  local model = z.nn.Sequential(z.nn.Linear(70, 801), z.nn.Linear(801, 133))
  local layers = {}
  for _, layer in model:named_modules() do
    if layer.weight then layers[#layers + 1] = layer end
  end
  if format then z.quantize(layers[2], { format = format }) end
  z.shard(model, { precision = precision })
  local batches = { z.randn(65, 70), z.randn(3, 70), z.randn(200, 70) }
  local packs = native.launches().pack
  local loss = z.accumulate(
    batches,
    function(x) return model(x):to("float32"):sin():mean() end,
    { wave = wave }
  )
  return { z.tensor { loss }, layers[1].weight:grad() }, native.launches().pack - packs
end

for _, set in ipairs((harness.instruction_sets())) do
  describe("on " .. set .. ",", function()
    before_each(function()
      native.configure { instruction_set = set, threads = 3 }
      z.seed(1)
    end)
    after_each(
      function()
        native.configure { instruction_set = machine.instruction_set, threads = machine.threads }
      end
    )

    for _, dtype in ipairs { "float32", "bfloat16" } do
      it("the op after a product in " .. dtype .. " has the bits that it has apart", function()
        check_sequels(dtype, 199, 171, 790)
        check_sequels(dtype, 20, 1701, 9)
      end)
    end

    for _, case in ipairs {
      { "fp32" },
      { "bf16" },
      { "fp16" },
      { "fp32", "nf4" },
      { "bf16", "int8" },
    } do
      it(
        ("a wave in %s packs each weight once a pass"):format(table.concat(case, " from ")),
        function()
          local expected, none = wave_of(1, unpack(case))
          local results, packs = wave_of(3, unpack(case))
          assert.same({ 0, 3 }, { none, packs }) -- the first layer's input needs no gradient
          assert.is_true(is_same(expected[1], results[1]) and is_same(expected[2], results[2]))
        end
      )
    end
  end)
end

it("a wave packs nothing that would crowd a budget", function()
  finally(function() z.memory.configure { ram = "1GiB", reserve = 0 } end)
  z.memory.configure { ram = "1500KiB", reserve = 0 }
  assert.equal(0, (select(2, wave_of(3, "fp32"))))
end)
