-- Trains a small GPT-2 once for each set of options in its one argument, a JSON list. Rank 0 prints a
-- JSON list of the results, having checked that the other ranks' figures are its own.
local z = require "zlua" -- first, since it makes its own modules known

local family = require "zlua.models.gpt2_format"
local native = require "zlua.native"

local runs, results = native.json_decode(arg[1]), {}
z.set_device(runs[1].device or "cpu")
z.set_threads(1)

-- No tp but 1 divides the vocabulary.
local function make(options)
  local settings = { dropout = 0.1, recompute = options.recompute }
  if options.folder then return z.models.load(options.folder, settings) end
  local config = { n_embd = 16, n_head = 4, n_layer = 2, n_positions = 8, vocab_size = 67 }
  config.initializer_range, config.model_type = 0.2, "gpt2"
  for _, key in ipairs(family.dropouts) do
    config[key] = settings.dropout
  end
  local model = family.Model(family.configure(config, "the job"))
  for _, block in ipairs(model.h) do
    block.recompute = options.recompute or false
  end
  return model
end

local function weights_of(model)
  local weights = {}
  for name, parameter in model:named_parameters() do
    weights[name] = parameter:master():totable()
  end
  return weights
end

local function agreed(number)
  for _, theirs in ipairs(z.dist.all_gather(number)) do
    assert(theirs == number, "the ranks report different figures")
  end
  return number
end

local function train(options)
  native.configure { slab_elements = options.slab or false }
  z.memory.configure { ram = options.ram or "1GiB", reserve = 0 }
  local written = z.memory.stats().bytes_written
  z.seed(1 + (options.own_seeds and z.dist.rank() or 0))
  local model = options.valued and make(options)
    or z.init({ device = "meta" }, function() return make(options) end)
  local grid = z.dist.Group { tp = options.tp }
  z.dist.distribute(model, z.models.layout(model), grid.tp)
  z.shard(model, {
    stage = options.stage,
    chunk_size = "4KiB",
    blocks = options.blocks,
    precision = options.precision or "fp32",
    replicas = options.replicas,
    ordered = options.ordered,
  })
  z.seed(2)
  -- The keys' bias has no gradient but rounding error, which the usual eps would turn into steps.
  local optimizer = z.optim[options.optimizer or "AdamW"](
    model,
    { lr = 3e-3, eps = 1e-4, clip = options.clip or 1 }
  )
  local function open(batch, epochs)
    return z.data.Loader(
      "spec/fixtures/gpt2/tokens.bin",
      { seq = 8, batch = batch, micro_batch = 2, epochs = epochs }
    )
  end

  local data, result =
    open(options.batch or 4), { initial = weights_of(model), losses = {}, norms = {} }
  local job = { model = model, optimizer = optimizer }
  local done = options.load and z.checkpoint.load(options.load, job).step or 0
  for step = done + 1, options.steps or 10 do
    local sent, checked = z.dist.stats().bytes_sent, native.check_counts()
    local micro_batches, labelled = data:micro_batches(step, grid.dp)
    result.losses[step - done] = agreed(z.accumulate(micro_batches, function(micro_batch)
      local ids, labels = micro_batch:read()
      return model:loss(ids, labels, { reduction = "sum" }) / labelled
    end, { group = grid.dp, wave = options.wave }))
    local norm, skipped = optimizer:step()
    result.norms[step - done] = agreed(skipped and -1 or norm)
    result.sent, result.checked = z.dist.stats().bytes_sent - sent, native.check_counts()
    for key, before in pairs(checked) do
      result.checked[key] = result.checked[key] - before
    end
  end
  if options.save then
    local sent = z.dist.stats().bytes_sent
    job.state = { step = options.steps }
    z.checkpoint.save(options.save, job)
    result.sent_by_save = agreed(z.dist.stats().bytes_sent - sent)
  end
  if options.evaluate then result.evaluation = agreed(z.trainer.evaluate(model, open(16, 1))) end
  if options.export then z.models.export(model, options.export) end
  result.weights, result.spilled = weights_of(model), z.memory.stats().bytes_written - written
  result.tile = model.h[1].attn.c_attn.weight:tile():shape()
  return result
end

for i, options in ipairs(runs) do
  results[i] = train(options)
  -- Compiled traces hold on to objects, and each finalizer in a chain needs a collection.
  jit.flush()
  for _ = 1, 8 do
    collectgarbage()
    native.census()
  end
end
if z.dist.rank() == 0 then print(native.json_encode(results)) end
