-- zlua's targets for speed, each beside the figure that the results give.
local experts = require "scripts.bench.experts"
local summary = require "scripts.bench.summary"
local tuning = require "scripts.bench.tuning"

local MiB = 2 ^ 20

-- A side of a comparison is the fields that its set-ups have, with false for those they lack.
local zlua = { program = "zlua", ranks = 1, budget = false, model = false, precision = false }
local two_ranks = { program = "zlua", ranks = 2 }
local installed, any_pytorch = { key = "eager" }, { program = "pytorch", precision = false }
local fsdp2, base = { key = "fsdp2" }, { program = "scaling", grows = false }

local function within(mebibytes) return { program = "zlua", budget = mebibytes * MiB } end

---@class bench.Target
---@field suite string
---@field work integer? the first, unless this says otherwise
---@field model string the one that it is set for
---@field what string
---@field field "seconds"|"peak"|"overhead"|"moved"|"gathers"|"rate"|"spilled" of a row; a side's figure is the least of its set-ups'
---@field over table the side that is measured
---@field under table? the side that it is divided by
---@field under_work integer? where that side is, if not in the same work
---@field unit "ms"|"MiB"|"GiB"|"a chunk"|nil of a figure that is not a ratio
---@field test "at least"|"at most"|"over"|"under"
---@field bound number|{ amd: number, others: number }

---@type bench.Target[]
local targets = {}

