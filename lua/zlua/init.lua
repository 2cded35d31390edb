-- zlua's public names. Modules under `zlua.` are its own business, and may change.
local autograd = require "zlua.tensor.autograd"
local json = require "zlua.io.json"
local native = require "zlua.native"

---@class zlua
local z = {
  version = native.version,
  accumulate = require "zlua.execution.accumulate",
  checkpoint = require "zlua.checkpoint",
  chunk = require "zlua.chunk",
  convert = require("zlua.nn.context").convert,
  data = require "zlua.data",
  dist = require "zlua.dist",
  Function = autograd.Function,
  init = require("zlua.nn.context").init,
  iteration = require("zlua.execution.iteration").run,
  json = { decode = json.decode, encode = json.encode, null = json.null },
  lora = require("zlua.models.adapters").add,
  machine = native.machine,
  memory = require "zlua.memory",
  models = require "zlua.models",
  nn = require "zlua.nn",
  no_grad = autograd.no_grad,
  optim = require "zlua.optim",
  policy = require "zlua.memory.builtin_policies",
  Profile = require "zlua.execution.profile",
  quantize = require "zlua.nn.quantize",
  recompute = autograd.recompute,
  seconds = native.seconds,
  seed = native.seed,
  set_device = native.set_device,
  shard = require("zlua.chunk.shard").shard,
  trainer = require "zlua.trainer",
  without_adapters = require("zlua.models.adapters").without,
}

for name, fn in pairs(require "zlua.tensor") do
  z[name] = z[name] or fn -- z.chunk is the package; the op is t:chunk
end

---Sets how many threads this rank computes on. No result depends on it.
---@param count integer
function z.set_threads(count) native.configure { threads = count or false } end

---Collective. Whether any rank has been told to save and end. From the first call on, SIGTERM,
---SIGUSR1 and Ctrl-C tell it so instead of ending the process.
---@return boolean
function z.stop_requested() return z.dist.all_reduce(native.wants_stop() and 1 or 0) > 0 end

return z
