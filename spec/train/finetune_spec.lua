-- train.lua and generate.lua as commands, on models from files.
local chat_model = require "spec.support.chat_model"
local command = require "spec.support.command"
local files = require "zlua.io.files"
local fixtures = require "spec.models.fixtures"
local harness = require "spec.memory.harness"
local hub = require "spec.support.hub"
local native = require "zlua.native"
local printer = require "zlua.trainer.printer"
local scratch = require "spec.support.scratch"
local z = require "zlua"

local succeeded, adapted = harness.succeeded, fixtures["llama+lora"]

after_each(fixtures.release)

-- The words of `line`, and then each of `...` as one word.
local function run(options, line, ...)
  local words = {}
  for word in line:gmatch("%S+") do
    words[#words + 1] = word:gsub("^FIXTURES/", function() return fixtures.root end)
  end
  table.move({ ... }, 1, select("#", ...), #words + 1, words)
  return command.zlua(words, options)
end

local function metrics(folder)
  local steps = {}
  for line in io.lines(folder .. "/metrics.jsonl") do
    steps[#steps + 1] = native.json_decode(line)
  end
  return steps
end

-- With no tokenizer, bytes are the tokens.
local prompt = string.char(unpack(adapted.expected.ids[2]))

local function shown(case)
  return prompt .. printer.printable(string.char(unpack(case.expected.greedy[2]))) .. "\n"
end

describe("train.lua", function()
  it("goes on from PEFT's adapters as PyTorch does, and merges them", function()
    local cwd = scratch.folder()
    succeeded(
      run(
        { cwd = cwd, ranks = 2 },
        "train.lua --model FIXTURES/llama --adapter FIXTURES/adapters/llama --merge --out run"
          .. " --data FIXTURES/gpt2/tokens.bin --seq 16 --steps 10 --batch 6 --lr 1e-2 --warmup 3"
          .. " --no-shuffle --tp 2"
      )
    )
    local steps = metrics(cwd .. "/run")
    for i, step in ipairs(adapted.expected.steps) do
      assert.close({ step.loss, step.grad_norm }, { steps[i].loss, steps[i].grad_norm }, 1e-4)
    end
    local data = z.data.Loader(fixtures.tokens, { seq = 16, batch = 70, epochs = 1 })
    for _, model in ipairs {
      z.models.load(cwd .. "/run/model"),
      z.lora(z.models.load(adapted.folder), { adapter = cwd .. "/run/adapter" }),
    } do
      assert.close(adapted.expected.final_loss, z.trainer.evaluate(model, data), 1e-4)
    end
  end)

  it("saves only new adapters with --lora, with the flags' settings", function()
    local cwd = scratch.folder()
    succeeded(
      run(
        { cwd = cwd },
        "train.lua --model FIXTURES/qwen2 --data FIXTURES/gpt2/tokens.bin --seq 16 --steps 1"
          .. " --lora 2 --lora-alpha 6 --lora-targets up_proj,down_proj --out run"
          .. " --lora-extra embed_tokens,lm_head"
      )
    )
    local config = files.read_json(cwd .. "/run/adapter/adapter_config.json")
    table.sort(config.target_modules)
    assert.same(
      { 2, 6, { "down_proj", "up_proj" }, { "embed_tokens", "lm_head" } },
      { config.r, config.lora_alpha, config.target_modules, config.modules_to_save }
    )
    assert.is_false(files.exists(cwd .. "/run/model"))
  end)

  it("teaches a model from the Hub a chat, which generate.lua then answers", function()
    local cwd, tokenizer = scratch.folder(), fixtures.root .. "tokenizers/smollm2"
    local config = files.read_json(fixtures.qwen3.folder .. "/config.json")
    config.vocab_size, config.hidden_size = z.data.Tokenizer(tokenizer):size() + 3, 32
    local source = chat_model(config, tokenizer)
    local base = scratch.folder()
    z.models.export(z.models.load(source, { weights = false }), base, { file_size = "64KiB" })
    local messages =
      { { role = "user", content = "Hello" }, { role = "assistant", content = "Olá 😀" } }
    scratch.write(cwd .. "/chats.jsonl", native.json_encode { messages = messages })
    local server = hub.start { repositories = { ["org/name"] = base } }
    finally(function() server:stop() end)
    succeeded(
      run(
        { cwd = cwd, env = server:env(), ranks = 2 },
        "train.lua --model org/name --data chats.jsonl --batch 2 --steps 80 --lr 1e-2 --out tuned"
      )
    )
    local answer = run({ cwd = cwd }, "generate.lua --model tuned/model --chat --prompt Hello")
    assert.equal("Olá 😀\n", succeeded(answer).stdout)
  end)
end)

describe("generate.lua", function()
  local greedy = "generate.lua --model FIXTURES/llama --temperature 0 --tokens 12 "
  for _, case in ipairs {
    { fixtures.llama, "" },
    { adapted, "--adapter FIXTURES/adapters/llama", 3 },
    { adapted, "--adapter FIXTURES/adapters/llama --tp 2", 2 },
  } do
    it(("prints PyTorch's greedy text once on %d ranks"):format(case[3] or 1), function()
      local result = run({ ranks = case[3] }, greedy .. case[2], "--prompt", prompt)
      assert.equal(printer.printable(shown(case[1])), succeeded(result).stdout)
    end)
  end

  it("samples the same text in the least budget that it names", function()
    if harness.sanitized then return pending(harness.why_no_sizes) end
    local folder = scratch.folder()
    z.models.export(z.models.load(harness.config(256, 8, 128), { weights = false }), folder)
    local function generate(...)
      return run({}, "generate.lua --prompt Hi --tokens 8 --threads 1 --model", folder, ...)
    end
    local least = generate("--memory", "1MiB").stderr:match("the least that works is (%d+MiB)")
    assert.equal(succeeded(generate()).stdout, succeeded(generate("--memory", least)).stdout)
  end)

  for _, case in ipairs {
    { "--prompt 1 --chat", "--chat needs a tokenizer" },
    { "--prompt 1 --system 2", "--system needs --chat" },
    { "--prompt 1 --top-p 2", "--top-p must be" },
    { "--prompt 1 --adapter nowhere", "nowhere is not a folder" },
    { "--prompt z", "has id 122" },
    { "--prompt " .. ("1"):rep(21), "the prompt has 21 tokens" },
  } do
    it("refuses " .. case[1] .. " in one line", function()
      local result = run({}, "generate.lua --model FIXTURES/gpt2 " .. case[1])
      assert.same({ 1, "" }, { result.status, result.stdout })
      assert.matches("^zlua: [^\n]+\n$", result.stderr)
      assert.matches(case[2], result.stderr, 1, true)
    end)
  end
end)
