local command = require "spec.support.command"
local measure = require "scripts.bench.measure"
local product_arguments = require "scripts.bench.products"
local suites = require "scripts.bench.suites"
local targets = require "scripts.bench.targets"
local waves = require "scripts.bench.waves"

local MiB = 2 ^ 20

-- A real suite's works, in which the set-ups have these seconds and peaks in MiB, by name.
local function results_of(name, figures, model)
  for _, suite in ipairs(suites) do
    if suite.name == name then
      local works = suite.works { model = model or "gpt2", steps = 1, budgets = { "512MiB" } }
      for _, work in ipairs(works) do
        for _, setup in ipairs(work.setups) do
          local seconds, peak = unpack(figures[setup.name] or { 1, 1 })
          setup.runs[1] = { losses = { 9 }, seconds = { seconds }, peak = peak * MiB, overhead = 1 }
        end
      end
      return { works = works, machine = "Intel Xeon" }, works[1].setups
    end
  end
end

local function step(model)
  return results_of("step", {
    ["PyTorch eager"] = { 6, 4000 },
    ["PyTorch eager, tuned allocator"] = { 5, 5000 },
    ["torch.compile, tuned allocator"] = { 4.4, 4500 },
    zlua = { 4, 2000 },
    ["zlua's products alone"] = { 3.2, 1000 },
    ["zlua in bf16"] = { 2, 1900 },
    ["torch.compile in bf16, tuned"] = { 3, 100 },
    ["PyTorch eager in bf16, tuned"] = { 2.2, 100 },
  }, model)
end

local function has(by_suite, text) assert.matches(text, targets(by_suite), 1, true) end

describe("the benchmark's targets", function()
  it("are met or missed by ratios to the best of the peers", function()
    local all = { step = step() }
    has(all, "the fastest PyTorch | at least 1.15× | 1.100× | **missed** |")
    has(all, "the leanest PyTorch | at most 0.7× | 0.500× | met |")
    has(all, "products alone | at most 1.08× | 1.250× | **missed** |")
    has(all, "fp32, in bf16 | at least 1.7× | 2.000× | met |")
    has(all, "both in bf16 | at least 1.15× | 1.100× | **missed** |")
    has(all, "in bf16 against fp32 | at most 1× | 0.950× | met |")
    all.step.machine = "AMD EPYC"
    has(all, "the fastest PyTorch | at least 1.4× | 1.100× |")
  end)

  it("compare a mixture with its dense twin, whose losses are its own", function()
    local results, setups = results_of("experts", {
      ["zlua, dense"] = { 4, 900 },
      zlua = { 5, 1500 },
      ["PyTorch, eager experts, tuned"] = { 7, 3000 },
      ["PyTorch, grouped_mm experts, tuned"] = { 6, 3000 },
      ["zlua in 204 MiB"] = { 9, 200 },
    })
    setups[1].runs[1].losses = { 8 }
    has({ experts = results }, "active parameters | at most 1.3× | 1.250× | met |")
    has({ experts = results }, "the fastest PyTorch | over 1× | 1.200× | met |")
    has({ experts = results }, "its state | at most 204 MiB | 200.0 MiB | met |")
  end)

  it("compare NF4 with the unquantized step, and with the faster and the leaner PEFT", function()
    local results, setups = results_of("quantized", {
      ["zlua, unquantized"] = { 20, 3500 },
      ["zlua, NF4"] = { 21, 3000 },
      ["PEFT with bitsandbytes, tuned"] = { 28, 6000 },
      ["PEFT with bitsandbytes, recomputing"] = { 42, 3000 },
    })
    setups[1].runs[1].losses = { 8 }
    setups[3].runs[1].seconds, setups[3].runs[1].peak = { 35 }, 1200 * MiB
    local all = { quantized = results }
    has(all, "against unquantized | at most 1.1× | 1.050× | met |")
    has(all, "the faster PEFT | over 1× | 1.333× | met |")
    has(all, "the faster PEFT, in 1280 MiB | over 1× | 0.800× | **missed** |")
    has(all, "the leaner PEFT | at most 0.5× | 0.400× | met |")
    setups[4].runs[1].losses = { 9.01 }
    has(all, "the faster PEFT | over 1× | 1.333× | **failed** |")
  end)

  it("let the large quantized model spill no weight in 8 GiB, and keep its bits in 2", function()
    local results, setups = results_of("quantized-7b", {})
    local all, roomy, tight = { ["quantized-7b"] = results }, setups[1].runs[1], setups[2].runs[1]
    roomy.spilled, tight.spilled, tight.seconds = 0, 4000 * MiB, { 1.2 }
    has(all, "spilled in 8192 MiB | at most 0 MiB | 0.00 MiB | met |")
    has(all, "against 8192 MiB | at most 1.3× | 1.200× | met |")
    roomy.spilled, tight.losses = MiB, { 9 + 1e-6 }
    has(all, "spilled in 8192 MiB | at most 0 MiB | 1.00 MiB | **missed** |")
    has(all, "against 8192 MiB | at most 1.3× | 1.200× | **failed** |")
  end)

  it("compare generating in NF4 with the bf16 base", function()
    local figures = { ["zlua, bf16"] = { 8, 1 }, ["zlua, NF4"] = { 5, 1 } }
    has({ generation = results_of("generation", figures) }, "at least 1.5× | 1.600× | met |")
  end)

  it("compare two ranks with FSDP2 and with one process", function()
    local figures = {
      FSDP2 = { 10, 3000 },
      ["FSDP2, tuned allocator"] = { 9, 4000 },
      ["zlua, stage 3"] = { 5, 1800 },
      ["zlua, one process"] = { 4, 2500 },
    }
    local all = { ranks = results_of("ranks", figures) }
    has(all, "at least 1.7× | 1.800× | met |")
    has(all, "at most 0.5× | 0.600× | **missed** |")
    has(all, "at most 1.05× | 1.250× | **missed** |")
  end)

  it("hold a budget to its time and its peak", function()
    local all = { budget = results_of("budget", { ["zlua in 512 MiB"] = { 1.5, 513 } }) }
    has(all, "at most 512 MiB | 513.0 MiB | **missed** |")
    has(all, "at most 2× | 1.500× | **failed** |")
    has(all, "at most 256 MiB |  | not measured |")
    has(all, "at most 1.35× | 1.000× | met |")
  end)

  it("judge waves by their traffic, their gathers and their FLOP rate", function()
    local function counted(name, figures, flops)
      local results = results_of(name, figures)
      for i, work in ipairs(results.works) do
        for _, setup in ipairs(work.setups) do
          local gathers = setup.wave == 8 and 38 or 320
          setup.runs[1].counts =
            { moved = 17 * 1024 * MiB, gathers = gathers, chunks = 20, flops = flops[i] }
        end
      end
      return { [name] = results }
    end
    local all = counted("waves", { ["zlua in 256 MiB"] = { 1.04, 250 } }, { 1 })
    has(all, "at most 16 GiB | 17.0 GiB | **missed** |")
    has(all, "at most 1.05× | 1.040× | met |")
    has(counted("gathers", {}, { 1 }), "at most 2 a chunk | 1.90 a chunk | met |")
    all = counted("xl", { ["zlua in 1 GiB"] = { 16, 1000 } }, { 100, 1200 })
    has(all, "at least 0.8× | 0.750× | **missed** |")
  end)

  it("each find their set-ups in the suites", function()
    for _, name in ipairs { "step", "llama", "long", "ranks", "tiny", "startup", "scaling" } do
      assert.not_matches("not measured", targets { [name] = results_of(name, {}) })
    end
  end)

  it("say which peer they had to do without", function()
    local results, setups = step()
    setups[3].runs, setups[3].failure = {}, "no compiler"
    has({ step = results }, "1.250× | met (without torch.compile, tuned allocator) |")
  end)

  it("are not met by wrong losses, or by another model", function()
    local results, setups = step()
    setups[5].runs[1].losses = { 8 }
    has({ step = results }, "0.500× | **failed** |")
    has({ step = step("tiny") }, "1.100× | another model |")
  end)
end)

