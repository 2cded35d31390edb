-- ranks: 2
local z = require "zlua"

local Shard, Replicate, distribute = z.dist.Shard, z.dist.Replicate, z.dist.distribute
local rank = z.dist.rank()

-- It returns a tensor's tile as well, since a model's own results are gathered.
local Holder = z.nn.Module:extend("Holder")
function Holder:init(layer) self.layer = layer end
function Holder:forward(x)
  local y = self.layer(x)
  return y, y:tile(), y:spec()
end

local function laid_out(layer, mode)
  local model = Holder(layer)
  distribute(model, { layer = mode })
  return model
end

local function worked_linear()
  local layer = z.nn.Linear(4, 2)
  layer.weight = z.nn.Parameter(z.tensor { { 1, 2, 3, 4 }, { 5, 6, 7, 8 } })
  layer.bias = z.nn.Parameter(z.tensor { 10, 20 })
  return layer
end

local function worked_embedding()
  local layer = z.nn.Embedding(3, 2)
  layer.weight = z.nn.Parameter(z.tensor { { 1, 2 }, { 3, 4 }, { 5, 6 } })
  return layer
end

local function ids(values) return z.tensor(values, { dtype = "int64" }) end

local function traffic(fn)
  local before = z.dist.stats()
  fn()
  local spent = z.dist.stats()
  for key, value in pairs(before) do
    spent[key] = spent[key] - value
  end
  return spent
end

local function gpt2(values)
  local family = require "zlua.models.gpt2_format"
  local config = { n_embd = 12, n_head = 2, n_layer = 1, n_positions = 8, vocab_size = 11 }
  for key, value in pairs(values) do
    config[key] = value
  end
  z.seed(1)
  return family.Model(family.configure(config, "the spec"))
end

local function specs_of(model)
  local specs = {}
  for name, parameter in model:named_parameters() do
    specs[name] = { tostring(parameter:spec()), parameter:tile():totable() }
  end
  return specs
end

