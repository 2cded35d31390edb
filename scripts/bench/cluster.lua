-- Prints the tables of docs/clusters.md: what checks and saves cost, and the planner's estimates.
local z = require "zlua" -- first, since it makes its own modules known

local root = arg[0]:match("^(.-)/?scripts/bench/cluster.lua$"):gsub("^$", ".")
package.path = root .. "/?.lua;" .. package.path

local files = require "zlua.io.files"
local jobs = require "scripts.bench.gpu_jobs"
local native = require "zlua.native"
local shell = require "scripts.bench.shell"
local summary = require "scripts.bench.summary"

local parser = z.trainer.parser("cluster.lua", "Measures what matters on many ranks.")
parser:argument("table", "Which to print."):choices { "checks", "saves", "plans" }
parser:option("--beside", "Another zlua, whose saves are timed too.")
local args = parser:parse()

local zlua, folder = root .. "/build/zlua", shell.run { "mktemp", "-d" }
local data = folder .. "/tokens.bin"

local function train(program, ...)
  local words = { unpack(program) }
  for _, word in ipairs { "train.lua", "--data", data, ... } do
    words[#words + 1] = word
  end
  return shell.run(words)
end

local count_checks = [[
  local z, counts = require "zlua", require("zlua.native").check_counts
  local saving = require "zlua.trainer.saving"
  local last
  function saving.after_step(_, step)
    local now = counts()
    if step == 3 and z.dist.rank() == 0 then
      print("counted", now.checks - last.checks, now.messages - last.messages)
    end
    if step == 3 then os.exit(0) end
    last = now
  end]]

local tables = {}

function tables.checks()
  print(
    "| Ranks | Checks in a step | Messages that a rank sends | For each check |\n|--:|--:|--:|--:|"
  )
  for _, ranks in ipairs { 2, 4, 8, 16, 32 } do
    local program = { zlua, "-n", ranks, "-e", count_checks }
    local output = train(program, "--batch", ranks, "--seq", 16, "--chunk-size", "1MiB")
    local checks, messages = output:match("counted%s(%d+)%s(%d+)")
    print(("| %d | %d | %d | %g |"):format(ranks, checks, messages, messages / checks))
  end
end

-- A cycle is the steps from one save to the next. The first and the last are not timed.
local steps_in_cycle, cycles, rounds = 3, 4, 3
local time_saves = ([[
  local z, saving = require "zlua", require "zlua.trainer.saving"
  local after_step, stall, began = saving.after_step, 0, nil
  function saving.after_step(run, step, ...)
    if step %% %d == 0 then
      if began then print("cycle", z.seconds() - began, stall) end
      if step == run.job.steps then os.exit(0) end
      began, stall = z.seconds(), 0
    end
    local before = z.seconds()
    after_step(run, step, ...)
    stall = stall + z.seconds() - before
  end]]):format(steps_in_cycle)

local function time_cycles(setup)
  local steps = steps_in_cycle * (cycles + 1)
  local flags = { "--model", "gpt2", "--batch", 1, "--steps", steps, "--out", folder .. "/run" }
  for _, flag in ipairs(setup.flags) do
    flags[#flags + 1] = flag
  end
  local output = train({ setup.zlua or zlua, "-e", time_saves }, unpack(flags))
  for seconds, stall in output:gmatch("cycle%s(%S+)%s(%S+)") do
    table.insert(setup.seconds, tonumber(seconds))
    table.insert(setup.stalls, tonumber(stall))
  end
  shell.run { "rm", "-r", folder .. "/run" }
end

function tables.saves()
  local setups = {
    { name = "no saves", flags = {} },
    { name = "`--save-async`", flags = { "--save-every", steps_in_cycle, "--save-async" } },
    { name = "waiting", flags = { "--save-every", steps_in_cycle } },
    args.beside
      and { name = args.beside, zlua = args.beside, flags = { "--save-every", steps_in_cycle } },
  }
  for round = 1, rounds do
    for i = 1, #setups do
      local setup = setups[round % 2 == 1 and i or #setups + 1 - i]
      setup.seconds, setup.stalls = setup.seconds or {}, setup.stalls or {}
      time_cycles(setup)
    end
  end
  print("| Saving | Stall for each save (s) | Three steps and a save (s) |\n|---|--:|--:|")
  for _, setup in ipairs(setups) do
    local stall, seconds = summary.median(setup.stalls), summary.median(setup.seconds)
    print(("| %s | %.3f | %.2f |"):format(setup.name, stall, seconds))
  end
end

function tables.plans()
  print(
    "| Job | Replicas | Wave | Sent within, between hosts (GiB) | Step (s) | Tokens/s a GPU | Planned in (s) |"
  )
  print("|---|--:|--:|--:|--:|--:|--:|")
  for _, job in ipairs(jobs.clusters) do
    files.write_json(folder .. "/config.json", job.config)
    local began = z.seconds()
    local flags = { "--model", folder, "--ranks", job.ranks, unpack(job.flags) }
    local plan =
      native.json_decode(train({ zlua }, "--plan", "--json", "--machine", "h200", unpack(flags)))
    local far = plan.sent_between_hosts_bytes / 2 ^ 30
    print(
      ("| %s | %d | %d | %.0f, %.0f | %.1f | %.0f | %.0f |"):format(
        job.name,
        plan.replicas,
        plan.wave,
        plan.sent_bytes / 2 ^ 30 - far,
        far,
        plan.step_seconds,
        job.tokens / plan.step_seconds,
        z.seconds() - began
      )
    )
  end
end

files.write_text(data, ("\1\0"):rep(2 ^ 24))
local ok, failure = pcall(tables[args.table])
shell.run { "rm", "-r", folder }
if not ok then error(failure, 0) end
