-- The matrix kernel has several paths, and they all give the same bits.
local harness = require "spec.ops.harness"
local native = require "zlua.native"
local z = require "zlua"

local machine = z.machine()

-- [out, in]: below a vector, with tails on both dims, and several blocks deep.
local shapes = { { 3, 5 }, { 32, 64 }, { 83, 45 }, { 211, 807 } }

local function products(x, weight, bias)
  return { z.linear(x, weight, bias), x:matmul(weight:t():clone()) }
end

for _, set in ipairs((harness.float_sets())) do
  describe("a product on " .. set, function()
    before_each(function()
      native.configure { instruction_set = set, threads = 1 }
      z.seed(3)
    end)
    after_each(
      function()
        native.configure { instruction_set = machine.instruction_set, threads = machine.threads }
      end
    )

    it("gives a row the same bits among any number of rows, on any threads", function()
      for _, shape in ipairs(shapes) do
        local x, weight, bias = z.randn(40, shape[2]), z.randn(shape), z.randn(shape[1])
        local all = products(x, weight, bias)
        for _, rows in ipairs { 1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 32, 33 } do
          native.configure { threads = rows % 3 + 1 }
          for i, few in ipairs(products(x:narrow(1, 1, rows), weight, bias)) do
            assert.same_bits(all[i]:narrow(1, 1, rows), few)
          end
        end
      end
    end)

    -- Documents, windows and earlier keys put the edges of attention's tiles anywhere.
    it(
      "gives attention the values and gradients of whole scores, however its tiles fall",
      function()
        math.randomseed(5)
        local thin_tiles = 0
        for draw = 1, 24 do
          local last = 129 + draw % 12 -- so that the last tile has few keys
          local lengths = { math.random(100), math.random(200), last }
          local positions = z.cat { z.arange(lengths[1]), z.arange(lengths[2]), z.arange(last) }
          local keys, window = #positions, draw % 3 == 0 and math.random(200) or 1000
          local queries = draw % 2 == 0 and keys or math.random(keys)
          if last <= 136 and queries % 64 > 24 and window > last then
            thin_tiles = thin_tiles + 1
          end
          positions = positions:narrow(1, keys - queries + 1, queries)
          local back = z.arange(keys - queries, keys):unsqueeze(2) - z.arange(keys)
          local is_seen =
            back:ge(0):logical_and(back:le(positions:minimum(window - 1):unsqueeze(2)))
          local inputs, results =
            { z.randn(1, 2, queries, 8), z.randn(1, 1, keys, 8), z.randn(1, 1, keys, 8) }, {}
          for i, attend in ipairs {
            function(q, k, v)
              return z.where(is_seen, q:matmul(k:transpose(3, 4)), -1e9):softmax(4):matmul(v)
            end,
            function(q, k, v)
              local options =
                { causal = true, scale = 1, window = window, positions = positions:unsqueeze(1) }
              return z.attention(q, k, v, options)
            end,
          } do
            local leaves = {}
            for j, input in ipairs(inputs) do
              leaves[j] = input:clone():requires_grad(true)
            end
            local out = attend(unpack(leaves))
            out:sin():sum():backward()
            results[i] = z.cat {
              out:detach():flatten(),
              leaves[1]:grad():flatten(),
              leaves[2]:grad():flatten(),
              leaves[3]:grad():flatten(),
            }
          end
          assert.close(0, (results[1] - results[2]):abs():max():item(), 2e-4)
        end
        assert.is_true(thin_tiles >= 3)
      end
    )

    it("gives attention's one query what it would get as the last of several", function()
      local q, k, v = z.randn(2, 4, 2, 85), z.randn(2, 2, 301, 85), z.randn(2, 2, 301, 85)
      local positions = z.tensor({ { 299, 300 }, { 17, 18 } }, { dtype = "int64" })
      for _, options in ipairs { {}, { window = 140, softcap = 2 }, { positions = positions } } do
        options.causal = true
        local expected = z.attention(q, k, v, options):narrow(3, 2, 1)
        options.positions = options.positions and positions:narrow(2, 2, 1)
        assert.close(expected, z.attention(q:narrow(3, 2, 1), k, v, options))
      end
    end)

    for _, dtype in ipairs { "bfloat16", "float16" } do
      it("reads a " .. dtype .. " weight as it would a float32 copy", function()
        for _, shape in ipairs(shapes) do
          for _, rows in ipairs { 1, 2, 3, 8, 13 } do
            local x, weight = z.randn(rows, shape[2]):to(dtype), z.randn(shape):to(dtype)
            local bias = z.randn(shape[1]):to(dtype)
            local wide = products(x:to "float32", weight:to "float32", bias:to "float32")
            for i, narrow in ipairs(products(x, weight, bias)) do
              assert.same_bits(wide[i]:to(dtype), narrow)
            end
          end
        end
      end)

      it("widens the extremes of " .. dtype .. " exactly", function()
        local values = { 2 ^ -24, -1023 * 2 ^ -24, 2 ^ -14, 2 ^ -130, -65504, 1 / 0, -1 / 0, 0 / 0 }
        local column = z.tensor(values):repeated(4):reshape(-1, 1):to(dtype)
        local weight = z.cat({ column, z.zeros(32, 15, { dtype = dtype }) }, 2)
        for _, found in ipairs(products(z.ones(1, 16), weight)) do
          assert.same_bits(column:t(), found)
        end
      end)
    end
  end)
end
