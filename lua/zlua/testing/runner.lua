-- Runs each spec file as a job of its own, several at a time, and merges what the ranks report.
-- A file runs once for each count of ranks if its first line is like `-- ranks: 1 2 4`.
local files = require "zlua.io.files"
local flags = require "zlua.trainer.flags"
local job = require "zlua.testing.job"
local journal = require "zlua.testing.journal"
local native = require "zlua.native"
local pl_dir = require "pl.dir"
local pl_path = require "pl.path"
local process = require "zlua.io.process"
local system = require "system"
local wording = require "zlua.base.wording"

local runner = {}

local function output_of(line)
  local pipe = assert(io.popen(line))
  local text = pipe:read("*l")
  pipe:close()
  return text or files.refuse("`%s` failed", line)
end

local function remove(folder) os.execute(process.quote { "rm", "-rf", folder }) end

---@class zlua.RunnerOptions
---@field paths string[]
---@field ranks integer?
---@field filter string
---@field jobs integer
---@field seconds number
---@field root string? the folder to run in, if it is not the current one
---@field env table? variables for the jobs
---@field except string[]? files and folders to leave out
---@field left_out string? a tag, whose tests are not run
---@field census string? a module with `take` and `growth`, to check each test for leaks

---A parser whose result is the options of `run`.
---@param name string
---@param description string
---@param spare_jobs integer? that run by default besides one for each core
---@return any
function runner.parser(name, description, spare_jobs)
  local parser = flags.parser(name, description):usage(("Usage: %s [options] [paths]"):format(name))
  local cores = tonumber(output_of("env -u OMP_NUM_THREADS nproc"))
  parser:argument("paths", "Spec files, or folders of *_spec.lua. (default: spec)"):args("*")
  parser:integer("-n --ranks", "Run each file on this many ranks, whatever it says.", nil, 1, 1024)
  parser:option("-f --filter", "Run only the tests whose full name contains this text.", "")
  parser:integer("-j --jobs", "How many files run at a time.", cores + (spare_jobs or 0), 1)
  parser:number("--seconds", "The time limit for one run of a file.", 600, 0.001)
  return parser
end

local function rank_counts(file, options)
  if options.ranks then return tostring(options.ranks) end
  return files.read_text(file, 2 ^ 26):match("^[^\n]-%-%- ranks:([^\n]*)") or ""
end

local function without(found, left_out)
  local kept = {}
  for _, file in ipairs(found) do
    local is_kept = true
    for _, path in ipairs(left_out) do
      local start = pl_path.abspath(path):gsub("/$", "") .. "/"
      is_kept = is_kept and (file .. "/"):sub(1, #start) ~= start
    end
    kept[#kept + 1] = is_kept and file or nil
  end
  return kept
end

-- Returns a { file, ranks, name } for each time that a file has to run.
local function list_runs(options)
  local runs, root = {}, options.root or pl_path.currentdir()
  for _, given in ipairs(options.paths[1] and options.paths or { root .. "/spec" }) do
    if not files.exists(given) then files.refuse("there is no %s", given) end
    local path = pl_path.abspath(given)
    local found = pl_path.isdir(path) and pl_dir.getallfiles(path, "*_spec.lua") or { path }
    table.sort(found)
    for _, file in ipairs(without(found, options.except or {})) do
      local name, counts = pl_path.relpath(file, root), rank_counts(file, options)
      for digits in counts:gmatch("%d+") do
        local ranks = tonumber(digits) --[[@as integer]]
        local label = ("%s on %s"):format(name, wording.count(ranks, "rank"))
        runs[#runs + 1] = { file = name, ranks = ranks, name = label }
      end
      if not counts:find("%d") then runs[#runs + 1] = { file = name, name = name } end
    end
  end
  return runs
end

local function start(run, options)
  run.folder = output_of("mktemp -d")
  files.make_folder(run.folder .. "/job")
  -- Jobs share the cores, so none may spin while it waits.
  local env = { TMPDIR = run.folder, OMPI_MCA_mpi_yield_when_idle = 1 }
  for name, value in pairs(options.env or {}) do
    env[name] = value
  end
  local code = ('require "zlua" require "zlua.testing.worker"(%q, %q, %q, %s, %s)'):format(
    run.folder,
    run.file,
    options.filter,
    options.census and ("%q"):format(options.census),
    options.left_out and ("%q"):format(options.left_out)
  )
  run.job = job.start(
    run.ranks and { job.executable, "-n", run.ranks, "-e", code } or { job.executable, "-e", code },
    { folder = run.folder .. "/job", cwd = options.root, env = env, seconds = options.seconds }
  )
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
    local seconds = native.seconds() - run.job.started
    print(("%-4s %s (%d in %.1f s)"):format(failed and "FAIL" or "ok", run.name, #tests, seconds))
    if #notes > 0 then print(table.concat(notes, "\n")) end
  end
  remove(run.folder)
end

local function run_all(waiting, running, totals, options)
  while #waiting + #running > 0 and not native.wants_stop() do
    while #waiting > 0 and #running < options.jobs do
      start(waiting[1], options)
      running[#running + 1] = table.remove(waiting, 1)
    end
    system.sleep(0.02)
    for i = native.wants_stop() and 0 or #running, 1, -1 do
      if running[i].job:finished() then report(table.remove(running, i), totals) end
    end
  end
end

---Prints a line for each run of a file, the failures, and the totals.
---@param options zlua.RunnerOptions
---@return integer status
function runner.run(options)
  local running, totals = {}, { passed = 0, failed = 0, skipped = 0 }
  local ok, failure = pcall(run_all, list_runs(options), running, totals, options)
  for _, run in ipairs(running) do
    if not run.job:finished() then pcall(run.job.signal, run.job, "TERM") end
    run.job:result()
    remove(run.folder)
  end
  if not ok then error(failure, 0) end
  if native.wants_stop() then
    print("Interrupted after " .. summary(totals))
    return 130
  end
  local nothing_ran = totals.passed + totals.failed + totals.skipped == 0
  if nothing_ran then print("No test matches.") end
  print(summary(totals))
  return (totals.failed > 0 or nothing_ran) and 1 or 0
end

return runner
