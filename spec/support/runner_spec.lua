local command = require "spec.support.command"
local scratch = require "spec.support.scratch"

-- Returns the runner's status, its last line and its whole report.
local function run(source, ...)
  local folder = scratch.folder { ["sample_spec.lua"] = source }
  local result = command.zlua { command.root .. "/spec/support/runner.lua", folder, ... }
  return result.status, result.stdout:match("([^\n]*)\n$"), result.stdout
end

local function fails_with(expected_summary, text, source, ...)
  local status, summary, report = run(source, ...)
  assert.equal(expected_summary, summary, report)
  assert.equal(1, status)
  assert.matches(text, report, 1, true)
end

describe("the runner", function()
  it("counts a test once for each number of ranks", function()
    local status, summary = run [[-- ranks: 1 2
      it("a", function() end)
      it("a", function() end)
      it("b", function() pending("no device") end)]]
    assert.same({ 0, "4 passed, 0 failed, 2 skipped" }, { status, summary })
  end)

  it("filters by plain text, and fails if nothing matches", function()
    local source = "it('a (b)', function() end) it('c', function() error('boom') end)"
    local status, summary = run(source, "--filter", "a (b")
    assert.same({ 0, "1 passed, 0 failed" }, { status, summary })
    fails_with("0 passed, 0 failed", "No test matches", source, "--filter", "absent")
  end)

  it(
    "fails a test that leaks, and only that one",
    function()
      fails_with(
        "2 passed, 1 failed",
        "tensors +1",
        [[
      local z = require "zlua"
      local kept, cleared
      after_each(function() cleared = nil end)
      it("leaks", function() kept = z.ones(2) end)
      it("clears", function() cleared = z.ones(2) end)
      it("closes", function() local t = z.ones(2) finally(function() return t end) end)]]
      )
    end
  )

  it(
    "fails a test that one rank fails, and goes on",
    function()
      fails_with(
        "1 passed, 1 failed",
        "rank 1: ",
        [[-- ranks: 2
      local z = require "zlua"
      it("a", function() assert.equal(0, z.dist.rank()) end)
      it("b", function() z.dist.barrier() end)]]
      )
    end
  )

  it(
    "ends a job in which a failure strands the other rank",
    function()
      fails_with(
        "0 passed, 1 failed",
        "boom",
        [[-- ranks: 2
      local z = require "zlua"
      it("a", function() assert(z.dist.rank() == 0, "boom") z.dist.barrier() end)]]
      )
    end
  )

  it("fails on errors outside tests", function()
    fails_with("0 passed, 1 failed", "unexpected symbol", "it(")
    fails_with("0 passed, 1 failed", "boom", "setup(function() error('boom') end) it('a', print)")
    local source = "teardown(function() error('boom') end) it('a', function() end)"
    fails_with("1 passed, 1 failed", "boom", source)
  end)

  it("fails on an early exit, a kill and a time-out", function()
    fails_with("0 passed, 1 failed", "status 0 before", "it('a', function() os.exit(0) end)")
    local killed = "it('a', function() os.execute('kill -KILL $PPID') end)"
    fails_with("0 passed, 1 failed", "status 137", killed)
    local endless = "it('a', function() while true do end end)"
    fails_with("0 passed, 1 failed", "timed out", endless, "--seconds", 1)
  end)

  it("carries --late into child commands", function()
    local source = [[it("a", function()
      local child = require("spec.support.command").lua("print(os.getenv('LUA_INIT'))", { ranks = 2 })
      assert.matches("late = true.*late = true", child.stdout)
    end)]]
    assert.equal(0, (run(source, "--late")))
  end)
end)

describe("a child command", function()
  it("gets its words and environment untouched", function()
    local text = "a 'b' \"c\" $HOME `d` %s\n"
    local words = { "sh", "-c", 'printf %s "$0$TEXT"', text }
    assert.equal(text .. text, command.run(words, { env = { TEXT = text } }).stdout)
  end)

  it("raises when its time is up", function()
    assert.fails(function() command.run({ "sleep", 60 }, { seconds = 0.1 }) end, "did not end")
  end)
end)

describe("the assertions", function()
  local z = require "zlua"
  local nan = 0 / 0

  local function refuses(text, assertion, ...)
    local arguments = { ... }
    assert.fails(function() assertion(unpack(arguments)) end, text)
  end

  it("close allows the tolerance, relative above 1, and no more", function()
    assert.close({ 0, 1000, nan, math.huge }, { 0.009, 1009, nan, math.huge }, 0.01)
    assert.close({ { 1, 1 } }, z.ones(1, 2))
    refuses("at [2][1]: expected 2, got 2.5", assert.close, { 1, { 2 } }, { 1, { 2.5 } }, 0.1)
    refuses("got nan", assert.close, 1, nan, 10)
    refuses("expected inf", assert.close, math.huge, 1)
    refuses("expected 1 elements, got 2", assert.close, { 1 }, z.ones(2))
    refuses("at [extra]: expected nil", assert.close, {}, { extra = 1 })
    refuses("expected value is nil", assert.close)
  end)

  it("same_bits sees the last bit, the sign of zero and the shape", function()
    assert.same_bits({ z.ones(2), nan }, { z.ones(2), nan })
    assert.not_same_bits(1, 2)
    refuses("got 1.0000000000000002", assert.same_bits, 1, 1 + 2 ^ -52)
    refuses("got -0", assert.same_bits, 0, -1 / math.huge)
    refuses("expected shape [0, 2], got [0, 3]", assert.same_bits, z.ones(0, 2), z.ones(0, 3))
  end)

  it("fails needs an error with the text", function()
    assert.has_error(function()
      assert.fails(function() end, "a")
    end)
    assert.has_error(function()
      assert.fails(function() error("abc", 0) end, "a.c")
    end)
  end)
end)
