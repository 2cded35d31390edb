-- z.shard: lays a model's parameters out in chunks over the ranks.
local check = require "zlua.base.check"
local chunk = require "zlua.chunk"
local context = require "zlua.nn.context"
local experts = require "zlua.nn.experts"
local layout = require "zlua.chunk.layout"
local layouts = require "zlua.dist.layouts"
local loaded = require "zlua.io.loaded"
local modules = require "zlua.nn.module"
local native = require "zlua.native"
local wave = require "zlua.execution.wave"

local shard = {}

local dtypes = { fp32 = "float32", bf16 = "bfloat16", fp16 = "float16" }

-- For each sharded parameter, a weak reference to its model, and whether it was frozen.
local records = setmetatable({}, { __mode = "k" })

---@param parameter zlua.Tensor
---@return zlua.Module? model
---@return boolean? was_frozen
function shard.origin(parameter)
  local record = records[parameter]
  if record then return record.model, record.frozen end
end

-- In fp32, a frozen parameter that was stored as halves stays so, which changes no result.
local function find_halves(parameters, precision)
  local halves = {}
  for _, parameter in ipairs(parameters) do
    local dtype = precision == "fp32" and loaded.frozen_as(parameter) or dtypes[precision]
    if parameter:dtype() == "float32" and dtype ~= "float32" and not native.encoding(parameter) then
      halves[parameter] = dtype
    end
  end
  return halves
end

---What the model's weights will take in chunks, over all ranks.
---@param model zlua.Module
---@param precision string
---@return integer
function shard.bytes(model, precision)
  local parameters, bytes = model:parameters(), 0
  for _, piece in ipairs(layout.pieces(parameters, find_halves(parameters, precision))) do
    bytes = bytes + piece.bytes
  end
  return bytes
end

