local command = require "spec.support.command"
local device = require "spec.support.device"
local scratch = require "spec.support.scratch"
local z = require "zlua"

local function row(result, subject) return result.stdout:match("\n" .. subject .. "  +([^\n]+)") end

describe("zlua --version", function()
  it("reports the machine, and tries nothing", function()
    local result = command.zlua({ "--version" }, { env = { OMP_NUM_THREADS = 3 } })
    assert.same({ 0, "" }, { result.status, result.stderr })
    assert.matches("^cpu", row(result, "back ends"))
    assert.equal(z.machine().instruction_set, row(result, "vector instructions"))
    assert.equal("3 a rank", row(result, "threads"))
    assert.matches("MPI.*, 1 rank$", row(result, "MPI"))
    assert.matches("^none: %a", row(result, "GPUs"))
    assert.matches("^/.*, with .*B free$", row(result, "spill disk"))
    assert.is_nil(row(result, "ranks"))
  end)
end)

describe("zlua doctor", function()
  it("finds no problem here, and says so once for all ranks", function()
    for _, case in ipairs { { nil, "'zlua -n 2' works" }, { 2, "2 answer" } } do
      local result = command.zlua({ "doctor" }, { ranks = case[1] })
      assert.equal(0, result.status, result.stdout .. result.stderr)
      assert.equal(case[2], row(result, "ranks"))
      assert.equal(1, select(2, result.stdout:gsub("\nNo problems found.\n", "")))
    end
  end)

  it("names what is missing, and fails", function()
    local folder = scratch.folder { mpirun = "#!/bin/sh\necho out of order >&2\nexit 1\n" }
    command.run { "chmod", "+x", folder .. "/mpirun" }
    local env = { PATH = folder .. ":" .. os.getenv("PATH"), LUA_PATH = "/no/such/?.lua" }
    local result = command.zlua({ "doctor" }, { env = env })
    assert.equal(1, result.status)
    assert.equal("PROBLEM: 'zlua -n 2' fails: out of order", row(result, "ranks"))
    assert.matches("^PROBLEM: .*install lua%-argparse", row(result, "flags"))
    assert.matches("\n2 problems found.\n$", result.stdout)
  end)

  it("refuses other arguments", function()
    local result = command.zlua { "doctor", "--fix" }
    assert.equal(1, result.status)
    assert.matches("see 'zlua doctor --help'", result.stderr, 1, true)
  end)
end)

device.describe("zlua doctor with a GPU", function()
  it("computes on it", function()
    local result = command.zlua({ "doctor" }, { env = device.env() })
    assert.equal("cpu, cuda", row(result, "back ends"))
    assert.matches(", with a budget of %d", row(result, "GPUs"))
    assert.equal("works on cuda", row(result, "arithmetic"))
  end)

  it("does not count the cards that only the driver sees", function()
    local env = device.env()
    env.LUA_INIT = env.LUA_INIT
      .. ' require("zlua.native").list_folder = function() return { "a", "b", "c" } end'
    local result = command.zlua({ "doctor" }, { env = env })
    assert.matches(", with a budget of [%d.]+ ?%a+$", row(result, "GPUs"))
  end)
end)
