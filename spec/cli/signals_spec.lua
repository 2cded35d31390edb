local command = require "spec.support.command"
local system = require "system"

local function count(text, pattern) return select(2, text:gsub(pattern, "")) end

-- Returns the state, as a letter, and the parent of a process that has not ended.
local function inspect(process)
  local file = io.open("/proc/" .. process .. "/stat")
  local stat = file and file:read("*a") or ""
  if file then file:close() end
  return stat:match("%) ([^Z]) (%d+)")
end

local function eventually(condition)
  local deadline = system.monotime() + 60
  while not condition() do
    assert(system.monotime() < deadline, "waited in vain")
    system.sleep(0.02)
  end
end

-- Returns a job, and its ranks' processes, once they have run `before` and are to run `after`.
local function start(before, after, options)
  local source = "z = require 'zlua' %s print(io.open('/proc/self/stat'):read('*n')) %s"
  local words = command.zlua_words({ "-e", source:format(before, after) }, options)
  local job = command.start(words, { seconds = 90 })
  eventually(function() return count(job:stdout(), "\n") == (options.ranks or 1) end)
  local ranks = {}
  for process in job:stdout():gmatch("%d+") do
    ranks[#ranks + 1] = process
  end
  return job, ranks
end

local function assert_ended(processes)
  for _, process in ipairs(processes) do
    eventually(function() return not inspect(process) end)
  end
end

local ask, spin = "z.stop_requested()", "while true do end"
local steps = "repeat until z.stop_requested() print('saved')"
local statuses = { INT = 130, TERM = 143, USR1 = 138 }
local advice = "\nzlua: stopping; a second Ctrl-C exits at once\n"

for _, options in ipairs { {}, { ranks = 2 } } do
  describe(options.ranks and "under zlua -n," or "in one process,", function()
    for name, status in pairs(statuses) do
      it(name .. " ends a compiled loop", function()
        local job, ranks = start("", spin, options)
        job:signal(name)
        local result = job:wait()
        assert.same({ status, "" }, { result.status, result.stderr })
        assert_ended(ranks)
      end)

      it(name .. " only requests a stop once the script has asked", function()
        local job, ranks = start(ask, steps, options)
        job:signal(name)
        local result = job:wait()
        assert.same({ 0, name == "INT" and advice or "" }, { result.status, result.stderr })
        assert.equal(#ranks, count(result.stdout, "saved"))
      end)
    end

    it("a reader that has had enough ends the job quietly", function()
      local words = command.zlua_words({ "-e", "while true do print('line') end" }, options)
      local line = ("{ %s; echo $? >&2; } | head -1"):format(command.quote(words))
      local result = command.run { "env", "--default-signal=PIPE", "sh", "-c", line }
      assert.same({ "line\n", "141\n" }, { result.stdout, result.stderr })
    end)

    it("a second Ctrl-C exits at once", function()
      local job, ranks =
        start(ask, "repeat until z.stop_requested() print('saving') " .. spin, options)
      job:signal("INT")
      eventually(function() return count(job:stdout(), "saving") == #ranks end)
      job:signal("INT")
      assert.equal(130, job:wait().status)
      assert_ended(ranks)
    end)

    it("a read that a signal interrupts goes on", function()
      local after = "print(assert(io.popen('sleep 0.5; echo read'):read('*l'))) " .. steps
      local job = start(ask, after, options)
      system.sleep(0.1)
      job:signal("TERM")
      assert.matches("read\n.*saved", job:wait().stdout)
    end)
  end)
end

describe("zlua -n", function()
  for _, name in ipairs { "TERM", "INT" } do
    it("lets the ranks save when every process gets " .. name, function()
      local slow = "repeat until z.stop_requested() require('system').sleep(0.5) print('saved')"
      local job, ranks = start(ask, slow, { ranks = 2 })
      local _, mpirun = inspect(ranks[1])
      local _, launcher = inspect(mpirun)
      os.execute(command.quote { "kill", "-s", name, mpirun, ranks[1], ranks[2], launcher })
      local result = job:wait()
      assert.same({ 0, 2 }, { result.status, count(result.stdout, "saved") })
    end)
  end

  it("takes its ranks with it when it is killed", function()
    local job, ranks = start(ask, spin, { ranks = 2 })
    local _, mpirun = inspect(ranks[1])
    job:signal("KILL")
    assert.equal(137, job:wait().status)
    assert_ended { mpirun, unpack(ranks) }
  end)
end)

describe("bare mpirun", function()
  it("passes SIGUSR1 on in time", function()
    local job = start(ask, steps, { ranks = 2, mpirun = true })
    job:signal("USR1")
    local result = job:wait()
    assert.same({ 0, 2 }, { result.status, count(result.stdout, "saved") })
  end)
end)
