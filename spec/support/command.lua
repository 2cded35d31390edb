-- Child jobs for specs.
--
--   command.zlua({ "train.lua", "--steps", 3 }, options)   the zlua under test
--   command.lua("print(1)", options)                       a snippet, run as a script
--   command.run({ "sh", "-c", "..." }, options)            any program
--
-- Each returns { status, stdout, stderr }, and raises if the time limit passes. A signal gives the
-- status 128 + its number. The options, all optional:
--
--   ranks     run zlua on this many ranks, through `zlua -n`
--   mpirun    true to start those ranks with bare mpirun
--   seconds   the time limit (120)
--   env       variables to set; false removes one
--   cwd       the folder to run in (the repository's root)
--   stdin     the text on standard input (none)
--   terminal  a width in columns: run on a pseudo-terminal, whose whole output is stdout
--
-- command.start(words, options) returns at once with a job that has :finished(), :stdout(),
-- :signal(name) and :wait(), which gives the result.
local lfs = require "lfs"
local scratch = require "spec.support.scratch"
local system = require "system"

local command = {}

command.executable = lfs.symlinkattributes("/proc/self/exe", "target")
command.root = debug.getinfo(1, "S").source:match("^@(.*)/spec/support/")

local known_options = {
  ranks = true,
  mpirun = true,
  seconds = true,
  env = true,
  cwd = true,
  stdin = true,
  terminal = true,
}

-- Returns a word, or a list of words, as the shell must see it.
function command.quote(words)
  if type(words) ~= "table" then return "'" .. tostring(words):gsub("'", [['\'']]) .. "'" end
  local quoted = {}
  for i, word in ipairs(words) do
    quoted[i] = command.quote(word)
  end
  return table.concat(quoted, " ")
end

local function concat(...)
  local words = {}
  for _, list in ipairs { ... } do
    table.move(list, 1, #list, #words + 1, words)
  end
  return words
end

local function environment_words(env)
  local removed, set = { "env" }, {}
  -- A child of a rank would otherwise take itself for that rank.
  if os.getenv("OMPI_COMM_WORLD_SIZE") then
    for name in scratch.read("/proc/self/environ"):gmatch("([^=%z]+)=%Z*") do
      if name:find("^OMPI_") or name:find("^PMIX_") then
        removed = concat(removed, { "-u", name })
      end
    end
  end
  for name, value in pairs(env or {}) do
    if value then
      set[#set + 1] = name .. "=" .. value
    else
      removed = concat(removed, { "-u", name })
    end
  end
  return concat(removed, set)
end

local Job = {}
Job.__index = Job

function Job:finished() return lfs.attributes(self.folder .. "/finished") ~= nil end

function Job:stdout() return scratch.read(self.folder .. "/stdout") end

function Job:signal(name)
  local process = scratch.read(self.folder .. "/pid"):match("%d+")
  os.execute(command.quote { "kill", "-s", name, process })
end

-- Like wait, but a job that ran out of time is a result with `timed_out` set.
function Job:result()
  local status = tonumber(self.pipe:read("*a"))
  self.pipe:close()
  local killed = status == 137 and system.monotime() - self.started >= self.seconds
  return {
    status = status,
    stdout = self:stdout(),
    -- Open MPI 5 adds this banner to every failed job, and has no switch for it.
    stderr = (scratch.read(self.folder .. "/stderr"):gsub("%-+\nprterun has exited.-%-\n%z?", "")),
    timed_out = status == 124 or killed or nil,
  }
end

function Job:wait()
  local result = self:result()
  if not result.timed_out then return result end
  local message = "%s did not end within %g s\n%s%s"
  error(message:format(self.name, self.seconds, result.stdout, result.stderr), 0)
end

function command.start(words, options)
  options = options or {}
  for name in pairs(options) do
    assert(known_options[name], "unknown option " .. name)
  end
  local job = setmetatable({
    name = command.quote(words),
    folder = scratch.folder { stdin = options.stdin or "", stdout = "", stderr = "" },
    seconds = options.seconds or 120,
    started = system.monotime(),
  }, Job)
  local function file(name) return command.quote(job.folder .. "/" .. name) end

  local line = ("echo $$ >%s && cd %s && exec %s"):format(
    file("pid"),
    command.quote(options.cwd or command.root),
    command.quote(concat(environment_words(options.env), words))
  )
  local shell = { "sh", "-c", line }
  if options.terminal then
    line = ("stty cols %d -echo && %s"):format(options.terminal, line)
    shell = { "env", "SHELL=/bin/sh", "script", "-qefc", line, "/dev/null" }
  end
  job.pipe = assert(
    io.popen(
      ("exec 2>/dev/null; (timeout --foreground -k 5 %g %s <%s >%s 2>%s); echo $?; : >%s"):format(
        job.seconds,
        command.quote(shell),
        file("stdin"),
        file("stdout"),
        file("stderr"),
        file("finished")
      )
    )
  )
  return job
end

function command.run(words, options) return command.start(words, options):wait() end

-- Returns the words that start zlua with these arguments.
function command.zlua_words(arguments, options)
  local ranks = options and options.ranks
  if not ranks then return concat({ command.executable }, arguments) end
  if not options.mpirun then return concat({ command.executable, "-n", ranks }, arguments) end
  local mpirun = { "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", ranks }
  return concat(mpirun, { command.executable }, arguments)
end

function command.zlua(arguments, options)
  return command.run(command.zlua_words(arguments, options), options)
end

function command.lua(source, options)
  return command.zlua({ scratch.folder { ["snippet.lua"] = source } .. "/snippet.lua" }, options)
end

return command
