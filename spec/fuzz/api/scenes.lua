-- What random calls would seldom reach: working objects of each kind, and whole training steps.
local native = require "zlua.native"
local pick = require("spec.support.fuzz").pick
local toy = require "spec.support.toy"
local values = require "spec.fuzz.api.values"
local z = require "zlua"

local scenes = {}

local function keep(...)
  for i = 1, select("#", ...) do
    values.keep((select(i, ...)))
  end
  return ...
end

local function tensors()
  for _, shape in ipairs { {}, { 3 }, { 2, 3 }, { 3, 3 }, { 0, 3 }, { 1, 2, 3 }, { 1, 2, 4, 4 } } do
    keep(z.randn(shape), z.randn(shape):requires_grad(true) * 2)
  end
  keep(toy.integers { 0, 2, 1 }, toy.integers { { -1, 2 ^ 40 } }, z.randn(3):gt(0))
  keep(z.randn(3, 2):t():to("bfloat16"), z.zeros(0, 2 ^ 40), z.nn.Parameter(z.randn(3)))
  keep(z.init({ device = "meta" }, function() return z.nn.Linear(3, 3) end).weight)
  local unread = z.init({ device = "meta" }, function() return z.nn.Linear(3, 3) end)
  keep(z.quantize(unread).weight, z.quantize(z.nn.Linear(3, 3), { format = "int8" }).weight)
end

local function files()
  local archive = native.open_safetensors("model/model.safetensors")
  local closed = native.create_safetensors(
    "out.safetensors",
    { { name = "a", shape = { 3 }, dtype = "float32" } }
  )
  keep(archive, closed, native.lock_file("lock"), native.open_tokenizer("model/tokenizer.json"))
  if math.random(2) == 1 then closed:close() end
  keep(native.tokens(256)):add("text.txt", true)
end

-- Returns all that it made, whose methods become targets.
function scenes.stock()
  tensors()
  files()
  local model = z.models.load("model")
  local data = z.data.Loader("text.txt", { seq = 4 })
  local sharded = toy.model()
  local group = z.shard(sharded, { chunk_size = 256 })
  local optimizer = z.optim.AdamW(sharded)
  keep(group:pool(), group:chunks()[1], optimizer.stepper, unpack(sharded:parameters(), 1, 3))
  keep(z.chunk.Fetcher(z.chunk.Group(z.chunk.Pool { blocks = 2, block_size = 256 })))
  keep(z.chunk.Group(z.chunk.Pool { blocks = 2, block_size = 256 }), z.nn.Linear(3, 3):hook {})
  keep(z.dist.Group(), z.dist.Replicate(), z.dist.Shard({ 1 }, { 1 }), { z.nn.Linear(3, 3).weight })
  z.checkpoint.save("saved", { state = { z.ones(2) } })
  local made = { model, model.tokenizer, data, data:micro_batches(1)[1], sharded, group, optimizer }
  table.insert(made, z.checkpoint.open("saved"))
  table.insert(made, z.trainer.Report { steps = 2 })
  keep(unpack(made))
  return made
end

-- Steps under a budget that spills, with advisors and hooks that misbehave, and that can reach the
-- objects in use.
function scenes.train()
  local model = keep(toy.model(0.1))
  model.recompute = math.random(0, 2)
  local group = keep(z.shard(model, {
    stage = pick { 0, 2, 3, 3 },
    precision = pick { "fp32", "bf16", "fp16" },
    chunk_size = 256,
    blocks = pick { 4, 20 },
    scheduler = pick { values.scheduler(), "prefetch" },
  }))
  local optimizer = keep(z.optim.AdamW(model, { clip = 1 }))
  keep(pick(group:chunks()), optimizer.stepper, keep(pick(model.blocks)):hook(values.hooks()))
  keep(keep(pick(model:parameters())):hook(values.callback()))
  z.memory.configure {
    ram = pick { "40KiB", "1MiB", "1MiB" },
    reserve = 0,
    policy = pick { values.policy(), "belady" },
  }
  local double = z.Function {
    name = "double",
    forward = values.callback(function(_, x) return keep(x) * 2 end),
    backward = values.callback(function(_, gradient) return keep(gradient) * 2 end),
  }
  local function loss(batch)
    return keep(math.random(3) == 1 and double(model(batch)) or model(batch))
  end
  for step = 1, 2 do
    pcall(z.accumulate, { toy.batch(step) }, loss)
    pcall(optimizer.step, optimizer)
  end
  return z.memory.trace()
end

-- Calls that work, to start the mutations from.
function scenes.examples()
  local model, x = z.models.load("model"), z.randn(1, 2, 4, 4):requires_grad(true)
  local data = z.data.Loader("text.txt", { seq = 4 })
  local job = { model = model, optimizer = z.optim.AdamW(model), data = data, state = { x } }
  local function setup()
    local planned = toy.model()
    local group = z.shard(planned)
    return function() planned(toy.batch(1)):backward() end, group
  end
  z.iteration("example", function() return x + x end)
  local trace = z.memory.trace("example")
  return {
    ["z.attention"] = { x, x, x, { causal = true } },
    ["z.checkpoint.load"] = { "out", job },
    ["z.checkpoint.save"] = { "out", job, { keep = 1 } },
    ["z.chunk.Pool"] = { { blocks = 2, block_size = 64, private = { { size = 64 } } } },
    ["z.conv2d"] = { x, z.randn(2, 2, 2, 2), z.randn(2), { stride = 1, padding = 1 } },
    ["z.data.Loader"] = { "text.txt", { seq = 4, batch = 2, tokenizer = model.tokenizer, eos = 0 } },
    ["z.dist.distribute"] = { z.models.load("model"), z.models.layout(model), z.dist.Group() },
    ["z.Function"] = { { name = "f", forward = function(_, a) return a end, backward = type } },
    ["z.linear_cross_entropy"] = { z.randn(3, 2), z.randn(3, 2), toy.integers { 0, 1, 2 } },
    ["z.lora"] = { z.models.load("model"), { rank = 2 } },
    ["z.memory.plan"] = { setup, { ram = "64MiB" } },
    ["z.memory.save_trace"] = { "trace", trace },
    ["z.memory.simulate"] = { trace, { ram = "1MiB" } },
    ["z.models.export"] = { model, "out", { dtype = "float16" } },
    ["z.models.generate"] = { model, { 1, 2 }, {} },
    ["z.models.resize_vocabulary"] = { z.models.load("model"), 300 },
    ["z.quantize"] = { z.models.load("model"), { format = "int8" } },
    ["z.shard"] = { toy.model(), { chunk_size = 256, scheduler = values.scheduler() } },
    ["z.trainer.evaluate"] = { model, z.data.Loader("text.txt", { seq = 4, epochs = 1 }) },
  }
end

return scenes
