-- ranks: 1 2
local cases = require "spec.data.cases"
local fixtures = require "spec.models.fixtures"
local support = require "spec.data.support"
local z = require "zlua"

after_each(fixtures.release)

-- Pairs of digits, whose lengths `draw` gives.
local function pairs_file(count, draw)
  math.randomseed(1)
  local rows = {}
  for i = 1, count do
    local length, digit = draw(), string.char(48 + i % 10)
    local prompt = math.random(length - 1)
    rows[i] =
      { prompt = digit:rep(prompt), completion = tostring(i):rep(length):sub(prompt + 1, length) }
  end
  return support.file("a.jsonl", support.jsonl(rows))
end

describe("packing", function()
  it("lays examples end to end, and counts positions within each", function()
    local path = support.file("a.jsonl", '{"prompt": "ab", "completion": "C"}\n{"text": "def"}')
    local micro_batches, labelled = z.data.Loader(path, { seq = 6, pack = true }):micro_batches()
    local ids, labels, positions = micro_batches[1]:read()
    assert.equal("abde", string.char(unpack(ids[1]:totable(), 1, 4)))
    assert.same({ { -100, 67, 101, 102, -100, -100 } }, labels:totable())
    assert.same({ { 0, 1, 0, 1, 0, 0 } }, positions:totable())
    assert.equal(3, labelled)
    assert.is_nil((select(3, z.data.Loader(path, { seq = 6 }):micro_batches()[1]:read())))
  end)

  it("is refused by a model that is not given the positions", function()
    local model = z.models.load(cases.folder .. "model")
    local ids, labels = cases.open("chats.jsonl", { pack = true }):micro_batches()[1]:read()
    assert.fails(function() model(ids) end, "these examples are packed")
    assert.fails(function() model:loss(ids:clone(), labels) end, "these examples are packed")
  end)

  it("keeps every example, cut or whole, once", function()
    local path = pairs_file(200, function() return math.random(2, 40) end)
    local options = { seq = 32, tokenizer = false, shuffle = true, batch = 7 }
    local apart = cases.open(path, options)
    options.pack = true
    local packed = cases.open(path, options)
    local expected, found = cases.shown(apart), cases.shown(packed)
    table.sort(expected)
    table.sort(found)
    assert.same(expected, found)
    assert.is_true(packed.samples < 0.7 * apart.samples)
    assert.matches("[1-9]%d* cut, 0 dropped, packed into " .. packed.samples, packed:describe())
    assert.fails(function() packed:restore(apart:state()) end, "pack was not set, and is now true")
  end)

  for name, case in pairs {
    ["of all sizes"] = { 1000, function() return math.random(20, 250) end },
    ["none of which is short"] = { 1000, function() return math.random(60, 110) end },
    ["too many for one round"] = { 17000, function() return math.random(4, 30) end },
  } do
    it("pads under 3% with examples " .. name, function()
      local data = z.data.Loader(pairs_file(unpack(case)), { seq = 256, pack = true })
      local padding = 100 * (1 - (data.tokens - case[1]) / (data.samples * 256))
      assert.is_true(padding >= 0 and padding < 3, padding)
      assert.matches(("%.1f%% padding"):format(padding), data:describe(), 1, true)
    end)
  end

  local function whole_step(case, layout, path, pack)
    local model, group = fixtures.build(case, layout)
    local data =
      z.data.Loader(path, { seq = 16, batch = 12, micro_batch = 2, epochs = 1, pack = pack })
    local micro_batches, labelled = data:micro_batches(1, group)
    local loss = z.accumulate(micro_batches, function(micro_batch)
      local ids, labels, positions = micro_batch:read()
      return model:loss(ids, labels, { reduction = "sum", positions = positions }) / labelled
    end, { group = group })
    local parameters = {}
    for _, parameter in model:named_parameters() do
      parameters[#parameters + 1] = parameter:requires_grad() and parameter or nil
    end
    -- One step of plain descent shows the whole gradient in the loss that follows.
    local norm = z.optim.SGD(parameters, { lr = 0.1, clip = 1e9 }):step()
    return { loss, norm, (z.trainer.evaluate(model, data)) }, data.samples
  end

  for _, name in ipairs { "gpt2", "llama", "qwen2+lora", "qwen3" } do
    it("leaves the loss and the gradient of " .. name .. " as they were", function()
      local path = pairs_file(12, function() return math.random(2, 12) end)
      local expected = whole_step(fixtures[name], {}, path, false)
      for _, layout in ipairs { {}, { recompute = true, tp = name ~= "gpt2" and z.dist.size() or 1 } } do
        local found, samples = whole_step(fixtures[name], layout, path, true)
        assert.close(expected, found, 1e-5)
        assert.is_true(samples <= 6)
      end
    end)
  end

  it("turns each sequence by its own angles", function()
    local x, cos, sin = z.randn(2, 3, 5, 6), z.randn(2, 5, 3), z.randn(2, 5, 3)
    local turned = z.rope(x, cos, sin)
    for i = 1, 2 do
      assert.same_bits(z.rope(x:narrow(1, i, 1), cos[i], sin[i])[1], turned[i])
    end
    assert.fails(function() z.rope(x, cos, sin[1]) end, "sin must have shape [2, 5, 3]")
  end)

  it("refuses positions of another shape", function()
    local model, ids = fixtures.build(fixtures.llama), fixtures.ids()
    assert.fails(
      function() model:loss(ids, ids, { positions = ids[1] }) end,
      "positions must have the ids' shape"
    )
  end)
end)
