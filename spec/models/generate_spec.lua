local fixtures = require "spec.models.fixtures"
local parts = require "zlua.models.language_model"
local printer = require "zlua.trainer.printer"
local z = require "zlua"

local generate, llama = z.models.generate, fixtures.llama

after_each(fixtures.release)

-- Whatever it has seen, ids 0 to 3 follow with these probabilities.
local Fixed = parts.LanguageModel:extend("Fixed")
function Fixed:init()
  self.vocab_size, self.positions = 4, 10000
end
function Fixed.features(_, ids)
  return z.ones(ids:size(1), ids:size(2), 1), z.tensor({ { 0.2 }, { 0.4 }, { 0.1 }, { 0.3 } }):log()
end

describe("z.models.generate", function()
  for name, case in pairs {
    ["the model's probabilities"] = { {}, { 0.2, 0.4, 0.1, 0.3 } },
    ["their squares at 0.5"] = { { temperature = 0.5 }, { 4 / 30, 16 / 30, 1 / 30, 9 / 30 } },
    ["the likeliest at 1e-300"] = { { temperature = 1e-300 }, { 0, 1, 0, 0 } },
    ["top_k"] = { { top_k = 3 }, { 2 / 9, 4 / 9, 0, 3 / 9 } },
    ["top_p"] = { { top_p = 0.5 }, { 0, 4 / 7, 0, 3 / 7 } },
    ["min_p"] = { { min_p = 0.4 }, { 2 / 9, 4 / 9, 0, 3 / 9 } },
    ["a top_p of 0"] = { { top_p = 0 }, { 0, 1, 0, 0 } },
    ["top_p after top_k"] = { { top_k = 3, top_p = 0.75 }, { 0, 4 / 7, 0, 3 / 7 } },
    ["top_p after the temperature"] = {
      { temperature = 0.5, top_p = 0.8 },
      { 0, 16 / 25, 0, 9 / 25 },
    },
  } do
    it("samples by " .. name, function()
      local options, expected, counts = case[1], case[2], { 0, 0, 0, 0 }
      options.tokens = 2000
      for _, id in ipairs(generate(Fixed(), { 0 }, options)) do
        counts[id + 1] = counts[id + 1] + 1
      end
      for i, share in ipairs(expected) do
        assert.close(share, counts[i] / 2000, 3.5 * math.sqrt(share * (1 - share) / 2000))
      end
    end)
  end

  it("depends on its own seed, and leaves the runtime's draws alone", function()
    z.seed(1)
    local first, drawn = generate(Fixed(), { 0 }, { seed = 5 }), z.randn(3)
    assert.same(first, generate(Fixed(), { 0 }, { seed = 5 }))
    assert.are_not.same(first, generate(Fixed(), { 0 }, { seed = 6 }))
    z.seed(1)
    assert.same_bits(drawn, z.randn(3))
  end)

  it("takes the seed of z.seed if it is given none", function()
    for _, seed in ipairs { 1, 2 } do
      z.seed(seed)
      assert.same(generate(Fixed(), { 0 }, { seed = seed }), generate(Fixed(), { 0 }))
    end
  end)

  it("stops at the model's end of text, or at the given ids, and reports each token", function()
    local model, seen, expected = z.models.load(llama.folder), {}, llama.expected
    assert.equal(model.config.eos_token_id, expected.greedy[1][1])
    assert.same({}, generate(model, expected.ids[1], { temperature = 0 }))
    local options = { temperature = 0, stop = { expected.greedy[1][4] } }
    function options.on_token(...) table.insert(seen, ...) end
    assert.same({ unpack(expected.greedy[1], 1, 3) }, generate(model, expected.ids[1], options))
    assert.same({ unpack(expected.greedy[1], 1, 3) }, seen)
    assert.same({}, generate(model, { 1 }, { tokens = 0 }))
  end)

  it("takes a long prompt in pieces, then a token at a time, up to the last position", function()
    local model, ids, lengths = z.models.load(llama.folder), {}, {}
    for i = 1, 596 do
      ids[i] = i * i % 67
    end
    local hook = model:hook { pre_forward = function(_, x) lengths[#lengths + 1] = x:size(2) end }
    local made = fixtures.greedy(model, ids)
    hook:remove()
    assert.same({ 512, 84, 1, 1, 1, 1 }, lengths)
    table.move(made, 1, 4, 597, ids)
    local logits = model(z.tensor({ ids }, { dtype = "int64" }))[1]
    assert.same(logits:narrow(1, 596, 5):argmax(2):totable(), made)
  end)

  it("refuses bad arguments, and logits that are not numbers", function()
    local model = z.models.load(llama.folder)
    assert.fails(function() generate(model, {}) end, "a list of 1 to 600 ids")
    assert.fails(function() generate(model, { 67 }) end, "67")
    assert.fails(function() generate(model, { 1.5 }) end, "1.5")
    assert.fails(function() generate(model, { 1 }, { top_p = 2 }) end, "top_p")
    assert.fails(function() generate(model, { 1 }, { temperature = -1 }) end, "temperature")
    assert.fails(function() generate(z.nn.Linear(1, 1), { 1 }) end, "z.models.load made")
    model.norm.weight:copy_(0 / 0)
    for temperature = 0, 1 do
      assert.fails(function() generate(model, { 1 }, { temperature = temperature }) end, "finite")
    end
    assert.is_true(model.training)
  end)
end)

describe("what a model writes", function()
  it(
    "is shown without control characters or broken UTF-8",
    function()
      assert.equal("a\té?[2J??\n😀?", printer.printable("a\té\27[2J\194\155\255\n😀\0"))
    end
  )
end)
