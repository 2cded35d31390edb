-- train.lua's flags for data.
local cases = require "spec.data.cases"
local files = require "zlua.io.files"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local succeeded = require("spec.memory.harness").succeeded
local support = require "spec.data.support"

local function metrics(line, options)
  local out = scratch.folder() .. "/run"
  local result, steps = succeeded(cases.train(line .. " --out " .. out, options)), {}
  for text in io.lines(out .. "/metrics.jsonl") do
    local step = native.json_decode(text)
    steps[#steps + 1] = { step.loss, step.grad_norm, step.val_loss }
  end
  return steps, result.stdout
end

describe("train.lua", function()
  it("has the same loss and gradient with --pack, in one sample", function()
    local line = "--data chats.jsonl --val-data pairs.jsonl --epochs 1"
    local packed, said = metrics(line .. " --pack")
    assert.close((metrics(line)), packed, 1e-5)
    assert.matches("27 labelled; 0 cut, 0 dropped, packed into 1 sample ", said)
  end)

  it("has the same bits on two ranks, when it mixes, packs and holds out", function()
    local line = "--data layouts/columns.jsonl --data chats.jsonl --mix 0.7,0.3 --pack --val-split 0.34 "
      .. "--columns prompt=question,completion=answer --seq 96 --steps 3 --micro-batch 1 --eval-every 2"
    local steps, said = metrics(line)
    assert.same(steps, (metrics(line .. " --recompute --wave 2", { ranks = 2 })))
    assert.matches("70% from layouts/columns.jsonl (2 examples", said, 1, true)
    assert.matches("\nvalidating on [^\n]* chats.jsonl %(1 examples", said)
    assert.is_number(steps[2][3])
  end)

  it("says what was cut of the validation data", function()
    local line = "--data pairs.jsonl --val-data misread/long-answers.jsonl --seq 64 --steps 0"
    local said = succeeded(cases.train(line)).stdout
    assert.matches("\nvalidating on misread/long%-answers.jsonl: 3 examples[^\n]* 2 cut", said)
  end)

  it("shows samples once, as text that a terminal leaves alone, and writes nothing", function()
    local out = scratch.folder() .. "/run"
    local path = support.file(
      "a.jsonl",
      '{"prompt": "\\u001b[2J\\n", "completion": "é"}\n{"input_ids": [97, 263]}'
    )
    local line = ("--data %s --data pairs.jsonl --pack --seq 100 --no-shuffle --show-data 5 --out %s"):format(
      path,
      out
    )
    assert.equal(
      table.concat({
        path
          .. ", pairs.jsonl: 5 examples, 97 tokens, 54 labelled; 0 cut, 0 dropped, "
          .. "packed into 1 sample with 8.0% padding, in steps of 4 x 100",
        "",
        "sample 1: 92 inputs, 54 labelled",
        "<s>?[2J\\n«é</s>»",
        "a«<263>»",
        "<s>Yeast needs« warmth, then time.</s>»",
        "<s>Oven code:«042</s>»",
        '<s>A "boule" is« round.\\nA crêpe is flat.</s>»\n',
      }, "\n"),
      succeeded(cases.train(line, { ranks = 2 })).stdout
    )
    assert.is_false(files.exists(out))
  end)

  for line, message in pairs {
    ["--mix 1,2"] = "--mix needs one share for each --data",
    ["--mix 0"] = "--mix must be numbers above 0",
    ["--columns question=prompt"] = "--columns takes NAME=COLUMN",
    ["--val-split 1"] = "--val-split must be above 0 and below 1",
    ["--val-split 0.5 --val-data pairs.jsonl"] = "--val-data or --val-split, not both",
    ["--chat-template missing.jinja"] = "cannot read missing.jinja",
  } do
    it("refuses " .. line, function()
      local result = cases.train("--data chats.jsonl " .. line)
      assert.equal(1, result.status)
      assert.matches(message, result.stderr, 1, true)
    end)
  end
end)
