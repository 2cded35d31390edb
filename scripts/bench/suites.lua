-- What is measured. A suite is a list of works, and a work is done by several set-ups.

---@class bench.Run
---@field losses number[] of every step, if it trains
---@field seconds number[] of the timed steps, or of whole commands
---@field peak number resident bytes of the largest rank
---@field flops number? in a step, of the products alone
---@field overhead number? seconds in Lua and the runtime for each kernel
---@field labelled number? tokens, in a run that is timed whole
---@field note string? on its padding
---@field counts bench.Counts? of a counted run
---@field spilled number? the most bytes of weights that were on the disk, if counted.lua ran

---@class bench.Setup
---@field name string
---@field key string what --only calls it
---@field program "zlua"|"pytorch"|"products"|"startup"|"scaling"|"packing"|"counted"|"generation"
---@field ranks integer
---@field budget number? in bytes
---@field mode string? peer.py's
---@field experts string? the implementation of them that transformers is to use
---@field model string? in place of the work's, for its time alone
---@field precision "bf16"? in place of the work's
---@field recompute boolean?
---@field wave integer? if its flags set one
---@field tuned boolean? whether glibc's allocator is
---@field optional boolean? whether it may fail without failing the benchmark
---@field once boolean? whether one round will do, unless more are asked for
---@field grows "layers"|"steps"|"data"|nil what a scaling run has ten times as much of
---@field flags (string|integer)[]? more for zlua
---@field script string? in place of train.lua
---@field adapts boolean? whether a peer trains zlua's adapters, on a base in NF4
---@field format "nf4"|"int8"|nil of the base that generates
---@field prompts integer? that are answered at once
---@field untimed integer the steps before it is steady
---@field runs bench.Run[] one for each round so far
---@field failure string? what a run that failed printed

---@class bench.Work
---@field model string a preset, or one of the shapes in inputs.lua
---@field batch integer
---@field seq integer
---@field accumulates boolean? whether each sample is a micro-batch
---@field title string? of a work that is not a step of train.lua
---@field job "dpo"|"grpo"|"generate"|nil for tuning.lua, as are the next two
---@field group integer?
---@field tokens integer?
---@field device "cuda"? or else the CPU
---@field precision "fp32"|"bf16"|nil
---@field timed integer steps in a run
---@field setups bench.Setup[] times are given relative to the first on as many ranks
---@field left_out bench.Setup[]? those that were not chosen

local experts = require "scripts.bench.experts"
local files = require "zlua.io.files"
local native = require "zlua.native"
local quantized = require "scripts.bench.quantized"
local tuning = require "scripts.bench.tuning"

local function setup(name, program, fields)
  fields = fields or {}
  fields.name, fields.program, fields.runs = name, program, {}
  fields.ranks, fields.untimed = fields.ranks or 1, fields.untimed or 1
  fields.key = fields.key or fields.mode or program
  return fields
end

-- Whatever keeps its pages needs two steps to get them all, since the optimizer's state is made
-- only at the end of the first.
local function zlua(name, ranks) return setup(name, "zlua", { ranks = ranks, untimed = 2 }) end

local function tuned(name, fields)
  fields.tuned, fields.untimed = true, 2
  return setup(name, "pytorch", fields)
end

local function eager() return setup("PyTorch eager", "pytorch", { mode = "eager" }) end

local function products() return setup("zlua's products alone", "products") end

local function one_process()
  return {
    eager(),
    tuned("PyTorch eager, tuned allocator", { mode = "eager", key = "tuned" }),
    tuned("torch.compile, tuned allocator", { mode = "compile", optional = true }),
    zlua("zlua"),
    products(),
  }
end

