-- Building a training job from its flags: the model, the data, the optimizer and their plan.
local check = require "zlua.base.check"
local compare_data = require "zlua.data.agreement"
local files = require "zlua.io.files"
local loaded = require "zlua.io.loaded"
local mixture = require "zlua.models.mixture"
local muon = require "zlua.optim.muon"
local native = require "zlua.native"
local origins = require "zlua.models.origin"
local output = require "zlua.trainer.output"
local policies = require "zlua.memory.policies"
local shard = require "zlua.chunk.shard"
local start = require "zlua.trainer.start"
local tables = require "zlua.base.tables"
local wording = require "zlua.base.wording"
local z = require "zlua"

local building = {}

---What a recipe's functions are given.
---@class zlua.TrainingJob
---@field args table<string, any> the flags, with the defaults of `seq`, `lr` and `data` filled in
---@field model zlua.Module
---@field optimizer zlua.Optimizer
---@field data zlua.Loader
---@field validation zlua.Loader?
---@field group zlua.ProcessGroup the ranks that take different samples
---@field wave integer for `z.accumulate`
---@field steps integer
---@field has_experts boolean
---@field tuning zlua.Tuning? if the data has chats
---@field stop_ids integer[] that end an answer
---@field is_planning boolean whether this is a dry run, whose tensors have no values
---@field at_start fun(fn: fun(model: zlua.Module): any): any calls `fn` with the starting model, in evaluation
---@field baselines fun(micro_batches: zlua.MicroBatch[]): zlua.Tensor[] what the recipe's `baseline` gave then
---@field agreed fun(fn: fun(): number[]): zlua.Tensor calls `fn` once for the ranks that split the same layers
---@field kept_baselines table<string, zlua.Tensor>?
---@field schedule fun(step: integer): number the learning rate

local constructors = { adamw = z.optim.AdamW, sgd = z.optim.SGD, muon = z.optim.Muon }

local function constructor_of(name)
  if constructors[name] then return constructors[name] end
  if not name:lower():find("%.lua$") then
    files.refuse("there is no optimizer '%s'; use adamw, sgd, muon, or a .lua file", name)
  end
  return files.run_lua(name, "optimizer", "function")
end

local function configure(args)
  constructor_of(args.optimizer) -- a wrong one is refused before any work
  local device = args.machine and "cpu" or args.device or z.machine().device -- a machine has its own
  local has_device, problem = pcall(z.set_device, device)
  if not has_device then files.refuse("%s", wording.without_place(problem)) end
  if args.threads then z.set_threads(args.threads) end
  z.dist.configure { timeout = args.timeout }
  z.memory.configure { spill_dir = args.spill_dir, policy = args.policy }
  -- Reading the inputs keeps to the budget. One that is too small even for that is left to the
  -- planner, whose refusal covers the whole job.
  if args.memory and not args.plan then pcall(z.memory.configure, { ram = args.memory }) end
end

local function load_model(args, recompute)
  z.seed(args.seed)
  local options = {
    dropout = args.dropout,
    recompute = recompute,
    router_loss = args.router_loss,
    weights = not (args.plan or args.show_data),
  }
  local model = z.init(
    { device = "meta" },
    function() return z.models.load(args.model, options) end
  )
  if not (args.lora or args.adapter) then return model end
  local lora =
    { rank = args.lora, alpha = args.lora_alpha, adapter = args.adapter, dropout = args.dropout }
  for _, option in ipairs { "targets", "extra" } do
    for name in (args["lora_" .. option] or ""):gmatch("[^, ]+") do
      lora[option] = lora[option] or {}
      table.insert(lora[option], name)
    end
  end
  z.lora(model, lora)
  return args.quantize and z.quantize(model, { format = args.quantize }) or model
end

-- For a folder that was saved quantized.
local function check_quantized(args, model)
  for _, parameter in model:named_parameters() do
    if native.encoding(parameter) and not model.lora_config then
      files.refuse("%s is quantized, so only adapters can train; give --lora", args.model)
    elseif
      native.encoding(parameter)
      and args.merge_base == "original"
      and not (args.plan or args.show_data or loaded.original(parameter))
    then
      files.refuse("%s has no original in files to merge into; leave out --merge-base", args.model)
    end
  end
