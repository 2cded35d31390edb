-- The program behind scripts/test. It runs each spec file as a job of its own, several at a time,
-- and merges what the ranks report.
--
-- A spec is a busted file named *_spec.lua. It runs in the repository's root, and
--   * once for each count, under mpirun, if its first line is like `-- ranks: 1 2 4`;
--   * with a leak check: what the library counts as live at the start of a test must not have
--     grown once its after_each has run;
--   * with the assertions of assertions.lua, and may require spec.support.command (child jobs)
--     and spec.support.scratch (files).
local argparse = require "argparse"
local command = require "spec.support.command"
local journal = require "spec.support.journal"
local pl_dir = require "pl.dir"
local pl_path = require "pl.path"
local scratch = require "spec.support.scratch"
local system = require "system"

local function parse_options()
  local cores = tonumber(command.run({ "nproc" }, { env = { OMP_NUM_THREADS = false } }).stdout)
  local parser = argparse("scripts/test", "Builds zlua and runs its specs.")
  parser:argument("paths", "Spec files or folders (default: all)."):args("*")
  parser:option("-f --filter", "Run only the tests whose full name contains this text.", "")
  parser:option("-j --jobs", "How many files run at a time.", tostring(cores)):convert(tonumber)
  parser:option("--seconds", "The time limit for one run of a file.", "600"):convert(tonumber)
  parser:flag("--late", "Make CPU streams run late, to expose missing waits.")
  parser:mutex(
    parser:flag("--sanitize", "Build with the address and undefined-behaviour sanitizers."),
    parser:flag("--threads", "Build with the thread sanitizer.")
  )
  local options = parser:parse()
  if options.jobs < 1 then parser:error("--jobs must be at least 1") end
  if #options.paths == 0 then options.paths = { command.root .. "/spec" } end
  for _, path in ipairs(options.paths) do
    if not pl_path.exists(path) then parser:error("there is no " .. path) end
  end
  return options
end

