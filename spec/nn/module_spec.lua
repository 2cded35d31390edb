local command = require "spec.support.command"
local toy = require "spec.support.toy"
local z = require "zlua"

local nn = z.nn

local function parameter() return nn.Parameter(z.ones(1)) end

local function names(iterator)
  local list = {}
  for name in iterator do
    list[#list + 1] = name
  end
  return table.concat(list, " ")
end

describe("a module", function()
  it("finds parameters in fields and plain tables, however late they came", function()
    local model = nn.Module()
    model.list, model.plain, model.count = {}, z.ones(1), nn.Buffer(z.ones(1))
    assert.same({}, model:parameters())
    model.list[10], model.list[2], model.list.a = parameter(), nn.Linear(1, 1), { parameter() }
    model.frozen = parameter():requires_grad(false)
    assert.equal(
      "frozen list.2.bias list.2.weight list.10 list.a.1",
      names(model:named_parameters())
    )
    assert.equal("count", names(model:named_buffers()))
    assert.equal(" list.2", names(model:named_modules()))
  end)

  it("lists a tied parameter once, and survives cycles", function()
    local model = toy.vectors(1)
    model.tied = { model.p1, model }
    assert.equal("p1", names(model:named_parameters()))
  end)

  it("refuses keys that ranks cannot put in one order", function()
    local model = nn.Module()
    model.by_table = { [{}] = parameter() }
    assert.fails(function() model:parameters() end, "keyed by a table")
  end)

  it("has the same order in every process", function()
    local source = [[
      local z = require "zlua"
      local model = z.nn.Module()
      for key in ("q w e r t y u i o p"):gmatch("%a") do
        model[key] = z.nn.Parameter(z.ones(1))
      end
      for name in model:named_parameters() do io.write(name) end
    ]]
    for _ = 1, 3 do
      assert.equal("eiopqrtuwy", command.lua(source).stdout)
    end
  end)

  it("inherits, and passes any values through forward", function()
    local Base = nn.Module:extend("Base")
    function Base:forward(...) return self.first, ... end
    local Derived = Base:extend("Derived")
    function Derived:init(first) self.first = first end
    assert.same({ 1, nil, 3 }, { Derived(1)(nil, 3) })
    assert.fails(function() nn.Module:extend("Empty")()() end, "Empty has no forward")
  end)

  it("switches every module inside it with train and eval", function()
    local model = toy.model(0.5)
    assert.equal(model, model:eval())
    assert.is_false(model.blocks[2].drop.training)
    assert.same_bits(toy.model(0)(toy.batch(1)), model(toy.batch(1)))
    assert.is_true(model:train().blocks[2].drop.training)
  end)

  it("adds its path and the user's line to an error, once", function()
    local model = toy.model()
    model.blocks[2].down = nn.Linear(5, 7)
    for _ = 1, 2 do
      local _, message = pcall(model, toy.batch(1))
      assert.matches("^[^\n]*toy%.lua:%d+: linear: [^()]* %(in blocks%.2%.down%)$", message)
    end
  end)

  it("passes on an error that is not a string, and survives runaway recursion", function()
    local model, failure = nn.Module(), {}
    function model.forward() error(failure) end
    assert.equal(failure, select(2, pcall(model)))
    function model:forward() return self() + 1 end
    assert.fails(function() model() end, "stack overflow")
    model:hook {}
    assert.fails(function() model() end, "nested more than")
  end)

  it("may yield from forward", function()
    local model = toy.vectors(1)
    function model.forward() return coroutine.yield(1) end
    local resume = coroutine.wrap(function() return model() end)
    assert.same({ 1, 2 }, { resume(), resume(2) })
  end)
end)

describe("z.init", function()
  local function meta(fn) return z.init({ device = "meta" }, fn) end

  it("nests, and is restored after an error", function()
    local function device() return z.ones(1):device() end
    local function nested() return { z.init({ device = "cpu" }, device), z.init({}, device) } end
    assert.same({ "cpu", "meta" }, meta(nested))
    assert.fails(function() meta(error) end, "")
    assert.equal("cpu", device())
  end)

  it("gives a meta tensor a shape but no values", function()
    local huge = meta(function() return nn.Linear(2 ^ 20, 2 ^ 20) end)
    assert.same({ 2 ^ 20, 2 ^ 20 }, huge.weight:shape())
    assert.fails(function() huge.bias:totable() end, "meta")
    assert.fails(function() huge.bias:exp() end, "meta")
    assert.fails(function() return huge.bias + huge.bias end, "meta")
  end)
end)
