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
require "zlua"
local job = require "zlua.testing.job"
local process = require "zlua.io.process"
local scratch = require "spec.support.scratch"

local command = {}

command.executable = job.executable
command.quote = process.quote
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

local function concat(...)
  local words = {}
  for _, list in ipairs { ... } do
    table.move(list, 1, #list, #words + 1, words)
  end
  return words
end

function command.start(words, options)
  options = options or {}
  for name in pairs(options) do
    assert(known_options[name], "unknown option " .. name)
  end
  local function on_terminal(line)
    line = ("stty cols %d -echo && %s"):format(options.terminal, line)
    return { "env", "SHELL=/bin/sh", "script", "-qefc", line, "/dev/null" }
  end
  return job.start(words, {
    folder = scratch.folder(),
    seconds = options.seconds or 120,
    cwd = options.cwd or command.root,
    env = options.env,
    stdin = options.stdin,
    shell = options.terminal and on_terminal,
  })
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
