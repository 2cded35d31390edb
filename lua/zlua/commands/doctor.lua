-- `zlua doctor`: what zlua finds on this machine, and whether it works. `zlua --version` is the
-- first half alone.
local columns = require "zlua.base.columns"
local files = require "zlua.io.files"
local machines = require "zlua.memory.machines"
local native = require "zlua.native"
local parquet = require "zlua.data.parquet"
local process = require "zlua.io.process"
local wording = require "zlua.base.wording"
local z = require "zlua"

local usage = [[
usage: zlua doctor [--brief | --save-machine FILE]

Reports what zlua finds on this machine, and tries it. The status is 1 if something does not work.
  --brief              only report, as 'zlua --version' does
  --save-machine FILE  only measure this machine, for 'train.lua --plan --machine FILE']]

local count, without_place = wording.count, wording.without_place

local function back_ends()
  return files.exists(native.cuda_module()) and "cpu, cuda" or "cpu (cuda was not built)"
end

local function threads()
  local machine = z.machine()
  local idle = machine.idle_cores > 0
    and (", with %s idle"):format(count(machine.idle_cores, "core"))
  return machine.threads .. " a rank" .. (idle or "")
end

local function mpi() return ("%s, %s"):format(native.mpi_version(), count(z.dist.size(), "rank")) end

-- The driver's list has all the host's cards, even those hidden from this process, so it gives no
-- count of them.
local function gpus()
  local ok, problem = pcall(z.set_device, "cuda")
  if not ok then
    local driver = files.exists("/proc/driver/nvidia") and "; an NVIDIA driver is loaded" or ""
    return "none: " .. without_place(problem):gsub("^cannot compute on cuda: ", "") .. driver
  end
  local budget = z.memory.format(z.memory.stats().gpu.budget)
  return ("%s, with a budget of %s"):format(z.machine().gpu, budget)
end

local function spill_disk()
  local folder, free = native.spill_space()
  return ("%s, with %s free"):format(folder, z.memory.format(free))
end

local function shipped(name)
  return function() return native.shipped(name) or error("the folder is not installed", 0) end
end

local function arithmetic()
  local product = z.tensor({ { 1, 2 } }):matmul(z.tensor { { 3 }, { 4 } }):item()
  if product ~= 11 then error(("a matrix product gave %g, not 11"):format(product), 0) end
  return "works on " .. z.machine().device
end

local function ranks()
  if z.dist.size() > 1 then return ("%d answer"):format(z.dist.all_reduce(1)) end
  if os.getenv("OMPI_COMM_WORLD_SIZE") then return "not tried, since this is a job of one" end
  local first = 0
  while arg[first - 1] do
    first = first - 1
  end
  local job = [[local z = require "zlua" z.set_device("cpu") print(z.dist.all_reduce(1))]]
  local command = process.quote { "timeout", 60, arg[first], "-n", 2, "-e", job }
  local pipe = assert(io.popen(command .. " 2>&1 </dev/null"))
  local output = pipe:read("*a")
  pipe:close()
  if output:find("2\r?\n2\r?\n$") then return "'zlua -n 2' works" end
  error("'zlua -n 2' fails: " .. (output:match("[^-%s][^\n]*") or "it never answered"), 0)
end

local function flags()
  if pcall(require, "argparse") then return "argparse is there" end
  error("train.lua needs argparse: install lua-argparse, or put the rock on LUA_PATH", 0)
end

local function downloads()
  local digest, problem = native.file_sha256("/proc/self/exe") -- this loads libcurl
  return digest and "libcurl is there" or error(problem, 0)
end

local function templates()
  if pcall(require, "lpeg") then return "LPeg is there" end
  error("chat templates need LPeg: install lua-lpeg, or put the rock on LUA_CPATH", 0)
end

local function tables()
  files.need(native.csv(",", true)):close()
  return "libcsv is there"
end

-- Only some users have Parquet, and no package of Debian's brings DuckDB, so this is no problem.
local function duckdb()
  local advice = parquet.lack()
  return advice and "none: " .. advice or "libduckdb is there"
end

local function bfloat16_products()
  return z.machine().multiplies_bfloat16 and "on the CPU's own instructions for them"
    or "by way of float32 on the CPU, so no faster than fp32"
end

local facts = {
  { "back ends", back_ends },
  { "vector instructions", function() return z.machine().instruction_set end },
  { "bf16 products", bfloat16_products },
  { "threads", threads },
  { "MPI", mpi },
  { "GPUs", gpus },
  { "RAM budget", function() return z.memory.format(z.memory.stats().budget) .. " by default" end },
  { "spill disk", spill_disk },
  { "scripts", shipped("scripts") },
  { "editor library", shipped("lua") },
}

local trials = {
  { "arithmetic", arithmetic },
  { "ranks", ranks },
  { "flags", flags },
  { "downloads", downloads },
  { "templates", templates },
  { "CSV", tables },
  { "Parquet", duckdb },
}

-- Returns how many failed.
local function add_rows(rows, subjects)
  local problems = 0
  for _, subject in ipairs(subjects) do
    local ok, text = pcall(subject[2])
    rows[#rows + 1] = { subject[1], ok and text or "PROBLEM: " .. without_place(text) }
    problems = problems + (ok and 0 or 1)
  end
  return problems
end

---@param arguments string[]
---@return integer status
local function doctor(arguments)
  local function say(text)
    if z.dist.rank() == 0 then print(text) end
  end
  if arguments[1] == "--save-machine" then
    if #arguments ~= 2 then files.refuse("doctor: --save-machine takes one file's name") end
    local machine = machines.measure()
    files.on_first_rank(files.write_json, arguments[2], machine)
    say(("saved %s in %s"):format(machine.name, arguments[2]))
    return 0
  end
  local is_brief = arguments[1] == "--brief"
  if #arguments > (is_brief and 1 or 0) then
    local wants_help = arguments[1] == "--help" or arguments[1] == "-h"
    if not wants_help then files.refuse("doctor: unknown argument; see 'zlua doctor --help'") end
    say(usage)
    return 0
  end
  local rows = {}
  local problems = add_rows(rows, facts) + (is_brief and 0 or add_rows(rows, trials))
  say(("zlua %s\n%s"):format(z.version, columns(rows)))
  if is_brief then return 0 end
  problems = z.dist.all_reduce(problems)
  say(problems == 0 and "No problems found." or count(problems, "problem") .. " found.")
  return problems == 0 and 0 or 1
end

return doctor
