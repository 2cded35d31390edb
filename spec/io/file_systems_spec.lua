local command = require "spec.support.command"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"

local function run(call, failure, source, ranks)
  local prelude = 'local z = require "zlua" require "spec.support.failing_calls"(%q, %q) '
  local folder = scratch.folder { ["data.jsonl"] = '{"text": "to be or not"}' }
  local env = { XDG_CACHE_HOME = folder, ZLUA_CACHE_SIZE = "1" }
  local job = prelude:format(call, failure) .. source
  return command.lua(job, { cwd = folder, env = env, ranks = ranks }), folder
end

describe("a file system with no locks", function()
  local job = [[
    local data = z.data.Loader("data.jsonl", { seq = 16, batch = 2 })
    z.data.Loader("data.jsonl", { seq = 8, batch = 2 })
    for step = 1, 3 do z.checkpoint.save("saved", { state = { step } }) end
    assert(z.checkpoint.load("saved", {})[1] == 3)
    local entries = table.concat(require("zlua.native").list_folder("zlua"), " ")
    assert(select(2, entries:gsub("%.tokens", "")) == 2, "an entry that may be in use was pruned")
  ]]

  for failure, ranks in pairs { ENOLCK = false, ENOSYS = 2 } do
    it("takes checkpoints and the cache after one warning, for " .. failure, function()
      local result = run("flock", failure, job, ranks or nil)
      assert.equal(0, result.status, result.stderr)
      assert.matches("^zlua: cannot lock [^\n]*; going on without locks[^\n]*\n$", result.stderr)
    end)
  end

  it("is not assumed after another failure", function()
    local result = run("flock", "EIO", 'z.checkpoint.save("saved", {})')
    assert.equal("zlua: cannot lock saved/.lock: Input/output error\n", result.stderr)
  end)
end)

describe("a file system with no fsync", function()
  it("is let off for a folder, and not for a file", function()
    assert.is_true(native.sync_path("/proc"))
    local refusal = "cannot write /proc/version: Invalid argument"
    assert.same({ nil, refusal }, { native.sync_path("/proc/version") })
  end)
end)

describe("a file system that reports a full quota only when a file is closed", function()
  it("fails the write of tensors", function()
    local source = [[
      local item = { path = "weights", name = "w", tensor = z.ones(2) }
      io.write(tostring(select(2, pcall(require("zlua.io.safetensors").save, { item }))))
      io.flush()
      require("ffi").cdef "void _exit(int);"
      require("ffi").C._exit(0) -- a sanitizer's last checks need to close files]]
    assert.equal("cannot write weights: Disk quota exceeded", run("close", "EDQUOT", source).stdout)
  end)
end)

describe("a limit on the size of files", function()
  local function limited(source)
    local words =
      { "sh", "-c", 'ulimit -f 100 && exec "$@"', "sh", command.executable, "-e", source }
    return command.run(words, { cwd = scratch.folder() })
  end

  it("gives an error that names the file", function()
    local result =
      limited 'local z = require "zlua" z.checkpoint.save("a", { state = { z.ones(1e5) } })'
    assert.equal(1, result.status)
    assert.matches("^zlua: cannot write a/%S+%.bin: File too large\n$", result.stderr)
  end)

  it("that mpirun cannot start under is refused", function()
    local words = { "sh", "-c", 'ulimit -f 100 && exec "$0" -n 2 -e ""', command.executable }
    assert.matches("^zlua: [^\n]*raise ulimit %-f\n$", command.run(words, { seconds = 20 }).stderr)
  end)

  it("still kills a program that a script starts", function()
    local result = limited 'os.execute("head -c 200000 /dev/zero >big; echo $?")'
    assert.equal("153\n", result.stdout)
  end)
end)
