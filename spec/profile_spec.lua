local command = require "spec.support.command"
local z = require "zlua"

local function sum(map, seconds_of)
  local total = 0
  for _, value in pairs(map) do
    total = total + seconds_of(value)
  end
  return total
end

local function kernel_seconds(op) return op.forward + op.backward end

local function row_of(text, name)
  return tonumber(text:match("\n *" .. name:gsub("%p", "%%%0") .. " +([%d.]+) +[%d.]+%%"))
end

describe("z.Profile", function()
  it("gives each kernel to its op, and to forward or backward", function()
    local x, weight = z.randn(8, 16), z.nn.Parameter(z.randn(4, 16))
    local profile = z.Profile()
    local loss = profile:run(function() return z.linear(x, weight):sum() end)
    local linear = profile.ops.linear
    assert.same({ 1, 0 }, { linear.kernels, linear.backward })
    assert.is_true(linear.forward > 0)
    assert.equal(linear.forward, profile.products)

    local forward = linear.forward
    profile:run(loss.backward, loss)
    assert.equal(forward, linear.forward)
    assert.is_true(linear.backward > 0)
    assert.equal(2, profile.runs)
    assert.is_true(
      sum(profile.ops, kernel_seconds) + sum(profile.stalls, tonumber) <= profile.seconds
    )
  end)

  it("records nothing between its runs, and adds those up", function()
    local x, profile = z.randn(4), z.Profile()
    profile:run(z.exp, x)
    x:exp():sin()
    profile:run(z.exp, x)
    assert.equal(2, profile.ops.exp.kernels)
    assert.is_nil(profile.ops.sin)
    assert.equal(0, profile.products)
    assert.matches("mean of 2", tostring(profile))
    assert.matches("\n  exp [^\n]* 1\n", tostring(profile))
  end)

  it("passes on arguments, results and errors", function()
    local profile = z.Profile()
    assert.same({ 2, 1 }, { profile:run(function(a, b) return b, a end, 1, 2) })
    assert.fails(function() profile:run(error, "the body's own") end, "the body's own")
    assert.fails(function() profile:run(profile.run, profile, print) end, "inside another")
    assert.fails(function() profile:run(3) end, "the body")
    assert.equal(5, profile:run(tonumber, "5"))
  end)
end)

describe("train.lua --profile", function()
  local function profile_of(flags, options)
    local words = { "train.lua", "--steps", 5, "--seq", 16, "--profile", unpack(flags) }
    local result = command.zlua(words, options)
    assert.equal(0, result.status, result.stderr)
    return result.stdout
  end

  it("divides the steps after the third into parts that add up", function()
    local text = profile_of {}
    assert.matches("mean of 2", text)
    for _, name in ipairs { "linear", "attention", "linear_cross_entropy", "optimizer update" } do
      assert.is_number(row_of(text, name), name)
    end
    local parts = row_of(text, "computing")
      + row_of(text, "stalled on")
      + row_of(text, "Lua and the runtime")
    assert.is_true(math.abs(row_of(text, "total") - parts) < 0.021) -- each is rounded
    assert.same(
      { 0, 0, 0 },
      { row_of(text, "gathers"), row_of(text, "reduces"), row_of(text, "disk") }
    )
  end)

  it("shows the waits for other ranks, once", function()
    local text = profile_of({}, { ranks = 2 })
    assert.equal(1, select(2, text:gsub("rank 0's steps", "")))
    assert.is_true(row_of(text, "stalled on") > 0)
    assert.is_number(row_of(text, "gradient sum"))
    assert.equal(0, row_of(text, "disk"))
  end)
end)