-- Returns a { file, ranks, name } for each time that a file has to run.
local function list_runs(paths)
  local runs = {}
  for _, path in ipairs(paths) do
    path = pl_path.abspath(path)
    local files = pl_path.isdir(path) and pl_dir.getallfiles(path, "*_spec.lua") or { path }
    table.sort(files)
    for _, file in ipairs(files) do
      local name = pl_path.relpath(file, command.root)
      local counts = scratch.read(file):match("^[^\n]-%-%- ranks:([^\n]*)") or ""
      for ranks in counts:gmatch("%d+") do
        local label = ("%s on %s %s"):format(name, ranks, ranks == "1" and "rank" or "ranks")
        runs[#runs + 1] = { file = name, ranks = tonumber(ranks), name = label }
      end
      if not counts:find("%d") then runs[#runs + 1] = { file = name, name = name } end
    end
  end
  return runs
end

local function start(run, options)
  run.folder = scratch.folder()
  local env = {
    TMPDIR = run.folder,
    LUA_INIT = options.late and 'require "zlua" require("zlua.native").configure { late = true }',
    -- A GPU would be the default device. Only scripts/test-gpu leaves it in sight.
    CUDA_VISIBLE_DEVICES = not os.getenv("ZLUA_TEST_GPUS") and "" or nil,
    -- Jobs share the cores, so none may spin while it waits.
    OMPI_MCA_mpi_yield_when_idle = 1,
    OMPI_MCA_btl = "self,vader", -- shared memory only: the machine's networks are not under test
    EVENT_NOEPOLL = 1, -- or bare mpirun sometimes adds a warning to a failed job's output
    -- A status of their own keeps a sanitizer's report from passing for an expected error.
    ASAN_OPTIONS = "exitcode=99:allocator_may_return_null=1",
    UBSAN_OPTIONS = "exitcode=99:print_stacktrace=1",
    TSAN_OPTIONS = ("exitcode=99:allocator_may_return_null=1:halt_on_error=1:suppressions='%s'"):format(
      command.root .. "/spec/support/threads.supp"
    ),
  }
  local worker = command.root .. "/spec/support/worker.lua"
  local words =
    command.zlua_words({ worker, run.folder, run.ranks or 1, run.file, options.filter }, run)
  run.job = command.start(words, { env = env, seconds = options.seconds })
end

-- Returns the run's tests in order, each { name, failure, skip, running }, and whether every rank
-- got to the end of the file.
local function merge_journals(run)
  local tests, by_name, done = {}, {}, 0
  for rank = 0, (run.ranks or 1) - 1 do
    for _, event in ipairs(journal.read(run.folder, rank)) do
      if event.test and not by_name[event.test] then
        by_name[event.test] = { name = event.test, running = 0 }
        tests[#tests + 1] = by_name[event.test]
      end
      local test = by_name[event.test]
      if event.kind == "done" then
        done = done + 1
      elseif event.kind == "start" then
        test.running = test.running + 1
      elseif event.kind == "stop" then
        test.running = test.running - 1
      elseif event.kind == "skip" then
        test.skip = event.message or "pending"
      elseif not test.failure then
        test.failure = (run.ranks and ("rank %d: "):format(rank) or "") .. event.message
      end
    end
  end
  return tests, done == (run.ranks or 1)
end

-- Charges a job's bad end to the test that was running, or else to the file.
local function blame(tests, reason)
  for _, test in ipairs(tests) do
    if test.running > 0 then
      test.failure = (test.failure and test.failure .. "\n" or "") .. reason
      return
    end
  end
  tests[#tests + 1] = { name = "(outside any test)", failure = reason }
end

local function summary(counts)
  local skipped = counts.skipped > 0 and (", %d skipped"):format(counts.skipped) or ""
  return ("%d passed, %d failed%s"):format(counts.passed, counts.failed, skipped)
end

local function indent(text) return "    " .. text:gsub("%s+$", ""):gsub("\n", "\n    ") end

local function report(run, totals)
  local result = run.job:result()
  local tests, complete = merge_journals(run)
  if result.timed_out then
    blame(tests, ("timed out after %g s"):format(run.job.seconds))
  elseif result.status ~= 0 or not complete then
    local when = complete and "after the last test" or "before the end of the file"
    blame(tests, ("the job ended with status %d %s"):format(result.status, when))
  end

  local failed, notes = false, {}
  for _, test in ipairs(tests) do
    local verdict = test.failure and "failed" or test.skip and "skipped" or "passed"
    totals[verdict] = totals[verdict] + 1
    failed = failed or verdict == "failed"
    if verdict ~= "passed" then
      notes[#notes + 1] = ("  %s: %s\n%s"):format(
        verdict,
        test.name,
        indent(test.failure or test.skip)
      )
    end
  end
  local output = result.stdout .. result.stderr
  if output:find("%S") then notes[#notes + 1] = "  output:\n" .. indent(output) end
  if #tests > 0 then
    local seconds = system.monotime() - run.job.started
    print(("%-4s %s (%d in %.1f s)"):format(failed and "FAIL" or "ok", run.name, #tests, seconds))
    if #notes > 0 then print(table.concat(notes, "\n")) end
  end
  command.run { "rm", "-rf", run.folder }
end

local options = parse_options()
local waiting, running = list_runs(options.paths), {}
local totals = { passed = 0, failed = 0, skipped = 0 }
while #waiting + #running > 0 do
  while #waiting > 0 and #running < options.jobs do
    running[#running + 1] = table.remove(waiting, 1)
    start(running[#running], options)
  end
  system.sleep(0.02)
  for i = #running, 1, -1 do
    if running[i].job:finished() then report(table.remove(running, i), totals) end
  end
end

local nothing_ran = totals.passed + totals.failed + totals.skipped == 0
if nothing_ran then print("No test matches.") end
print(summary(totals))
os.exit(totals.failed == 0 and not nothing_ran)
