-- The layouts of a row.
local cases = require "spec.data.cases"
local scratch = require "spec.support.scratch"
local support = require "spec.data.support"

local function open(lines, options) return cases.open(support.file("a.jsonl", lines), options) end

local function shown(lines, options) return cases.shown(open(lines, options)) end

local function turn(role, content) return ("<|im_start|>%s\n%s<|im_end|>\n"):format(role, content) end

local function answer(content) return ("<|im_start|>assistant\n«%s<|im_end|>»"):format(content) end

describe("the same examples", function()
  it("are these", function()
    assert.same({
      turn("user", "Name a grain.") .. answer("Rye."),
      turn("system", "You bake.") .. turn("user", 'Double it.\n\n2 eggs, "large"') .. answer(
        "4 eggs"
      ),
      turn("user", "List two steps.") .. answer("Knead.\nSauté."),
    }, cases.shown(cases.open("chats.jsonl")))
    assert.same({
      "<s>Yeast needs« warmth, then time.</s>»",
      "<s>Oven code:«042</s>»",
      '<s>A "boule" is« round.\nA crêpe is flat.</s>»',
    }, cases.shown(cases.open("pairs.jsonl")))
  end)

  for _, case in ipairs {
    { "layouts/sharegpt.jsonl", "chats.jsonl" },
    { "layouts/alpaca.jsonl", "chats.jsonl" },
    { "layouts/alpaca.csv", "chats.jsonl" },
    { "layouts/array.json", "chats.jsonl" },
    { "layouts/chats.jsonl.gz", "chats.jsonl" },
    { "layouts/chats.jsonl.zst", "chats.jsonl" },
    { "layouts/pairs.csv", "pairs.jsonl" },
    { "layouts/message-lists.jsonl", "chats.jsonl" },
    { "layouts/input-ids.jsonl", "pairs.jsonl" },
    { "misread/json-folder", "pairs.jsonl" },
    { "misread/nan.jsonl", "pairs.jsonl" },
    { "layouts/columns.jsonl", "pairs.jsonl", { prompt = "question", completion = "answer" } },
  } do
    it("have the same bits in " .. case[1], function()
      for _, seq in ipairs { 256, 24 } do
        local data, clean =
          cases.open(case[1], { seq = seq, columns = case[3] }), cases.open(case[2], { seq = seq })
        assert.same({ clean:state(), clean:describe() }, { data:state(), data:describe() })
      end
    end)
  end
end)

