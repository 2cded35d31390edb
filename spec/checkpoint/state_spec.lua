local scratch = require "spec.support.scratch"
local toy = require "spec.support.toy"
local z = require "zlua"

local function round_trip(state)
  local folder = scratch.folder()
  z.checkpoint.save(folder, { state = state })
  return z.checkpoint.load(folder, {})
end

local function nested(depth)
  local value = "leaf"
  for _ = 1, depth do
    value = { [0.5] = value }
  end
  return value
end

describe("a loop's own state", function()
  it("is nil before the first checkpoint", function()
    assert.is_nil(z.checkpoint.load(scratch.folder(), {}))
    assert.is_nil(z.checkpoint.load(scratch.folder() .. "/missing", {}))
  end)

  it("keeps every number's bits", function()
    local numbers = {
      math.huge,
      -math.huge,
      0 / 0,
      -1 / math.huge,
      0,
      0.1,
      2 ^ 53 + 2,
      -2 ^ 63,
      2 ^ 64,
      1e308,
      5e-324,
    }
    assert.same_bits(numbers, round_trip(numbers))
  end)

  it("keeps tables of any keys, and strings of any bytes", function()
    local state = {
      sparse = { [1] = "a", [3] = "c", [-1] = 0, [1.5] = 1, [math.huge] = 2 },
      mixed = { 1, 2, name = "x", [true] = false, [false] = true, ["1"] = "text" },
      bytes = { "\0\255\r\n", "naïve \239\187\191", "", ["\200"] = 1, [""] = 2 },
      look_alikes = { { ["$number"] = "inf" }, { ["$tensor"] = {} }, { ["$pairs"] = {} }, "nan" },
      empty = {},
    }
    assert.same(state, round_trip(state))
    assert.same(nested(30), round_trip(nested(30)))
    assert.same({ 7, false, "text" }, { round_trip(7), round_trip(false), round_trip("text") })
  end)

  it("keeps tensors, with their dtypes and shapes", function()
    local state = {
      z.randn(3, 4):transpose(1, 2),
      toy.integers { 2 ^ 50 + 1 },
      z.tensor(1.5),
      z.zeros(0, 2),
      z.randn(4):gt(0),
      z.randn(4):to("bfloat16"),
      z.randn(4):to("float16"),
      z.randn(2):requires_grad(true):square(),
    }
    local loaded = round_trip(state)
    for i, tensor in ipairs(state) do
      assert.same(
        { tensor:dtype(), tensor:shape(), tensor:totable() },
        { loaded[i]:dtype(), loaded[i]:shape(), loaded[i]:totable() }
      )
    end
  end)

  it("is refused, by name, if it cannot be saved", function()
    local folder, cycle = scratch.folder(), {}
    cycle.left, cycle.right = cycle, cycle
    z.checkpoint.save(folder, { state = { step = 1 } })
    for _, case in ipairs {
      { { a = { print } }, "state.a.1 is a function" },
      { { log = io.stdout }, "state.log is a userdata" },
      { { model = toy.vectors(1) }, "state.model is an object" },
      { { [{}] = 1 }, "state has a table as a key" },
      { cycle, "contains itself" },
      { nested(31), "more than 30 deep" },
    } do
      assert.fails(function() z.checkpoint.save(folder, { state = case[1] }) end, case[2])
    end
    assert.same({ step = 1 }, z.checkpoint.load(folder, {}))
  end)
end)

describe("z.checkpoint", function()
  it("refuses what is not a job, and parts that were not saved", function()
    local folder, model = scratch.folder(), toy.vectors(1)
    for _, case in ipairs {
      { { modle = model }, "model" },
      { { model = 3 }, "model must be a module" },
      { { model = model, optimizer = model }, "optimizer must be" },
      { { data = {} }, "data must be a loader" },
      { { optimizer = z.optim.SGD(model) }, "not in the model" },
      { {}, "keep must be", { keep = 0 } },
    } do
      assert.fails(function() z.checkpoint.save(folder, case[1], case[3]) end, case[2])
    end
    z.checkpoint.save(folder, {})
    assert.fails(function() z.checkpoint.load(folder, { model = model }) end, "holds no model")
  end)
end)
