-- Trains the fixture's GPT-2 as its one argument, in JSON, says. The last rank prints JSON too.
local z = require "zlua" -- first, since it makes its own modules known

local native = require "zlua.native"

local options = native.json_decode(arg[1])
z.set_device(options.device or "cuda")
z.set_threads(1)
local on_gpu = z.machine().gpu ~= nil
local emulator = on_gpu and require("spec.support.device").emulator

-- `gpu` and `ram` are the bytes for tensors.
local function place(placement)
  local policy = placement.optimizer and z.policy.static { optimizer = placement.optimizer }
  if policy then policy.prefetch = nil end -- so that between steps all is at home
  z.memory.configure {
    policy = policy or placement.policy,
    gpu = placement.gpu and z.memory.stats().gpu.reserve + placement.gpu,
    ram = placement.ram,
    reserve = 0,
  }
end
place(options)

local fixture = "spec/fixtures/gpt2"
z.seed(1)
local model = z.init(
  { device = "meta" },
  function()
    return z.models.load(options.model or fixture, { dropout = 0.1, recompute = options.recompute })
  end
)
z.shard(model, {
  stage = options.stage,
  chunk_size = options.chunk_size or "8KiB",
  precision = options.precision,
  ordered = options.ordered,
  update = options.update,
})
-- The keys' bias has no gradient but rounding error, which the usual eps would turn into steps.
local optimizer = z.optim.AdamW(model, { lr = 3e-3, eps = 1e-5, clip = 1 })
local data = z.data.Loader(
  fixture .. "/tokens.bin",
  { seq = 16, batch = options.batch or 2, micro_batch = 1, vocab_size = model.vocab_size }
)

local function count(name) return emulator and emulator.count(name) or 0 end
local function uploaded() return on_gpu and z.memory.stats().gpu.bytes_read or 0 end

local result = { losses = {}, norms = {}, steps = {}, weights = {} }
for step = 1, options.steps or 4 do
  if options.later and step == 3 then place(options.later) end
  local waits, kernels, bytes = count "waits", count "kernels", uploaded()
  local micro_batches, labelled = data:micro_batches(step)
  result.losses[step] = z.accumulate(micro_batches, function(micro_batch)
    local ids, labels = micro_batch:read()
    return model:loss(ids, labels, { reduction = "sum" }) / labelled
  end, { wave = options.wave })
  local norm, skipped = optimizer:step()
  result.norms[step] = skipped and -1 or norm
  result.steps[step] = {
    waits = count "waits" - waits,
    kernels = count "kernels" - kernels,
    uploaded = uploaded() - bytes,
  }
end
native.settle()
result.stats = z.memory.stats()
for name, parameter in model:named_parameters() do
  result.weights[name] = parameter:master():flatten():totable()
end
result.device_peak, result.pinned_peak = count "device_peak", count "pinned_peak"
if options.quiet or z.dist.rank() < z.dist.size() - 1 then return end
print(native.json_encode(result))
