local command = require "spec.support.command"
local scratch = require "spec.support.scratch"
local system = require "system"

local function sorted_lines(result)
  assert.equal(0, result.status, result.stderr)
  local lines = {}
  for line in result.stdout:gmatch("[^\r\n]+") do
    lines[#lines + 1] = line
  end
  table.sort(lines)
  return lines
end

local allowed_cores = "io.open('/proc/self/status'):read('*a'):match('Cpus_allowed_list:%s*(%S+)')"

describe("zlua -n", function()
  it("starts more ranks than there are cores", function()
    local core = loadstring("return " .. allowed_cores)():match("%d+")
    local source = "local z = require 'zlua' print(z.dist.rank(), z.dist.size(), %s)"
    local words = { "taskset", "-c", core, command.executable, "-n", 3, "-e" }
    words[#words + 1] = source:format(allowed_cores)
    assert.same(
      { "0\t3\t" .. core, "1\t3\t" .. core, "2\t3\t" .. core },
      sorted_lines(command.run(words))
    )
  end)

  it("does not confine one rank to one core", function()
    local source = "print((" .. allowed_cores .. "))"
    assert.equal(command.lua(source).stdout, command.lua(source, { ranks = 1 }).stdout)
  end)

  it("passes arguments as they are", function()
    local arguments =
      { ":", "--mca", "a", "b", "", "+x", "two words", "$HOME;*", "'\"\n", "-n", "9" }
    local folder = scratch.folder { ["main.lua"] = "io.write(table.concat(arg, '|', 0))" }
    local result = command.zlua({ "main.lua", unpack(arguments) }, { ranks = 1, cwd = folder })
    assert.equal("main.lua|" .. table.concat(arguments, "|"), result.stdout)
  end)

  it("opens the library on ranks whose script does not", function()
    local source = "if os.getenv('PMIX_RANK') == '1' then print(require('zlua').dist.size()) end"
    assert.same({ "2" }, sorted_lines(command.lua(source, { ranks = 2 })))
  end)

  it("gives every rank the script on standard input", function()
    local options = { ranks = 2, stdin = "print(require('zlua').dist.rank())" }
    assert.same({ "0", "1" }, sorted_lines(command.zlua({ "-" }, options)))
    assert.same({ "0", "1" }, sorted_lines(command.zlua({}, options)))
  end)

  it("says so if mpirun is missing, or is already running it", function()
    local result = command.lua("", { ranks = 2, env = { PATH = scratch.folder() } })
    assert.equal(1, result.status)
    assert.matches("^zlua: %-n needs Open MPI's mpirun", result.stderr)
    result = command.zlua({ "-n", 2, "-e", "" }, { ranks = 1, mpirun = true })
    assert.equal(1, result.status)
    assert.matches("use one or the other", result.stderr)
  end)

  it("turns epoll off for the mpirun of Open MPI 4, and not of 5", function()
    local major = command.run({ "mpirun", "--version" }).stdout:match("(%d+)%.")
    local folder = scratch.folder { mpirun = '#!/bin/sh\necho "$EVENT_NOEPOLL"' }
    command.run { "chmod", "+x", folder .. "/mpirun" }
    local result = command.lua("", { ranks = 2, env = { PATH = folder, EVENT_NOEPOLL = false } })
    assert.equal(major == "4" and "1\n" or "\n", result.stdout)
  end)

  it("delivers an unfinished line while the job runs", function()
    local folder = scratch.folder()
    local source = [[io.write("\rstep 1") io.flush() repeat until io.open("seen")]]
    local words = command.zlua_words({ "-e", source }, { ranks = 1 })
    local job = command.start(words, { terminal = 80, cwd = folder, seconds = 60 })
    while not job:stdout():find("\rstep 1") and not job:finished() do
      system.sleep(0.02)
    end
    scratch.write(folder .. "/seen", "")
    assert.equal(0, job:wait().status)
  end)
end)

describe("a step of Slurm", function()
  local function run(env, options)
    options = options or {}
    options.env = env
    return command.zlua({ "-e", "print(require('zlua').dist.size())" }, options)
  end

  it("is refused if MPI does not join its tasks", function()
    local advice =
      "zlua: Slurm started 2 tasks, but MPI cannot join them into one job; use srun --mpi=pmix\n"
    local result = run { SLURM_STEP_NUM_TASKS = "2", SLURM_NTASKS = "2", SLURM_PROCID = "1" }
    assert.same({ status = 1, stdout = "", stderr = advice }, result)
    result = run { SLURM_STEP_NUM_TASKS = "2", PMI_RANK = "1" } -- as with --mpi=pmi2
    assert.same({ 1, "" }, { result.status, result.stdout })
    assert.matches(advice, result.stderr, 1, true)
  end)

  it("is let be if it has one task, is a shell or runs mpirun, and so is a batch script", function()
    assert.equal("1\n", run({ SLURM_STEP_NUM_TASKS = "1", SLURM_NTASKS = "2" }).stdout)
    assert.equal("1\n", run({ SLURM_STEP_NUM_TASKS = "2", SLURM_PTY_PORT = "1" }).stdout)
    assert.equal("1\n", run({ SLURM_STEP_NUM_TASKS = "2" }, { ranks = 1, mpirun = true }).stdout)
    assert.equal("1\n", run({ SLURM_NTASKS = "2", SLURM_PROCID = "0" }).stdout)
  end)
end)

describe("a single process", function()
  it("does not start MPI", function()
    local source = [[
      require("zlua").dist.barrier()
      local ffi = require "ffi"
      ffi.cdef "int MPI_Initialized(int *flag);"
      local flag = ffi.new("int[1]")
      ffi.C.MPI_Initialized(flag)
      print(flag[0])
    ]]
    assert.equal("0\n", command.lua(source).stdout)
    assert.equal("1\n", command.lua(source, { ranks = 1 }).stdout)
  end)
end)

describe("ZLUA_TERMINAL", function()
  local function seen(options)
    options.env = { ZLUA_TERMINAL = "inherited" }
    return sorted_lines(command.lua("print(os.getenv('ZLUA_TERMINAL'))", options))
  end

  it("is the terminal's width", function()
    assert.same({ "97" }, seen { terminal = 97 })
    assert.same({ "97", "97" }, seen { terminal = 97, ranks = 2 })
  end)

  it(
    "is 80 for a terminal that knows no width",
    function() assert.same({ "80" }, seen { terminal = 0 }) end
  )

  it("is unset in a pipe and under bare mpirun", function()
    assert.same({ "nil" }, seen {})
    assert.same({ "nil", "nil" }, seen { ranks = 2 })
    assert.same({ "nil", "nil" }, seen { terminal = 97, ranks = 2, mpirun = true })
  end)
end)