describe("Linear", function()
  local whole, own = { 27, 61 }, { ({ 27, 61 })[rank + 1] }
  local rows, columns =
    { { { 1, 2, 3, 4 } }, { { 5, 6, 7, 8 } } }, { { { 1, 2 }, { 5, 6 } }, { { 3, 4 }, { 7, 8 } } }
  for _, case in ipairs {
    { "column", weights = rows, bias = { 10 + 10 * rank }, output = own, name = "column" },
    {
      { "column", gather = true },
      weights = rows,
      bias = { 10 + 10 * rank },
      output = whole,
      name = "gathered column",
    },
    { "row", weights = columns, bias = { 10, 20 }, output = whole, name = "row" },
  } do
    it(("in %s mode gives the worked case"):format(case.name), function()
      local model = laid_out(worked_linear(), case[1])
      assert.same(case.weights[rank + 1], model.layer.weight:tile():totable())
      assert.same(case.bias, model.layer.bias:tile():totable())
      local x = z.tensor({ 1, 1, 2, 2 }):requires_grad(true)
      local y, tile = model(x)
      assert.same(case.output, tile:totable())
      assert.same(whole, y:tile():totable())
      y:backward(z.ones(2))
      assert.same({ 6, 8, 10, 12 }, x:grad():totable())
      assert.same({ { 1, 1, 2, 2 }, { 1, 1, 2, 2 } }, model.layer.weight:grad():totable())
      assert.same({ 1, 1 }, model.layer.bias:grad():totable())
    end)
  end

  it("costs one all-reduce each way, column then row", function()
    local model = z.nn.Sequential(z.nn.Linear(3, 8), z.nn.ReLU(), z.nn.Linear(8, 3))
    local names = {}
    for name, module in model:named_modules() do
      if module.weight then names[#names + 1] = name end
    end
    distribute(model, { [names[1]] = "column", [names[2]] = "row" })
    local x, y = z.ones(5, 3):requires_grad(true), nil
    for _, pass in ipairs { function() y = model(x) end, function() y:sum():backward() end } do
      local spent = traffic(pass)
      assert.same({ 1, 0, 0 }, { spent.all_reduces, spent.all_gathers, spent.all_to_alls })
    end
  end)
end)

describe("Embedding", function()
  local whole = { { 5, 6 }, { 1, 2 }, { 5, 6 } }
  local columns = { { 1 + rank }, { 3 + rank }, { 5 + rank } }
  for _, case in ipairs {
    {
      "row",
      weight = rank == 0 and { { 1, 2 }, { 3, 4 } } or { { 5, 6 } },
      output = whole,
      name = "row",
    },
    {
      "column",
      weight = columns,
      output = { columns[3], columns[1], columns[3] },
      name = "column",
    },
    { { "column", gather = true }, weight = columns, output = whole, name = "gathered column" },
  } do
    it(("in %s mode serves every id"):format(case.name), function()
      local model = laid_out(worked_embedding(), case[1])
      assert.same(case.weight, model.layer.weight:tile():totable())
      local y, tile = model(ids { 2, 0, 2 })
      assert.same(case.output, tile:totable())
      assert.same(whole, y:tile():totable())
      y:backward(z.tensor { { 1, 2 }, { 3, 4 }, { 5, 6 } })
      assert.same({ { 3, 4 }, { 0, 0 }, { 6, 8 } }, model.layer.weight:grad():totable())
      assert.fails(function() model(ids { 3 }) end, "token id")
    end)
  end
end)

describe("GPT-2's layout", function()
  local function passes(values)
    local model, tokens, loss = gpt2(values), ids { { 1, 5, 10, 0 }, { 7, 7, 2, 9 } }, nil
    distribute(model, z.models.layout(model))
    return traffic(function() loss = model:loss(tokens, tokens) end),
      traffic(function() loss:backward() end)
  end

  it("costs two all-reduces a block each way, and one for the vocabulary", function()
    for blocks = 1, 3 do
      local forward, backward = passes { n_layer = blocks }
      assert.same(
        { 2 * blocks + 1, 1, 0 },
        { forward.all_reduces, forward.all_gathers, forward.all_to_alls }
      )
      assert.same(
        { 2 * blocks + 1, 0, 0 },
        { backward.all_reduces, backward.all_gathers, backward.all_to_alls }
      )
    end
  end)

  it(
    "never gathers logits for the loss, so a larger vocabulary sends no more",
    function() assert.same({ passes { vocab_size = 11 } }, { passes { vocab_size = 1001 } }) end
  )

  it("gives the whole model's logits, over a vocabulary that does not divide", function()
    local model, tokens = gpt2({}):eval(), ids { { 1, 5, 10, 0 } }
    local expected = model(tokens):totable()
    distribute(model, z.models.layout(model))
    assert.close(expected, model(tokens):tile())
  end)
end)

describe("distribute", function()
  it("leaves a model that an optimizer steps and clips without z.shard", function()
    local function stepped(mode)
      local model = mode and laid_out(worked_linear(), mode) or Holder(worked_linear())
      local optimizer = z.optim.SGD(model, { lr = 1, clip = 0.5 })
      model(z.tensor { 1, 1, 2, 2 }):sum():backward()
      return { optimizer:step(), model.layer.weight, model.layer.bias }
    end
    assert.close(math.sqrt(22), stepped("row")[1])
    assert.close(stepped(), stepped "row")
    assert.close(stepped(), stepped "column")
  end)

  it(
    "starts ranks that were seeded differently from the first one's parameters and buffers",
    function()
      local function made(seed)
        z.seed(seed)
        local model = Holder(z.nn.Linear(4, 2))
        model.offset = z.nn.Buffer(z.randn(3))
        return model
      end
      local first, model = made(0), made(rank)
      distribute(model, { layer = "row" })
      assert.same_bits(first.layer.weight, model.layer.weight)
      assert.same_bits(first.layer.bias, model.layer.bias)
      assert.same_bits(first.offset, model.offset)
    end
  )
end)

describe("a user's own mode", function()
  local Gate = z.nn.Module:extend("Gate")
  function Gate:init()
    self.up, self.down = z.nn.Parameter(z.randn(6, 3)), z.nn.Parameter(z.randn(2, 6))
    self.scale = z.nn.Parameter(z.randn(6))
  end
  function Gate:forward(x) return z.linear(z.linear(x, self.up):tanh() * self.scale, self.down) end

  z.dist.register(Gate, "inner", function(_, group, options)
    local function along(dim) return Shard({ dim }, { group:size() }, group) end
    return { up = along(1), down = along(-1), scale = options.scale and along(1) or nil }
  end)

  local function outcome(class, mode)
    z.seed(3)
    local model, x = Holder(class()), z.randn(4, 3):requires_grad(true)
    if mode then distribute(model, { layer = mode }) end
    local y, gate = model(x), model.layer
    y:square():sum():backward()
    return { y, x:grad(), gate.up:grad(), gate.down:grad(), gate.scale:grad() }, gate
  end

  it("gives the whole module's values and gradients, in subclasses too", function()
    for _, scale in ipairs { false, true } do
      local found, gate =
        outcome(scale and Gate:extend("WideGate") or Gate, { "inner", scale = scale })
      assert.same(
        { { 2, 3 }, { scale and 3 or 6 } },
        { gate.down:tile():shape(), gate.scale:tile():shape() }
      )
      assert.close(outcome(Gate), found)
    end
  end)

  it("is refused if it names a field that is not a parameter, or gives no spec", function()
    local Odd = Gate:extend("Odd")
    z.dist.register(Odd, "stray", function() return { missing = Shard({ 1 }, { 2 }) } end)
    z.dist.register(Odd, "number", function() return { up = 1 } end)
    z.dist.register(Odd, "nothing", function() end)
    assert.fails(function() laid_out(Odd(), "stray") end, "layer.missing cannot be")
    assert.fails(function() laid_out(Odd(), "number") end, "layer.up")
    assert.fails(function() laid_out(Odd(), "nothing") end, "a table of specs")
    assert.fails(function() laid_out(Odd(), "row") end, "use inner or nothing or number or stray")
  end)
end)

describe("on every rank, and with what would work,", function()
  local function refused(fn, ...)
    for _, text in ipairs { ... } do
      assert.fails(fn, text)
    end
    assert.equal(2, z.dist.all_reduce(1))
  end

  local function refused_layout(model, layout, ...)
    local before = specs_of(model)
    refused(function() distribute(model, layout) end, ...)
    assert.same(before, specs_of(model))
  end

  local function moving(x, ...)
    local spec = Shard(...)
    return function() x:redistribute(spec) end
  end

  it("parts that do not multiply to the group's size are refused", function()
    refused(function() Shard({ 1, 2 }, { 2, 2 }) end, "must multiply to the group's 2 ranks")
    refused(function() Shard({ 1, 2 }, { -1, -2 }) end, "a number of parts")
    refused(function() z.dist.Group { tp = 3 } end, "use 1 or 2")
  end)

  it("a repeated or missing dim is refused", function()
    refused(function() Shard({ 1, 1 }, { 1, 2 }) end, "name it once")
    refused(moving(z.ones(2, 2), { 2, -1 }, { 1, 2 }), "name it once")
    refused(moving(z.ones(2, 2), { 3 }, { 2 }), "dim 3", "[2, 2]")
    refused(moving(z.ones {}, { 1 }, { 2 }), "dim")
    refused(function() Shard({ 0 }, { 2 }) end, "a dim")
    refused(function() Shard({}, {}) end, "a number of parts for each")
    refused(function() Shard({ 1 }, { 1, 2 }) end, "a number of parts for each")
  end)

  it("extents and heads that do not divide are refused", function()
    refused(moving(z.ones(4, 3), { 2 }, { 2 }), "dim 2 of shape [4, 3]", "must be a multiple")
    refused_layout(
      Holder(z.nn.Linear(4, 9)),
      { layer = "column" },
      "9 features",
      "1, 3 or 9",
      "in layer"
    )
    local model = gpt2 { n_head = 3 }
    refused_layout(model, z.models.layout(model), "3 heads", "tp may be 1 or 3", "h.1.attn.c_attn")
  end)

  it("mixed groups are refused, though an unset one goes with any", function()
    local grid = z.dist.Group { tp = 2 }
    local alone, cut = Shard({ 1 }, { 1 }, grid.dp), Shard({ 1 }, { 2 }, grid.tp)
    for _, from in ipairs { cut, Replicate(grid.tp) } do
      local x = z.ones(2, 2):redistribute(from)
      for _, to in ipairs { alone, Replicate(grid.dp) } do
        refused(function() x:redistribute(to) end, "different process groups", "z.dist.Replicate()")
        assert.equal(to, x:redistribute(Replicate()):redistribute(to):spec())
      end
      assert.equal(cut, x:redistribute(Replicate(grid.tp)):redistribute(cut):spec())
    end
    local x, y = z.ones(2, 2):redistribute(cut), z.ones(2, 2):redistribute(alone)
    refused(function() return x + y end, "different process groups")
    refused(function() z.linear(x:t(), y:t()) end, "different process groups")
    refused(
      function() return x + z.ones(2, 2):redistribute(Replicate(grid.dp)) end,
      "different process groups"
    )
  end)

  it("a pattern that matches nothing, or twice, is refused", function()
    local model = gpt2 {}
    refused_layout(model, { wte = "row", ["h.*.mlp.fc"] = "row" }, "'h.*.mlp.fc'", "h.*.mlp.c_fc")
    refused_layout(model, { wte = "row", ["*"] = "row" }, "matches both")
    refused_layout(model, { wte = "row", wpe = "rows" }, "use column or row")
    refused_layout(model, { wte = "row", ln_f = "row" }, "z.dist.register")
    refused_layout(model, { wte = { "row", gahter = true } }, "gahter")
  end)

  it("two cuts of a tied weight, or a cut that comes too late, are refused", function()
    local model = Holder(z.nn.Linear(4, 4))
    model.other = z.nn.Linear(4, 4)
    model.other.weight = model.layer.weight
    refused_layout(model, { layer = "row", other = "column" }, "by a tie")
    model(z.ones(4)):sum():backward()
    refused_layout(model, { layer = "row" }, "has a gradient")
    model = Holder(z.nn.Linear(4, 4))
    z.shard(model)
    refused_layout(model, { layer = "row" }, "before z.shard")
  end)
end)
