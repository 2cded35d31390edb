-- Runs one set-up once.
local inputs = require "scripts.bench.inputs"
local native = require "zlua.native"
local packing = require "scripts.bench.packing"
local product_arguments = require "scripts.bench.products"
local quantized = require "scripts.bench.quantized"
local shell = require "scripts.bench.shell"
local tuning = require "scripts.bench.tuning"
local waves = require "scripts.bench.waves"

---@class bench.Paths
---@field root string the repository
---@field scratch string
---@field cache string what the peers compile, which is kept
---@field python string? if a peer runs

local measure = {}

-- Freed memory is never given back, large blocks come from the heap too, and it has huge pages.
local tuned_allocator = "GLIBC_TUNABLES="
  .. table.concat({
    "glibc.malloc.trim_threshold=0x10000000000",
    "glibc.malloc.mmap_threshold=0x10000000000",
    "glibc.malloc.mmap_max=0",
    "glibc.malloc.hugetlb=1",
  }, ":")

local function append(words, ...)
  for _, word in ipairs { ... } do
    words[#words + 1] = word
  end
  return words
end

local function zlua(paths, ranks, script)
  local program = paths.root .. "/build/zlua"
  script = paths.root .. "/scripts/" .. (script or "train.lua")
  return ranks == 1 and { program, script } or { program, "-n", ranks, script }
end

local function python(paths, setup, script)
  local words = {
    "env",
    "HF_HUB_OFFLINE=1",
    "HF_HUB_DISABLE_TELEMETRY=1",
    "DS_ACCELERATOR=cpu",
    "TORCHINDUCTOR_CACHE_DIR=" .. paths.cache .. "/inductor",
    "TORCH_EXTENSIONS_DIR=" .. paths.cache .. "/extensions",
    "TRITON_CACHE_DIR=" .. paths.cache .. "/triton",
  }
  if setup.tuned then append(words, tuned_allocator) end
  return append(words, paths.python, paths.root .. "/scripts/bench/" .. script)
end

local function pytorch(paths, setup)
  local words = python(paths, setup, "peer.py")
  if setup.experts then append(words, "--experts", setup.experts) end
  return append(words, "--mode", setup.mode, "--ranks", setup.ranks)
end

---@param paths bench.Paths
---@param words (string|number)[]
---@return { output: string, seconds: number, peak: number }? outcome
---@return string? failure
local function observe(paths, words)
  local usage = paths.scratch .. "/usage.txt"
  local started = native.seconds()
  -- Around a launcher, time gives the peak of the largest process under it.
  local succeeded, output = shell.try({ "/usr/bin/time", "-v", "-o", usage }, words)
  local seconds = native.seconds() - started
  local account = shell.run { "cat", usage }
  if not succeeded then return nil, output .. "\n" .. account:match("[^\n]*") end
  local kibibytes = account:match("Maximum resident set size %(kbytes%): (%d+)")
  return { output = output, seconds = seconds, peak = 1024 * kibibytes }
end

local function train(paths, work, setup)
  local steps = setup.untimed + work.timed
  local words
  if setup.program == "zlua" then
    words = append(zlua(paths, setup.ranks, setup.script), "--no-shuffle", "--schedule", "constant")
    append(
      words,
      "--stage",
      3,
      "--micro-batch",
      work.batch / setup.ranks,
      unpack(setup.flags or {})
    )
  else
    words = pytorch(paths, setup)
  end
  local out, tokens = paths.scratch .. "/out", inputs.tokens(paths, work, steps)
  local model = inputs.model(paths, setup.model or work.model)
  append(words, "--model", model, "--data", tokens, "--out", out)
  append(words, "--batch", work.batch, "--seq", work.seq, "--steps", steps)
  append(words, "--lr", 1e-4, "--weight-decay", 0.1, "--clip", 1)
  append(
    words,
    "--device",
    work.device or "cpu",
    "--precision",
    setup.precision or work.precision or "fp32"
  )
  if setup.budget then append(words, "--memory", setup.budget, "--spill-dir", paths.scratch) end
  if setup.recompute then append(words, "--recompute") end
  if setup.adapts then append(words, "--qlora", quantized.adapter(paths, model)) end

  shell.run { "rm", "-rf", out }
  local outcome, failure = observe(paths, words)
  if not outcome then return nil, failure end
  local run = { losses = {}, seconds = {}, peak = outcome.peak }
  run.spilled = tonumber(outcome.output:match('"spilled": ?(%d+)'))
  for line in io.lines(out .. "/metrics.jsonl") do
    local metrics = native.json_decode(line)
    if not (metrics and metrics.loss) then return nil, "a step has no finite loss: " .. line end
    table.insert(run.losses, metrics.loss)
    if #run.losses > setup.untimed then table.insert(run.seconds, metrics.seconds) end
  end
  shell.run { "rm", "-rf", out } -- or the disk would write the export during the next run
  return run
end

local function products(paths, work, setup)
  local words = { paths.root .. "/build/scripts/bench/bench_products", native.machine().threads }
  append(words, setup.untimed + work.timed, work.batch, work.seq)
  append(words, unpack(product_arguments(inputs.config(paths, work.model))))
  local outcome, failure = observe(paths, words)
  if not outcome then return nil, failure end
  local run, step = { losses = {}, seconds = {}, peak = outcome.peak }, 0
  for line in outcome.output:gmatch("[^\n]+") do
    local metrics = assert(native.json_decode(line))
    step, run.flops = step + 1, metrics.flops
    if step > setup.untimed then table.insert(run.seconds, metrics.seconds) end
  end
  return run
end

local function startup(paths, work, setup)
  local run = { losses = {}, seconds = {}, peak = 0 }
  for count = 1, setup.untimed + work.timed do
    local outcome, failure = observe(paths, { paths.root .. "/build/zlua", "-e", 'require "zlua"' })
    if not outcome then return nil, failure end
    run.peak = math.max(run.peak, outcome.peak)
    if count > setup.untimed then table.insert(run.seconds, outcome.seconds) end
  end
  return run
end

---@param profile string as `--profile` prints it
---@return number? seconds in Lua and the runtime, for each kernel
function measure.overhead(profile)
  local milliseconds, kernels = profile:match("\nLua and the runtime +([%d.]+)"), 0
  for count in profile:gmatch("%% +[%d.]+ +[%d.]+ +(%d+)") do
    kernels = kernels + count
  end
  return milliseconds and kernels > 0 and milliseconds / 1000 / kernels or nil
end

-- A profile costs time, so the overhead comes from a second run.
local function scaling(paths, work, setup)
  local model = inputs.model(paths, setup.grows == "layers" and "tiny-deep" or work.model)
  local tokens = inputs.tokens(paths, work, work.timed * (setup.grows == "data" and 10 or 1))
  local words = append(zlua(paths, 1), "--model", model, "--data", tokens, "--device", "cpu")
  append(words, "--batch", work.batch, "--seq", work.seq)
  append(words, "--epochs", setup.grows == "steps" and 10 or 1)
  local outcome, failure = observe(paths, words)
  if not outcome then return nil, failure end
  local succeeded, profile = shell.try(words, { "--profile" })
  local overhead = succeeded and measure.overhead(profile)
  if not overhead then return nil, profile .. "\nno overhead can be read from this profile" end
  return { losses = {}, seconds = { outcome.seconds }, peak = outcome.peak, overhead = overhead }
end

local function pack(paths, work, setup)
  local out, chats = paths.scratch .. "/out", paths.scratch .. "/chats.jsonl"
  packing.write_chats(chats, work.batch, inputs.config(paths, work.model).vocab_size)
  local words = append(zlua(paths, 1), "--model", inputs.model(paths, work.model), "--data", chats)
  append(words, "--seq", work.seq, "--epochs", 1, "--device", "cpu", "--out", out)
  shell.run { "rm", "-rf", out }
  local outcome, failure = observe(paths, append(words, unpack(setup.flags)))
  if not outcome then return nil, failure end
  local run = packing.read_run(out .. "/metrics.jsonl", outcome.output)
  run.peak = outcome.peak
  return run
end

-- With no output folder, no step is profiled and nothing is exported.
local function counted(paths, work, setup)
  local steps = setup.untimed + work.timed
  local words = append(zlua(paths, setup.ranks, "bench/counted.lua"), "--device", "cpu")
  append(words, "--model", inputs.preset_or_folder(paths, work.model), "--stage", 3)
  append(words, "--data", inputs.tokens(paths, work, steps), "--no-shuffle", "--steps", steps)
  append(words, "--batch", work.batch, "--micro-batch", 1, "--seq", work.seq)
  append(words, "--schedule", "constant", "--lr", 1e-4, unpack(setup.flags or {}))
  if setup.budget then append(words, "--memory", setup.budget, "--spill-dir", paths.scratch) end
  local is_planned, plan = shell.try(words, { "--plan", "--json" })
  if not is_planned then return nil, plan end
  local outcome, failure = observe(paths, words)
  if not outcome then return nil, failure end
  local run = waves.read_run(outcome.output, plan, setup.untimed)
  if not run then return nil, outcome.output .. "\nno plan, or a step has no finite loss" end
  run.peak = outcome.peak
  run.counts.flops = waves.flops(inputs.config(paths, work.model), work.batch, work.seq)
  return run
end

local function generation(paths, work, setup)
  local words = append(zlua(paths, 1, "bench/generation.lua"), inputs.model(paths, work.model))
  append(words, work.seq, setup.untimed + work.timed, setup.format)
  local outcome, failure = observe(paths, words)
  if not outcome then return nil, failure end
  local seconds = {}
  for text in outcome.output:gmatch("a token took (%S+)") do
    table.insert(seconds, tonumber(text))
  end
  return { losses = {}, seconds = { unpack(seconds, setup.untimed + 1) }, peak = outcome.peak }
end

local function tune(paths, work, setup)
  local is_peer = setup.program == "pytorch"
  local words = is_peer and python(paths, setup, "tuning.py") or zlua(paths, 1, "bench/tuned.lua")
  append(words, work.job, unpack(tuning.flags(paths, work, setup)))
  local outcome, failure = observe(paths, append(words, setup.recompute and "--recompute" or nil))
  if not outcome then return nil, failure end
  local run = tuning.read_run(outcome.output, work, setup.untimed)
  if not run then return nil, outcome.output .. "\nsome steps were not measured" end
  run.peak = outcome.peak
  return run
end

local programs = {
  zlua = train,
  pytorch = train,
  products = products,
  startup = startup,
  scaling = scaling,
  packing = pack,
  counted = counted,
  generation = generation,
}

---@param paths bench.Paths
---@param work bench.Work
---@param setup bench.Setup
---@return bench.Run? run
---@return string? failure
function measure.run(paths, work, setup)
  return (work.job and tune or programs[setup.program])(paths, work, setup)
end

return measure
