local command = require "spec.support.command"

local function count(text, pattern) return select(2, text:gsub(pattern, "")) end

local mistake = "error(setmetatable({}, { __tostring = function() return 'no such flag' end }))"
local prelude = "local z = require 'zlua' local rank = z.dist.rank() "
local finalizer = "keep = newproxy(true) getmetatable(keep).__gc = function() %s end "

describe("control characters", function()
  -- ESC, CR, DEL, C1 as UTF-8, as a byte and spelt too long, and a cut character; then good text.
  local name = [["a\27[2J\r\127\194\155\155\224\130\155\226\130 é\226\130\172\t😀"]]
  local shown = "a?[2J????????? é€\t😀\n"

  it("do not reach the terminal in an error, a notice or a line of progress", function()
    local source = "local notify = require('zlua.native').notify notify(%s) notify(%s, true) "
    local result =
      command.lua((prelude .. source .. "z.trainer.refuse(%s)"):format(name, name, name))
    assert.equal("zlua: " .. shown .. shown .. "zlua: " .. shown, result.stderr)
  end)

  it("nor in a report's line", function()
    local result =
      command.lua(prelude .. [[z.trainer.Report { steps = 1 }:say("%s", "a\27[2J\194\155")]])
    assert.matches("\na?[2J?\n", result.stdout, 1, true)
  end)

  it("nor at the prompt", function()
    local result = command.zlua({ "-i" }, { stdin = "z.trainer.refuse(" .. name .. ")\n" })
    assert.equal("zlua: " .. shown, result.stderr)
  end)
end)

describe("one process", function()
  it("refuses in one line a spill folder that is missing, or is a file", function()
    for folder, cause in pairs {
      ["/absent"] = "No such file or directory",
      ["README.md"] = "Not a directory",
    } do
      local result =
        command.lua(prelude .. ("z.memory.configure { spill_dir = %q }"):format(folder))
      local message = ("zlua: cannot make a spill file in %s: %s\n"):format(folder, cause)
      assert.same({ 1, message }, { result.status, result.stderr })
    end
  end)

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
      return command.lua(prelude .. source, options)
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

    it("fail when one calls os.exit(0) while the others expect it", function()
      local result = run("if rank == 1 then os.exit(0) end z.dist.barrier()")
      assert.equal(1, result.status)
      assert.equal(1, count("\n" .. result.stderr, "\nzlua: "))
      assert.matches("rank 1", result.stderr)
    end)

    for name, number in pairs { SIGKILL = 9, SIGSEGV = 11 } do
      it("name the one that dies of " .. name, function()
        local source = "local ffi = require 'ffi' ffi.cdef 'int raise(int);' z.dist.barrier() "
          .. "if rank == 1 then ffi.C.raise(%d) elseif rank == 0 then z.dist.barrier() end "
          .. "while true do end"
        local options = { ranks = 3, mpirun = launcher == "mpirun", seconds = 60 }
        options.env = { ASAN_OPTIONS = "handle_segv=0" }
        local result = command.lua(prelude .. source:format(number), options)
        assert.equal(128 + number, result.status)
        assert.equal(1, count(result.stderr, "rank 1 .-signal%s+" .. number))
      end)
    end
  end)
end

describe("a notice from the heartbeat", function()
  it("names a slow rank in one line, and ends nothing", function()
    local source = "z.dist.configure { patience = 1 } z.dist.barrier() "
      .. "if rank == 1 then require('system').sleep(1.8) end z.dist.barrier()"
    local result = command.lua(prelude .. source, { ranks = 2 })
    assert.equal(0, result.status)
    assert.matches("^zlua: [^\n]*rank 1[^\n]*\n", result.stderr)
  end)

  for state, source in pairs { waiting = "z.dist.barrier()", busy = "while true do end" } do
    it("ends the job once when a rank is unreachable and the other is " .. state, function()
      local freeze = "z.dist.configure { silence = 1 } z.dist.barrier() "
        .. "if rank == 1 then os.execute('kill -STOP $PPID') end "
      local result = command.lua(prelude .. freeze .. source, { ranks = 2, seconds = 60 })
      assert.equal(1, result.status)
      assert.matches("^zlua: rank 0: [^\n]*rank 1[^\n]* is unreachable", result.stderr)
      assert.equal(1, count(result.stderr, "unreachable"))
    end)
  end
end)
