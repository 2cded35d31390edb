local command = require "spec.support.command"
local device = require "spec.support.device"
local native = require "zlua.native"

local MiB = 2 ^ 20
local workspaces = 96 * MiB

device.describe("beside the driver's own memory,", function()
  if not device.emulator then return pending(device.only_emulated) end

  -- Switches are in MiB.
  local function env_of(switches)
    local env = {}
    for name, value in pairs(switches) do
      env["ZLUA_EMULATOR_" .. name] = ("%d"):format(value * MiB)
    end
    return device.env(env)
  end

  -- Returns what `source` returns.
  local function run(source, switches)
    local job = command.lua(
      ([[
      local z, native = require "zlua", require "zlua.native"
      local count, MiB = require("spec.support.cuda.emulator").count, 2 ^ 20
      local function job() %s end
      print(native.json_encode { job() })]]):format(source),
      { env = env_of(switches) }
    )
    assert.same({ 0, "" }, { job.status, job.stderr })
    return unpack(native.json_decode(job.stdout))
  end

  local function reserve_with(switches)
    return run('z.set_device "cuda" return z.memory.stats().gpu.reserve', switches)
  end

  local function within(least, most, value)
    assert(least <= value and value <= most, ("%d is not in [%d, %d]"):format(value, least, most))
  end

  it(
    "the reserve has the context and cuBLASLt's code from the start, and not another process",
    function()
      local alone = reserve_with { CONTEXT = 520, LIBRARY = 100, MEMORY = 4096 }
      within(workspaces + 620 * MiB, (1536 - 650) * MiB, alone)
      assert.equal(
        alone,
        reserve_with { CONTEXT = 520, LIBRARY = 100, MEMORY = 4096, OTHERS = 2000 }
      )
    end
  )

  it("the reserve is an estimate without NVML", function()
    assert.equal(reserve_with { CONTEXT = 100 }, reserve_with { CONTEXT = 100, NVML = 0 })
    local shared = reserve_with { CONTEXT = 100, NVML = 0, OTHERS = 500 }
    within(workspaces + 100 * MiB, workspaces + 200 * MiB, shared)
  end)

  it("a GPU budget that the context fills is refused, with one that is not", function()
    local message, least = run(
      [[
      z.set_device "cuda"
      local _, message = pcall(z.memory.configure, { gpu = "200MiB" })
      z.memory.configure { gpu = message:match("at least (.+)") }
      return message, z.memory.stats().gpu.budget]],
      { CONTEXT = 200 }
    )
    assert.matches(
      "GPU budget of 200 ?MiB leaves no room.*CUDA and the kernels' workspaces",
      message
    )
    assert.is_true(least > workspaces + 200 * MiB)
  end)

  it("the GPU's budget holds while kernels load past their allowance", function()
    local first, last, budget, peak = run(
      [[
      z.set_device "cuda"
      local first = z.memory.stats().gpu.reserve
      z.memory.configure { gpu = first + 40 * MiB }
      local kept = {}
      for i = 1, 48 do
        kept[i] = z.ones(MiB / 4)
      end
      for _, name in ipairs { "neg", "abs", "floor", "exp", "log", "sqrt", "sin", "cos", "tanh" } do
        z[name](z.ones(1))
        local began = native.seconds()
        repeat until native.seconds() > began + 0.11
      end
      local stats = z.memory.stats().gpu
      return first, stats.reserve, stats.budget, count "process_peak"]],
      { CONTEXT = 100, KERNEL = 3 }
    )
    assert.is_true(last > first)
    within(budget - 16 * MiB, budget, peak)
  end)

  it("a RAM budget that was set before the device allows for its libraries", function()
    local before, after = run(
      [[
      z.memory.configure { ram = "1GiB" }
      local before = z.memory.stats().reserve
      z.set_device "cuda"
      return before, z.memory.stats().reserve]],
      { LIBRARY_RAM = 200 }
    )
    assert.is_true(after > before + workspaces + 240 * MiB) -- emulated device memory is RAM too
  end)

  it("a host that keeps its process has only the runtime's bytes in its budget", function()
    local env = env_of { CONTEXT = 200 }
    env.LUA_INIT = env.LUA_INIT
      .. ' local z = require "zlua" z.set_device "cuda" print(z.memory.stats().gpu.reserve)'
    local host = command.executable:match("^(.*)/") .. "/embed/embed_host"
    local job = command.run({ host, "round_trips", "gpu" }, { env = env })
    assert.equal(0, job.status, job.stderr)
    within(workspaces, workspaces + MiB, tonumber(job.stdout:match("%d+")))
  end)

  it("RAM that cannot be pinned is an error, after which work goes on", function()
    local message, sum = run(
      [[
      z.set_device "cuda"
      local large = z.ones(MiB)
      local _, message = pcall(native.evict, large)
      return message, large:sum():item()]],
      { PINNABLE = 1 }
    )
    assert.matches("the driver refused 4 ?MiB of pinned RAM", message)
    assert.equal(MiB, sum)
  end)

  it("pinned RAM is on the bounds of huge pages, and is kept from children", function()
    local start, flags, output = run(
      [[
      z.set_device "cuda"
      local large = z.ones(MiB)
      native.evict(large)
      local maps = io.open("/proc/self/smaps"):read("*a")
      for start, flags in maps:gmatch("\n(%x+)%-%x+ .-VmFlags:([^\n]*)") do
        if flags:find(" dc") and flags:find(" hg") then
          return start, flags, io.popen("echo forked"):read("*l")
        end
      end]],
      {}
    )
    assert.matches("[02468ace]00000$", start, flags)
    assert.equal("forked", output)
  end)

  -- Runs train.lua, and then prints the peaks of the GPU and of RAM.
  local function train(switches, flag, mebibytes, ranks)
    local source = ([[
      local z, fixture = require "zlua", "spec/fixtures/gpt2"
      arg = { [0] = "train.lua", "--model", fixture, "--data", fixture .. "/tokens.bin",
        "--steps", "2", "--batch", "2", "--threads", "1", "--device", "cuda", %q, "%dMiB" }
      dofile "scripts/train.lua"
      local gpu = require("spec.support.cuda.emulator").count "process_peak"
      local ram = z.memory.stats().peak_resident
      print("peaks", z.dist.all_reduce(gpu, { op = "max" }), z.dist.all_reduce(ram, { op = "max" }))
    ]]):format(flag, mebibytes)
    return command.lua(source, { env = env_of(switches), ranks = ranks })
  end

  for _, case in ipairs {
    { "--gpu-memory", "the driver's", { CONTEXT = 200, LIBRARY = 50, KERNEL = 1 }, small = 340 },
    { "--gpu-memory", "NCCL's", { CONTEXT = 50, NCCL = 300 }, small = 340, ranks = 2 },
    { "--memory", "the libraries'", { LIBRARY_RAM = 300, KERNEL_RAM = 2 }, small = 400 },
  } do
    local flag, whose, switches = unpack(case)
    it(
      ("%s counts %s: it is refused before any step, with one that holds"):format(flag, whose),
      function()
        local refused = train(switches, flag, case.small, case.ranks)
        assert.same({ 1, "" }, { refused.status, refused.stdout }, refused.stderr)
        local least = tonumber(refused.stderr:match("the least that works is (%d+)MiB"))
        local job = train(switches, flag, assert(least, refused.stderr), case.ranks)
        assert.same({ 0, "" }, { job.status, job.stderr })
        local gpu, ram = job.stdout:match("peaks\t(%d+)\t(%d+)")
        within(case.small * MiB, least * MiB, tonumber(flag == "--memory" and ram or gpu))
      end
    )
  end
end)
