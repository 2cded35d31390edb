local command = require "spec.support.command"
local harness = require "spec.memory.harness"
local scratch = require "spec.support.scratch"

if harness.sanitized then
  return pending("an installation (a sanitized library needs hosts that are built to match)")
end

describe("an installation that has been moved", function()
  local folder = scratch.folder { ["work/empty"] = "" }
  local prefix, work = folder .. "/moved", folder .. "/work"
  local example = prefix .. "/share/zlua/scripts/examples/embed"
  local libraries

  local function run(words, env)
    env = env or {}
    env.LUA_PATH = false -- the runner's leads to the checkout
    local result = command.run(words, { cwd = work, env = env })
    assert.equal(0, result.status, result.stdout .. result.stderr)
    return result.stdout
  end

  local function fits_its_line(program, env)
    assert.matches("f(5, 2) = 5.00", run({ program, example .. "/model.lua" }, env), 1, true)
  end

  setup(function()
    run { "cmake", "--install", command.executable:match("^(.*)/"), "--prefix", folder .. "/first" }
    assert(os.rename(folder .. "/first", prefix))
    libraries = run({ "find", prefix, "-name", "libzlua.so.0" }):match("^(.*)/")
  end)

  it("trains with its own train.lua and sample text", function()
    local zlua = prefix .. "/bin/zlua"
    run { zlua, "train.lua", "--steps", 2, "--seq", 16, "--batch", 2, "--out", "run" }
    assert.matches('"step": ?2', scratch.read(work .. "/run/metrics.jsonl"))
    local report = run { zlua, "--version" }
    assert.matches(prefix .. "/share/zlua/scripts\n", report, 1, true)
    local types = scratch.read(report:match("editor library +([^\n]+)") .. "/types/tensor.lua")
    assert.matches("@class zlua.Tensor", types, 1, true)
  end)

  it("builds the example through its CMake package", function()
    run { "cmake", "-S", example, "-B", "build", "-G", "Ninja", "-DCMAKE_PREFIX_PATH=" .. prefix }
    run { "cmake", "--build", "build" }
    fits_its_line("build/embed")
  end)

  it("builds the example through pkg-config, as C and as C++", function()
    local env = { PKG_CONFIG_PATH = libraries .. "/pkgconfig", LD_LIBRARY_PATH = libraries }
    for _, compiler in ipairs { "cc -std=c99", "c++ -std=c++11 -xc++" } do
      local line =
        '%s -Wall -Wextra -pedantic -Werror "$0" $(pkg-config --cflags --libs zlua) -o embed'
      run({ "sh", "-c", line:format(compiler), example .. "/embed.c" }, env)
      fits_its_line("./embed", env)
    end
  end)

  it("has a library that exports the functions of zlua.h, and no more", function()
    local declared, exported = {}, {}
    for name in scratch.read(prefix .. "/include/zlua.h"):gmatch("\nZL_API [^(]-([%w_]+)%(") do
      declared[name] = true
    end
    for name in run({ "nm", "-D", "--defined-only", libraries .. "/libzlua.so" }):gmatch("(%S+)\n") do
      exported[name] = true
    end
    assert.is_true(declared.zl_open)
    assert.same(declared, exported)
  end)

  it("has a module for stock luajit, which brings no Lua of its own", function()
    local source = [[
      local z = require "zlua"
      local x = z.tensor({ 1, 2 }):requires_grad(true)
      x:mul(x):sum():backward()
      print(x:grad():totable()[2], z.dist.size(), require("zlua.native").cuda_module())]]
    local output = run({ "luajit", "-e", source }, { LUA_CPATH = libraries .. "/lua/5.1/?.so" })
    assert.equal(("4\t1\t%s/zlua_cuda.so\n"):format(libraries), output)
    assert.is_nil(run({ "ldd", libraries .. "/lua/5.1/zlua.so" }):find("luajit"))
  end)

  it("does not name the checkout, but for a debugger", function()
    for _, path in ipairs { prefix .. "/bin/zlua", libraries .. "/libzlua.so" } do
      run { "strip", "-o", "stripped", path }
      assert.is_nil(scratch.read(work .. "/stripped"):find(command.root .. "/", 1, true), path)
    end
  end)
end)
