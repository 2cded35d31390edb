local command = require "spec.support.command"
local device = require "spec.support.device"
local native = require "zlua.native"
local z = require "zlua"

device.describe("a product on a GPU", function()
  device.use()

  -- What `fn` adds to each of the emulator's counts.
  local function cost(fn)
    local names, counts = { "products", "kernels", "plans", "descriptors", "events" }, {}
    for _, name in ipairs(names) do
      counts[name] = device.emulator.count(name)
    end
    fn()
    for _, name in ipairs(names) do
      counts[name] = device.emulator.count(name) - counts[name]
    end
    return counts
  end

  local function emulated(name, body)
    it(name, function()
      if not device.emulator then return pending(device.only_emulated) end
      z.no_grad(body)
    end)
  end

  -- Small whole numbers, whose sums are exact in any dtype and order.
  local function whole(shape, dtype) return (z.rand(shape) * 5 - 2):floor():to(dtype) end

  local function exact_linear(x, weight, bias)
    local function wide(tensor) return tensor:to("float32") end
    local terms = wide(x):unsqueeze(2) * wide(weight):unsqueeze(1)
    return (terms:sum(3) + wide(bias)):totable()
  end

  for _, dtype in ipairs { "float32", "float16", "bfloat16" } do
    emulated(("in %s is one call with its bias, planned once"):format(dtype), function()
      local x, weight, bias =
        whole({ 5, 24 }, dtype), whole({ 40, 24 }, dtype), whole({ 40 }, dtype)
      local first = cost(function() z.linear(x, weight, bias) end)
      local other_bias, result = whole({ 40 }, dtype), nil
      local second = cost(function() result = z.linear(x, weight, other_bias) end)
      assert.same({ 1, 0, 1 }, { first.products, first.kernels, first.plans })
      assert.same({ 1, 0, 0 }, { second.products, second.kernels, second.plans })
      assert.same(exact_linear(x, weight, other_bias), result:totable())
    end)

    it(("in %s takes operands of one shape at every alignment"):format(dtype), function()
      local values = whole({ 512 }, dtype)
      for first = 1, 9 do
        local x = values:narrow(1, first, 48):reshape(3, 16)
        local weight = values:narrow(1, 129 + math.floor(first / 2), 128):reshape(8, 16)
        local bias = values:narrow(1, 257 + first % 3, 8)
        assert.same(exact_linear(x, weight, bias), z.linear(x, weight, bias):totable())
      end
    end)
  end

  emulated("keeps its algorithm at any multiple of 16 bytes", function()
    local values = z.ones(1024)
    local function multiply(offset)
      local matrix = values:narrow(1, 1 + offset / 4, 28 * 28):reshape(28, 28)
      z.linear(matrix, matrix, matrix:select(1, 1))
    end
    multiply(0)
    for offset = 16, 256, 16 do
      assert.equal(0, cost(function() multiply(offset) end).plans)
    end
  end)

  emulated("keeps a bounded number of plans, and those in use among them", function()
    local x, weight, steady = z.ones(4000, 1), z.ones(1, 1), z.ones(3, 3)
    local function vary_rows(first, last)
      for rows = first, last do
        x:narrow(1, 1, rows):matmul(weight)
        steady:matmul(steady)
      end
    end
    vary_rows(1, 3000)
    local later = cost(function() vary_rows(3001, 4000) end)
    assert.same({ 1000, 0 }, { later.plans, later.descriptors })
  end)

  it("has more batches than a grid can count", function()
    local x = z.arange(70000):to("float32"):reshape(70000, 1, 1)
    assert.same_bits(x * 2, x:matmul(z.full({ 70000, 1, 1 }, 2)))
  end)

  emulated("shares an event with its neighbours", function()
    local x = z.ones(2, 2)
    local counts = cost(function()
      for _ = 1, 400 do
        x:matmul(x)
      end
    end)
    assert.equal(400, counts.products)
    assert.is_true(counts.events > 0 and counts.events <= 51)
  end)

  emulated("is read by the host without a wait for much later ones", function()
    local x = z.ones(2, 2)
    local products = {}
    for i = 1, 40 do
      products[i] = x:matmul(x)
    end
    assert.same({ { 2, 2 }, { 2, 2 } }, products[30]:totable())
    local waits = device.emulator.count "waits"
    native.settle()
    assert.equal(waits + 1, device.emulator.count "waits") -- the last ones were still to run
  end)

  for algorithms, case in pairs { [0] = "any product", "one with a bias" } do
    emulated("is right when cuBLASLt has no algorithm for " .. case, function()
      local source = [[
        local z = require "zlua"
        z.set_device(os.getenv("DEVICE"))
        z.seed(1)
        local function whole(...) return z.nn.Parameter((z.rand(...) * 5 - 2):floor()) end
        local x, weight, bias = whole(2, 5, 6), whole(7, 6), whole(7)
        local y = z.linear(x, weight, bias)
        y:matmul(y:transpose(2, 3)):sum():backward()
        local half = z.linear(x:to "bfloat16", weight:to "bfloat16", bias:to "bfloat16")
        for _, tensor in ipairs { y, half, x:grad(), weight:grad(), bias:grad() } do
          print(table.concat(tensor:flatten():totable(), " "))
        end]]
      local function run(name)
        local env = device.env { DEVICE = name, ZLUA_EMULATOR_ALGORITHMS = algorithms }
        local result = command.lua(source, { env = env })
        assert.same({ 0, "" }, { result.status, result.stderr })
        return result.stdout
      end
      assert.equal(run "cpu", run "cuda")
    end)
  end
end)
