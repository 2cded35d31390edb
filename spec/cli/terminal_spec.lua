-- zlua on a pseudo-terminal, started from a shell with job control, as a person would.
local command = require "spec.support.command"
local scratch = require "spec.support.scratch"
local system = require "system"

local Terminal = {}
Terminal.__index = Terminal

-- Waits for the pattern in the output that follows the last match, and returns its capture.
function Terminal:expect(pattern)
  local deadline = system.monotime() + 60
  while true do
    local output = self.job:stdout()
    local _, last, capture = output:find(pattern, self.position)
    if last then
      self.position = last + 1
      return capture
    end
    if system.monotime() > deadline then error(("no %q in:\n%s"):format(pattern, output), 2) end
    system.sleep(0.01)
  end
end

-- Types, and waits for each pattern in turn.
function Terminal:type(keys, ...)
  self.keyboard:write(keys)
  self.keyboard:flush()
  for _, pattern in ipairs { ... } do
    self:expect(pattern)
  end
end

-- The shell reports the status, and whether the terminal is as it was.
function Terminal:expect_status(status)
  self:expect("shell: ")
  self:type("echo status $? $(stty -a | grep -oE -e '-?(icanon|isig)')\n")
  assert.equal(status .. " isig icanon", self:expect("status (%d[^\r]*)\r"))
  self:expect("shell: ")
end

local function open_terminal()
  local folder = scratch.folder()
  local keys = folder .. "/keys"
  os.execute(command.quote { "mkfifo", keys })
  local line =
    [[exec script -qefc "stty cols 100 rows 50; PS1='shell: ' exec sh -i" /dev/null <"$0"]]
  local env =
    { SHELL = "/bin/sh", TERM = "xterm", XDG_STATE_HOME = folder .. "/state", ENV = false }
  env.EDITRC = "/dev/null"
  local job = command.start({ "sh", "-c", line, keys }, { env = env })
  local keyboard = assert(io.open(keys, "w"))
  local terminal =
    setmetatable({ job = job, keyboard = keyboard, folder = folder, position = 1 }, Terminal)
  terminal:expect("shell: ")
  return terminal
end

local PROMPT, UP, CTRL_C, CTRL_D, CTRL_Z = "\n> ", "\27[A", "\3", "\4", "\26"

