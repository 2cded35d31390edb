local command = require "spec.support.command"
local system = require "system"

local function count(text, pattern) return select(2, text:gsub(pattern, "")) end

local mistake = "error(setmetatable({}, { __tostring = function() return 'no such flag' end }))"
local finalizer = "keep = newproxy(true) getmetatable(keep).__gc = function() %s end "

describe("one process", function()
  it("shows an error with a traceback", function()
    local result = command.zlua { "-e", "local function f() error('boom') end f()" }
    assert.equal(1, result.status)
    assert.matches("^zlua: %(command line%):1: boom\nstack traceback:\n.*'f'", result.stderr)
  end)

  it(
    "shows a table with __tostring in one line",
    function()
      assert.same(
        { status = 1, stdout = "", stderr = "zlua: no such flag\n" },
        command.lua(mistake)
      )
    end
  )

  it("describes errors that are not text", function()
    assert.matches("^zlua: %(the error is a table value%)\nstack", command.lua("error {}").stderr)
    assert.matches("^zlua: %(the error is a nil value%)\nstack", command.lua("error()").stderr)
    local broken = command.lua("error(setmetatable({}, { __tostring = error }))")
    assert.equal(1, broken.status)
    assert.matches("^zlua: ", broken.stderr)
  end)

  it("shows a syntax error and a stack overflow", function()
    assert.matches("^zlua: [^\n]*snippet.lua:1: [^\n]*\n$", command.lua("x = = 1").stderr)
    local overflow = command.lua("local function f() return 1 + f() end f()")
    assert.equal(1, overflow.status)
    assert.matches("^zlua: [^\n]*stack overflow", overflow.stderr)
  end)

  it("exits with the status given to os.exit, never 0 for a failure", function()
    for argument, status in pairs { [""] = 0, ["true"] = 0, ["false"] = 1, ["3"] = 3, ["256"] = 1 } do
      local result = command.lua("io.write('text') os.exit(" .. argument .. ") print('unreached')")
      assert.same({ status = status, stdout = "text", stderr = "" }, result)
    end
  end)

  it("closes the Lua state however it ends", function()
    for _, ending in ipairs { "", "os.exit()", "coroutine.wrap(os.exit)(2)", "error('boom')" } do
      local source = "t = require('zlua').ones(2) " .. finalizer:format("print('closed')") .. ending
      assert.equal("closed\n", command.lua(source).stdout)
    end
  end)

  it(
    "lets a finalizer exit",
    function() assert.equal(4, command.lua(finalizer:format("os.exit(4)")).status) end
  )

  it("fails if its output was lost", function()
    local result = command.run { "sh", "-c", '"$0" -e "print(1)" >/dev/full', command.executable }
    assert.equal(1, result.status)
    assert.equal("zlua: cannot write to standard output\n", result.stderr)
  end)
end)

for _, launcher in ipairs { "zlua -n", "mpirun" } do
  describe("three ranks under " .. launcher, function()
    local function run(source)
      local options = { ranks = 3, mpirun = launcher == "mpirun", seconds = 60 }
      return command.lua("local z = require 'zlua' local rank = z.dist.rank() " .. source, options)
    end

    it("end quietly, by os.exit or not", function()
      local result = run("if rank == 1 then os.exit(0) end")
      assert.same({ status = 0, stdout = "", stderr = "" }, result)
    end)

    it("show an error that all raise once, without a rank or a banner", function()
      local result = run("z.dist.barrier() " .. mistake)
      assert.same({ status = 1, stdout = "", stderr = "zlua: no such flag\n" }, result)
      result = run("z.dist.barrier() error('boom', 0)")
      assert.matches("^zlua: boom\nstack traceback:\n", result.stderr)
      assert.equal(1, count(result.stderr, "boom"))
    end)

    it("stop when one fails while the others wait or loop", function()
      local others = "if rank == 0 then z.dist.barrier() else while true do end end"
      local result = run("if rank == 1 then print('last words') " .. mistake .. " end " .. others)
      local stderr = "zlua: rank 1: no such flag\n"
      assert.same({ status = 1, stdout = "last words\n", stderr = stderr }, result)
    end)

    it("show one error when two fail after the third has finished", function()
      local result = run("z.dist.barrier() if rank > 0 then error('boom ' .. rank, 0) end")
      assert.equal(1, result.status)
      assert.matches("^zlua: rank (%d): boom %1\n", result.stderr)
      assert.equal(1, count(result.stderr, "boom"))
    end)

    it("pass on an exit status, and name a rank that exits alone", function()
      assert.same({ status = 3, stdout = "", stderr = "" }, run("z.dist.barrier() os.exit(3)"))
      local result = run("if rank == 2 then os.exit(4) end z.dist.barrier()")
      local stderr = "zlua: rank 2 exited with status 4\n"
      assert.same({ status = 4, stdout = "", stderr = stderr }, result)
    end)

    it("fail when one leaves while the others expect it", function()
      local result = run("if rank > 0 then z.dist.barrier() end")
      assert.equal(1, result.status)
      assert.equal(1, count("\n" .. result.stderr, "\nzlua: "))
      assert.matches("barrier", result.stderr)
    end)
  end)
end

describe("a signal", function()
  local function is_running(process)
    local file = io.open("/proc/" .. process .. "/stat")
    if not file then return false end
    local stat = file:read("*a")
    file:close()
    return stat ~= nil and not stat:find("%) Z ")
  end

  local function eventually(condition)
    local deadline = system.monotime() + 60
    while not condition() do
      assert(system.monotime() < deadline, "waited in vain")
      system.sleep(0.02)
    end
  end

  for _, case in ipairs { { "INT" }, { "INT", ranks = 2 }, { "TERM", ranks = 2 } } do
    it(("%s ends a compiled loop on %d"):format(case[1], case.ranks or 1), function()
      local source = "print(io.open('/proc/self/stat'):read('*n')) while true do end"
      local job = command.start(command.zlua_words({ "-e", source }, case), { seconds = 90 })
      eventually(function() return count(job:stdout(), "\n") == (case.ranks or 1) end)
      local processes = job:stdout()
      job:signal(case[1])
      assert.not_equal(0, job:wait().status)
      for process in processes:gmatch("%d+") do
        eventually(function() return not is_running(process) end)
      end
    end)
  end
end)
