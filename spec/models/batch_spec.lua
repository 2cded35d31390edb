-- ranks: 1 2
-- Generating for several prompts at once, and model:logprobs.
local files = require "zlua.io.files"
local fixtures = require "spec.models.fixtures"
local native = require "zlua.native"
local parts = require "zlua.models.language_model"
local scratch = require "spec.support.scratch"
local z = require "zlua"

local generate, merged = z.models.generate, require("zlua.base.tables").merged
local penalized = files.read_json(fixtures.root .. "tuning/expected.json").penalized

after_each(fixtures.release)

local function integers(values) return z.tensor(values, { dtype = "int64" }) end

local function prompt_of(length, salt)
  local ids = {}
  for i = 1, length do
    ids[i] = (i * i + 7 * (salt or length)) % 67
  end
  return ids
end

-- The shape of each pass that `fn` makes.
local function passes(model, fn)
  local shapes = {}
  local hook = model:hook { pre_forward = function(_, ids) table.insert(shapes, ids:shape()) end }
  fn()
  hook:remove()
  return shapes
end

describe("a batch of prompts", function()
  for _, name in ipairs { "gpt2", "llama", "gemma2", "phi3-longrope", "mixtral" } do
    it("gets what each would alone, and stops by itself: " .. name, function()
      local model = fixtures.build(fixtures[name], { tp = name == "llama" and z.dist.size() or 1 })
      local salt = name == "llama" and 0 or z.dist.rank()
      local prompts =
        { prompt_of(3, salt), prompt_of(15), prompt_of(1), prompt_of(7 + salt), prompt_of(6) }
      local options = { tokens = 12, seed = 4, stop = { 1, 2, 3, 4, 5 }, logprobs = true }
      local ids, logprobs, endings = generate(model, prompts, options)
      local lengths, has_stop, has_limit = {}, false, false
      for i, prompt in ipairs(prompts) do
        local alone = { generate(model, prompt, options) }
        assert.close(alone, { ids[i], logprobs[i], endings[i] })
        assert.equal(#ids[i], #logprobs[i])
        lengths[#ids[i]], has_stop = true, has_stop or endings[i]
        has_limit = has_limit or not endings[i]
      end
      assert.is_true(
        #require("zlua.base.tables").sorted_keys(lengths) > 1 and has_stop and has_limit
      )
    end)
  end

  it(
    "follows transformers with a repetition penalty, in ids and untempered log-probabilities",
    function()
      local model, prompts = fixtures.build(fixtures.llama), {}
      for i, text in ipairs(penalized) do
        prompts[i] = text.prompt
      end
      local options = { tokens = 12, repetition_penalty = 1.8, stop = {}, logprobs = true }
      for _, choice in ipairs { { temperature = 0 }, { temperature = 0.3, top_k = 1 } } do
        local ids, logprobs = generate(model, prompts, merged(options, choice))
        for i, text in ipairs(penalized) do
          assert.close(text, { prompt = prompts[i], ids = ids[i], logprobs = logprobs[i] }, 1e-4)
        end
      end
      assert.are_not.same(penalized[1].ids, fixtures.greedy(model, prompts[1]))
    end
  )

  it("reads a group's prompt once, and gives its members different texts", function()
    local model, a, b, seen = fixtures.build(fixtures.llama), prompt_of(5), prompt_of(9), {}
    local options = { tokens = 4, seed = 1, stop = {}, temperature = 2 }
    local made
    local shapes = passes(model, function()
      local function note(id, number) seen[number] = { id, unpack(seen[number] or {}) } end
      made = generate(model, { a, b, a, a, b }, merged(options, { on_token = note }))
    end)
    assert.same({ { 2, 9 }, { 5, 1 }, { 5, 1 }, { 5, 1 } }, shapes)
    assert.same(generate(model, a, options), made[1])
    assert.same(generate(model, { b, b }, options), { made[2], made[5] })
    assert.are_not.same(made[1], made[3])
    assert.are_not.same(made[3], made[4])
    assert.equal(made[4][4], seen[4][1])
    local seeded = generate(model, { a, a }, merged(options, { seed = { 7, 1 } }))
    assert.same(made[1], seeded[2])
  end)

  it(
    "takes long prompts in passes of bounded size, with none for texts that have not begun",
    function()
      local model, prompts =
        fixtures.build(fixtures.llama), { prompt_of(20), prompt_of(590), prompt_of(300) }
      local made
      local shapes = passes(model, function() made = fixtures.greedy(model, prompts) end)
      assert.same({ { 1, 290 }, { 2, 256 }, { 3, 44 }, { 3, 1 } }, { unpack(shapes, 1, 4) })
      for i, prompt in ipairs(prompts) do
        assert.same(fixtures.greedy(model, prompt), made[i])
      end
      assert.same({ 12, 11, 12 }, { #made[1], #made[2], #made[3] })
    end
  )

  it("reads once what all its prompts begin with", function()
    local model, prompts = fixtures.build(fixtures.llama), {}
    for i, length in ipairs { 41, 300, 44, 41 } do
      prompts[i] = table.move(prompt_of(40), 1, 40, 1, prompt_of(length, i))
    end
    local options, made = { tokens = 5, stop = {}, logprobs = true }, nil
    local shapes = passes(model, function() made = { generate(model, prompts, options) } end)
    assert.same({ { 1, 40 }, { 1, 256 }, { 4, 4 }, { 4, 1 } }, { unpack(shapes, 1, 4) })
    for i, prompt in ipairs(prompts) do
      assert.close({ generate(model, prompt, options) }, { made[1][i], made[2][i], false })
    end
  end)

  it("names the prompt that is at fault", function()
    local model = z.models.load(fixtures.llama.folder)
    assert.fails(function() generate(model, { { 1 }, {} }) end, "prompt 2 must be a list of 1 to")
    assert.fails(function() generate(model, { { 1 }, { 67 } }) end, "each id of prompt 2")
    assert.fails(function() generate(model, { { 1 }, { 2 } }, { seed = { 1 } }) end, "one for each")
    assert.fails(function() generate(model, { { 1 }, { 2 } }, { cache = {} }) end, "one prompt")
  end)
end)

describe("sampling from a large vocabulary", function()
  -- Id i has a probability in proportion to 1000 - i.
  local Ramp = parts.LanguageModel:extend("Ramp")
  function Ramp:init()
    self.vocab_size, self.positions = 1000, 100
  end
  function Ramp.features(_, ids)
    return z.ones(ids:size(1), ids:size(2), 1), (1000 - z.arange(1000)):log():unsqueeze(2)
  end

  for _, case in ipairs {
    { {}, 1000 },
    { { top_p = 0.3 }, 164 },
    { { top_p = 0.75 }, 501 },
    { { min_p = 0.9005 }, 100 },
    { { min_p = 0.4005 }, 600 },
    { { top_k = 700 }, 700 },
  } do
    it("inverts the distribution of the first " .. case[2], function()
      local made, total =
        generate(Ramp(), { { 0 }, { 0 } }, merged(case[1], { seed = 3, tokens = 30 })), 0
      for id = 0, case[2] - 1 do
        total = total + 1000 - id
      end
      local highest = 0
      for stream, ids in ipairs(made) do
        for index, id in ipairs(ids) do
          local target = native.shuffle(index - 1, 2 ^ 48, 3, stream - 1) / 2 ^ 48 * total
          local before = 1000 * id - id * (id - 1) / 2
          assert.is_true(before - 2 <= target and target <= before + 1000 - id + 2)
          highest = math.max(highest, id)
        end
      end
      assert.is_true(highest > 0.7 * case[2])
    end)
  end
end)

describe("a cache that is kept between calls", function()
  for _, name in ipairs { "llama", "phi3-longrope" } do
    it("saves the work of a shared beginning, and changes nothing: " .. name, function()
      local model, kept, text = fixtures.build(fixtures[name]), {}, prompt_of(2)
      local options, read = { temperature = 0, tokens = 3, stop = {} }, {}
      for turn = 1, 4 do
        local expected, made = generate(model, text, options), nil
        read[turn] = passes(
          model,
          function() made = generate(model, text, merged(options, { cache = kept })) end
        )[1][2]
        assert.same(expected, made)
        table.move(made, 1, 3, #text + 1, text)
        text[turn == 3 and 5 or #text + 1] = 66
      end
      if name == "llama" then assert.same({ 2, 2, 2, 9 }, read) end
    end)
  end
end)

describe("generation_config", function()
  local function with(text)
    return {
      generation_config = scratch.write(scratch.folder() .. "/g.json", text),
      seed = 2,
      stop = {},
    }
  end

  it("gives defaults, as transformers reads them", function()
    local model, text = z.models.load(fixtures.llama.folder), penalized[1]
    local greedy =
      with '\239\187\191{"repetition_penalty": 1.8, "max_new_tokens": 12, "temperature": 5, "num_beams": 1}'
    assert.same(text.ids, generate(model, text.prompt, greedy))
    local sampled =
      with '{"do_sample": true, "temperature": 9, "top_p": null, "max_new_tokens": 40}'
    local same = { temperature = 9, top_k = 50, tokens = 40, seed = 2, stop = {} }
    assert.same(generate(model, { 1 }, same), generate(model, { 1 }, sampled))
    assert.same(
      fixtures.greedy(model, { 1 }),
      generate(model, { 1 }, merged(sampled, { temperature = 0, tokens = 12 }))
    )
    local stopping = with(('{"repetition_penalty": 1.8, "eos_token_id": [%d]}'):format(text.ids[3]))
    assert.same({ text.ids[1], text.ids[2] }, generate(model, text.prompt, stopping))
    local short = generate(model, { text.prompt, prompt_of(6) }, with '{"max_length": 5}')
    assert.same({ 2, 0 }, { #short[1], #short[2] })
  end)

  it("refuses what zlua cannot do, by name", function()
    local model = z.models.load(fixtures.llama.folder)
    assert.fails(function() generate(model, { 1 }, with '{"num_beams": 4}') end, "num_beams is 4")
    assert.fails(
      function() generate(model, { 1 }, with '{"suppress_tokens": [1]}') end,
      "suppress_tokens"
    )
    assert.fails(
      function() generate(model, { 1 }, { generation_config = true }) end,
      "has no generation_config.json"
    )
  end)
end)

describe("model:logprobs", function()
  local function ragged(width)
    local ids, labels = {}, {}
    for row, length in ipairs { width - 5, 0, width, 3 } do
      ids[row], labels[row] = prompt_of(width, row), prompt_of(width, 9 + row)
      for at = 1, width do
        if at > length or at % 4 == 1 then labels[row][at] = -100 end
      end
    end
    return integers(ids), integers(labels)
  end

  for name, width in pairs { gpt2 = 20, llama = 300, gemma2 = 16, mixtral = 16 } do
    it("has the values and gradients of the whole logits: " .. name, function()
      local model, results = z.models.load(fixtures[name].folder, { dropout = 0 }), {}
      local ids, labels = ragged(width)
      local factors, optimizer = z.arange(4 * width):reshape(4, width):sin(), z.optim.SGD(model)
      local function whole()
        local picked = model(ids):log_softmax(3):gather(3, labels:maximum(0):unsqueeze(3))
        return picked:squeeze(3) * labels:ge(0)
      end
      for i, fn in ipairs { whole, function() return model:logprobs(ids, labels) end } do
        local logprobs = fn()
        z.mean(logprobs * factors):backward()
        results[i] = { logprobs:totable(), require("spec.support.toy").gradients(model) }
        optimizer:zero_grad()
      end
      assert.close(results[1], results[2], 2e-5)
    end)
  end

  it("gives each row of a LongRoPE model what it would get alone", function()
    local model = z.models.load(fixtures["phi3-longrope"].folder, { dropout = 0 })
    local ids, labels = ragged(model.longest_short + 3)
    local together = model:logprobs(ids, labels)
    for row = 1, 4 do
      assert.close(
        model:logprobs(ids:narrow(1, row, 1), labels:narrow(1, row, 1))[1],
        together[row]
      )
    end
  end)

  it("computes no padding, and keeps in step with no label at all", function()
    local model = fixtures.build(fixtures.llama)
    local ids, labels = ragged(16)
    assert.same({ { 1, 11 + 16 + 3 } }, passes(model, function() model:logprobs(ids, labels) end))
    if z.dist.rank() == 0 then labels = labels * 0 - 100 end
    local logprobs = model:logprobs(ids, labels)
    logprobs:sum():backward()
    assert.equal(z.dist.rank() > 0, logprobs:ne(0):any():item())
    assert.fails(function() model:logprobs(ids, labels[1]) end, "one shape")
    assert.fails(function() model:logprobs(ragged(601)) end, "at most 600 positions")
  end)
end)
