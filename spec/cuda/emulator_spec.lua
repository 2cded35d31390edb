local command = require "spec.support.command"
local emulator = require "spec.support.cuda.emulator"

describe("the CUDA emulator", function()
  if not emulator.self_test then return pending(emulator.missing) end

  local function run(case, form, switches)
    local env = { ZLUA_EMULATOR_MEMORY = 1000000 }
    for name, value in pairs(switches) do
      env["ZLUA_EMULATOR_" .. name] = value
    end
    return command.run({ emulator.self_test, case, form }, { env = env, seconds = 30 })
  end

  local function assert_caught(result, complaint)
    assert.not_equal(0, result.status)
    assert.matches(complaint, result.stderr)
  end

  for _, case in ipairs {
    { "barrier", "shared memory" },
    { "divergent-barrier", "diverges.*__syncthreads" },
    { "divergent-shuffle", "diverges.*a shuffle" },
    { "unwritten-shared", "reads unwritten shared memory" },
    { "late-upload", "wrong result" },
    { "race", "race between streams" },
    { "overrun", "writes out of bounds: 4 bytes at 508 of an allocation of 508" },
    { "view-overrun", "writes out of bounds: 4 bytes, at 40 of an output of 40" },
    { "freed-block", "out of bounds, or freed" },
    { "reused-block", "wrong result" },
    { "waits", "wrong result" },
    { "fresh-memory", "wrong result" },
    { "host-access", "the host touched device memory" },
    { "host-pointer", "which is not device memory" },
    { "alignment", "misaligned address" },
    { "launch", "invalid configuration" },
    { "late-copy", "reads unwritten shared memory" },
    { "copy-alignment", "misaligned address" },
    { "shared-overrun", "out of bounds: 16 bytes at 496 of 511 of shared memory" },
    { "shared-limit", "invalid argument" },
    { "raised-shared-limit", "invalid argument" },
    { "tensor-core-bfloat16", "diverges.*a warp's instruction" },
    { "tensor-core-float16", "diverges.*a warp's instruction" },
    { "capacity", "out of memory" },
    { "leading-dimension", "unsupported value or parameter" },
    { "product-alignment", "less aligned than its algorithm was promised" },
    { "product-types", "not supported" },
    { "collective-count", "mismatched collectives.*of 5 elements" },
    { "collective-order", "mismatched collectives.*all%-reduce" },
    { "unready-communicator", "used while a call is in progress" },
    { "unqueued-collective", "wrong result" },
    { "abort-in-call", "closed while a thread is inside a call" },
    { "aborted-communicator", "used that was aborted" },
    { "uncleared-call", "before the last call on another was cleared" },
  } do
    it("tells right from wrong with every seed: " .. case[1], function()
      for seed = 1, 3 do
        local result = run(case[1], nil, { SEED = seed })
        assert.same({ 0, "" }, { result.status, result.stderr })
        assert_caught(run(case[1], "faulty", { SEED = seed }), case[2])
      end
    end)
  end

  it("runs streams in a seeded order, which shows a missing event", function()
    local wrong = 0
    for seed = 1, 8 do
      assert.equal(0, run("event", nil, { SEED = seed }).status)
      if run("event", "faulty", { SEED = seed }).stderr:find("wrong result") then
        wrong = wrong + 1
      end
    end
    assert.is_true(wrong > 0 and wrong < 8)
  end)

  it(
    "can have no device",
    function() assert_caught(run("barrier", nil, { DEVICES = 0 }), "no CUDA%-capable device") end
  )

  it("can make NCCL fail after some collectives", function()
    assert_caught(run("collective-count", nil, { NCCL_FAILS_AFTER = 4 }), "remote process")
    assert.equal(0, run("collective-count", nil, { NCCL_FAILS_AFTER = 5 }).status)
  end)
end)
