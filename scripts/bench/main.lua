-- Measures the suites in interleaved rounds, saves the raw results, and prints their tables.
local z = require "zlua" -- first, since it makes its own modules known

local files = require "zlua.io.files"
local machine = require "scripts.bench.machine"
local measure = require "scripts.bench.measure"
local picture = require "scripts.bench.picture"
local shell = require "scripts.bench.shell"
local suites = require "scripts.bench.suites"
local summary = require "scripts.bench.summary"

local root = arg[0]:match("^(.*)/scripts/bench/main.lua$")
local budgets = "256MiB,384MiB,512MiB,768MiB,1GiB,1536MiB,2GiB"

local parser = z.trainer
  .parser("bench", "Measures zlua beside PyTorch. The status is 1 if a run or a check fails.")
  :usage("Usage: scripts/bench/run [options] [suites]")
parser
  :argument("suites", "What to measure. (default: step and budget)")
  :args("*")
  :choices { "step", "budget", "gpu" }
parser:integer("--rounds", "Runs of each set-up. (default: 1 for budget, else 2)", nil, 1, 100)
parser:integer("--steps", "Timed steps in a run; tiny at 12 x 64 takes 40 times as many.", 3, 1, 20)
parser
  :option("--model", "The preset; tiny makes a quick trial.", "gpt2")
  :choices { "tiny", "gpt2", "gpt2-medium", "gpt2-xl" }
parser:option("--budgets", "The points of the budget suite's curve.", budgets)
parser:option("--venv", "An environment that has requirements.txt. (default: made in build/)")
parser:option("--results", "The folder for raw results. (default: build/bench)")
parser:option("--picture", "Where to draw the curve. (default: docs/budget.svg for gpt2)")
parser:flag("--redraw", "Measure nothing: make the tables and the picture from the raw results.")
local args = parser:parse()
z.set_device("cpu") -- for the machine's rates
local folder = args.results or root .. "/build/bench"

local function say(format, ...) io.stderr:write(format:format(...), "\n") end

local function run_round(paths, work, round, save)
  for i = 1, #work.setups do
    -- Every other round goes backwards, so that a steady drift favours no set-up.
    local setup = work.setups[round % 2 == 1 and i or #work.setups + 1 - i]
    if not setup.failure then
      local run, failure = measure.run(paths, work, setup)
      setup.runs[#setup.runs + 1], setup.failure = run, failure
      local outcome = run
        and ("%.3f s, %.0f MiB"):format(summary.median(run.seconds), run.peak / 2 ^ 20)
      say("round %d, %s, %s: %s", round, summary.title(work), setup.name, outcome or failure)
      save()
    end
  end
end

local function run_suite(suite, path)
  local sizes = {}
  for size in args.budgets:gmatch("[^,]+") do
    sizes[#sizes + 1] = size
  end
  local works = suite.works { model = args.model, steps = args.steps, budgets = sizes }
  local python = (args.venv or shell.make_venv(root .. "/build/peer", root .. "/scripts/bench"))
    .. "/bin/python"
  local paths = { root = root, python = python, scratch = root .. "/build/bench/scratch" }
  local results = { machine = machine.describe(paths), rates = {}, works = works }
  local function save() files.write_json(path, results) end

  shell.run { "rm", "-rf", paths.scratch }
  files.make_folder(paths.scratch)
  files.make_folder(folder)
  for _, work in ipairs(works) do
    measure.prepare(paths, work)
  end
  table.insert(results.rates, machine.rates(paths))
  for round = 1, args.rounds or suite.rounds do
    for _, work in ipairs(works) do
      run_round(paths, work, round, save)
    end
    table.insert(results.rates, machine.rates(paths))
  end
  save()
  shell.run { "rm", "-rf", paths.scratch }
end

local all_passed = true
for _, name in ipairs(#args.suites > 0 and args.suites or { "step", "budget" }) do
  local path = ("%s/%s.json"):format(folder, name)
  if not args.redraw then run_suite(suites[name], path) end
  local results = files.read_json(path)
  local markdown, passed = summary.markdown(results)
  print(("## %s\n\n%s"):format(name, markdown))
  all_passed = all_passed and passed

  local curve = results.works[1]
  if name == "budget" and #summary.rows(curve) > 0 then
    -- Only the real thing replaces the README's picture.
    local place = passed and curve.model == "gpt2" and root .. "/docs" or folder
    local svg = args.picture or place .. "/budget.svg"
    shell.write(svg, picture(curve))
    say("Drew %s", svg)
  end
end
if not all_passed then files.refuse("a run or a check failed: see FAILED above") end
