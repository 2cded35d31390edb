-- The cases are in host.c. Under --sanitize, each but the last also fails if it leaks.
local command = require "spec.support.command"
local device = require "spec.support.device"
local scratch = require "spec.support.scratch"

local folder = command.executable:match("^(.*)/") .. "/embed"
local host = folder .. "/embed_host"

local function holds(words, env)
  assert.same({ status = 0, stdout = "", stderr = "" }, command.run(words, { env = env }))
end

local function case(name, argument)
  return function() holds { host, name, argument } end
end

describe("a host program", function()
  local files = scratch.folder {
    ["script.lua"] = 'assert(arg[0]:find("script.lua")) from_file = select("#", ...)',
  }

  it("runs scripts, and reads their errors", case("scripts", files .. "/script.lua"))
  it("calls functions with tensors and numbers", case("functions"))
  it("has its tensors copied or refused, and deleted either way", case("imports"))
  it("passes each dtype from one runtime to another", case("round_trips"))
  it("shares tensors within the budget, and past the close", case("exports", files))
  it("sets options, and gets the notices", case("options", files))
  it("keeps its own Lua state as it was", case("own_state"))
  it("trains on several threads, and is left no thread, file or handler", case("threads"))

  it("trains on several communicators at once, and keeps its MPI", function()
    local mpirun = { "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 3 }
    holds(
      table.move({ host, "communicators" }, 1, 2, #mpirun + 1, mpirun),
      { ASAN_OPTIONS = "exitcode=99:detect_leaks=0" } -- Open MPI has its own
    )
  end)
end)

device.describe("a host program on a GPU", function()
  it("exchanges tensors in the device's memory", function()
    local env = device.env()
    env.LUA_INIT = env.LUA_INIT .. ' require("zlua").set_device("cuda")'
    holds({ host, "round_trips", "gpu" }, env)
  end)
end)

describe("the example in C", function()
  it("fits its line", function()
    local result = command.run { folder .. "/embed_example", "scripts/examples/embed/model.lua" }
    assert.same({ 0, "" }, { result.status, result.stderr })
    assert.matches("step 200: loss 0.0000\nf(5, 2) = 5.00\n", result.stdout, 1, true)
  end)
end)
