-- A child process with a time limit, whose output goes to files.
local files = require "zlua.io.files"
local lfs = require "lfs"
local native = require "zlua.native"
local process = require "zlua.io.process"

local job = {}

---The running zlua.
---@type string
job.executable = lfs.symlinkattributes("/proc/self/exe", "target")

local function read(path)
  local file = assert(io.open(path, "rb"))
  local text = assert(file:read("*a"))
  file:close()
  return text
end

local function environment(env)
  local removed, set = { "env" }, {}
  local function remove(name) removed[#removed + 1] = "--unset=" .. name end
  -- A child of a rank would otherwise take itself for that rank.
  if os.getenv("OMPI_COMM_WORLD_SIZE") then
    for name in read("/proc/self/environ"):gmatch("([^=%z]+)=%Z*") do
      if name:find("^OMPI_") or name:find("^PMIX_") then remove(name) end
    end
  end
  for name, value in pairs(env or {}) do
    if value then
      set[#set + 1] = name .. "=" .. value
    else
      remove(name)
    end
  end
  return process.quote(removed) .. " " .. process.quote(set)
end

---@class zlua.ChildJob
---@field name string
---@field folder string
---@field seconds number
---@field started number
---@field package pipe file*
local Job = {}
Job.__index = Job

---@return boolean
function Job:finished() return files.exists(self.folder .. "/finished") end

---@return string
function Job:stdout() return read(self.folder .. "/stdout") end

---@param name string
function Job:signal(name)
  local id = read(self.folder .. "/pid"):match("%d+")
  os.execute(process.quote { "kill", "-s", name, id } .. " 2>/dev/null")
end

---@alias zlua.ChildJobResult { status: integer, stdout: string, stderr: string, timed_out: true? }

---Waits for the end. A signal gives the status 128 + its number.
---@return zlua.ChildJobResult
function Job:result()
  local status = tonumber(self.pipe:read("*a"))
  self.pipe:close()
  local killed = status == 137 and native.seconds() - self.started >= self.seconds
  return {
    status = status,
    stdout = self:stdout(),
    -- Open MPI 5 adds this banner to every failed job, and has no switch for it.
    stderr = (read(self.folder .. "/stderr"):gsub("%-+\nprterun has exited.-%-\n%z?", "")),
    timed_out = status == 124 or killed or nil,
  }
end

---Like `result`, but raises if the time ran out.
---@return zlua.ChildJobResult
function Job:wait()
  local result = self:result()
  if not result.timed_out then return result end
  local message = "%s did not end within %g s\n%s%s"
  error(message:format(self.name, self.seconds, result.stdout, result.stderr), 0)
end

---@class zlua.ChildJobOptions
---@field folder string an empty one, for the job's streams
---@field seconds number
---@field cwd string?
---@field env table<string, string|number|false>? false removes a variable
---@field stdin string?
---@field shell (fun(line: string): string[])? the words that run a line of shell

---@param words any[]
---@param options zlua.ChildJobOptions
---@return zlua.ChildJob
function job.start(words, options)
  local function file(name) return process.quote(options.folder .. "/" .. name) end
  for name, text in pairs { stdin = options.stdin or "", stdout = "", stderr = "" } do
    files.write_text(options.folder .. "/" .. name, text)
  end
  local line = ("echo $$ >%s && cd %s && exec %s %s"):format(
    file("pid"),
    process.quote(options.cwd or "."),
    environment(options.env),
    process.quote(words)
  )
  local limited = ("timeout --foreground -k 5 %g %s <%s >%s 2>%s"):format(
    options.seconds,
    process.quote(options.shell and options.shell(line) or { "sh", "-c", line }),
    file("stdin"),
    file("stdout"),
    file("stderr")
  )
  return setmetatable({
    name = process.quote(words),
    folder = options.folder,
    seconds = options.seconds,
    started = native.seconds(),
    pipe = assert(
      io.popen(("exec 2>/dev/null; (%s); echo $?; : >%s"):format(limited, file("finished")))
    ),
  }, Job)
end

return job
