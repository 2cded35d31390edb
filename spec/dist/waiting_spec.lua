local command = require "spec.support.command"
local scratch = require "spec.support.scratch"
local system = require "system"

local prelude = 'local z = require "zlua"; local rank = z.dist.rank(); '
  .. 'local sleep = require("system").sleep; local ffi = require "ffi"; '
  .. 'ffi.cdef "int getpid(void);"; z.dist.configure { %s }; z.dist.barrier()\n'

-- The source's first line is line 2.
local function words(ranks, limits, source)
  local folder = scratch.folder { ["job.lua"] = prelude:format(limits) .. source }
  return command.zlua_words({ folder .. "/job.lua" }, { ranks = ranks })
end

local function start(ranks, limits, source)
  return command.start(words(ranks, limits, source), { seconds = 60 })
end

local function run(...) return start(...):wait() end

local function assert_once(pattern, text)
  assert.equal(1, select(2, text:gsub(pattern, "")), pattern .. " in " .. text)
end

-- Each rank must print "pid" and its process's id, and rank 0 then "ready".
local function await_ranks(job)
  while not job:stdout():find("ready") and not job:finished() do
    system.sleep(0.02)
  end
  local processes = {}
  for process in job:stdout():gmatch("pid%s(%d+)") do
    processes[#processes + 1] = process
  end
  return processes
end

local function signal(name, processes)
  assert.equal(0, command.run({ "kill", "-s", name, unpack(processes) }).status)
end

local quiet = { status = 0, stdout = "", stderr = "" }

describe("a slow rank", function()
  it("does not end the job, whether in Lua, in a kernel, asleep or reading", function()
    local source = [[local x, began = z.ones(1024, 1024), z.seconds()
      if rank == 0 then assert(io.read() == "go") end
      while rank == 1 and z.seconds() < began + 2 do for i = 1, 1e7 do began = began + 0 end end
      while rank == 2 and z.seconds() < began + 2 do x:matmul(x):sum():item() end
      if rank == 3 then sleep(2) end
      z.dist.barrier()]]
    local flag = scratch.folder {} .. "/started"
    source = ("if rank == 0 then io.open(%q, 'w'):close() end "):format(flag) .. source
    local typist = ("until [ -e %s ]; do sleep 0.1; done; sleep 2; echo go"):format(
      command.quote(flag)
    )
    local line = ("(%s) | %s"):format(typist, command.quote(words(4, "silence = 1", source)))
    assert.same(quiet, command.run({ "sh", "-c", line }, { seconds = 60 }))
  end)

  for _, slow in ipairs { 0, 2 } do
    it(("is named in one line after the patience, as rank %d of 3"):format(slow), function()
      local flag = scratch.folder {} .. "/reported"
      local source = "while rank == %d and not io.open(%q) do sleep(0.02) end\nz.dist.all_reduce(1)"
      local job = start(3, "patience = 1", source:format(slow, flag))
      while scratch.read(job.folder .. "/stderr") == "" and not job:finished() do
        system.sleep(0.02)
      end
      system.sleep(0.2) -- time for a second rank to speak
      io.open(flag, "w"):close()
      local result = job:wait()
      assert.equal(0, result.status)
      local line = "^zlua: rank %d has waited 1 s to all_reduce %%(sum%%) a number at %%S*job.lua:3, "
        .. "for rank %d, which is alive and busy; it was last seen at %%S*job.lua:1\n$"
      assert.matches(line:format((slow + 2) % 3, slow), result.stderr)
    end)
  end

  it("ends the job after the time-out", function()
    local result =
      run(3, "timeout = 1", 'if rank == 1 then sleep(50) end\nz.dist.barrier() print "on"')
    assert.same({ 1, "" }, { result.status, result.stdout })
    assert_once("timed out: rank %d has waited 1 s [^\n]*job.lua:3, for rank 1,", result.stderr)
  end)

  it("ends the job after the time-out when the others have finished", function()
    local result = run(2, "timeout = 0.5", "if rank == 1 then sleep(50) end")
    assert.equal(1, result.status)
    assert_once("timed out: rank 0 [^\n]*to leave the job", result.stderr)
  end)
end)

describe("stopping", function()
  it("one rank makes it unreachable, even if nobody waits for it", function()
    local source = [[if rank == 1 then print("pid", ffi.C.getpid(), "ready") end
      sleep(50)]]
    local job = start(3, "silence = 0.5", source)
    signal("STOP", await_ranks(job))
    local result = job:wait()
    assert.equal(1, result.status)
    assert_once("rank 1 is unreachable: it has not answered rank 0 for 0.5 s", result.stderr)
  end)

  it("all the ranks, and continuing them, does no harm", function()
    local flag = scratch.folder {} .. "/continued"
    local source = [[print("pid", ffi.C.getpid()) z.dist.barrier()
      if rank == 0 then sleep(0.2) print "ready" end
      while rank == 0 and not io.open(%q) do sleep(0.02) end
      z.dist.barrier()]]
    local job = start(2, "silence = 1, patience = 1.5, timeout = 1.5", source:format(flag))
    local processes = await_ranks(job)
    signal("STOP", processes)
    system.sleep(2)
    signal("CONT", processes)
    system.sleep(0.2)
    io.open(flag, "w"):close()
    local result = job:wait()
    assert.same({ 2, 0, "" }, { #processes, result.status, result.stderr })
  end)
end)

describe("waits across process groups", function()
  local grid = "local grid = z.dist.Group { tp = 2 }; "

  it("stop the job if they make a circle", function()
    local source = [[local group = (rank == 0 or rank == 3) and grid.tp or grid.dp
      z.dist.barrier { group = group } print "on"]]
    local result = run(4, "", grid .. source)
    assert.same({ 1, "" }, { result.status, result.stdout })
    assert_once(
      "in a circle: rank %d [^\n]*job.lua:3, for rank %d, which is waiting",
      result.stderr
    )
  end)

  it("stop the job if one rank is in a wider group than its partner", function()
    local source = [[local group = ({ grid.tp, false, grid.dp, false })[rank + 1]
      z.dist.barrier { group = group or nil } print "on"]]
    local result = run(4, "", grid .. source)
    assert.same({ 1, "" }, { result.status, result.stdout })
    assert_once("ranks disagree", result.stderr)
  end)

  it("go on if they make a chain, whose head keeps changing", function()
    local source = [[for turn, seconds in ipairs { 1.5, 0.3, 0.3, 0.3 } do
        if rank == turn - 1 then sleep(seconds) end
        z.dist.barrier { group = grid.tp }
        z.dist.barrier { group = grid.dp }
        z.dist.barrier { group = grid.tp }
      end]]
    assert.same(quiet, run(4, "", grid .. source))
  end)
end)

describe("z.dist.configure", function()
  it("refuses what is not a time", function()
    local z = require "zlua"
    assert.fails(function() z.dist.configure { timeout = -1 } end, "timeout")
    assert.fails(function() z.dist.configure { silence = 0 / 0 } end, "silence")
    assert.fails(function() z.dist.configure { patiance = 1 } end, "patience")
  end)
end)