local function add(place, what, field, over, under, test, bound)
  local target = { what = what, field = field, over = over, test = test, bound = bound }
  target.suite, target.model, target.work = unpack(place)
  target[type(under) == "string" and "unit" or "under"] = under
  targets[#targets + 1] = target
end

local function speed(place, what, own, peer, bound, test)
  add(place, "speed against " .. what, "seconds", peer, own, test or "at least", bound)
end

local function time(place, what, own, other, bound)
  add(place, "time " .. what, "seconds", own, other, "at most", bound)
end

local function peak(place, mebibytes)
  local what = ("peak in %d MiB"):format(mebibytes)
  add(place, what, "peak", within(mebibytes), "MiB", "at most", mebibytes)
end

for _, step in ipairs { { "step", "gpt2" }, { "llama", "smollm2-135m" } } do
  speed(step, "the fastest PyTorch", zlua, any_pytorch, { amd = 1.4, others = 1.15 })
  add(step, "memory against the leanest PyTorch", "peak", zlua, any_pytorch, "at most", 0.7)
  time(step, "against its products alone", zlua, { program = "products" }, 1.08)
  local halves = { program = "zlua", precision = "bf16" }
  speed(step, "fp32, in bf16", halves, zlua, 1.7)
  speed(
    step,
    "the fastest PyTorch, both in bf16",
    halves,
    { program = "pytorch", precision = "bf16" },
    1.15
  )
  add(step, "memory in bf16 against fp32", "peak", halves, zlua, "at most", 1)
end
speed({ "long", "gpt2" }, "PyTorch as installed", zlua, installed, 1.4)

local ranks = { "ranks", "gpt2" }
speed(ranks, "the faster FSDP2, on two ranks", two_ranks, fsdp2, 1.7)
add(ranks, "memory against the leaner FSDP2", "peak", two_ranks, fsdp2, "at most", 0.5)
time(ranks, "on two ranks against one process", two_ranks, zlua, 1.05)
speed({ "tiny", "tiny" }, "PyTorch as installed", zlua, installed, { amd = 2.5, others = 1.8 })

local small, large = { "budget", "gpt2" }, { "budget", "gpt2", 2 }
speed(
  small,
  "the faster recomputing PyTorch, in 512 MiB",
  within(512),
  { recompute = true },
  1,
  "over"
)
time(small, "in 512 MiB against no budget", within(512), zlua, 2)
peak(small, 512)
peak(small, 256)
time(large, "in 1024 MiB against no budget", within(1024), zlua, 1.35)
peak(large, 1024)

local waves, free = { "waves", "gpt2" }, { program = "counted", budget = false }
local tight = { program = "counted", budget = 256 * MiB }
add(waves, "disk traffic a step in 256 MiB", "moved", tight, "GiB", "at most", 16)
time(waves, "in 256 MiB against no budget", tight, free, 1.05)
add(waves, "peak in 256 MiB", "peak", tight, "MiB", "at most", 256)
add(
  { "gathers", "gpt2" },
  "gathers in a step of one wave",
  "gathers",
  { wave = 8 },
  "a chunk",
  "at most",
  2
)
local xl, roomy = { "xl", "gpt2-xl", 2 }, { program = "counted", budget = 1024 * MiB }
add(
  xl,
  "FLOP rate in 1024 MiB against GPT-2's with no budget",
  "rate",
  roomy,
  free,
  "at least",
  0.8
)
targets[#targets].under_work = 1
add(xl, "peak in 1024 MiB", "peak", roomy, "MiB", "at most", 1024)

local mixture, dense = { "experts", "small-mixtral" }, { model = "small-mixtral-dense" }
time(mixture, "against a dense model with as many active parameters", zlua, dense, 1.3)
speed(mixture, "the fastest PyTorch", zlua, any_pytorch, 1, "over")
local quarter = experts.quarter_of_state("small-mixtral")
add(mixture, "peak in a quarter of its state", "peak", within(quarter), "MiB", "at most", quarter)

local adapted, lean = { "quantized", "qwen2.5-0.5b-bf16" }, within(1280)
time(adapted, "in NF4 against unquantized", zlua, { name = "zlua, unquantized" }, 1.1)
speed(adapted, "the faster PEFT", zlua, any_pytorch, 1, "over")
speed(adapted, "the faster PEFT, in 1280 MiB", lean, any_pytorch, 1, "over")
add(
  adapted,
  "memory in 1280 MiB against the leaner PEFT",
  "peak",
  lean,
  any_pytorch,
  "at most",
  0.5
)
local laptop = { "quantized-7b", "qwen2.5-7b-bf16" }
add(laptop, "weights spilled in 8192 MiB", "spilled", within(8192), "MiB", "at most", 0)
peak(laptop, 8192)
time(laptop, "in 2048 MiB against 8192 MiB", within(2048), within(8192), 1.3)
peak(laptop, 2048)
local generating = { "generation", "qwen2.5-0.5b-bf16" }
speed(generating, "the bf16 base, in NF4", { format = "nf4" }, { format = false }, 1.5)

local batched, sixteen = { "batch", tuning.model }, { program = "zlua", prompts = 16 }
speed(batched, "one prompt, with 16", sixteen, { prompts = 1 }, 6)
speed(batched, "transformers, with 16 prompts", sixteen, any_pytorch, 1.5)
local preferring, half = { "dpo", tuning.model }, within(tuning.lean_mebibytes)
speed(preferring, "the faster trl", zlua, any_pytorch, 1.3)
speed(preferring, "the faster trl, in a budget", half, any_pytorch, 1.3)
add(
  preferring,
  "memory in that budget against the leaner trl",
  "peak",
  half,
  any_pytorch,
  "at most",
  0.5
)
speed({ "grpo", tuning.model }, "trl", zlua, any_pytorch, 1.5)

add({ "startup", "tiny" }, "time", "seconds", { program = "startup" }, "ms", "under", 50)
for _, grows in ipairs { "layers", "steps", "data" } do
  local place, with = { "scaling", "tiny" }, "with 10 × the " .. grows
  time(place, with, { grows = grows }, base, 10)
  -- Flat, give or take the noise of so short a time.
  add(place, "overhead per op " .. with, "overhead", { grows = grows }, base, "at most", 1.25)
end

local tests = {
  ["at least"] = function(figure, bound) return figure >= bound end,
  ["at most"] = function(figure, bound) return figure <= bound end,
  over = function(figure, bound) return figure > bound end,
  under = function(figure, bound) return figure < bound end,
}
local units = { ms = 1e-3, MiB = MiB, GiB = 1024 * MiB, ["a chunk"] = 1 }

local function is_on(side, setup)
  for field, value in pairs(side) do
    if (setup[field] or false) ~= value then return false end
  end
  return true
end

local function least_of(work, side, field)
  local least
  for _, row in ipairs(summary.rows(work)) do
    if is_on(side, row.setup) then least = math.min(least or math.huge, row[field]) end
  end
  return least
end

-- What keeps a figure from being judged, and the set-ups that it had to do without.
local function doubts(target, work)
  local _, _, faulty = summary.check(work)
  local absent = { unpack(work.left_out or {}) }
  local has_fault = false
  local function counts(setup)
    return is_on(target.over, setup) or target.under and is_on(target.under, setup)
  end
  for _, setup in ipairs(work.setups) do
    has_fault = has_fault or counts(setup) and faulty[setup]
    if setup.failure then absent[#absent + 1] = setup end
  end
  local names = {}
  for _, setup in ipairs(absent) do
    if counts(setup) then names[#names + 1] = setup.name end
  end
  return has_fault, #names > 0 and (" (without %s)"):format(table.concat(names, "; ")) or ""
end

local function judge(target, bound, work, under_work)
  local has_fault, without = doubts(target, work)
  local over = least_of(work, target.over, target.field)
  local under = units[target.unit] or least_of(under_work, target.under, target.field)
  if not (over and under) then return "", has_fault and "**failed**" or "not measured" end
  local figure = over / under
  local text = target.unit and (figure < 10 and "%.2f %s" or "%.1f %s"):format(figure, target.unit)
    or ("%.3f×"):format(figure)
  if work.model ~= target.model then return text, "another model" end
  if not tests[target.test](figure, bound) then return text, "**missed**" .. without end
  return text, has_fault and "**failed**" or "met" .. without
end

---@param by_suite table<string, bench.Results>
---@return string? markdown the targets of these suites, if they have any
return function(by_suite)
  local lines = { "| Work | Figure | Target | Measured | |", "|---|---|---|--:|---|" }
  for _, target in ipairs(targets) do
    local results = by_suite[target.suite]
    local work = results and results.works[target.work or 1]
    if work then
      local bound = target.bound
      if type(bound) == "table" then
        bound = results.machine:find "AMD" and bound.amd or bound.others
      end
      lines[#lines + 1] = ("| %s | %s | %s %g%s | %s | %s |"):format(
        summary.title(work):match("^[^:]*"),
        target.what,
        target.test,
        bound,
        target.unit and " " .. target.unit or "×",
        judge(target, bound, work, results.works[target.under_work] or work)
      )
    end
  end
  return #lines > 2 and table.concat(lines, "\n") .. "\n" or nil
end
