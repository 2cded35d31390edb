local command = require "spec.support.command"
local files = require "zlua.io.files"
local make = require "spec.support.files"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"

local fixture = command.root .. "/spec/fixtures/gpt2"
local small = ("--model %s --data %s/tokens.bin --seq 16 "):format("FIXTURE", "FIXTURE")

local function train(flags, options)
  local words = { "train.lua" }
  for word in flags:gmatch("%S+") do
    words[#words + 1] = word:gsub("^FIXTURE", function() return fixture end)
  end
  options = options or {}
  options.cwd = options.cwd or scratch.folder()
  local result = command.zlua(words, options)
  result.folder = options.cwd
  return result
end

local function metrics_of(result)
  assert.equal("", result.stderr)
  assert.equal(0, result.status)
  local steps = {}
  for line in io.lines(result.folder .. "/run/metrics.jsonl") do
    steps[#steps + 1] = assert(native.json_decode(line))
  end
  return steps
end

local function count(text, pattern) return select(2, text:gsub(pattern, "")) end

describe("train.lua", function()
  it("takes a rule from a file, and refuses what is none", function()
    local cwd = scratch.folder {
      ["plain.lua"] = [[return require("zlua").optim.define { name = "Plain",
        update = function(weights, gradient, _, settings) weights:sub_(gradient * settings.lr) end }]],
      ["table.lua"] = "return {}",
    }
    local flags = small .. "--steps 3 --lr 0.1 --weight-decay 0 --out run --optimizer "
    local own, built_in = train(flags .. "plain.lua", { cwd = cwd }), train(flags .. "sgd")
    assert.close(metrics_of(built_in)[3].loss, metrics_of(own)[3].loss)
    assert.matches("must return a function", train("--optimizer table.lua", { cwd = cwd }).stderr)
    assert.matches("no optimizer 'lion'; use adamw", train("--optimizer lion").stderr)
  end)

  it("suggests bf16 once, for a large model on a processor that is faster in it", function()
    local pretend = [[local z = require "zlua"; local machine = z.machine
      function z.machine() local here = machine(); here.multiplies_bfloat16 = true; return here end]]
    local function hints(...)
      local words = { "-e", pretend, "train.lua", "--steps", "0", "--device", "cpu", ... }
      return count(command.zlua(words).stdout, "try %-%-precision bf16")
    end
    local large = require("spec.memory.harness").model {
      model_type = "gpt2",
      n_embd = 512,
      n_layer = 4,
      n_head = 4,
      n_positions = 32,
      vocab_size = 256,
    }
    assert.same({ 1, 0 }, { hints("--model", large), hints("--model", "tiny") })
    assert.equal(0, hints("--model", large, "--precision", "fp32"))
  end)

  for _, case in ipairs {
    { nil, "" },
    { 2, "--stage 1" },
    { 3, "--micro-batch 4 --chunk-size 10KiB" },
  } do
    it(("matches ten AdamW steps of PyTorch with %d ranks"):format(case[1] or 1), function()
      local flags =
        "--steps 10 --batch 6 --lr 1e-2 --warmup 3 --no-shuffle --val-data FIXTURE/tokens.bin "
      local steps =
        metrics_of(train(small .. flags .. "--out run " .. case[2], { ranks = case[1] }))
      local expected = files.read_json(fixture .. "/expected.json")
      assert.equal(10, #steps)
      for i, step in ipairs(steps) do
        assert.equal(i, step.step)
        for key, value in pairs(expected.steps[i]) do
          assert.close(1, step[key] / value, 1e-4)
        end
        assert.close(6 * 16, step.tokens_per_second * step.seconds)
      end
      assert.close(expected.final_loss, steps[10].val_loss, 1e-4)
    end)
  end

  it("gives the same bits in any layout, with evaluation or without", function()
    local function outcome(ranks, flags)
      local common =
        "--steps 3 --seq 64 --batch 19 --micro-batch 4 --dropout 0.1 --seed 7 --out run "
      local cwd = scratch.folder { ["val.txt"] = ("some other text "):rep(20) }
      local figures = {}
      for i, step in ipairs(metrics_of(train(common .. flags, { ranks = ranks, cwd = cwd }))) do
        figures[i] = { step.loss, step.grad_norm }
      end
      return figures, scratch.read(cwd .. "/run/model/model.safetensors")
    end
    local figures, weights = outcome(nil, "--stage 0 --threads 1")
    for _, layout in ipairs {
      { nil, "--stage 3 --threads 3 --recompute --chunk-size 300KiB" },
      { 2, "--stage 1 --threads 2" },
      { 2, "--stage 0 --recompute" },
      { 3, "--stage 2 --chunk-size 1MiB --val-data val.txt --eval-every 1" },
      { 4, "--stage 3 --recompute --chunk-size 260KiB" },
    } do
      local other_figures, other_weights = outcome(layout[1], layout[2])
      assert.same_bits(figures, other_figures)
      assert.is_true(weights == other_weights, layout[2])
    end
    assert.are_not.same(figures, (outcome(nil, "--dropout 0")))
  end)

  it("learns its own text from any folder, shows a sample and writes nothing", function()
    local result = train("--steps 30 --seq 32 --batch 4")
    assert.equal(0, result.status, result.stderr)
    assert.close(math.log(256), tonumber(result.stdout:match("step +1/30  loss (%S+)")), 0.03)
    assert.is_true(tonumber(result.stdout:match("step 30/30  loss (%S+)")) < 3.6)
    assert.equal(241, #result.stdout:match("\nsample:\n(.*)"))
    assert.is_nil(result.stdout:find("[\r\27]"))
    assert.same({}, files.under(result.folder))
  end)

  it("draws a bar that fits the terminal, and prints once on two ranks", function()
    local result = train(small .. "--steps 150", { ranks = 2, terminal = 78 })
    assert.equal(0, result.status, result.stdout)
    assert.equal(1, count(result.stdout, "million parameters"))
    local bar =
      result.stdout:match("%[[= ]+%] step +%d+/150  loss %S+  %d+ tokens/s  [^\r]*iB  %S+ left")
    assert.is_true(#bar < 78)
  end)

  it("counts steps from --epochs, and evaluates every so often and at the end", function()
    local flags = "--epochs 2 --batch 30 --schedule constant --lr 0.01 --eval-every 2 --out run "
    local steps = metrics_of(train(small .. flags .. "--val-data FIXTURE/tokens.bin"))
    local evaluated = {}
    for i, step in ipairs(steps) do
      assert.equal(0.01, step.lr)
      evaluated[i] = step.val_loss ~= nil
    end
    assert.same({ false, true, false, true, true }, evaluated)
  end)

  it("skips a step whose gradient is not finite, and says why", function()
    local result = train(small .. "--steps 3 --lr 1e15 --out run")
    assert.matches("step %d skipped: .*finite", result.stdout)
    assert.equal(1, select(2, result.stdout:gsub("a lower learning rate may help", "")))
    assert.matches(
      '"step": 3, "loss": null, "grad_norm": null',
      scratch.read(result.folder .. "/run/metrics.jsonl")
    )
    assert.equal(1, result.status)
    assert.matches("^zlua: the run has diverged: .* step 3 is not finite", result.stderr)
    assert.is_false(files.exists(result.folder .. "/run/model"))
  end)

  it("never overwrites an earlier run", function()
    local cwd = scratch.folder { ["run/metrics.jsonl"] = "earlier\n" }
    local result = train(small .. "--steps 1 --out run", { cwd = cwd, ranks = 2 })
    assert.equal(1, result.status)
    assert.equal(
      "zlua: run already has metrics.jsonl from an earlier run; choose another folder, or resume that run\n",
      result.stderr
    )
    assert.equal("earlier\n", scratch.read(cwd .. "/run/metrics.jsonl"))
  end)

  it("shows help and bad input once on several ranks", function()
    local help = train("--help", { ranks = 2 })
    assert.same({ 0, 1 }, { help.status, count(help.stdout, "Usage:") })
    local result = train("--data missing.txt", { ranks = 3 })
    assert.equal(1, result.status)
    assert.equal("zlua: cannot read missing.txt: No such file or directory\n", result.stderr)
  end)

  local inputs = {
    ["empty.txt"] = "",
    ["short.txt"] = "abc",
    ["wide.bin"] = make.pack("uint16_t", make.range(0, 300)),
    ["tuned/config.json"] = scratch.read(fixture .. "/config.json"),
    ["tuned/model.safetensors"] = scratch.read(fixture .. "/model.safetensors"),
    ["tuned/tokenizer.json"] = "{}",
  }
  for _, case in ipairs {
    { "--step 3", "--steps" },
    { "--steps", "requires an argument" },
    { "--steps 1.5", "--steps must be a whole number of at least 0, not '1.5'" },
    { "--steps -1", "--steps must be a whole number of at least 0, not '-1'" },
    { "--lr 1e30", "--lr is too large" },
    { "-n 2", "-n goes before the script" },
    { "--steps 1 --epochs 1", "can not be used together" },
    { "--batch 0", "--batch must be" },
    { "--lr nan", "--lr must be" },
    { "--dropout 2", "--dropout must be a number from 0 to 1" },
    { "--stage 4", "--stage must be" },
    { "--chunk-size big", "--chunk-size must be a size" },
    { "--schedule linear", "'cosine', 'constant'" },
    { "--device tpu", "'cpu'" },
    { "--precision fp8", "'fp32'" },
    { "--eval-every 5", "needs --val-data" },
    { "--seq 257", "tiny has 256 positions" },
    { "--model gpt3", "not a folder, a name on the Hub, or a preset" },
    { "--model tuned --data short.txt", "it has no BPE model" },
    { "--data empty.txt", "empty.txt is empty" },
    { "--val-data short.txt", "short.txt is too short" },
    { "--data wide.bin", "wide.bin: token 256 (from 0) has id 256" },
  } do
    it("refuses " .. case[1] .. " in one line, and writes nothing", function()
      local result = train("--out run " .. case[1], { cwd = scratch.folder(inputs) })
      assert.equal(1, result.status)
      assert.matches("^zlua: [^\n]+\n$", result.stderr)
      assert.matches(case[2], result.stderr, 1, true)
      assert.is_false(files.exists(result.folder .. "/run"))
    end)
  end
end)
