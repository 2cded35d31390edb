local command = require "spec.support.command"
local device = require "spec.support.device"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"

local KiB = 1024
local results = {}

-- The options are job.lua's. Each set of them runs once.
local function train(options, ranks)
  local argument = native.json_encode(options)
  local key = argument .. tostring(ranks)
  if not results[key] then
    local env = device.env { ZLUA_EMULATOR_SEED = options.seed }
    local job = command.zlua({ "spec/cuda/job.lua", argument }, { env = env, ranks = ranks })
    assert.same({ 0, "" }, { job.status, job.stderr })
    results[key] = native.json_decode(job.stdout)
  end
  return results[key]
end

local function numbers(result) return { result.losses, result.norms, result.weights } end

local function at_most(limit, value) assert(value <= limit, value .. " is more than " .. limit) end

local function assert_three_tiers(result)
  local stats = result.stats
  for _, manager in ipairs { stats.gpu, stats } do
    assert.is_true(manager.bytes_written > 0 and manager.bytes_read > 0)
  end
  assert.is_true(stats.disk.peaks.optimizer > 0)
  at_most(stats.gpu.capacity, stats.gpu.peak)
  at_most(stats.budget, stats.ram.peak)
  if not device.emulator then return end
  assert.is_true(result.device_peak > stats.gpu.reserve and result.pinned_peak > 0)
  at_most(stats.gpu.budget, result.device_peak)
  at_most(stats.budget, result.pinned_peak)
end

local function tight(precision, options)
  options = options or {}
  options.precision, options.gpu, options.ram = precision, 160 * KiB, 96 * KiB
  return options
end

