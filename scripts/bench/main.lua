-- Measures the suites in interleaved rounds, saves the raw results, and prints their tables.
local z = require "zlua" -- first, since it makes its own modules known

local files = require "zlua.io.files"
local machine = require "scripts.bench.machine"
local measure = require "scripts.bench.measure"
local picture = require "scripts.bench.picture"
local shell = require "scripts.bench.shell"
local suites = require "scripts.bench.suites"
local summary = require "scripts.bench.summary"
local targets = require "scripts.bench.targets"

local root = arg[0]:match("^(.*)/scripts/bench/main.lua$")
local keys = "zlua, products, eager, tuned, compile, recompute, ddp, fsdp2, deepspeed"

local names, by_name = {}, {}
for i, suite in ipairs(suites) do
  names[i], by_name[suite.name] = suite.name, suite
end

local parser = z.trainer
  .parser("bench", "Measures zlua beside PyTorch. The status is 1 if a run or a check fails.")
  :usage("Usage: scripts/bench/run [options] [suites]")
parser
  :argument("suites", "What to measure. (default: those from step to packing)")
  :args("*")
  :choices(names)
parser:option("--only", "Set-ups to run, with commas, from: " .. keys .. ".")
parser:integer("--rounds", "Runs of each set-up. (default: 1 to 3)", nil, 1, 100)
parser:integer(
  "--steps",
  "Timed steps in a run; tiny takes 60 times as many. (default: 1 to 5)",
  nil,
  1,
  20
)
parser:integer(
  "--untimed",
  "Steps before those, in waves, gathers, xl and the quantized suites. (default: 1 to 3)",
  nil,
  0,
  20
)
parser
  :option("--model", "The preset; tiny makes a quick trial.", "gpt2")
  :choices { "tiny", "gpt2", "gpt2-medium", "gpt2-xl" }
parser:option("--budgets", "The points of the budget suite's curve.", "256MiB,512MiB,1GiB,2GiB")
parser:option("--venv", "An environment that has requirements.txt. (default: made in build/)")
parser:option("--results", "The folder for raw results. (default: build/bench, or its only/)")
parser:option("--picture", "Where to draw the curve. (default: beside the raw results)")
parser:flag("--redraw", "Measure nothing: make the tables and the picture from the raw results.")
local args = parser:parse()
z.set_device("cpu") -- for the machine's rates
local folder = args.results or root .. "/build/bench" .. (args.only and "/only" or "")

local function say(format, ...) io.stderr:write(format:format(...), "\n") end

local function split(list)
  local items = {}
  for item in list:gmatch("[^, ]+") do
    items[#items + 1] = item
  end
  return items
end

local chosen = {}
for _, key in ipairs(split(keys)) do
  chosen[key] = not args.only
end
for _, key in ipairs(split(args.only or "")) do
  if chosen[key] == nil then files.refuse("--only: '%s' is not one of %s", key, keys) end
  chosen[key] = true
end

-- The suite's works, with only the chosen set-ups.
local function works_of(suite)
  local options = { model = args.model, steps = args.steps or suite.steps, untimed = args.untimed }
  options.budgets, options.lacks_bfloat16 = split(args.budgets), not z.machine().multiplies_bfloat16
  local works, has_peer = {}, false
  for _, work in ipairs(suite.works(options)) do
    local all = work.setups
    work.setups, work.left_out = {}, {}
    for _, setup in ipairs(all) do
      table.insert(chosen[setup.key] and work.setups or work.left_out, setup)
      has_peer = has_peer or chosen[setup.key] and setup.program == "pytorch"
    end
    if #work.setups > 0 then works[#works + 1] = work end
  end
  return works, has_peer
end

local function run_round(paths, work, round, save)
  for i = 1, #work.setups do
    -- Every other round goes backwards, so that a steady drift favours no set-up.
    local setup = work.setups[round % 2 == 1 and i or #work.setups + 1 - i]
    if not setup.failure and (round == 1 or args.rounds or not setup.once) then
      local started = z.seconds()
      local run, failure = measure.run(paths, work, setup)
      setup.runs[#setup.runs + 1], setup.failure = run, failure
      local outcome = run
        and ("%.3f s, %.0f MiB"):format(summary.median(run.seconds), run.peak / 2 ^ 20)
      local format = "round %d, %s, %s (took %.0f s): %s"
      say(format, round, summary.title(work), setup.name, z.seconds() - started, outcome or failure)
      save()
    end
  end
end

local function path_of(name) return ("%s/%s.json"):format(folder, name) end

local function run_suite(paths, description, suite, works)
  local results = { suite = suite.name, machine = description, rates = {}, works = works }
  local function save() files.write_json(path_of(suite.name), results) end
  table.insert(results.rates, machine.rates(paths, suite.disk))
  for round = 1, args.rounds or suite.rounds do
    for _, work in ipairs(works) do
      run_round(paths, work, round, save)
    end
  end
  table.insert(results.rates, machine.rates(paths, suite.disk))
  save()
end

local function run_suites(jobs, has_peer)
  local build = root .. "/build"
  local paths =
    { root = root, scratch = build .. "/bench/scratch", cache = build .. "/bench/cache" }
  if has_peer then
    local venv = args.venv or shell.make_venv(build .. "/peer", root .. "/scripts/bench")
    paths.python = venv .. "/bin/python"
  end
  local description = machine.describe(paths)
  shell.run { "rm", "-rf", paths.scratch }
  files.make_folder(paths.scratch)
  files.make_folder(folder)
  for _, job in ipairs(jobs) do
    run_suite(paths, description, job.suite, job.works)
  end
  shell.run { "rm", "-rf", paths.scratch }
end

local function draw(curve)
  if #summary.rows(curve) == 0 then return end
  local svg = args.picture or folder .. "/budget.svg"
  files.write_text(svg, picture(curve))
  say("Drew %s", svg)
end

local jobs, needs_python = {}, false
for _, name in ipairs(#args.suites > 0 and args.suites or names) do
  local works, has_peer = works_of(by_name[name])
  local is_usual = not by_name[name].by_name and (not args.redraw or files.exists(path_of(name)))
  if #works > 0 and (#args.suites > 0 or is_usual) then
    jobs[#jobs + 1], needs_python =
      { suite = by_name[name], works = works }, needs_python or has_peer
  end
end
if #jobs == 0 then
  files.refuse(args.redraw and "%s has no results" or "--only leaves nothing to measure", folder)
end
if not args.redraw then run_suites(jobs, needs_python) end

local all, by_suite, sections, all_passed = {}, {}, {}, true
for i, job in ipairs(jobs) do
  local results = files.read_json(path_of(job.suite.name))
  local markdown, passed = summary.markdown(results)
  all[i], by_suite[job.suite.name], sections[i] = results, results, markdown
  all_passed = all_passed and passed
  if job.suite.name == "budget" then draw(results.works[1]) end
end
print("### The machine\n\n" .. summary.machine(all))
print("A time is the median over all rounds, and its ratio is to the first row on as many ranks.\n")
print(table.concat(sections, "\n"))
local judged = targets(by_suite)
if judged then io.write("### Targets\n\n", judged) end
if not all_passed then files.refuse("a run or a check failed: see FAILED above") end
