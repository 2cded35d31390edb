-- ranks: 1 2
local scratch = require "spec.support.scratch"
local support = require "spec.data.support"
local z = require "zlua"

local function open(rows, options)
  options.shuffle = options.shuffle or false
  return z.data.Loader(support.file("a.jsonl", support.jsonl(rows)), options)
end

local function spell(row)
  for i, id in ipairs(row) do
    row[i] = id == -100 and "_" or id == 0 and "." or string.char(id)
  end
  return table.concat(row)
end

-- Each sample of a step, as its ids and its labels, with `.` for padding and `_` for -100.
local function shown(data, step)
  local list = {}
  for _, micro_batch in ipairs((data:micro_batches(step))) do
    local ids, labels = micro_batch:read()
    for i = 1, ids:size(1) do
      list[#list + 1] = spell(ids[i]:totable()) .. " " .. spell(labels[i]:totable())
    end
  end
  return list
end

local function pair(prompt, completion) return { prompt = prompt, completion = completion } end

local function labelled_ids(data)
  local ids, labels = data:micro_batches(1)[1]:read()
  local kept = {}
  for _, id in ipairs(labels[1]:totable()) do
    if id ~= -100 then kept[#kept + 1] = id end
  end
  return ids[1]:totable(), kept
end

describe("JSON Lines", function()
  it("labels only completions, and pads to the micro-batch's longest", function()
    local rows = { pair("abc", "DE"), pair("a", "B"), pair("abcdefgh", "IJ") }
    local data = open(rows, { seq = 20, batch = 3, micro_batch = 2 })
    local long = "abcdefghIJ...... _______IJ_______"
    assert.same({ "abcDE... __DE____", "aB...... B_______", long }, shown(data, 1))
    assert.equal(5, select(2, data:micro_batches(1)))
    assert.equal("3 examples, 17 tokens, 5 labelled; 0 cut, 0 dropped, 3 padded", data:describe())
    assert.same({ 17, 3, false }, { data.tokens, data.samples, data.is_text })
  end)

  it("cuts the end, or else the start of the prompt, and drops what has no answer", function()
    local data = open({
      pair("abcd", "EFGHI"),
      pair("abcdefgh", "IJ"),
      pair("abc", ""),
      pair("abcdefgh", "IJKLMNOP"),
      pair("", "A"),
      pair("", "ABCDEF"),
    }, { seq = 5, batch = 4 })
    assert.same({ "abcdE ___EF", "efghI ___IJ", "fghIJ __IJK", "ABCDE BCDEF" }, shown(data, 1))
    assert.equal("6 examples, 24 tokens, 12 labelled; 3 cut, 2 dropped, 0 padded", data:describe())
  end)

  it("splits a long text, so that none of it is lost", function()
    local data = open({ { text = "abcdefghij", id = 7 }, { text = "" } }, { seq = 4, batch = 3 })
    assert.same({ "abcd bcde", "efgh fghi", "ij.. j___" }, shown(data, 1))
    assert.matches("9 labelled; 0 cut, 1 split, 1 dropped", data:describe())
  end)

  it("counts the labels of a shuffled step", function()
    local rows = {}
    for i = 1, 23 do
      rows[i] = pair(("p"):rep(i % 5 + 1), ("c"):rep(i))
    end
    local data, total = open(rows, { seq = 32, batch = 5, shuffle = true, epochs = 1 }), 0
    for step = 1, data.steps do
      local micro_batches, labelled = data:micro_batches(step)
      total = total + labelled
      for _, micro_batch in ipairs(micro_batches) do
        labelled = labelled - select(2, micro_batch:read()):ne(-100):sum():item()
      end
      assert.equal(0, labelled)
    end
    assert.equal(23 * 24 / 2, total)
  end)

  it("is at its widest in a dry run, which leaves the position alone", function()
    local data, width = open({ pair("a", "B"), pair(("a"):rep(19), "B") }, { seq = 64 }), nil
    local dry = require "zlua.memory.dry"
    local machine =
      { ranks = 1, capacity = dry.unlimited, policy = "lru", rates = dry.nominal_rates }
    dry.run(machine, 1, function()
      return function() width = data:micro_batches()[1]:read():size(2) end
    end)
    assert.same({ 24, 0 }, { width, data.step })
    assert.equal(8, data:micro_batches()[1]:read():size(2))
  end)

  it("gives full micro-batches of that width to the ranks that a dry run imagines", function()
    local rows = { pair("a", "B"), pair("a", "B"), pair("a", "B"), pair("a", "B"), pair("a", "B") }
    rows[6] = pair(("a"):rep(19), "B")
    local data, shapes = open(rows, { seq = 64, batch = 4, epochs = 1 }), {}
    local dry = require "zlua.memory.dry"
    local machine =
      { ranks = 2, capacity = dry.unlimited, policy = "lru", rates = dry.nominal_rates }
    dry.run(machine, 1, function()
      return function()
        for i, micro_batch in ipairs((data:micro_batches(data.steps))) do
          shapes[i] = micro_batch:read():shape()
        end
      end
    end)
    assert.same({ { 2, 24 }, { 2, 24 } }, shapes)
  end)

  it("reads a large micro-batch as it reads its samples", function()
    local rows = {}
    for i = 1, 40 do
      rows[i] = pair(("a"):rep(1000), ("B"):rep(i))
    end
    local _, labels =
      open(rows, { seq = 2048, batch = 40, micro_batch = 40 }):micro_batches()[1]:read()
    assert.same({ 40, 1040 }, labels:shape())
    for i = 1, 40 do
      assert.equal(i, labels[i]:ne(-100):sum():item())
    end
  end)

  it("gives a completion the tokenizer's first token and an end", function()
    local tokenizer = support.tokenizer("llama3")
    local ids, labels =
      labelled_ids(open({ pair("Who?", " Me") }, { seq = 64, tokenizer = tokenizer }))
    local prompt = tokenizer:encode("Who?")
    assert.same(prompt, { unpack(ids, 1, #prompt) })
    assert.equal(" Me" .. tokenizer:settings().eos_token, tokenizer:decode(labels))
  end)

  it("takes the end from `eos` if the tokenizer names none", function()
    local options = { seq = 64, tokenizer = support.tokenizer("gpt2", { eos_token = false }) }
    assert.fails(function() open({ pair("a", "b") }, options) end, "needs an end-of-text token")
    options.eos = 5
    assert.equal(5, table.remove((select(2, labelled_ids(open({ pair("a", "b") }, options))))))
  end)

  it("labels a chat's answers", function()
    local tokenizer, messages = support.chat_tokenizer("smollm2"), support.chats.chats[1]
    local ids, labels =
      labelled_ids(open({ { messages = messages } }, { seq = 99, tokenizer = tokenizer }))
    local expected = support.chats.layouts.smollm2.ids[1]
    assert.same({ unpack(expected, 1, #expected - 2) }, { unpack(ids, 1, #expected - 2) })
    assert.equal("Good day.<|im_end|>", tokenizer:decode(labels))
  end)

  it("reads a folder, with marks, CRLF, blank lines and no last newline", function()
    local folder = scratch.folder {
      ["b/c.JSONL"] = '\239\187\191{"text": "cd"}\r\n \r\n\r\n{"text": "ef"}',
      ["a.jsonl"] = '\n{"text": "ab"}\n',
    }
    local data = z.data.Loader(folder, { seq = 1, batch = 3, shuffle = false })
    assert.same({ "a b", "c d", "e f" }, shown(data, 1))
    scratch.write(folder .. "/notes.md", "")
    assert.fails(function() z.data.Loader(folder, { seq = 1 }) end, "notes.md is text")
  end)

  for _, case in ipairs {
    { '{"text": "a"', "bad JSON" },
    { '{"text": "\255"}', "bad JSON" },
    { '["text"]', "each line must be one JSON object" },
    { '{"text": 7}', '"text" must be a string' },
    {
      '{"prompt": "a", "answer": "b"}',
      'a row needs "text", "prompt" and "completion", "messages", "conversations", "instruction" and '
        .. '"output", or "input_ids"; this has "prompt", "answer", which --columns can rename',
    },
    { '{"messages": []}', "messages need a tokenizer" },
    { '{"text": "az"}', "a token has id 122, but the vocabulary is 0 to 119" },
    { '{"a": ' .. ("["):rep(100) .. ("]"):rep(100) .. "}", "bad JSON: it is nested more than 100" },
    { (" "):rep(2 ^ 23 + 1), "the line is past the limit of 8" },
  } do
    it("reports with its line: " .. case[2], function()
      local path = support.file("a.jsonl", '{"text": "ab"}\r\n\n' .. case[1] .. "\n")
      assert.fails(
        function() z.data.Loader(path, { seq = 4, vocab_size = 120 }) end,
        "a.jsonl:3: " .. case[2]
      )
    end)
  end

  it("refuses a file with nothing to train on", function()
    assert.fails(function() open({}, { seq = 4 }) end, "a.jsonl is empty")
    assert.fails(
      function() open({ pair("a", "") }, { seq = 4 }) end,
      "none of its 1 rows has an answer"
    )
  end)
end)
