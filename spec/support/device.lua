-- The GPU that spec/cuda runs on: the emulator, or a real one under scripts/test-gpu.
--
--   device.describe(name, body, ranks)  a describe block, skipped aloud without that many GPUs,
--                                       unless there is just one, which the ranks then share
--   device.use()                        makes this process compute on it
--   device.repeat_spec(path)            runs another spec file's tests on it
--   device.env(variables)               adds what a child job needs in order to choose "cuda"
--   device.emulator                     emulator.lua's table, or nil on a real GPU
--   device.only_emulated                what a test that needs the emulator says when it is skipped
local emulator = require "spec.support.cuda.emulator"
local native = require "zlua.native"

local real_gpus = tonumber(os.getenv("ZLUA_TEST_GPUS") or "")
local folder = require("spec.support.command").executable:match("^(.*)/")
local module = real_gpus and folder .. "/zlua_cuda.so" or emulator.module

local device = {
  emulator = not real_gpus and emulator or nil,
  only_emulated = "only the emulator can show this",
}

local function missing(ranks)
  if not module then return "the CUDA emulator " .. emulator.missing end
  if real_gpus and real_gpus > 1 and real_gpus < ranks then
    return ("it needs %d GPUs"):format(ranks)
  end
end

-- NCCL lets ranks share a GPU only if it takes them for different hosts, joined by sockets.
local as_own_host = [[
  local ffi = require "ffi"
  ffi.cdef "int setenv(const char *, const char *, int);"
  ffi.C.setenv("NCCL_HOSTID", "rank-" .. (os.getenv("OMPI_COMM_WORLD_RANK") or 0), 1)
  ffi.C.setenv("NCCL_SOCKET_IFNAME", "lo", 1)]]

-- Busted's functions are in the environment of a spec's own functions.
function device.describe(name, body, ranks)
  local busted, reason = getfenv(body), missing(ranks or 1)
  if not reason then return busted.describe(name, body) end
  busted.pending(("%s (%s)"):format(name, reason))
end

function device.use()
  if real_gpus == 1 then assert(loadstring(as_own_host))() end
  native.configure { cuda_module = module }
  native.set_device("cuda")
end

function device.repeat_spec(path)
  device.use()
  setfenv(assert(loadfile(path)), getfenv(2))()
end

function device.env(variables)
  local init = '%s require "zlua" require("zlua.native").configure { cuda_module = %q }'
  variables = variables or {}
  variables.LUA_INIT = init:format(os.getenv("LUA_INIT") or "", module)
  if real_gpus == 1 then variables.LUA_INIT = variables.LUA_INIT .. as_own_host end
  return variables
end

return device
