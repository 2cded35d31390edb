local command = require "spec.support.command"
local device = require "spec.support.device"

local prelude = 'local z = require "zlua"; '

local function assert_stops(source, options, pattern)
  options.seconds = 60
  local result = command.lua(prelude .. source .. ' print("went on")', options)
  assert.same({ 1, "" }, { result.status, result.stdout }, result.stderr)
  assert.matches(pattern, result.stderr)
end

describe("choosing a device", function()
  it("says that the module is missing", function()
    local source =
      'require("zlua.native").configure { cuda_module = "absent.so" } z.set_device "cuda"'
    assert_stops(source, {}, "cannot compute on cuda: this build has no absent.so")
  end)

  it(
    "lists the devices",
    function() assert_stops('z.set_device "tpu"', {}, "no device 'tpu'; use cpu or cuda") end
  )

  it("takes the CPU when GPUs are hidden", function()
    local source = prelude .. "print(z.machine().device, z.machine().gpu, z.ones(1):device())"
    local result = command.lua(source, { env = { CUDA_VISIBLE_DEVICES = "" } })
    assert.equal("cpu\tnil\tcpu\n", result.stdout)
  end)

  it(
    "gives the CPU no GPU budget",
    function()
      assert_stops('z.set_device "cpu" z.memory.configure { gpu = "1GiB" }', {}, "no gpu tier")
    end
  )
end)

device.describe("choosing cuda", function()
  it("says that there is no GPU, and leaves the CPU working", function()
    local env = device.env { ZLUA_EMULATOR_DEVICES = 0, CUDA_VISIBLE_DEVICES = "" }
    local source = 'print(select(2, pcall(z.set_device, "cuda")), z.ones(3):sum():item())'
    local result = command.lua(prelude .. source, { env = env })
    assert.matches("cannot compute on cuda: there is no GPU.*\t3\n", result.stdout)
  end)

  it("is too late once a tensor is alive", function()
    local source = 'z.set_device "cpu" X = z.ones(1) z.set_device "cuda"'
    assert_stops(source, { env = device.env() }, "made on the cpu, so it is too late")
  end)

  it("can be undone while no tensor is alive", function()
    local source = [[
      for _, name in ipairs { "cpu", "cuda", "cpu", "cuda" } do
        z.set_device(name)
        io.write(z.ones(1):device(), z.ones(3):sum():item(), " ")
      end]]
    local result = command.lua(prelude .. source, { env = device.env() })
    assert.equal("cpu3 cuda3 cpu3 cuda3 ", result.stdout, result.stderr)
  end)

  it("needs a GPU for each rank", function()
    if not device.emulator then return pending(device.only_emulated) end
    local env = device.env { ZLUA_EMULATOR_DEVICES = 1, CUDA_VISIBLE_DEVICES = false }
    assert_stops('z.set_device "cuda"', { env = env, ranks = 2 }, "2 ranks but 1 GPU")
  end)
end)

device.describe("a job on two GPUs", function()
  local start = 'z.set_device "cuda" z.set_threads(1) local rank = z.dist.rank() '

  it("gives each rank its own", function()
    if not device.emulator then return pending(device.only_emulated) end
    local source = 'assert(require("spec.support.cuda.emulator").count "chosen" == rank)'
    local result = command.lua(prelude .. start .. source, { env = device.env(), ranks = 2 })
    assert.equal(0, result.status, result.stderr)
  end)

  for _, after in ipairs { 1, 20 } do
    it(("ends with the reason when NCCL fails after %d collectives"):format(after), function()
      if not device.emulator then return pending(device.only_emulated) end
      local env = device.env { ZLUA_EMULATOR_NCCL_FAILS_AFTER = after }
      local options = { env = env, ranks = 2, seconds = 60 }
      local result = command.zlua({ "spec/cuda/job.lua", "{}" }, options)
      assert.same({ 1, "" }, { result.status, result.stdout }, result.stderr)
      assert.matches("NCCL cannot .*remote process", result.stderr)
    end)
  end

  -- The ranks meet before the timeout is shortened, since one may start much later.
  local sums = [[
    local x = z.ones(2)
    z.dist.all_reduce(0)
    z.dist.configure { timeout = 2 }
    for _ = 1, 3 do x = z.dist.all_reduce(x) end
    x:sum():item()]]

  for _, case in ipairs {
    { "connect the ranks", "NCCL_JOIN_HANGS" },
    { "start a collective", "NCCL_CALL_HANGS_AFTER" },
    { "finish a collective", "NCCL_HANGS_AFTER" },
    { "start a collective", "NCCL_CALL_HANGS_AFTER", "NCCL_ABORT_HANGS" },
  } do
    it("ends at the timeout with " .. table.concat(case, " and ", 2), function()
      if not device.emulator then return pending(device.only_emulated) end
      local env = device.env()
      for i = 2, #case do
        env["ZLUA_EMULATOR_" .. case[i]] = 1
      end
      local reason = ("timed out: NCCL did not %s within 2 s"):format(case[1])
      assert_stops(start .. sums, { env = env, ranks = 2 }, reason)
    end)
  end

  it("may be idle for longer than the timeout", function()
    local source = sums .. ' os.execute "sleep 3" assert(z.dist.all_reduce(x):sum():item() == 32)'
    local result = command.lua(prelude .. start .. source, { env = device.env(), ranks = 2 })
    assert.equal(0, result.status, result.stderr)
  end)

  it("ends with the reason when ranks disagree on a shape", function()
    local source = "print(z.dist.all_reduce(z.ones(rank + 2)))"
    assert_stops(start .. source, { env = device.env(), ranks = 2 }, "ranks disagree.*%[3%]")
  end)

  it("ends with the reason when ranks use different parameters", function()
    local source = [[
      local heads = z.nn.Module()
      heads.a, heads.b = z.nn.Linear(4, 4), z.nn.Linear(4, 4)
      z.shard(heads, { strategy = "per_tensor" })
      heads[rank == 0 and "a" or "b"](z.ones(1, 4)):sum():item()]]
    assert_stops(start .. source, { env = device.env(), ranks = 2 }, "ranks disagree.*b%.%a+")
  end)

  it("ends with the reason when ranks are on different devices", function()
    local source = [[
      z.set_device(z.dist.rank() == 0 and "cpu" or "cuda")
      print(z.dist.all_reduce(z.ones(2)))]]
    assert_stops(source, { env = device.env(), ranks = 2 }, "ranks disagree.*on cpu and on cuda")
  end)
end, 2)