end

-- A base is quantized so that it fits, so while it does, the activations go to the disk instead.
local function keep_base_in_ram(args, model)
  if args.policy ~= "belady" or args.machine or z.machine().device ~= "cpu" then return end
  local is_quantized = false
  for _, parameter in model:named_parameters() do
    is_quantized = is_quantized or native.encoding(parameter) ~= nil
  end
  local ranks = args.stage == 3 and (args.ranks or z.dist.size()) / (args.replicas or 1) or args.tp
  local budget = args.memory or z.memory.stats().budget
  if is_quantized and shard.bytes(model, args.precision or "fp32") / ranks <= 0.75 * budget then
    z.memory.configure { policy = policies.keeping_weights }
  end
end

local function open_data(recipe, job, path, split)
  local args, model, is_validation = job.args, job.model, split == "validation"
  local loader = (recipe.open or z.data.Loader)(path, {
    seq = args.seq,
    batch = args.batch,
    micro_batch = args.micro_batch,
    epochs = is_validation and 1 or args.epochs,
    shuffle = not (is_validation or args.no_shuffle),
    seed = args.seed,
    vocab_size = model.vocab_size,
    tokenizer = model.tokenizer,
    eos = model.stop_ids[1],
    chat_template = args.chat_template
      and files.read_text(args.chat_template, 2 ^ 20):gsub("\r\n", "\n"),
    columns = args.columns,
    token_dtype = args.token_dtype,
    mix = not (is_validation and args.val_data) and args.mix or nil,
    rows = recipe.rows,
    pack = args.pack,
    val_split = args.val_split,
    split = split,
  })
  if loader.source then compare_data(loader) end
  return loader
end

---Collective. Opens the inputs, and any checkpoint. The job has no model or optimizer yet.
---@param recipe zlua.Recipe
---@param args table<string, any>
---@return zlua.TrainingJob
---@return zlua.Checkpoint?
---@return integer recomputable how many of the model's blocks are
---@return table state that `z.trainer.run` saved in it, whose `step` is the last one done
function building.open(recipe, args)
  configure(args)
  local model = load_model(args, false)
  check_quantized(args, model)
  keep_base_in_ram(args, model)
  args.seq = args.seq or math.min(256, model.positions)
  if args.seq > model.positions then
    files.refuse("--seq is %d, but %s has %d positions", args.seq, args.model, model.positions)
  end
  local tuning_rate = recipe.lr and recipe.lr * (model.lora_config and 10 or 1)
  args.lr = args.lr or tuning_rate or model.folder and 1e-4 or 1e-3
  args.data = args.data or recipe.data or files.refuse("--data must name what to train on")
  local job = { args = args, model = model }
  job.data = open_data(recipe, job, args.data, "train")
  local held_out = args.val_data or args.val_split and args.data
  job.validation = held_out and open_data(recipe, job, held_out, "validation")
  if args.show_data then return job, nil, 0, {} end
  job.tuning = model.tokenizer and rawget(model.tokenizer, "tuning")
  local ending = model.tokenizer and model.tokenizer:id(model.tokenizer:settings().eos_token or "")
  job.stop_ids = origins.join_ids(model.stop_ids, { ending })
  job.stop_ids = origins.join_ids(job.stop_ids, job.tuning and job.tuning.stop_ids or {})
  job.has_experts = model.router_loss ~= nil
  job.model, job.steps = nil, job.data.steps or args.steps or 400
  local rates = { lr = args.lr, warmup = args.warmup }
  if args.schedule == "cosine" then rates.steps = math.max(job.steps, 1) end
  job.schedule = z.optim.schedule[args.schedule](rates)

  -- The data comes first, because a resumed run keeps its micro-batch, which the plan depends on.
  if args.resume and not args.plan then output.lock(args.out) end
  local checkpoint = args.resume and z.checkpoint.open(args.out .. "/checkpoints") or nil
  if checkpoint then checkpoint:restore { data = job.data } end
  local state = checkpoint and type(checkpoint.state) == "table" and checkpoint.state or {}
  state.step = state.step or job.data.step -- 0.1.0 saved only the loader's
  if checkpoint and state.step > job.steps then
    local format = "%s is after step %d, and this run has only %d"
    files.refuse(format, checkpoint.path, state.step, job.steps)
  end
  return job, checkpoint, model.recomputable, state