-- Those that are compared run next to each other.
local function in_both_precisions(options)
  local setups = one_process()
  table.insert(setups, 4, table.remove(setups))
  if options.lacks_bfloat16 then return setups end -- PyTorch would take minutes for a step
  for _, own in ipairs {
    zlua("zlua in bf16"),
    tuned("torch.compile in bf16, tuned", { mode = "compile", optional = true }),
    tuned("PyTorch eager in bf16, tuned", { mode = "eager", key = "tuned" }),
  } do
    setups[#setups + 1], own.precision = own, "bf16"
  end
  return setups
end

local function work(model, batch, seq, timed, setups)
  return { model = model, batch = batch, seq = seq, timed = timed, setups = setups }
end

local function step(options)
  return { work(options.model, 4, 256, options.steps, in_both_precisions(options)) }
end

local function llama(options)
  local model = options.model == "tiny" and "tiny-llama" or "smollm2-135m"
  return { work(model, 4, 256, options.steps, in_both_precisions(options)) }
end

local function long(options)
  local model = options.model == "tiny" and "tiny-long" or options.model
  return { work(model, 1, 1024, options.steps, { eager(), zlua("zlua"), products() }) }
end

local function ranks(options)
  local setups = {
    setup("FSDP2", "pytorch", { mode = "fsdp2", ranks = 2, once = true }),
    tuned("FSDP2, tuned allocator", { mode = "fsdp2", ranks = 2 }),
    zlua("zlua, stage 3", 2),
    zlua("zlua, one process"),
    tuned("DDP, tuned allocator", { mode = "ddp", ranks = 2, once = true }),
    tuned(
      "DeepSpeed ZeRO-3, tuned allocator",
      { mode = "deepspeed", ranks = 2, once = true, optional = true }
    ),
  }
  return { work(options.model, 4, 256, options.steps, setups) }
end

local function tiny(options) return { work("tiny", 12, 64, 60 * options.steps, one_process()) } end

local function startup()
  local setups = { setup("zlua", "startup", { key = "zlua" }) }
  local only = work("tiny", 1, 1, 20, setups)
  only.title = "`zlua -e 'require \"zlua\"'`"
  return { only }
end

local function scaling()
  local setups = { setup("as it is", "scaling", { key = "zlua" }) }
  for _, grows in ipairs { "layers", "steps", "data" } do
    table.insert(setups, setup("10 × the " .. grows, "scaling", { key = "zlua", grows = grows }))
  end
  local only = work("tiny", 2, 32, 50, setups)
  only.title = "Whole runs of tiny: 4 layers, and one epoch of 50 steps of 2 × 32 tokens"
  return { only }
end

-- The steps of all three have about as many chats.
local function packing(options)
  local function with(name, ...) return setup(name, "packing", { key = "zlua", flags = { ... } }) end
  local only = work(options.model == "tiny" and "tiny-llama" or "small-llama", 128, 512, 1, {
    with("8 chats a step, padded", "--batch", 8),
    with("8 chats a step, one at a time", "--batch", 8, "--micro-batch", 1),
    with("2 packed samples a step", "--batch", 2, "--pack"),
  })
  only.title = ("One epoch of 128 chats of up to 512 tokens, on %s"):format(only.model)
  return { only }
end

-- The trace takes three steps to settle. The run with no budget takes them too, so that each loss
-- has one to be compared with.
local function with_budgets(sizes)
  local setups = { setup("zlua, no budget", "zlua", { untimed = 3 }) }
  for _, size in ipairs(sizes) do
    local is_size, bytes = pcall(native.size, size, "--budgets", "a budget")
    if not is_size then files.refuse("--budgets: '%s' is not a size, such as 1.5GiB", size) end
    local name = "zlua in " .. size:gsub("(%d)(%a)", "%1 %2")
    setups[#setups + 1] = setup(name, "zlua", { untimed = 3, budget = bytes })
  end
  return setups
end

local function budget(options)
  local curve = with_budgets(options.budgets)
  curve[#curve + 1] = eager()
  curve[#curve + 1] = setup(
    "PyTorch, recomputing",
    "pytorch",
    { mode = "eager", key = "recompute", recompute = true }
  )
  curve[#curve + 1] =
    tuned("PyTorch, recomputing, tuned", { mode = "eager", key = "recompute", recompute = true })
  return {
    work(options.model, 4, 256, options.steps, curve),
    work(options.model, 16, 256, options.steps, with_budgets { "1GiB" }),
  }
end

local MiB = 2 ^ 20

local function counted(name, untimed, fields)
  fields.key, fields.untimed = "zlua", untimed
  if fields.budget then name = ("%s in %s"):format(name, native.size_text(fields.budget)) end
  return setup(name, "counted", fields)
end

local function accumulating(model, timed, setups)
  local result = work(model, 16, 256, timed, setups)
  result.accumulates = true
  return result
end

-- A trial's budgets are small enough for its models to spill.
local function small_budget(options) return (options.model == "tiny" and 48 or 256) * MiB end

local function waves(options)
  local untimed = options.untimed or 3
  local setups = {
    counted("zlua, no budget", untimed, {}),
    counted("zlua", untimed, { budget = small_budget(options) }),
  }
  return { accumulating(options.model, options.steps, setups) }
end

-- Only counts matter here, and those repeat from the second step on.
local function gathers(options)
  local function with(wave)
    local fields = { ranks = 2, budget = small_budget(options), flags = { "--wave", wave } }
    fields.wave = wave
    return counted("waves of " .. wave, options.untimed or 1, fields)
  end
  return { accumulating(options.model, options.steps, { with(1), with(8) }) }
end

-- The large model's step takes minutes, so it has fewer untimed ones than a budget usually gets.
local function xl(options)
  local is_trial = options.model == "tiny"
  local large = counted("zlua", options.untimed or 2, { budget = (is_trial and 64 or 1024) * MiB })
  return {
    accumulating(options.model, 3 * options.steps, { counted("zlua, no budget", 2, {}) }),
    accumulating(is_trial and "tiny-deep" or "gpt2-xl", options.steps, { large }),
  }
end

local function on_request(name, works, rounds, steps, disk)
  local suite = { name = name, rounds = rounds, steps = steps, disk = disk, by_name = true }
  function suite.works(options) return works(options, setup) end
  return suite
end

local function gpu(options)
  local function on_gpu(model, batch, seq, precision)
    local result = work(model, batch, seq, 10 * options.steps, {
      setup("PyTorch eager", "pytorch", { mode = "eager", untimed = 3 }),
      setup("torch.compile", "pytorch", { mode = "compile", untimed = 3, optional = true }),
      setup("zlua", "zlua", { untimed = 3 }),
    })
    result.device, result.precision = "cuda", precision
    return result
  end
  local is_trial = options.model == "tiny"
  return {
    on_gpu(options.model, 16, is_trial and 256 or 1024, "bf16"),
    on_gpu(is_trial and "tiny-llama" or "qwen2.5-0.5b", 4, 2048, "bf16"),
    on_gpu(options.model, 16, 256, "fp32"),
  }
end

---@class bench.Suite
---@field name string
---@field rounds integer
---@field steps integer
---@field disk boolean? whether the disk's rates are measured
---@field by_name boolean? whether it runs only when it is named
---@field works fun(options: table): bench.Work[]

---@type bench.Suite[]
return {
  { name = "step", rounds = 2, steps = 5, works = step },
  { name = "llama", rounds = 2, steps = 5, works = llama },
  { name = "long", rounds = 2, steps = 5, works = long },
  { name = "ranks", rounds = 2, steps = 5, works = ranks },
  { name = "tiny", rounds = 2, steps = 2, works = tiny },
  { name = "budget", rounds = 2, steps = 5, works = budget, disk = true },
  { name = "startup", rounds = 1, steps = 1, works = startup },
  { name = "scaling", rounds = 3, steps = 1, works = scaling },
  { name = "packing", rounds = 2, steps = 1, works = packing },
  { name = "gpu", rounds = 2, steps = 3, works = gpu, disk = true, by_name = true },
  { name = "waves", rounds = 2, steps = 5, works = waves, disk = true, by_name = true },
  { name = "gathers", rounds = 1, steps = 1, works = gathers, by_name = true },
  on_request("experts", experts.works, 2, 5, true),
  { name = "xl", rounds = 1, steps = 1, works = xl, disk = true, by_name = true },
  on_request("quantized", quantized.small_works, 2, 5),
  on_request("quantized-7b", quantized.large_works, 2, 5, true),
  on_request("generation", quantized.generation_works, 3, 4),
  on_request("batch", tuning.batch_works, 2, 5),
  on_request("dpo", tuning.dpo_works, 2, 5, true),
  on_request("grpo", tuning.grpo_works, 2, 5),
}
