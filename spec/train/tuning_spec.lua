-- dpo.lua, grpo.lua, --optimizer, and a conversation.
local command = require "spec.support.command"
local files = require "zlua.io.files"
local scratch = require "spec.support.scratch"
local succeeded = require("spec.memory.harness").succeeded
local tuning = require "spec.train.tuning"
local z = require "zlua"

local expected = files.read_json(tuning.folder .. "expected.json")

after_each(require("spec.models.fixtures").release)

local function only(steps, ...)
  local kept = {}
  for i, step in ipairs(steps) do
    kept[i] = {}
    for _, key in ipairs { ... } do
      kept[i][key] = step[key]
    end
  end
  return kept
end

describe("dpo.lua", function()
  for name, steps in pairs(expected.dpo) do
    it("follows trl on " .. name, function()
      local line =
        "dpo.lua --data %s.jsonl --seq %d --beta 0.2 --steps 6 --batch 3 --lr 2e-3 --no-shuffle"
      line = line:format(
        tuning.folder .. (name == "cut" and "strings" or name),
        name == "cut" and 37 or 256
      )
      assert.close(
        steps,
        only(tuning.run(scratch.folder(), line), "loss", "grad_norm", "margin"),
        1e-4
      )
      assert.is_true(steps[6].loss < 0.6)
    end)
  end

  it("measures adapters that it is given against themselves, and not against the base", function()
    local cwd = tuning.place()
    local first = tuning.run(cwd, tuning.lines.dpo .. " --steps 4 --lora 4 --lr 0.02")
    assert.is_true(first[4].loss < 0.6 and first[4].accuracy == 1)
    assert(os.rename(cwd .. "/run", cwd .. "/earlier"))
    local second = tuning.run(cwd, tuning.lines.dpo .. " --steps 1 --adapter earlier/adapter")
    assert.close({ math.log(2), 0 }, { second[1].loss, second[1].margin }, 1e-6)
  end)

  it("shows its pairs, and refuses what it cannot honour", function()
    local cwd = tuning.place()
    local shown =
      succeeded(tuning.try(cwd, tuning.lines.dpo .. " --show-data 1 --no-shuffle")).stdout
    assert.matches("6 pairs, .*pair 1, chosen: .*«Rye.<|im_end|>\\n».*pair 1, rejected", shown)
    assert.matches(
      "no balancing term",
      tuning.try(cwd, tuning.lines.dpo .. " --router-loss 1").stderr
    )
    local help = succeeded(tuning.try(cwd, tuning.lines.dpo .. " --help")).stdout
    assert.is_true(help:find "%-%-beta" and not (help:find "%-%-pack" or help:find "%-%-router"))
  end)
end)