end

local function make_optimizer(model, args)
  local outer = args.optimizer == "muon" and muon.outer_parameters(model) or {}
  local matrices, vectors, outer_matrices = {}, {}, {}
  for _, parameter in model:named_parameters() do
    if parameter:requires_grad() then
      local list = parameter:dim() < 2 and vectors
        or outer[parameter] and outer_matrices
        or matrices
      table.insert(list, parameter)
    end
  end
  return constructor_of(args.optimizer)({
    { params = matrices },
    { params = vectors, weight_decay = 0 },
    outer_matrices[1] and { params = outer_matrices, adamw = true },
  }, { lr = args.lr, clip = args.clip, weight_decay = args.weight_decay })
end

local function shard_model(model, args, layout, tiling)
  z.dist.distribute(model, z.models.layout(model), tiling)
  return z.shard(model, {
    stage = args.stage,
    precision = args.precision,
    ordered = not args.unordered,
    chunk_size = layout.chunk_size,
    blocks = layout.blocks,
    replicas = layout.replicas,
    update = layout.update,
  })
end

-- The ranks that split the layers must go on with the same numbers, and a failure that all the ranks
-- share leaves the job able to save.
local function agreed(tiling, fn)
  check.callable(fn, "job.agreed", "the body")
  local ok, result = true, z.zeros(0)
  if tiling:rank() == 0 then
    ok, result = pcall(function() return z.tensor(fn()):flatten() end)
  end
  files.share_failure(not ok and tostring(result) or nil)
  local options = { group = tiling }
  local count = z.dist.broadcast(#result, options)
  return z.dist.broadcast(tiling:rank() == 0 and result or z.zeros(count), options)
end

local function frozen_copy(args, layout, tiling)
  local copy = load_model(args, false)
  for _, parameter in copy:named_parameters() do
    parameter:requires_grad(false)
  end
  shard_model(copy, args, layout, tiling)
  return copy
end

---Collective. A copy of an opened job, with a sharded model and its optimizer.
---@param recipe zlua.Recipe
---@param opened zlua.TrainingJob
---@param layout zlua.Layout
---@param checkpoint zlua.Checkpoint?
---@param say fun(format: string, ...)? nil while it is planned
---@return zlua.TrainingJob
---@return zlua.ChunkGroup
function building.lay_out(recipe, opened, layout, checkpoint, say)
  local job, args =
    tables.merged(opened, { wave = layout.wave, is_planning = not say }), opened.args
  local ranks = z.dist.Group { tp = args.tp }
  local sharers = ranks.dp:size()
  if sharers % (args.replicas or 1) ~= 0 then
    local format = "--replicas is %d, which does not divide the %s%s"
    local which = args.tp > 1 and " that have the same part of each layer" or ""
    files.refuse(format, args.replicas, wording.count(sharers, "rank"), which)
  end
  local needs_copy = recipe.keeps_start and recipe.keeps_start(args) and not start.is_base(args)
  job.at_start = start.runner(job, needs_copy and frozen_copy(args, layout, ranks.tp) or nil)
  function job.agreed(fn) return agreed(ranks.tp, fn) end
  job.model, job.group = load_model(args, layout.recompute), ranks.dp
  if opened.tuning then job.model.tokenizer.tuning = opened.tuning end -- for the export
  local chunks = shard_model(job.model, args, layout, ranks.tp)
  job.optimizer = make_optimizer(job.model, args)
  mixture.watch(job.model)
  if recipe.baseline then
    local saved = checkpoint and type(checkpoint.state) == "table" and checkpoint.state.baselines
    local baselines = start.baselines(job, recipe.baseline, saved or nil)
    job.kept_baselines = baselines.known
    function job.baselines(micro_batches) return baselines:of(micro_batches) end
    if say then baselines:prepare(say) end
  end
  if checkpoint and not args.plan then
    checkpoint:restore { model = job.model, optimizer = job.optimizer }
  end
  return job, chunks
end

return building