for _, ranks in ipairs { false, 2 } do
  describe(ranks and "a terminal under zlua -n" or "a terminal", function()
    local terminal
    local function start(...)
      local words = command.zlua_words({ ... }, { ranks = ranks or nil })
      terminal:type(command.quote(words) .. "\n", not ... and PROMPT or nil)
    end
    local function leave()
      terminal:type("os.exit()\n")
      terminal:expect_status(0)
    end

    before_each(function() terminal = open_terminal() end)
    after_each(function()
      terminal.job:signal("KILL") -- which hangs up the terminal
      terminal.keyboard:close()
      terminal.job:result()
    end)

    it("edits, completes, cancels, and keeps history between runs", function()
      start()
      terminal:type("* 7\1" .. "6 \n", "\n42\r", PROMPT)
      terminal:type("#'é'\n", "\n2\r", PROMPT)
      terminal:type("t = z.one\t", "one")
      terminal:type("\t", "one_hot +ones")
      terminal:type("s(3)\n", PROMPT)
      terminal:type("for i = 1, 2 do\n", ">> ")
      terminal:type("junk" .. CTRL_C, "%^C\r", PROMPT)
      terminal:type("t:nume\t() + 100\n", "\n103\r", PROMPT)
      terminal:type("200 + 3\n", "\n203\r", PROMPT)
      terminal:type(CTRL_D)
      terminal:expect_status(0)
      assert.matches("numel", scratch.read(terminal.folder .. "/state/zlua/history"))
      start()
      terminal:type(UP .. "\n", "\n203\r", PROMPT)
      leave()
    end)

    it("returns to the prompt from a loop, even one that catches errors", function()
      start()
      for _, body in ipairs { "", "pcall(function() for _ = 1, 1e9 do end end)" } do
        local line = "n = 7 print('go' .. n) for i = 1, 1e15 do %s end\n"
        terminal:type(line:format(body), "go7")
        system.sleep(0.1)
        terminal:type(CTRL_C, "zlua: interrupted", PROMPT)
        terminal:type("z.dist.broadcast(n)\n", "\n7\r", PROMPT)
      end
      leave()
    end)

    it("stops a sharded model's training with the ranks in step", function()
      start()
      terminal:type("m = z.nn.Linear(64, 64) z.shard(m) o = z.optim.SGD(m) n = 0\n", PROMPT)
      local step = "m(z.randn(8, 64)):sum():backward() o:step()"
      for round = 1, 5 do
        local loop = "for i = 1, 1e15 do %s n = n + 1 if i == 3 then print('go' .. i) end end\n"
        terminal:type(loop:format(step), "go3")
        system.sleep(0.01 * round)
        terminal:type(CTRL_C, "zlua: interrupted", PROMPT)
        terminal:type(
          "o:zero_grad() " .. step .. " return z.dist.broadcast(n) == n\n",
          "\ntrue\r",
          PROMPT
        )
      end
      leave()
    end)

    it("stops a loop that only gathers with the ranks in step", function()
      start()
      terminal:type("m = z.models.load 'tiny' z.shard(m, { blocks = 3 })\n", PROMPT)
      terminal:type("ids = z.zeros(1, 4, { dtype = 'int64' })\n", PROMPT)
      for round = 1, 5 do
        local loop =
          "for i = 1, 1e15 do z.no_grad(m, ids) if i == 2 then print('go' .. i) end end\n"
        terminal:type(loop, "go2")
        system.sleep(0.01 * round)
        terminal:type(CTRL_C, "zlua: interrupted", PROMPT)
      end
      leave()
    end)

    it("breaks into a call at the second Ctrl-C", function()
      start()
      terminal:type("z.memory.use({}, function() print('go' .. 1) while true do end end)\n", "go1")
      terminal:type(CTRL_C, "Ctrl%-C again")
      terminal:type(CTRL_C, "zlua: interrupted", PROMPT)
      leave()
    end)

    it("suspends and resumes, at the prompt and in a loop", function()
      start()
      terminal:type("n = 5\n", PROMPT)
      terminal:type(CTRL_Z, "Stopped", "shell: ")
      terminal:type("fg\n", PROMPT)
      terminal:type("print(io.open('/proc/self/stat'):read('*n') .. '!') while true do end\n")
      local stat = "/proc/" .. terminal:expect("\n(%d+)!") .. "/stat"
      terminal:type(CTRL_Z, "Stopped", "shell: ")
      terminal:type(("until grep -q ') T ' %s; do sleep 0.1; done; fg\n"):format(stat))
      repeat
        system.sleep(0.2)
      until not scratch.read(stat):find("%) T ") or terminal.job:finished()
      terminal:type(CTRL_C, "zlua: interrupted", PROMPT)
      terminal:type("n\n", "\n5\r", PROMPT)
      leave()
    end)

    it("lets a script read, and finish its step at Ctrl-C", function()
      start(
        "-e",
        "z = require 'zlua' z.stop_requested() if z.dist.rank() == 0 then print(('name'):upper()) "
          .. "print(io.read():upper()) end repeat until z.stop_requested() print(('saved'):upper())"
      )
      terminal:expect("NAME")
      terminal:type("ada\n", "ADA")
      terminal:type(CTRL_C, "zlua: stopping", "SAVED")
      terminal:expect_status(0)
    end)

    it("is put back as it was when the job is ended during editing", function()
      start()
      terminal:type("z.dist.broadcast(io.open('/proc/self/stat'):read('*n'))\n")
      local process = terminal:expect("\n(%d+)\r")
      terminal:expect(PROMPT)
      terminal:type("abc", "abc")
      os.execute("kill " .. process)
      terminal:expect_status(143)
    end)
  end)
end
