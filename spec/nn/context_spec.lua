-- ranks: 1 2
local command = require "spec.support.command"
local z = require "zlua"

local nn, dist = z.nn, z.dist
local rank, size = dist.rank(), dist.size()

local function rows() return dist.Shard({ 1 }, { size }) end
local function columns() return dist.Shard({ 2 }, { size }) end
local function whole(tensor) return tensor:redistribute(dist.Replicate()) end
local function meta(fn) return z.init({ device = "meta" }, fn) end
local function linear() return nn.Linear(4, 6) end

local function holding(fields)
  local module = nn.Module()
  for name, value in pairs(fields) do
    module[name] = value
  end
  return module
end

local function assert_holders(expected, parameter)
  local holders = parameter:modules()
  assert.equal(#expected, #holders)
  for i, module in ipairs(expected) do
    assert.equal(module, holders[i])
  end
end

local function assert_plain(parameter)
  assert.equal("float32", parameter:dtype())
  assert.equal("cpu", parameter:device())
  assert.equal(dist.Replicate(), parameter:spec())
end

describe("z.init", function()
  it("gives a parameter the dtype, device, group and spec as it is made", function()
    local group = dist.Group()
    local options = { device = "cpu", dtype = "bfloat16", group = group, spec = rows() }
    local values = { { 1, 2 }, { 3, 4 } }
    z.init(options, function()
      local parameter = nn.Parameter(z.tensor(values))
      assert.equal("bfloat16", parameter:dtype())
      assert.equal("cpu", parameter:device())
      assert.equal(group, parameter:spec():group())
      assert.equal(rows(), parameter:spec())
      assert.same({ 2, 2 }, parameter:shape())
      assert.same(size == 1 and values or { values[rank + 1] }, parameter:tile():totable())
      assert.is_true(parameter:requires_grad())
    end)
  end)

  it("gives the device to a parameter that is made from a meta value", function()
    local value = meta(function() return z.ones(2) * 3 end)
    local parameter = z.init(
      { device = "cpu", spec = rows() },
      function() return nn.Parameter(value) end
    )
    assert.equal("cpu", parameter:device())
    assert.same({ 3, 3 }, whole(parameter):totable())
  end)

  it("puts a replicated parameter in the group, however that is given", function()
    local group = dist.Group({ tp = size }).dp
    for _, options in ipairs { { group = group }, { spec = dist.Replicate(group) } } do
      assert.equal(dist.Replicate(group), z.init(options, linear).weight:spec())
    end
  end)

  it("leaves plain tensors alone, and the dtype of an integer parameter", function()
    z.init({ dtype = "float16", spec = rows() }, function()
      assert_plain(z.ones(2))
      local ids = nn.Parameter(z.arange(4))
      assert.equal("int64", ids:dtype())
      assert.equal(rows(), ids:spec())
    end)
  end)

  it("keeps a frozen parameter frozen, through a step", function()
    local model = z.init({ spec = rows() }, function()
      local layer = linear()
      layer.bias:requires_grad(false)
      return layer
    end)
    local weight, bias = whole(model.weight):totable(), whole(model.bias):totable()
    z.shard(model)
    whole(model(z.ones(1, 4))):sum():backward()
    z.optim.SGD(model, { lr = 1 }):step()
    assert.is_false(model.bias:requires_grad())
    assert.same_bits(bias, whole(model.bias))
    assert.close(z.tensor(weight) - 1, whole(model.weight))
  end)

  it("never holds more than its tiles of the layers made so far", function()
    local function held()
      collectgarbage()
      collectgarbage()
      require("zlua.native").settle() -- a late stream holds what it has yet to read
      return z.memory.stats().ram.parameter
    end
    local before = held()
    z.init({ spec = rows() }, function()
      local layers = {}
      for i = 1, 3 do
        layers[i] = nn.Embedding(256, 256)
        assert.equal(#layers * 256 * 256 * 4 / size, held() - before)
      end
    end)
  end)

  it("nests: the inner options win, and the others are inherited", function()
    z.init({ device = "meta", dtype = "bfloat16", spec = rows() }, function()
      local function made(options)
        local weight = z.init(options, linear).weight
        return { weight:device(), weight:dtype(), tostring(weight:spec()) }
      end
      assert.same({ "meta", "float16", tostring(rows()) }, made { dtype = "float16" })
      assert.same({ "cpu", "bfloat16", tostring(rows()) }, made { device = "cpu" })
      assert.same({ "meta", "bfloat16", "Replicate" }, made { spec = dist.Replicate() })
      assert.same({ "meta", "bfloat16", tostring(rows()) }, made {})
    end)
    assert_plain(linear().weight)
  end)

  it("is restored after an error, which it passes on as it is", function()
    local failure = {}
    local function fail()
      z.init({ device = "meta", dtype = "float16", spec = rows() }, function() error(failure) end)
    end
    z.init({ dtype = "bfloat16" }, function()
      assert.equal(failure, select(2, pcall(fail)))
      local weight = linear().weight
      assert.same({ "cpu", "bfloat16" }, { weight:device(), weight:dtype() })
      assert.is_false(weight:spec():is_shard())
    end)
    assert.is_false((pcall(fail)))
    assert_plain(linear().weight)
  end)

  it("returns just what the body does", function()
    assert.equal(0, select("#", z.init({}, function() end)))
    assert.equal(1, select("#", z.init({ spec = rows() }, linear)))
    assert.same({ 1, nil, 3 }, { z.init({}, function() return 1, nil, 3 end) })
  end)

  it("refuses bad options by name, and runs nothing", function()
    local function refused(options, text)
      assert.fails(function() z.init(options, error) end, text)
      assert_plain(linear().weight)
    end
    refused({ devise = "meta" }, "devise")
    refused({ device = "tpu" }, "z.init: device")
    refused({ dtype = "int64" }, "z.init: dtype")
    refused({ group = 2 }, "z.init: group must be a process group")
    refused({ spec = "row" }, "z.init: spec must be a z.dist.Shard")
    if size > 1 then
      refused({ group = dist.Group().tp, spec = rows() }, "another process group")
    end
  end)
end)

describe("a spec that does not fit", function()
  it("leaves the parameter replicated, and is reported with its name and the reason", function()
    local model, fallbacks = z.init(
      { dtype = "float16", spec = columns() },
      function() return nn.Sequential(linear(), nn.Embedding(2, 3)) end
    )
    assert.equal(columns(), model[1].weight:spec())
    assert.is_false(model[1].bias:spec():is_shard())
    assert.equal("float16", model[1].bias:dtype())
    assert.equal(size, #fallbacks)
    assert.equal("1.bias", fallbacks[1].name)
    assert.matches("dim 2", fallbacks[1].reason)
    if size == 2 then
      assert.equal("2.weight", fallbacks[2].name)
      assert.matches("[2, 3] does not divide into 2", fallbacks[2].reason, 1, true)
      assert.same({ 2, 3 }, model[2].weight:tile():shape())
    end
  end)

  it("is reported after all of the body's results", function()
    local _, label, fallbacks = z.init({ spec = columns() }, function() return linear(), "a" end)
    assert.equal("a", label)
    assert.equal("bias", fallbacks[1].name)
  end)

  it("is reported by z.convert until the parameter is cut", function()
    local model
    z.init({ spec = columns() }, function() model = linear() end)
    assert.equal("bias", select(2, z.convert(model, {}))[1].name)
    assert.same({}, select(2, z.convert(model, { spec = rows() })))
    assert.equal(rows(), model.bias:spec())
  end)
end)

describe("a tied parameter", function()
  local Borrower = nn.Module:extend("Borrower")
  function Borrower:init(weight) self.weight = weight end

  local ties = {
    ["by assignment"] = function(weight)
      local layer = linear()
      layer.weight = weight
      return layer
    end,
    ["through a constructor"] = Borrower,
    ["with rawset"] = function(weight) return rawset(nn.Module(), "weight", weight) end,
    ["in a plain table"] = function(weight) return holding { list = { { weight } } } end,
    ["under two names"] = function(weight) return holding { a = weight, b = weight } end,
  }
  for _, how in ipairs {
    "by assignment",
    "through a constructor",
    "with rawset",
    "in a plain table",
    "under two names",
  } do
    it("stays one object and lists its modules, when tied " .. how, function()
      local model = z.init({ device = "meta", dtype = "bfloat16", spec = rows() }, function()
        local first = nn.Embedding(6, 4)
        return nn.Sequential(first, ties[how](first.weight))
      end)
      assert.equal(model[2].bias and 2 or 1, #model:parameters())
      assert_holders({ model[1], model[2] }, model[1].weight)
    end)
  end

  it("follows ties that are made or undone afterwards", function()
    local model = z.init({}, function() return nn.Sequential(linear(), linear()) end)
    local own = model[2].weight
    model[2].weight = model[1].weight
    assert_holders({ model[1], model[2] }, model[1].weight)
    assert_holders({}, own)
    model[2].weight = own
    assert_holders({ model[1] }, model[1].weight)
  end)

  it("lists the modules of several models, in the order that those were made", function()
    local models = {}
    for i = 1, 8 do
      models[i] = z.init({}, linear)
      models[i].weight = models[1].weight
    end
    assert_holders(models, models[1].weight)
  end)

  it("gets the gradients of all its uses", function()
    local model = z.init({ spec = rows() }, function()
      local table_of_ids = nn.Embedding(2, 2)
      table_of_ids.weight = nn.Parameter(z.tensor { { 1, 2 }, { 3, 4 } })
      return nn.Sequential(table_of_ids, Borrower(table_of_ids.weight))
    end)
    whole(z.linear(model[1](z.arange(1)), model[2].weight)):sum():backward()
    assert.same({ { 5, 8 }, { 1, 2 } }, whole(model[1].weight:grad()):totable())
  end)
end)

describe("a meta model", function()
  local function build()
    z.seed(7)
    return holding {
      zeros = nn.Parameter(z.zeros(4, 6) + 2),
      ones = nn.Parameter(1 - z.ones(4, 6) * 3),
      normal = nn.Parameter(z.randn(4, 6) / 50 - 1),
      layer = linear(),
    }
  end

  for _, dtype in ipairs { "float32", "bfloat16" } do
    it(
      ("is filled with the %s values that it would have had, under any spec"):format(dtype),
      function()
        local expected = z.init({ dtype = dtype }, build)
        assert.same({ 2, -2 }, { expected.zeros[1][1]:item(), expected.ones[1][1]:item() })
        for _, spec in ipairs { dist.Replicate(), rows(), columns() } do
          for _, fill in ipairs { z.shard, function(model) z.convert(model, { device = "cpu" }) end } do
            local model = z.init({ device = "meta", dtype = dtype, spec = spec }, build)
            assert.equal("meta", model.normal:device())
            z.randn(3) -- a later draw must not show
            fill(model)
            for i, parameter in ipairs(model:parameters()) do
              assert.same_bits(expected:parameters()[i], whole(parameter))
            end
          end
        end
      end
    )
  end

  it("refuses any other use of its values, sharded or not", function()
    for _, spec in ipairs { dist.Replicate(), rows() } do
      local layer = z.init({ device = "meta", spec = spec }, linear)
      for _, use in ipairs {
        function() return layer(z.ones(1, 4)) end,
        function() return layer.bias:exp() end,
        function() return layer.bias + layer.bias end,
        function() return layer.bias * z.ones(6) end,
        function() return layer.bias:copy_(z.ones(6)) end,
        function() return layer.bias:tile():totable() end,
        function() return whole(layer.bias) end,
      } do
        assert.fails(use, "meta")
      end
    end
  end)

  for kind, make in pairs { parameter = nn.Parameter, buffer = nn.Buffer } do
    it(("may not mix meta and valued %ss, and the error names one of each"):format(kind), function()
      local function mixed()
        return holding {
          hollow = meta(function() return make(z.ones(2)) end),
          solid = make(z.tensor { 1, 2 }),
        }
      end
      local text = ("the %s hollow is meta, but solid has values"):format(kind)
      assert.fails(function() meta(mixed) end, text)
      assert.fails(function()
        meta(function() return mixed(), 1 end)
      end, text)
      assert.fails(function() z.convert(mixed(), {}) end, text)
      assert.fails(function() z.shard(mixed()) end, text)
      assert_plain(linear().weight)
    end)
  end

  it("may have valued buffers", function()
    local model = meta(
      function() return holding { layer = linear(), angles = nn.Buffer(z.tensor { 1, 2 }) } end
    )
    z.shard(model)
    assert.same({ 1, 2 }, model.angles:totable())
  end)

  it("of 7 billion parameters is built within 100 MiB", function()
    if rank > 0 then return end
    local result = command.lua(
      [[
        local z = require "zlua"
        z.set_threads(1)
        local nn, width, blocks = z.nn, 4096, {}
        local model = z.init({ device = "meta", spec = z.dist.Shard({ 1 }, { z.dist.size() }) }, function()
          for i = 1, 34 do
            blocks[i] = nn.Sequential(
              nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width),
              nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width))
          end
          return nn.Sequential(nn.Embedding(50000, width), unpack(blocks))
        end)
        local count = 0
        for _, parameter in ipairs(model:parameters()) do count = count + parameter:numel() end
        local peak = z.dist.all_reduce(z.memory.stats().peak_resident, { op = "max" })
        if z.dist.rank() == 0 then print(count, peak) end
      ]],
      { ranks = size > 1 and size or nil }
    )
    assert.equal("", result.stderr)
    local count, peak = result.stdout:match("^(%d+)%s+(%d+)")
    assert.is_true(tonumber(count) > 7e9, count)
    assert.is_true(tonumber(peak) > 2 ^ 20 and tonumber(peak) < 100 * 2 ^ 20, peak)
  end)
end)

describe("a buffer", function()
  local function norm() return nn.BatchNorm(4) end

  it("keeps its dtype and is never sharded", function()
    local options = { device = "cpu", dtype = "bfloat16", spec = rows() }
    for _, model in ipairs { z.init(options, norm), (z.convert(norm(), options)) } do
      assert.equal(rows(), model.weight:spec())
      assert_plain(model.running_var)
      assert.same({ 1, 1, 1, 1 }, model.running_var:tile():totable())
    end
    assert.fails(function() nn.Buffer(z.ones(4):redistribute(rows())) end, "never sharded")
  end)

  it("follows the device", function()
    local model = meta(norm)
    assert.equal("meta", model.running_var:device())
    z.convert(model, { device = "cpu" })
    assert.equal("cpu", model.running_var:device())
    assert.same({ 1, 1, 1, 1 }, model.running_var:totable())
  end)
end)

describe("z.convert", function()
  it("converts parameters that were attached later, in place, with their ties", function()
    local options = { dtype = "bfloat16", spec = rows() }
    local model = z.init(options, function() return nn.Sequential(linear(), linear()) end)
    local late = nn.Parameter(z.tensor { 1, 2 }):requires_grad(false)
    model[1].gate, model[2].gate, model[3] = late, late, linear()
    assert_plain(late)
    local converted, fallbacks = z.convert(model, options)
    assert.equal(model, converted)
    assert.same({}, fallbacks)
    assert.equal(7, #model:parameters())
    for _, parameter in ipairs(model:parameters()) do
      assert.equal("bfloat16", parameter:dtype())
      assert.equal(rows(), parameter:spec())
    end
    assert_holders({ model[1], model[2] }, late)
    assert.same({ 1, 2 }, whole(late):totable())
    assert.is_false(late:requires_grad())
  end)

  it("keeps the spec of a parameter that is already cut", function()
    local model = z.convert(z.init({ spec = columns() }, linear), { spec = rows() })
    assert.equal(columns(), model.weight:spec())
  end)

  it("gives values to the meta part of a mixed model", function()
    local model = z.convert(nn.Sequential(linear(), meta(linear)), { device = "cpu" })
    assert_plain(model[2].weight)
  end)

  local refusals = {
    { "2.bias has a gradient", function(layer) layer(z.ones(1, 4)):sum():backward() end },
    { "2.bias is already in a chunk", z.shard },
    { "2.extra is meta", function(layer) layer.extra = meta(linear).bias end },
  }
  for _, case in ipairs(refusals) do
    it("changes nothing when " .. case[1], function()
      local model = nn.Sequential(linear(), linear())
      case[2](model[2])
      assert.fails(function() z.convert(model, { dtype = "bfloat16", spec = rows() }) end, case[1])
      assert_plain(model[1].weight)
    end)
  end

  it("refuses to make values meta, and what is not a model", function()
    assert.fails(function() z.convert(linear(), { device = "meta" }) end, "bias has values")
    assert.fails(function() z.convert({}, {}) end, "a module")
  end)
end)

describe("a printed model", function()
  it("shows each parameter's shape, spec, chunk and tier", function()
    local model = z.init({ device = "meta", spec = columns() }, linear)
    local text = [[
Linear, with 30 weights
  parameter  shape   dtype    spec                        chunk  tier
  bias       [6]     float32  Replicate                   %s
  weight     [6, 4]  float32  Shard(dims [2], parts [%d])  %s]]
    assert.equal(text:format("-      meta", size, "-      meta"), tostring(model))
    z.shard(model, { strategy = "per_tensor" })
    assert.equal(text:format("1      ram", size, "2      ram"), tostring(model))
  end)

  it("shows a parameter that has spilled", function()
    local model = linear()
    require("zlua.native").evict(model.weight)
    require("zlua.native").settle()
    assert.matches("[6, 4]  float32  Replicate  -      disk", tostring(model), 1, true)
  end)
end)

describe("a model that z.init tiles, on ranks that were seeded differently", function()
  it("has the same whole parameters on all of them once it is sharded", function()
    z.seed(z.dist.rank())
    local spec = z.dist.Shard({ 1 }, { size })
    local model = z.init({ spec = spec }, function()
      local module = z.nn.Module()
      module.cut, module.whole = z.nn.Parameter(z.randn(2 * size)), z.nn.Parameter(z.randn())
      return module
    end)
    z.shard(model)
    assert.equal(z.dist.broadcast(model.whole:item()), model.whole:item())
  end)
end)
