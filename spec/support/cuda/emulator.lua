-- The CUDA emulator, which runs cuda/ on a machine with no GPU.
--
--   emulator.module       the path of its zlua_cuda.so, or nil if it is not built
--   emulator.self_test    the path of its self-test program, or nil
--   emulator.missing      why it may not be built, for a skipped test to say
--   emulator.count(name)  a count for this process so far:
--
--     waits                           times that the thread that opened the back end had to wait
--                                     for the device, and that any thread blocked in a CUDA call
--     kernels, products, collectives  calls submitted
--     uploaded, downloaded            bytes copied
--     device, device_peak             bytes from cudaMalloc, now and at most
--     pinned, pinned_peak             likewise given to cudaHostRegister
--     process_peak                    the most bytes of the device held, with the driver's own
--     events                          events recorded
--     plans                           times that cuBLASLt was asked for an algorithm
--     descriptors                     cuBLASLt's objects that are alive
--     chosen                          the index of the device in use
--
-- Its switches are environment variables that hold whole numbers:
--
--   ZLUA_EMULATOR_SEED              for the order of streams, blocks and threads (1)
--   ZLUA_EMULATOR_DEVICES           how many there are, which may be 0 (8)
--   ZLUA_EMULATOR_MEMORY            the bytes that each has (1 GiB)
--   ZLUA_EMULATOR_NCCL_FAILS_AFTER  collectives that end on a communicator before it fails
--   ZLUA_EMULATOR_PINNABLE          the bytes of RAM that can be pinned (any number)
--   ZLUA_EMULATOR_ALGORITHMS        what cuBLASLt has them for: 0 nothing, 1 products without a
--                                   bias, 2 all (2)
--   ZLUA_EMULATOR_NVML              0 if there is no NVML (1)
--   ZLUA_EMULATOR_OTHERS            bytes of the device that another process holds (0)
--
-- These make something of NCCL's never end:
--
--   ZLUA_EMULATOR_NCCL_JOIN_HANGS        1 for making a communicator
--   ZLUA_EMULATOR_NCCL_CALL_HANGS_AFTER  the call that follows this many on a communicator
--   ZLUA_EMULATOR_NCCL_HANGS_AFTER       likewise the collective, once it is on its stream
--   ZLUA_EMULATOR_NCCL_ABORT_HANGS       1 for aborting
--
-- These are bytes of the device that the driver takes, and with _RAM added bytes of RAM (all 0):
--
--   ZLUA_EMULATOR_CONTEXT           when a device is first set
--   ZLUA_EMULATOR_LIBRARY           at the first product
--   ZLUA_EMULATOR_KERNEL            at the first launch of each of the back end's kernels
--   ZLUA_EMULATOR_NCCL              at the first collective of each communicator
local command = require "spec.support.command"
local ffi = require "ffi"
local lfs = require "lfs"

ffi.cdef "int64_t zl_emulator_count(const char *name);"

local function built(name)
  local path = command.executable:match("^(.*)/") .. "/emulator/" .. name
  return lfs.attributes(path) and path or nil
end

local emulator = {
  module = built("zlua_cuda.so"),
  self_test = built("self_test"),
  missing = "is not built: it needs the CUDA toolkit and NCCL, and GCC on x86-64",
}

function emulator.count(name)
  local count = tonumber(ffi.load(emulator.module).zl_emulator_count(name))
  assert(count >= 0, "the emulator has no count of " .. name)
  return count
end

return emulator
