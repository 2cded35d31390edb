-- Rows of preferences, and rows of prompts.
local cases = require "spec.data.cases"
local command = require "spec.support.command"
local parquet = require "zlua.data.parquet"
local scratch = require "spec.support.scratch"
local z = require "zlua"

local function file_of(text, name)
  return scratch.write(scratch.folder() .. "/" .. (name or "a.jsonl"), text)
end

local function shown(text, options)
  options = options or {}
  options.rows = "preferences"
  return cases.shown(cases.open(file_of(text), options))
end

local function turn(role, content) return ('{"role": "%s", "content": "%s"}'):format(role, content) end
local ask, yes, no = turn("user", "Q"), turn("assistant", "yes"), turn("assistant", "no")

describe("preferences", function()
  it(
    "read alike in each layout of chats, with all that follows the prompt as the answer",
    function()
      local prompt = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
      for _, row in ipairs {
        ('{"prompt": [%s], "chosen": [%s], "rejected": [%s]}'):format(ask, yes, no),
        ('{"prompt": [%s], "chosen": "yes", "rejected": "no"}'):format(ask),
        ('{"prompt": "Q", "chosen": [%s], "rejected": [%s]}'):format(yes, no),
        ('{"chosen": [%s, %s], "rejected": [%s, %s]}'):format(ask, yes, ask, no),
        ('{"prompt": "Q", "chosen": [%s, %s], "rejected": [%s, %s]}'):format(ask, yes, ask, no),
      } do
        assert.same({ prompt .. "«yes<|im_end|>\n»", prompt .. "«no<|im_end|>\n»" }, shown(row))
      end
    end
  )

  it("end string answers with the end of text, and find a prompt that is left out", function()
    local expected = { "<s>Q:« é</s>»", "<s>Q:« è!</s>»" }
    assert.same(expected, shown '{"prompt": "Q:", "chosen": " é", "rejected": " è!</s>"}')
    assert.same(expected, shown '{"chosen": "Q: é", "rejected": "Q: è!"}')
    local columns = { prompt = "q", chosen = "good", rejected = "bad" }
    assert.same(expected, shown('{"q": "Q:", "good": " é", "bad": " è!"}', { columns = columns }))
  end)

  it(
    "are cut at the answers' ends, or at the start of a prompt that is too long, for both alike",
    function()
      local row = '{"prompt": "%s", "chosen": "123456789", "rejected": "x"}'
      assert.same({ "<s>ab«12345»", "<s>ab«x</s>»" }, shown(row:format("ab"), { seq = 7 }))
      assert.same({ "ghij«1234»", "ghij«x</s>»" }, shown(row:format("abcdefghij"), { seq = 7 }))
    end
  )

  it("name what is wrong", function()
    local function fails(text, message, options)
      assert.fails(function() shown(text, options) end, message)
    end
    fails('{"prompt": "a", "chosen": "b"}', 'a.jsonl:1: a row needs "chosen" and "rejected"')
    fails('{"prompt": "a", "chosen": "b", "rejected": 1}', '"rejected" must be a string')
    fails(('{"chosen": [%s, %s], "rejected": "no"}'):format(ask, yes), "both be chats")
    fails(
      ('{"chosen": [%s, %s], "rejected": [%s, %s]}'):format(ask, yes, turn("user", "R"), no),
      "the same chat"
    )
    fails('{"chosen": "a", "rejected": "b"}', "cannot be packed", { pack = true })
    assert.fails(
      function() cases.open(file_of("prose", "a.txt"), { rows = "preferences" }) end,
      "has no rows"
    )
    assert.fails(function() cases.open(file_of '{"chosen": "a", "rejected": "b"}') end, "dpo.lua")
  end)
end)

describe("prompts", function()
  local function read(path, options)
    options.rows, options.batch = "prompts", 9
    local data = cases.open(path, options)
    return data:micro_batches(1)[1]:read()
  end

  it("come with their whole rows, and a seed each", function()
    local text = ('{"prompt": "abcdefgh", "answer": [1, 2.5, "é"]}\r\n\r\n{"prompt": [%s], "n": null}'):format(
      ask
    )
    local prompts, rows, seeds = read(file_of(text), {})
    local tokenizer = z.data.Tokenizer(cases.folder .. "model")
    assert.equal("<s>abcdefgh", tokenizer:decode(prompts[1]))
    assert.equal(
      "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n",
      tokenizer:decode(prompts[2])
    )
    assert.same({ prompt = "abcdefgh", answer = { 1, 2.5, "é" } }, rows[1])
    assert.equal(z.json.null, rows[2].n)
    assert.are_not.equal(seeds[1], seeds[2])
    assert.equal("fgh", tokenizer:decode(read(file_of(text), { seq = 3 })[1]))
    assert.same(
      { prompt = "a", Sum = "3" },
      select(2, read(file_of("Prompt,Sum\r\na,3\r\n", "a.CSV"), {}))[1]
    )
    assert.fails(function() read(file_of '{"text": "a"}', {}) end, 'a row needs a "prompt"')
  end)

  if parquet.lack() then
    pending("keep every column of Parquet (DuckDB's library is missing)")
  else
    it("keep every column of Parquet", function()
      -- Only the first row has a prompt, and the other is held out.
      local path = command.root .. "/spec/fixtures/parquet/types.parquet"
      local rows = select(2, read(path, { columns = { prompt = "Text" }, val_split = 0.5 }))
      assert.same({ 1.25, "plain" }, { rows[1].price, rows[1].bytes })
    end)
  end
end)
