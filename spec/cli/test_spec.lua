local command = require "spec.support.command"
local scratch = require "spec.support.scratch"

describe("zlua test", function()
  local function test(files, ...)
    local options = { cwd = scratch.folder(files), env = { LUA_PATH = false } }
    return command.zlua({ "test", ... }, options)
  end

  it("runs the spec folder, with the assertions and the user's modules", function()
    local result = test {
      ["double.lua"] = "return function(x) return x * 2 end",
      ["spec/helper.lua"] = "return require 'zlua'.ones(2):requires_grad(true)",
      ["spec/it's a_spec.lua"] = "\239\187\191-- ranks: 1 2\r\n" .. [[
        it("doubles", function()
          assert.close({ 2, 2 }, require "double"(require "helper"))
          assert.gradients(require "double", { (require "helper") })
        end)]],
    }
    assert.matches("ok   spec/it's a_spec.lua on 2 ranks.*\n2 passed, 0 failed\n$", result.stdout)
    assert.equal(0, result.status)
  end)

  it("merges the ranks into one report and status", function()
    local source = [[-- ranks: 1
      local dist = require("zlua").dist
      it("counts", function() assert.equal(2, dist.size()) end)
      it("differs", function() assert.close(0, dist.rank()) end)]]
    local result = test({ ["a.lua"] = source }, "-n", 2, "a.lua")
    assert.matches("rank 1: a.lua:4: close: expected 0, got 1", result.stdout, 1, true)
    assert.matches("\n1 passed, 1 failed\n$", result.stdout)
    assert.equal(1, result.status)
  end)

  it("ends its jobs and removes their files when it is stopped", function()
    local source =
      "it('a', function() os.execute('kill ' .. io.open('pid'):read()) while true do end end)"
    local folder, temporary = scratch.folder { ["a.lua"] = source }, scratch.folder()
    local words = { "sh", "-c", 'echo $$ >pid; exec "$0" test a.lua', command.executable }
    local result = command.run(words, { cwd = folder, env = { TMPDIR = temporary } })
    assert.same({ 130, "Interrupted after 0 passed, 0 failed\n" }, { result.status, result.stdout })
    assert.equal("", command.run({ "ls", "-A", temporary }).stdout)
  end)

  it("says what is wrong with its arguments, or that busted is missing", function()
    assert.matches("there is no absent.lua", test({}, "absent.lua").stderr)
    assert.matches("must be a whole number", test({}, "-n", 0).stderr)
    assert.matches("zlua test -n RANKS", command.zlua({ "test" }, { ranks = 2 }).stderr, 1, true)
    local result = command.zlua({ "test" }, { env = { LUA_PATH = "./?.lua" } })
    assert.matches("^[^\n]*needs busted[^\n]*lua%-busted[^\n]*\n$", result.stderr)
    assert.equal(1, result.status)
  end)
end)
