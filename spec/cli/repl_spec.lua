local command = require "spec.support.command"

local function session(lines, options)
  options = options or {}
  options.stdin = table.concat(lines, "\n") .. "\n"
  return command.zlua({ "-i" }, options)
end

describe("the prompt", function()
  it("prints the values of expressions, and nothing for statements", function()
    local result = session { "x = 2", "x + 1, nil, 'text'", "", "print(x)", "nil" }
    local stdout = "> > 3\tnil\ttext\n> > 2\n> nil\n> \n"
    assert.same({ status = 0, stdout = stdout, stderr = "" }, result)
  end)

  it("answers a bare help or exit", function()
    assert.equal(session({ "help()" }).stdout, session({ "help" }).stdout)
    assert.equal("> Ctrl-D leaves\n> > 3\n> \n", session({ "exit", "exit = 3", "exit" }).stdout)
  end)

  it("reads on until a statement or an expression is complete", function()
    local result = session { "for i = 1, 2 do -- twice", "print(i)", "end", "1 +", "2" }
    assert.equal("> >> >> 1\n2\n> >> 3\n> \n", result.stdout)
  end)

  it("returns after errors with its state intact", function()
    local unprintable = "setmetatable({}, { __tostring = function() error('unprintable', 0) end })"
    local result = session { "x = 5", "error('boom', 0)", "x = = 1", unprintable, "x" }
    assert.equal(0, result.status)
    assert.equal("> > > > > 5\n> \n", result.stdout)
    assert.matches("^zlua: boom\n.*zlua: stdin:1: unexpected.*zlua: unprintable\n", result.stderr)
  end)

  it(
    "reports input that ends in the middle of a statement",
    function() assert.matches("^zlua: stdin:%d: 'end' expected", session({ "do" }).stderr) end
  )

  it(
    "follows the script after -i",
    function()
      assert.equal("> 7\n> \n", command.zlua({ "-i", "-e", "x = 7" }, { stdin = "x" }).stdout)
    end
  )

  it("names the line in an error, and none of its own", function()
    local stderr = session({ "z.ones(2):matmul(z.ones(3))" }).stderr
    assert.matches("^zlua: stdin:1: matmul: inner sizes differ", stderr)
    assert.not_matches("zlua/repl", stderr)
  end)

  it("prints what is in a table, within bounds", function()
    local result = session {
      "{ 1, 'a\\n', b = { true }, [5] = z.ones(1) }",
      "t = {} t.t = t return t",
      "z.arange(1000):totable()",
    }
    local first = '> { 1, "a\\n", [5] = tensor float32 [1]: {1}, b = { true } }\n> { t = {...} }\n'
    assert.equal(first, result.stdout:sub(1, #first))
    assert.matches("> { 0, 1, 2, [^\n]* 99, ... 900 more }\n", result.stdout)
  end)

  it("prints memory as a table", function()
    local stdout = session({ "p = z.nn.Parameter(z.ones(1024, 256))", "z.memory.stats()" }).stdout
    assert.matches("held +ram +disk\n  parameter +1 MiB +0 B\n", stdout)
    assert.matches("budget +read +written +evictions +stalled\nram ", stdout)
  end)
end)

describe("the prompt on two ranks", function()
  it("runs each line on both and shows equal values once", function()
    local lines = { "z = require 'zlua'", "z.dist.all_reduce(", "z.dist.rank() + 1)" }
    local result = session(lines, { ranks = 2 })
    assert.same({ status = 0, stdout = "> > >> 3\n> \n", stderr = "" }, result)
  end)

  it("opens under bare mpirun, and labels values that differ", function()
    local stdin = "require('zlua').dist.rank() + 10\n"
    local result = command.zlua({}, { ranks = 2, mpirun = true, stdin = stdin })
    assert.matches("rank 0: 10\n", result.stdout)
    assert.matches("rank 1: 11\n", result.stdout)
  end)

  it("shows an error once and goes on", function()
    local result = session({ "error('boom', 0)", "1" }, { ranks = 2 })
    assert.equal("> > 1\n> \n", result.stdout)
    assert.matches("^zlua: boom\n", result.stderr)
    assert.not_matches("boom.*boom", result.stderr)
  end)

  it("ends the job when an error strands the other rank", function()
    local line = "assert(z.dist.rank() == 0, 'boom') z.dist.barrier()"
    local result = session({ "z = require 'zlua'", line }, { ranks = 2 })
    assert.equal(1, result.status)
    assert.matches("^zlua: rank 1: [^\n]*boom\nranks disagree: [^\n]*barrier", result.stderr)
  end)

  it("goes on after an error on one rank that strands nobody", function()
    local result = session(
      { "if z.dist.rank() == 1 then error('boom', 0) end", "1" },
      { ranks = 2 }
    )
    assert.same({ 0, "> > 1\n> \n" }, { result.status, result.stdout })
    assert.matches("^zlua: rank 1: boom\n", result.stderr)
  end)

  it("shows what is printed once, unless it differs", function()
    local result = session({ "print(1) io.write(2, '\\n')", "print(z.dist.rank())" }, { ranks = 2 })
    assert.equal("> 1\n2\n> 0\nrank 1: 1\n> \n", result.stdout)
  end)

  it("steps a sharded model, shows its chunks and swaps the policy", function()
    local result = session({
      "model = z.nn.Linear(4, 2) group = z.shard(model) optimizer = z.optim.SGD(model)",
      "model(z.ones(1, 4)):sum():backward() z.memory.configure { policy = 'lru' }",
      "('%.4f'):format(optimizer:step())",
      "group",
    }, { ranks = 2 })
    assert.equal("", result.stderr)
    assert.matches("> 3.1623\n> ChunkGroup%(1 chunk%)\n.*weight, bias", result.stdout) -- root of 10
  end)
end)