describe("the benchmark", function()
  it("multiplies by each of a model's matrices once", function()
    local gpt2 =
      { model_type = "gpt2", n_embd = 768, n_head = 12, n_layer = 12, vocab_size = 50257 }
    local smollm2 = {
      hidden_size = 576,
      intermediate_size = 1536,
      head_dim = 64,
      num_attention_heads = 9,
      num_key_value_heads = 3,
      num_hidden_layers = 30,
      vocab_size = 49152,
    }
    -- The published counts of parameters, less positions, biases and norms.
    local counts = { [gpt2] = 124439808 - 1024 * 768 - 158 * 768, [smollm2] = 134515008 - 61 * 576 }
    for config, expected in pairs(counts) do
      local words, elements = product_arguments(config), 0
      for i = 5, #words, 3 do
        elements = elements + words[i] * words[i + 1] * words[i + 2]
      end
      assert.equal(expected, elements)
    end
  end)

  it("counts a step's operations, traffic and gathers", function()
    -- Six for each weight and token, and twelve for each of attention's pairs and channels.
    local tiny = { model_type = "gpt2", n_embd = 128, n_head = 4, n_layer = 4, vocab_size = 256 }
    local weights = 4 * 12 * 128 ^ 2 + 256 * 128
    assert.equal(2 * (6 * weights * 8 + 12 * 4 * 128 * 36), waves.flops(tiny, 2, 8))
    local words =
      { "scripts/bench/counted.lua", "--steps", 2, "--seq", 8, "--data", "scripts/sample.txt" }
    local run = waves.read_run(command.zlua(words, { ranks = 2 }).stdout, "{}", 1)
    assert.same({ 2, 1, 0 }, { #run.losses, #run.seconds, run.counts.moved })
    assert.is_true(run.counts.chunks > 1 and run.counts.gathers >= run.counts.chunks)
  end)

  it("generates from a quantized base, with a line for each text", function()
    local run = command.zlua { "scripts/bench/generation.lua", "spec/fixtures/llama", 4, 1, "nf4" }
    assert.matches("^a token took [%d.]+\n$", run.stdout)
  end)

  it("reads the overhead per op from --profile", function()
    local profile = "all\n  add  1.00  10.0%  0.60  0.40  30\n  gelu  1.00  10.0%  0.50  0.50  10\n"
      .. "  (matrix products among them)  1.00  10.0%\nLua and the runtime  2.00  20.0%\n"
    assert.close(50, 1e6 * measure.overhead(profile))
    local run = command.zlua { "train.lua", "--steps", 2, "--seq", 8, "--profile" }
    assert.is_number(measure.overhead(run.stdout))
  end)
end)