describe("grpo.lua", function()
  -- The first step's gradient by the paper's formula, from whole logits, an answer at a time.
  local function first_step(cwd)
    local model, reward = z.models.load(tuning.model), dofile(cwd .. "/reward.lua")
    local options = { rows = "prompts", seq = 256, batch = 3, tokenizer = model.tokenizer }
    local prompts, rows, seeds =
      z.data.Loader(cwd .. "/prompts.jsonl", options):micro_batches(1)[1]:read()
    local total, tokens, rewards, stopped = 0, 0, 0, 0
    for i, prompt in ipairs(prompts) do
      local group, scores, mean, variance =
        { prompt, prompt, prompt, prompt, prompt, prompt }, {}, 0, 0
      local answers, _, endings =
        z.models.generate(model, group, { tokens = 60, seed = seeds[i], logprobs = true })
      for j, answer in ipairs(answers) do
        scores[j] = reward(model.tokenizer:decode(answer, { special = false }), rows[i])
        mean = mean + scores[j] / 6
      end
      for _, score in ipairs(scores) do
        variance = variance + (score - mean) ^ 2 / 5
      end
      for j, answer in ipairs(answers) do
        answer[#answer + 1], stopped = endings[j] or nil, stopped + (endings[j] and 1 or 0)
        local text = z.tensor(
          { table.move(answer, 1, #answer, #prompt + 1, { unpack(prompt) }) },
          { dtype = "int64" }
        )
        local logits = model(text)[1]:narrow(1, #prompt, #answer)
        local surprise =
          z.cross_entropy(logits, text[1]:narrow(1, #prompt + 1, #answer), { reduction = "sum" })
        total, tokens =
          total + surprise * (scores[j] - mean) / (math.sqrt(variance) + 1e-4), tokens + #answer
      end
      rewards = rewards + mean / 3
    end
    assert.is_true(stopped > 0 and stopped < 18)
    z.div(total, tokens):backward()
    return { reward = rewards, length = tokens / 18, grad_norm = (z.optim.SGD(model):step()) }
  end

  it("takes the policy gradient, with each answer's stop token", function()
    local cwd = tuning.place()
    local steps = tuning.run(cwd, tuning.lines.grpo .. " --steps 1 --tokens 60")
    assert.close({ first_step(cwd) }, only(steps, "reward", "length", "grad_norm"))
  end)

  it("raises the reward, and less so under --kl", function()
    local gains, line =
      {},
      tuning.lines.grpo .. " --steps 30 --lr 0.02 --micro-batch 3 --val-data prompts.jsonl --kl "
    for i, kl in ipairs { 0, 30 } do
      local steps, _, printed = tuning.run(tuning.place(), line .. kl)
      gains[i] = -steps[30].val_loss / steps[1].reward
      assert.not_matches("perplexity", printed)
    end
    assert.is_true(gains[1] > 4 and gains[2] < gains[1] / 2, table.concat(gains, " "))
  end)

  it("names a reward's fault, and on two ranks saves the last whole step", function()
    local cwd = tuning.place()
    for text, message in pairs {
      ["return 1"] = "must return a function",
      ["return function("] = "reward.lua:1:",
      ["return function() end"] = "a finite number, not nil",
    } do
      scratch.write(cwd .. "/reward.lua", text)
      assert.matches(
        message,
        tuning.try(cwd, tuning.lines.grpo .. " --steps 1 --resume").stderr,
        1,
        true
      )
    end
    scratch.write(
      cwd .. "/reward.lua",
      'return function(_, row) return assert(row.prompt ~= "What next?" and 1, "unfair") end'
    )
    local result =
      tuning.try(cwd, tuning.lines.grpo .. " --steps 3 --no-shuffle --resume", { ranks = 2 })
    assert.matches('on the row {"prompt": ?"What next.*unfair; step 1 is saved', result.stderr)
    result = tuning.try(
      cwd,
      tuning.lines.grpo .. " --steps 3 --no-shuffle --resume --tp 2 --group 3",
      { ranks = 2 }
    )
    assert.matches("unfair; step 1 is saved", result.stderr)
    assert.matches("--group was 6, and is now 3", result.stdout, 1, true)
  end)

  it("gives ranks that split the layers the same rewards, though the function varies", function()
    local results, line = {}, tuning.lines.grpo .. " --steps 2 --tp "
    for tp = 1, 2 do
      local cwd = tuning.place()
      scratch.write(
        cwd .. "/reward.lua",
        'math.randomseed(require("zlua").dist.rank()) return function() return math.random() end'
      )
      results[tp] = tuning.run(cwd, line .. tp, { ranks = tp })
    end
    assert.close(results[1], results[2], 1e-4)
  end)
end)

-- Ends the process with no warning, after the third step has been taken but before it is recorded.
local killer = [[
  local trainer = require("zlua").trainer
  local run = trainer.run
  function trainer.run(recipe)
    local take = recipe.step
    function recipe.step(job, step)
      local result = take(job, step)
      if step == 3 and not job.is_planning then os.execute("kill -9 $PPID") end
      return result
    end
    return run(recipe)
  end]]

describe(
  "a killed job resumes on other ranks, in a budget, with the bits of an unbroken one:",
  function()
    for _, case in ipairs {
      { "dpo", "--optimizer muon --val-split 0.2 --dropout 0.1" },
      { "dpo", "--lora 4 --quantize nf4 --optimizer sgd --dropout 0.1 --val-split 0.2" },
      { "grpo", "--optimizer muon --kl 0.5" },
      { "grpo", "--lora 4 --quantize int8 --kl 0.5 --precision bf16" },
    } do
      it(table.concat(case, " "), function()
        local line, cwd =
          tuning.lines[case[1]] .. " --steps 5 --save-every 2 --resume " .. case[2], tuning.place()
        local steps, export = tuning.run(tuning.place(), line)
        assert.equal(137, tuning.try(cwd, line, { before = killer }).status)
        local placement = " --memory 96MiB --stage 2 --chunk-size 6KiB --recompute --wave 2"
        local resumed, same, printed = tuning.run(cwd, line .. placement, { ranks = 2 })
        assert.matches("resuming after step 2", printed)
        assert.not_matches("scoring", printed)
        assert.same_bits(steps, resumed)
        assert.same(export, same)
        assert.is_true(steps[5].grad_norm > 0)
      end)
    end

    it("and one that is given more steps scores the pairs that are new", function()
      local line, cwd = tuning.lines.dpo .. " --batch 2 --resume --steps ", tuning.place()
      tuning.run(cwd, line .. 1)
      local steps, export, printed = tuning.run(cwd, line .. 4)
      assert.matches("scoring pairs.jsonl with the starting model: batch 2 of 3", printed)
      assert.same({ steps, export }, { unpack({ tuning.run(tuning.place(), line .. 4) }, 1, 2) })
    end)
  end
)

describe("generate.lua --chat with no prompt", function()
  local function talk(input, ranks, ...)
    local words = { "generate.lua", "--model", tuning.model, "--chat", "--tokens", 6, ... }
    local result = command.zlua(words, { stdin = input, ranks = ranks })
    assert.equal(0, result.status, result.stderr)
    return result
  end

  it("answers each line in the light of those before it", function()
    local model, messages, printed = z.models.load(tuning.model), {}, ""
    for turn, line in ipairs { "Hi", "And you?" } do
      table.insert(messages, { role = "user", content = line })
      local prompt = z.data.chat(model.tokenizer, messages, { generation_prompt = true })
      local ids =
        z.models.generate(model, prompt, { tokens = 6, temperature = 0.8, seed = turn - 1 })
      local text = model.tokenizer:decode(ids, { special = false })
      printed = printed .. require("zlua.trainer.printer").printable(text .. "\n")
      text = text:gsub(
        "[\128-\255][\128-\191]*",
        function(bytes) return not pcall(z.json.encode, bytes) and "?" or nil end
      )
      table.insert(messages, { role = "assistant", content = text })
    end
    assert.equal(printed, talk("Hi\r\n\r\nAnd you?").stdout)
    assert.equal(printed, talk("Hi\nAnd you?\n", 2).stdout)
  end)

  it("forgets the oldest exchanges, and passes over a line that cannot fit", function()
    local result =
      talk("Hi\nHi\n" .. ("a"):rep(50) .. "\nHi\n", nil, "--context", 40, "--generation-config")
    assert.matches("oldest exchange is forgotten.*that makes 69 tokens", result.stderr)
    assert.equal(result.stdout:match("^[^\n]*\n"):rep(3), result.stdout)
  end)
end)
