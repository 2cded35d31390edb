local device = require "spec.support.device"
local files = require "zlua.io.files"
local native = require "zlua.native"
local runs = require "spec.checkpoint.runs"
local scratch = require "spec.support.scratch"

local usual = "--steps 6 --micro-batch 2 "

local function stopped(flags, options)
  local cwd = scratch.folder()
  options = options or {}
  options.stop_after = 3
  assert.matches("stopped after step 3; --resume", runs.train(cwd, flags, options), 1, true)
  return cwd
end

local function resumed(cwd, flags, options)
  assert.matches("resuming after step 3", runs.train(cwd, flags .. " --resume", options))
  return runs.outcome(cwd)
end

local function assert_refused(cwd, flags, message, options)
  local before = runs.contents(cwd)
  local result = runs.start(cwd, flags, options):wait()
  assert.equal(1, result.status)
  assert.matches("^zlua: [^\n]+\n$", result.stderr)
  assert.matches(message, result.stderr, 1, true)
  assert.same(before, runs.contents(cwd))
end

describe("train.lua --resume", function()
  local expected, halfway
  setup(function()
    expected, halfway = runs.unbroken(usual), stopped(usual)
  end)

  it("goes on from a checkpoint that was written in the background", function()
    local flags = usual .. "--save-every 1 --save-async --replicas 2"
    local cwd = stopped(flags, { ranks = 2 })
    local checkpoints = cwd .. "/run/checkpoints"
    assert.equal(".lock checkpoint-000002 checkpoint-000003", runs.names_in(checkpoints))
    runs.flip(checkpoints .. "/checkpoint-000003/manifest.json") -- the stop waited for this one
    assert.matches("resuming after step 2", runs.start(cwd, usual .. "--resume"):wait().stdout)
    assert.same(expected, runs.outcome(cwd))
    assert_refused(cwd, usual .. "--save-async", "--save-async needs --save-every")
  end)

  it("saves its last step though a save in the background has failed", function()
    local cwd = scratch.folder()
    local spoil = [[local z = require "zlua"; local save = z.checkpoint.save
      function z.checkpoint.save(folder, job, options)
        if options.wait == false then require("zlua.native").arm_fault("fsync", 1) end
        return save(folder, job, options)
      end]]
    local shown =
      runs.train(cwd, usual .. "--save-every 5 --save-async", { env = { LUA_INIT = spoil } })
    assert.matches("step 5 could not be saved: cannot write", shown)
    assert.equal(".lock checkpoint-000001", runs.names_in(cwd .. "/run/checkpoints"))
  end)

  it("starts afresh, and does no more when it is requeued after the end", function()
    local cwd = scratch.folder()
    runs.train(cwd, usual .. "--resume")
    assert.same(expected, runs.outcome(cwd))
    local before = runs.contents(cwd .. "/run/checkpoints")
    assert.not_matches("loss", runs.train(cwd, usual .. "--resume", { ranks = 2 }))
    assert.same(before, runs.contents(cwd .. "/run/checkpoints"))
    assert.same(expected, runs.outcome(cwd))
  end)

  it("drops the metrics that a killed run wrote after its checkpoint", function()
    local cwd = runs.copy(halfway)
    local path = cwd .. "/run/metrics.jsonl"
    scratch.write(path, scratch.read(path) .. '{"step": 4, "loss": 1}\n{"step": 5, "lo')
    assert.same(expected, resumed(cwd, usual))
    cwd = scratch.folder { ["run/metrics.jsonl"] = '{"step": 1, "loss": 1}\n' }
    runs.train(cwd, usual .. "--resume")
    assert.same(expected, runs.outcome(cwd))
  end)

  it(
    "keeps the micro-batch that the first run's ranks gave it",
    function()
      assert.same(
        runs.unbroken("--steps 6 --micro-batch 4"),
        resumed(stopped("--steps 6", { ranks = 2 }), "--steps 6")
      )
    end
  )

  it("goes on at another tp within rounding, and at the same one exactly", function()
    local split = usual .. "--tp 3"
    local cwd = stopped(split, { ranks = 3 })
    assert.close(expected.metrics, resumed(runs.copy(cwd), usual).metrics, 1e-4)
    assert.close(expected.metrics, resumed(runs.copy(halfway), split, { ranks = 3 }).metrics, 1e-4)
    assert.same(
      runs.unbroken(split, { ranks = 3 }),
      resumed(cwd, split .. " --stage 0", { ranks = 3 })
    )
  end)

  it("goes on in fp16 exactly, and from there in fp32", function()
    local half = usual .. "--precision fp16"
    local cwd = stopped(half, { ranks = 2 })
    assert.close(expected.metrics, resumed(runs.copy(cwd), usual).metrics, 0.02)
    assert.same(runs.unbroken(half), resumed(cwd, half))
  end)

  it("saves only the adapters of LoRA, and notices another base", function()
    local lora = usual .. "--lora 2 --model FIXTURES/llama"
    local cwd = stopped(lora, { ranks = 2 })
    for _, path in ipairs(files.under(cwd .. "/run/checkpoints")) do
      for _, entry in
        ipairs(path:find("safetensors$") and select(2, native.open_safetensors(path)) or {})
      do
        assert.matches("lora_[AB]", entry.name)
      end
    end
    local base = runs.copy("spec/fixtures/llama")
    runs.flip(base .. "/model.safetensors")
    assert_refused(
      cwd,
      lora .. " --resume --model " .. base,
      "frozen weights come from other files",
      { ranks = 2 }
    )
    assert_refused(cwd, lora .. " --resume --lora-alpha 9", "lora_alpha was 2, and is now 9")
    runs.train(cwd, lora .. " --resume --plan")
    assert.same(runs.unbroken(lora), resumed(cwd, lora, { ranks = 3 }))
  end)

  it("says which of the optimizer's settings have changed", function()
    local output = runs.train(runs.copy(halfway), "--resume --steps 4 --weight-decay 0")
    assert.matches(
      "--steps was 6, and is now 4\n--weight-decay was 0.1, and is now 0\nstep",
      output,
      1,
      true
    )
  end)

  for _, case in ipairs {
    { "--model FIXTURES/llama", "the model has changed" },
    { "--lora 2", "the model has changed" },
    { "--batch 8", "batch was 7, and is now 8" },
    { "--seq 8", "seq was 16, and is now 8" },
    { "--seed 1", "seed was 0, and is now 1" },
    { "--data other.bin", "the data set has changed" },
    { "--steps 2", "is after step 3, and this run has only 2" },
  } do
    it("refuses " .. case[1] .. ", and loses nothing", function()
      local cwd = runs.copy(halfway)
      local tokens = scratch.read("spec/fixtures/gpt2/tokens.bin")
      scratch.write(cwd .. "/other.bin", tokens:sub(1, -103) .. "\1\0\2\0" .. tokens:sub(-98))
      assert_refused(cwd, usual .. "--resume " .. case[1], case[2])
    end)
  end

  it("never overwrites another run", function()
    assert_refused(halfway, usual, "already has metrics.jsonl from an earlier run")
    local finished = scratch.folder()
    runs.train(finished, usual)
    assert_refused(finished, usual .. "--resume", "which left no checkpoint")
  end)

  device.describe("between the CPU and a GPU", function()
    it("agrees within rounding, and from a GPU to another budget exactly", function()
      local short, env = usual .. "--batch 2 --precision fp32 ", device.env()
      local on_cpu, on_gpu = runs.unbroken(short).metrics, short .. "--device cuda"
      assert.close(on_cpu, resumed(stopped(short), on_gpu, { env = env }).metrics, 1e-4)
      local cwd = stopped(on_gpu, { env = env })
      assert.close(on_cpu, resumed(runs.copy(cwd), short).metrics, 1e-4)
      local half = on_gpu .. " --precision bf16 --micro-batch 1"
      assert.same(
        runs.unbroken(half, { env = env }),
        resumed(
          stopped(half, { env = env, ranks = 2 }),
          half .. " --gpu-memory 600MiB",
          { env = env }
        )
      )
    end)
  end, 2)
end)