local function unsharded_parameters(model)
  local parameters = {}
  for name, parameter in model:named_parameters() do
    if not native.is_sharded(parameter) then
      native.set_name(parameter, name)
      if parameter:grad() then
        check.fail("z.shard: %s has a gradient, which would be lost; shard before backward", name)
      end
      parameters[#parameters + 1] = parameter
    end
  end
  if not parameters[1] then
    check.fail(
      "z.shard: the model has no parameters%s",
      model:parameters()[1] and " that are not already sharded" or ""
    )
  end
  return parameters
end

local function tiling_group(model)
  for _, parameter in model:named_parameters() do
    local spec = parameter:spec()
    if spec:is_shard() then return spec:group() end
  end
end

---The ranks that have the same tiles of the model as this one, and so take different samples.
---@param model zlua.Module
---@return zlua.ProcessGroup
function shard.data_group(model)
  local tiling = tiling_group(model)
  return tiling and native.across(tiling) or native.process_group()
end

---Collective. Gives one random state to the ranks that split the model's layers between them.
---@param model zlua.Module
function shard.share_random_state(model)
  local tiling = tiling_group(model)
  if tiling then layouts.share_random_state(tiling) end
end

local function is_floating(packed) return packed[1][1]:dtype():find("float") ~= nil end

-- Enough for an op's operands and the chunks gathered ahead; or more, up to 64 MiB, when they are
-- small. One rank gathers without copying, so it may as well keep them all.
local function default_blocks(chunks, block_size, ranks)
  return ranks == 1 and #chunks
    or math.min(#chunks, math.max(6, math.floor(64 * 2 ^ 20 / block_size)))
end

local function make_pool(chunks, blocks, ranks)
  local block_size, private = math.max(1, (layout.measure(chunks))), {}
  for _, packed in ipairs(chunks) do
    if not is_floating(packed) then
      private[#private + 1] = { size = packed.bytes, dtype = packed[1][1]:dtype() }
    end
  end
  return chunk.Pool {
    block_size = block_size,
    blocks = blocks or default_blocks(chunks, block_size, ranks),
    private = private,
  }
end

---@class zlua.ShardOptions
---@field stage integer? 0 replicates everything, 1 shards optimizer state, 2 gradients too, and 3 (the default) parameters too
---@field chunk_size integer|string|nil searched for the least padding by default
---@field blocks integer? how many chunks may be gathered at once, at stage 3
---@field strategy "bucketed"|"per_tensor"|nil
---@field scheduler zlua.Scheduler|"fifo"|"prefetch"|nil
---@field group zlua.ProcessGroup? by default, the ranks that have the same tiles
---@field replicas integer? how many groups of consecutive ranks each hold all the weights; 1 by default
---@field precision "fp32"|"bf16"|"fp16"|nil what ops compute in; by default bf16 on a GPU and fp32 on the CPU
---@field ordered boolean? false sums the gradients as is fastest, so that their bits depend on the ranks
---@field update "gpu"|"cpu"|nil where optimizer state that a GPU cannot hold is updated; "gpu" by default

---Collective. Shards the model's parameters that are not sharded yet, filling in meta ones.
---@param model zlua.Module
---@param options zlua.ShardOptions?
---@return zlua.ChunkGroup
function shard.shard(model, options)
  check.that(modules.is_module(model), model, "z.shard", "the model", "a module")
  options = check.options(
    options,
    "z.shard",
    "stage",
    "chunk_size",
    "blocks",
    "strategy",
    "scheduler",
    "group",
    "replicas",
    "precision",
    "ordered",
    "update"
  )
  local stage = check.integer(options.stage or 3, "z.shard", "stage", 0, 3)
  local strategy =
    check.choice(options.strategy or "bucketed", "z.shard", "strategy", "bucketed", "per_tensor")
  local size = options.chunk_size and native.size(options.chunk_size, "z.shard", "chunk_size")
  local blocks = options.blocks and check.integer(options.blocks, "z.shard", "blocks", 1)
  local ranks = options.group or shard.data_group(model)
  local rank_count = native.ProcessGroup.size(ranks)
  local replicas = check.integer(options.replicas or 1, "z.shard", "replicas", 1)
  if rank_count % replicas ~= 0 then
    local format =
      "z.shard: replicas is %d, which does not divide the %d ranks that share the chunks; use %s"
    check.fail(format, replicas, rank_count, layouts.divisors(rank_count, rank_count))
  end
  local update = check.choice(options.update or "gpu", "z.shard", "update", "gpu", "cpu")
  local usual = native.machine().device == "cpu" and "fp32" or "bf16"
  local precision =
    check.choice(options.precision or usual, "z.shard", "precision", "fp32", "bf16", "fp16")

  context.review(model, "z.shard")
  local parameters = unsharded_parameters(model)
  local halves = find_halves(parameters, precision)
  local pieces = layout.pieces(parameters, halves, wave.stretches(model), experts.owners(model))
  size = strategy == "per_tensor" and 0
    or size
    or layout.search(pieces, layout.default_range(pieces, rank_count))
  local chunks = layout.pack(pieces, size)
  local pool = make_pool(chunks, blocks, rank_count / replicas)
  local group = chunk.Group(pool, {
    group = ranks,
    stage = stage,
    replicas = replicas,
    dtype = dtypes[precision],
    ordered = options.ordered,
    update = update,
  })
  local fetcher = chunk.Fetcher(group, options.scheduler)
  local _, total = layout.measure(chunks)
  native.gather_numbers(
    ranks,
    {},
    ("shard %d parameters, %.0f bytes, into %d chunks at stage %d, in %s on the %s%s%s"):format(
      #parameters,
      total,
      #chunks,
      stage,
      precision,
      native.machine().device,
      replicas > 1 and (", with %d replicas"):format(replicas) or "",
      options.ordered == false and ", unordered" or ""
    )
  )

  local tiling = tiling_group(model)
  loaded.require_same_files(parameters, { ranks, tiling })
  local function agree_on(tensor)
    if tiling and not tensor:spec():is_shard() then layouts.synchronize(tensor, tiling) end
    layouts.synchronize(tensor, ranks)
  end
  shard.share_random_state(model)
  for _, buffer in model:named_buffers() do
    agree_on(buffer)
    native.materialize(buffer)
  end
  for _, parameter in ipairs(parameters) do
    -- Ranks that read the same file agree already.
    if not loaded.frozen_as(parameter) then agree_on(parameter) end
    if precision == "fp32" and halves[parameter] then
      native.keep_narrow(parameter, halves[parameter])
    end
    loaded.settle(parameter)
    records[parameter] = setmetatable(
      { model = model, frozen = not parameter:requires_grad() },
      { __mode = "v" }
    )
  end
  for _, packed in ipairs(chunks) do
    group:allocate(layout.arrange(packed), { size = packed.bytes, fused = not is_floating(packed) })
  end
  fetcher:attach(model)
  native.forget_traces() -- filling the chunks is no part of any iteration
  return group
end

return shard