device.describe("training on a GPU", function()
  local reference = { device = "cpu", precision = "fp32" }

  it(
    "in fp32 over three tiers matches the CPU to 1e-4",
    function() assert.close(numbers(train(reference)), numbers(train(tight "fp32")), 1e-4) end
  )

  for precision, bound in pairs { bf16 = 1e-2, fp16 = 2e-3 } do
    it(("in %s keeps losses and norms within %g of fp32"):format(precision, bound), function()
      local exact, result = train(reference), train(tight(precision))
      assert.close({ exact.losses, exact.norms }, { result.losses, result.norms }, bound)
      assert.are_not.same(exact.losses, result.losses)
    end)
  end

  it(
    "is in bf16 by default",
    function() assert.same_bits(numbers(train { precision = "bf16" }), numbers(train {})) end
  )

  for _, precision in ipairs { "fp32", "bf16", "fp16" } do
    it(
      ("in %s has the same bits over three tiers, within both budgets"):format(precision),
      function()
        local roomy, result = train { precision = precision }, train(tight(precision))
        assert.equal(0, roomy.stats.gpu.evictions)
        assert_three_tiers(result)
        assert.same_bits(numbers(roomy), numbers(result))
      end
    )
  end

  for seed, options in ipairs {
    { policy = "auto", chunk_size = "4KiB" },
    { policy = "lru", stage = 1, recompute = true },
    { policy = "offload", chunk_size = "10KiB" },
    { policy = "static" },
  } do
    it("has the same bits under the policy " .. options.policy, function()
      options.seed = seed + 1
      local result = train(tight("bf16", options))
      assert_three_tiers(result)
      assert.same_bits(numbers(train { precision = "bf16" }), numbers(result))
    end)
  end

  for _, precision in ipairs { "fp32", "bf16" } do
    it(("in %s has the same bits when updates move to the CPU"):format(precision), function()
      local stays = train { precision = precision }
      local later = { optimizer = { ram = 1 } }
      local moves = train { precision = precision, later = later, update = "cpu" }
      assert.same_bits(numbers(stays), numbers(moves))
      -- The state is in RAM and does not come up, so only the CPU can have changed the weights.
      local state = stays.stats.gpu.optimizer
      assert.equal(0, moves.stats.gpu.optimizer)
      assert.equal(state, moves.stats.ram.optimizer)
      assert.is_true(moves.steps[4].uploaded < state / 2)
      if device.emulator then assert.is_true(moves.steps[4].kernels < stays.steps[4].kernels) end
    end)
  end

  it("has the same bits when state in RAM is streamed through the GPU", function()
    local stays = train { precision = "bf16" }
    local streams = train { precision = "bf16", optimizer = { ram = 1 } }
    assert.same_bits(numbers(stays), numbers(streams))
    assert.equal(stays.stats.gpu.optimizer, streams.stats.ram.optimizer)
    assert.is_true(
      streams.steps[3].uploaded + streams.steps[4].uploaded > stays.stats.gpu.optimizer
    )
    assert.equal(stays.steps[4].kernels, streams.steps[4].kernels)
  end)

  for _, update in ipairs { "gpu", "cpu" } do
    it("has the same bits in waves over three tiers, updated by the " .. update, function()
      local result =
        train(tight("bf16", { batch = 3, wave = 3, update = update, recompute = true }))
      assert_three_tiers(result)
      assert.same_bits(numbers(train { precision = "bf16", batch = 3 }), numbers(result))
    end)
  end

  it("splits optimizer state 5 : 55 : 40 to within a chunk", function()
    local fractions = { gpu = 0.05, ram = 0.55, disk = 0.4 }
    local options = { precision = "fp32", chunk_size = "4KiB", optimizer = fractions, steps = 4 }
    local result = train(options)
    local total = train { precision = "fp32", chunk_size = "4KiB" }.stats.gpu.optimizer
    local largest = 2 * 4 * 24 * 96 -- both moments of an MLP's matrix, which has its own chunk
    for tier, fraction in pairs(fractions) do
      assert.is_true(result.stats[tier].optimizer > 0, tier)
      at_most(largest, math.abs(result.stats[tier].optimizer - fraction * total))
    end
    assert.same_bits(numbers(train { precision = "fp32" }), numbers(result))
  end)

  for _, precision in ipairs { "fp32", "bf16", "fp16" } do
    it(("in %s waits for the device once a step when all fits"):format(precision), function()
      if not device.emulator then return pending(device.only_emulated) end
      local steps = train({ precision = precision, batch = 3 }).steps
      assert.same({ 1, 1, 1 }, { steps[2].waits, steps[3].waits, steps[4].waits })
    end)
  end

  for name, flags in pairs { whole = {}, ["with LoRA"] = { "--lora", "8" } } do
    it("makes the launches that its plan counts, " .. name, function()
      if not device.emulator then return pending(device.only_emulated) end
      local config = {
        model_type = "qwen2",
        hidden_size = 128,
        intermediate_size = 256,
        num_hidden_layers = 2,
        num_attention_heads = 2,
        num_key_value_heads = 1,
        vocab_size = 259,
      }
      local model = require("spec.memory.harness").model(config)
      local function run(flag)
        local words = { "spec/cuda/launches.lua", "--model", model, "--seq", "32", unpack(flags) }
        words[#words + 1], words[#words + 2] = flag, flag and "--json"
        local result = command.zlua(words, { env = device.env() })
        assert.same({ 0, "" }, { result.status, result.stderr })
        return result.stdout
      end
      local planned = native.json_decode(run "--plan").launches
      assert.equal(planned, tonumber(run():match "launches (%d+)%s*$"))
    end)
  end

  it("has the CPU's loss and gradient on packed examples", function()
    local function first_step(flags, env)
      local out = scratch.folder() .. "/run"
      local line = "--data pairs.jsonl --seq 56 --epochs 1 --precision fp32 --out " .. out
      local job = require("spec.data.cases").train(line .. flags, { env = env })
      assert.same({ 0, "" }, { job.status, job.stderr })
      local step = native.json_decode(scratch.read(out .. "/metrics.jsonl"))
      return { step.loss, step.grad_norm }
    end
    assert.close(first_step(" --device cpu"), first_step(" --device cuda --pack", device.env()))
  end)

  it("runs train.lua, and exports what it trained", function()
    local function run(...)
      local out = scratch.folder() .. "/run"
      local fixture = "spec/fixtures/gpt2"
      local words = { "train.lua", "--model", fixture, "--data", fixture .. "/tokens.bin" }
      for _, word in ipairs { "--steps", 2, "--batch", 2, "--threads", 1, "--out", out, ... } do
        words[#words + 1] = word
      end
      local job = command.zlua(words, { env = device.env() })
      assert.same({ 0, "" }, { job.status, job.stderr })
      assert.matches("on the GPU", job.stdout)
      return scratch.read(out .. "/model/model.safetensors")
    end
    local usual = run("--device", "cuda")
    assert.is_true(usual == run("--device", "cuda", "--precision", "bf16", "--gpu-memory", "97MiB"))
    assert.is_false(usual == run("--device", "cuda", "--precision", "fp32"))
  end)
end)

device.describe("training on two GPUs", function()
  for seed, precision in ipairs { "fp32", "bf16", "fp16" } do
    it(("in %s over three tiers has the bits of one GPU"):format(precision), function()
      local result = train(tight(precision, { seed = seed, stage = 4 - seed }), 2)
      assert_three_tiers(result)
      assert.same_bits(numbers(train { precision = precision }), numbers(result))
    end)
  end

  it("waits for the device once a step when all fits", function()
    if not device.emulator then return pending(device.only_emulated) end
    local steps = train({ precision = "bf16" }, 2).steps
    assert.same({ 1, 1, 1 }, { steps[2].waits, steps[3].waits, steps[4].waits })
  end)

  it(
    "waits once more for each layer of experts, recomputed or not, and has one GPU's bits",
    function()
      local job = { precision = "bf16", model = "spec/fixtures/decoders/mixtral", steps = 2 }
      local expected = train(job)
      job.recompute = true
      local result = train(job, 2)
      assert.same_bits(numbers(expected), numbers(result))
      if device.emulator then assert.equal(1 + 2, result.steps[2].waits) end
    end
  )

  it("lets NCCL sum the gradients, with a rank idle in the last round", function()
    local ordered = train { precision = "fp32", batch = 5 }
    local unordered = train({ precision = "fp32", batch = 5, ordered = false }, 2)
    assert.close(numbers(ordered), numbers(unordered), 1e-4)
    assert.are_not.same(ordered.weights, unordered.weights)
  end)
end, 2)