describe("a row", function()
  it(
    "gets no second opening or end",
    function()
      assert.same(
        { "<s>«Sift the flour.</s>»", "<s>Salt is« optional.</s>»", "<s>«Let it rest.</s>»" },
        cases.shown(cases.open("misread/own-ends.jsonl"))
      )
    end
  )

  it("keeps a turn of weight 0 as context", function()
    local expected = turn("user", "Eggs in a dozen?")
      .. turn("assistant", "Ten.")
      .. turn("user", "Sure?")
      .. answer("Twelve.")
    local data = cases.open("misread/weight.jsonl")
    assert.equal(expected, cases.shown(data)[1])
    assert.matches(" 12 labelled", data:describe())
    local sharegpt = scratch.read(cases.folder .. "misread/weight.jsonl"):gsub('"(%a+)"', {
      messages = '"conversations"',
      role = '"from"',
      content = '"value"',
      user = '"human"',
      assistant = '"gpt"',
    })
    assert.equal(data:state().data, open(sharegpt):state().data)
  end)

  it("labels only the completion's turns, and Alpaca's history too", function()
    local before, after = turn("user", "a"), turn("user", "c") .. answer("d")
    assert.same(
      { before .. turn("assistant", "b") .. after, before .. answer("b") .. "\n" .. after },
      shown(
        [[
{"prompt": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}], "completion": "d"}
{"instruction": "c", "input": null, "output": "d", "history": [ ["a", "b"] ], "system": null}]]
      )
    )
  end)

  it("may have its lists as the JSON of them, as a table's cells do", function()
    local prompt, completion =
      '[{"role": "user", "content": "a"}]', '[{"role": "assistant", "content": "b"}]'
    local chat = turn("user", "a") .. answer("b")
    assert.same(
      { chat, chat, "<s>a«" .. completion .. "</s>»" },
      shown(support.jsonl {
        { prompt = prompt, completion = completion },
        { messages = prompt:sub(1, -2) .. "," .. completion:sub(2), tools = "[]" },
        { prompt = "a", completion = completion },
      })
    )
  end)

  it("of ShareGPT may call a tool", function()
    local options = { chat_template = scratch.read(cases.folder .. "layouts/tools.jinja") }
    local line = support.jsonl {
      {
        tools = '[{"type": "function", "function": {"name": "weigh"}}]',
        conversations = {
          { from = "human", value = "2 cups of flour?" },
          {
            from = "function_call",
            value = '{"name": "weigh", "arguments": {"what": "flour", "cups": 2}}',
          },
          { from = "observation", value = "250" },
          { from = "gpt", value = "250 grams." },
        },
      },
    }
    assert.equal(
      cases.shown(cases.open("layouts/tools.jsonl", options))[1],
      shown(line, options)[1]
    )
  end)

  it("starts with its system column, once", function()
    local expected = turn("system", "Shout.") .. turn("user", "Name a loaf.") .. answer("BRIOCHE")
    assert.equal(expected, cases.shown(cases.open("misread/system-column.jsonl"))[1])
    local rest =
      '{"from": "human", "value": "Name a loaf."}, {"from": "gpt", "value": "BRIOCHE"}]}\n'
    local start = '{"system": "Shout.", "conversations": ['
    assert.same(
      { expected, expected },
      shown(start .. rest .. start .. '{"from": "system", "value": "Shout."}, ' .. rest)
    )
  end)

  it("is a chat if a plain prompt has a system beside it, and the others are counted", function()
    local row = '{"prompt": "a", "completion": "b", "system": "%s"}\n'
    local data = open(row:format("c") .. row:format(""))
    local chat = turn("system", "c") .. turn("user", "a") .. answer("b")
    assert.same({ chat, "<s>a«b</s>»" }, cases.shown(data))
    assert.matches("1 with a plain prompt", data:describe())
  end)

  it("has no second meaning for a column that is renamed", function()
    assert.same(
      { turn("user", "a") .. answer("b") },
      shown('{"input": "a", "output": "b"}', { columns = { instruction = "input" } })
    )
    local columns = { prompt = "text", completion = "label" }
    assert.same(
      { "<s>a«False</s>»", "<s>«b</s>»" },
      shown('{"text": "a", "label": "False"}\n{"text": "b"}', { columns = columns })
    )
  end)

  it("is learnt if its answer's label is 0, which the run says", function()
    local row = '{"prompt": "a", "completion": "b", "label": %d}'
    assert.matches('"label" is 0, not false, are learnt', open(row:format(0)):describe())
    assert.is_nil(open(row:format(1)):describe():find('"label"'))
  end)

  it("is read from a file named .jsonlines", function()
    local path = support.file("a.jsonlines", '{"text": "a"}')
    assert.same({ "<s>«a</s>»" }, cases.shown(cases.open(path)))
  end)

  it("is left out and counted if its label is false, but not for a class number", function()
    local data = cases.open("misread/label-false.jsonl")
    assert.same(
      { "<s>Bread rises with« yeast.</s>»", "<s>Bread rises with« soda.</s>»" },
      cases.shown(data)
    )
    assert.matches('1 dropped (1 whose "label" is false)', data:describe(), 1, true)
    local lines = '{"text": "a", "label": 0}\n{"text": "b", "label": "False"}'
    assert.same({ "<s>«a</s>»" }, shown(lines))
    assert.equal(2, #shown(lines, { columns = { label = "" } }))
  end)

  it("of ids gets no token, and follows its masks", function()
    assert.same({ "a«bc»", "«cd»", "ab«c»", "a«b»c«d»" }, {
      shown('{"input_ids": [97, 98, 99]}')[1],
      shown('{"input_ids": "[0, 98, 99, 100, 0]", "attention_mask": [0, 1, 1, 1, 0]}')[1]:match(
        "^b(.*)"
      ),
      shown('{"input_ids": [97, 98, 99], "completion_mask": [0, 0, 1]}')[1],
      shown('{"input_ids": [97, 98, 99, 100, 101], "labels": [97, 98, -100, 100, -100]}')[1],
    })
    assert.same({ "a«bc»", "c«d»" }, shown('{"input_ids": [97, 98, 99, 100]}', { seq = 2 }))
  end)

  it("that fits two layouts is text, as in 0.1.0, unless the columns choose", function()
    local line = '{"instruction": "a", "output": "b", "text": "c"}'
    assert.same({ "<s>«c</s>»" }, shown(line))
    assert.matches('--columns text= would read "instruction"', open(line):describe(), 1, true)
    for _, columns in ipairs { { text = "" }, { output = "output" } } do
      assert.same({ turn("user", "a") .. answer("b") }, shown(line, { columns = columns }))
    end
  end)

  it(
    "is not chosen by a table's empty cells",
    function()
      assert.same(
        { "<s>«c</s>»" },
        shown('{"messages": "", "prompt": "", "completion": "", "text": "c"}')
      )
    end
  )

  it("refuses a column that no row has", function()
    local function load() open('{"text": "a"}', { columns = { system = "sytem" } }) end
    assert.fails(load, '--columns names "sytem", which no row of ')
    assert.fails(function() open("", { columns = { promt = "a" } }) end, "prompt")
  end)

  for _, case in ipairs {
    {
      '{"messages": [{"role": "assistant", "content": "", "weight": 0.5}]}',
      "message 1 has the weight 0.5, not 0 or 1",
    },
    { '{"messages": ["a"]}', "message 1 must be an object" },
    { '{"messages": "a"}', '"messages" must be a list' },
    {
      '{"conversations": [{"from": "\\u001bbob", "value": ""}]}',
      'message 1 is from "?bob", not human',
    },
    {
      '{"conversations": [{"from": "function_call", "value": "f("}]}',
      "message 1 is a function_call",
    },
    { '{"instruction": "a", "output": 4}', '"output" must be a string' },
    {
      '{"instruction": "a", "output": "b", "history": ["c"]}',
      '"history" must be a list of pairs',
    },
    { '{"input_ids": [1, 2.5]}', '"input_ids" has 2.5, which is not a token id' },
    { '{"input_ids": [1, null]}', '"input_ids" has null' },
    { '{"input_ids": [1, 264]}', "a token has id 264" },
    { '{"input_ids": [1, 2], "labels": [2]}', '"labels" has 1 items, and "input_ids" has 2' },
    { '{"input_ids": [1, 2], "labels": [2, -100]}', '"labels" must line up with "input_ids"' },
  } do
    it("is refused with: " .. case[2], function()
      assert.fails(function() open('{"text": "a"}\n' .. case[1]) end, "a.jsonl:2: " .. case[2])
    end)
  end
end)
