-- A small language model and a training loop for the specs of sharding. Its sizes are odd, so that
-- parameters straddle ranks.
local z = require "zlua"
local nn = z.nn

local toy = { vocabulary = 13, width = 7 }

local Block = nn.Module:extend("Block")

function Block:init(dropout)
  self.norm = nn.LayerNorm(toy.width)
  self.up = nn.Linear(toy.width, 11)
  self.down = nn.Linear(11, toy.width)
  self.drop = nn.Dropout(dropout)
end

local function branch(block, x) return block.drop(block.down(block.up(block.norm(x)):gelu())) end

function Block:forward(x, nested)
  return x + (nested and z.recompute(branch, self, x) or branch(self, x))
end

local Model = nn.Module:extend("Toy")

function Model:init(dropout)
  self.embedding = nn.Embedding(toy.vocabulary, toy.width)
  self.blocks = { Block(dropout), Block(dropout) }
  self.head = { weight = self.embedding.weight }
  self.order = { 1, 2 }
  self.recompute = 0 -- levels
end

function Model:features(ids)
  local x = self.embedding(ids)
  for _, index in ipairs(self.order) do
    local block = self.blocks[index]
    x = self.recompute > 0 and z.recompute(block, x, self.recompute > 1) or block(x)
  end
  return x
end

function Model:forward(batch, reduction)
  local x = self:features(batch.ids)
  return z.linear_cross_entropy(x, self.head.weight, batch.labels, { reduction = reduction })
end

function toy.model(dropout)
  z.seed(7)
  return Model(dropout or 0)
end

function toy.integers(values) return z.tensor(values, { dtype = "int64" }) end

-- The same for the same number, whatever has been drawn.
function toy.batch(number, tokens)
  local ids, labels = {}, {}
  for i = 1, tokens or 6 do
    ids[i] = (i * i + 5 * number + i * number) % toy.vocabulary
    labels[i] = (3 * i + number * number) % toy.vocabulary
  end
  return { ids = toy.integers(ids), labels = toy.integers(labels) }
end

function toy.weights(model)
  local weights = {}
  for name, parameter in model:named_parameters() do
    weights[name] = parameter:totable()
  end
  return weights
end

function toy.masters(model)
  local values = {}
  for name, parameter in model:named_parameters() do
    values[name] = parameter:master():totable()
  end
  return values
end

function toy.gradients(model)
  local gradients = {}
  for name, parameter in model:named_parameters() do
    local gradient = parameter:grad()
    gradients[name] = gradient and gradient:totable()
  end
  return gradients
end

-- The bytes in use by kind, once garbage and work still on a stream have let go of theirs.
function toy.held()
  for _ = 1, 3 do
    collectgarbage()
    z.ones(1):item()
  end
  return z.memory.stats().ram
end

-- z.accumulate on this rank alone, which needs no sharding.
function toy.accumulate_alone(batches, fn, options)
  local alone = require("zlua.native").process_group(1, 1)
  return z.accumulate(batches, fn, { group = alone, wave = options and options.wave })
end

-- Trains, sharded if `sharding` is given, and returns all that placement must leave alone.
function toy.train(model, sharding, options)
  options = options or {}
  if sharding then z.shard(model, sharding) end
  local accumulate = sharding and z.accumulate or toy.accumulate_alone
  local optimizer = z.optim.AdamW(model, { lr = 0.01, clip = options.clip })
  local record = { losses = {}, norms = {}, gradients = {} }
  for step = 1, options.steps or 3 do
    local batches = {}
    for j = 1, options.micro_batches or 4 do
      batches[j] =
        toy.batch(10 * step + j, options.lengths and options.lengths[j] or options.tokens)
    end
    record.losses[step] = accumulate(batches, function(batch)
      if options.loss then return options.loss(model, batch, step) end
      return model(batch)
    end, { wave = options.wave })
    record.gradients[step] = toy.gradients(model)
    record.norms[step] = optimizer:step()
  end
  record.weights = toy.weights(model)
  return record
end

-- A module with parameters p1, p2, ... of these lengths, holding 1, 2, 3, ... from first to last.
function toy.vectors(...)
  local model, first = nn.Module(), 1
  for i, length in ipairs { ... } do
    model["p" .. i] = nn.Parameter(z.arange(length):to("float32") + first)
    first = first + length
  end
  return model
end

return toy
