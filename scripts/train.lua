-- Trains a language model. This script uses only zlua's public names: copy it and change it.
local z = require "zlua"

local parser = z.trainer.parser("train.lua", "Trains a language model, sharded over the ranks.")
parser:option(
  "--model",
  "A preset, such as gpt2; a model's folder; or ORG/NAME on the Hub.",
  "tiny"
)
parser:option("--data", "Text or JSON Lines, as a file or a folder; or a .bin token file.")
parser:mutex(
  parser:integer("--steps", "How many steps to take. (default: 400)"),
  parser:number("--epochs", "How many times to go through the data.", nil, 0, 1e6)
)
parser:integer("--seq", "Tokens in a sequence. (default: 256, or all the model's if fewer)", nil, 1)
parser:integer("--batch", "Sequences in a step, over all ranks.", 4, 1, 2 ^ 24)
parser:integer("--micro-batch", "Sequences that a rank runs at once. (default: its share)", nil, 1)
parser:number("--lr", "The peak learning rate. (default: 1e-3, or 1e-4 to fine-tune)")
parser:option("--schedule", "How the rate changes.", "cosine"):choices { "cosine", "constant" }
parser:integer("--warmup", "Steps over which the rate rises.", 0)
parser:number("--weight-decay", "AdamW's decay, for matrices only.", 0.1)
parser:number("--clip", "The largest gradient norm; 0 is off.", 1)
parser:number("--dropout", "The probability of each dropout.", 0, 0, 1)
parser:integer("--seed", "For the weights, the order of samples, and dropout.", 0)
parser:flag("--no-shuffle", "Take the samples in order.")
parser:option("--val-data", "Data to evaluate on after the last step.")
parser:integer("--eval-every", "Also evaluate every so many steps.", nil, 1)
parser:integer("--stage", "The ZeRO stage.", 3, 0, 3)
parser:integer("--tp", "Ranks that split each layer between them.", 1, 1)
parser:size("--chunk-size", "The bytes in a chunk. (default: searched for)")
parser:integer("--threads", "Threads on each rank. (default: its share of cores)", nil, 1, 1024)
parser:option("--device", "Where to compute. (default: a GPU if any)"):choices { "cpu", "cuda" }
parser
  :option("--precision", "(default: bf16 on a GPU, else fp32)")
  :choices { "fp32", "bf16", "fp16" }
parser:flag("--unordered", "Let NCCL sum the gradients, which ties their bits to the ranks.")
parser:flag("--recompute", "Recompute each block's activations, to save memory.")
parser:integer("--lora", "Freeze the model, and train adapters of this rank.", nil, 1, 2 ^ 16)
parser:number(
  "--lora-alpha",
  "Adapters are scaled by this over the rank. (default: the rank)",
  nil,
  1e-9
)
parser:option("--lora-targets", "The layers to adapt, as q_proj,v_proj or all-linear.")
parser:option("--adapter", "Saved adapters to start from.")
parser:flag("--merge", "Also export the model with its adapters merged in.")
parser:size("--memory", "A rank's peak resident size. (default: its share of what is free)")
parser:size("--gpu-memory", "What a rank may use of its GPU. (default: nearly all)")
parser:option("--spill-dir", "Where to keep what does not fit. (default: $TMPDIR or /var/tmp)")
parser:option("--policy", "belady, auto, offload, resident, static, lru or a .lua file.", "belady")
parser:flag("--plan", "Print the plan, and train nothing.")
parser:integer("--ranks", "With --plan: plan for this many ranks.", nil, 1, 2 ^ 20)
parser:option("--machine", "With --plan: plan for h200, or for a file from zlua doctor.")
parser:flag("--json", "With --plan: print it as one JSON object.")
parser:flag("--profile", "Say where the time of a step goes, and write a Perfetto trace.")
parser:option("--save-trace", "A file for the last step's trace, for simulate.lua.")
parser:option("--out", "A folder for metrics, a report, checkpoints and the trained model.")
parser
  :option("--out-dtype", "Of the exported weights.", "float32")
  :choices { "float32", "bfloat16", "float16" }
parser:integer("--save-every", "Save a checkpoint every so many steps, and after the last.", nil, 1)
parser:flag("--resume", "Go on from the newest checkpoint in --out, if there is one.")
parser:number("--timeout", "Seconds to wait for a slow rank; 0 is for ever.", 1800)
local args = parser:parse()
if args.eval_every and not args.val_data then z.trainer.refuse("--eval-every needs --val-data") end
if args.ranks and not args.plan then
  z.trainer.refuse("--ranks needs --plan; use zlua -n to train")
end
if (args.machine or args.json) and not args.plan then
  z.trainer.refuse("--machine and --json need --plan")
end
local adapts = args.lora or args.adapter
if (args.lora_alpha or args.lora_targets or args.merge) and not adapts then
  z.trainer.refuse("--lora-alpha, --lora-targets and --merge need --lora or --adapter")
end
if (args.merge or args.save_every or args.resume) and not args.out then
  z.trainer.refuse("--merge, --save-every and --resume need --out")
end
if args.out == "" then z.trainer.refuse("--out needs a folder's name") end

local device = args.machine and "cpu" or args.device or z.machine().device -- a machine has its own
local has_device, problem = pcall(z.set_device, device)
if not has_device then z.trainer.refuse("%s", problem:gsub("^.-:%d+: ", "")) end
if args.threads then z.set_threads(args.threads) end
z.dist.configure { timeout = args.timeout }
z.memory.configure { spill_dir = args.spill_dir, policy = args.policy }

local lora =
  { rank = args.lora, alpha = args.lora_alpha, adapter = args.adapter, dropout = args.dropout }
for target in (args.lora_targets or ""):gmatch("[^, ]+") do
  lora.targets = lora.targets or {}
  table.insert(lora.targets, target)
end

local function load_model(recompute)
  z.seed(args.seed)
  local options = { dropout = args.dropout, recompute = recompute, weights = not args.plan }
  local model = z.init(
    { device = "meta" },
    function() return z.models.load(args.model, options) end
  )
  return adapts and z.lora(model, lora) or model
end
local model = load_model(false)
local seq = args.seq or math.min(256, model.positions)
if seq > model.positions then
  z.trainer.refuse("--seq is %d, but %s has %d positions", seq, args.model, model.positions)
end

local function open_data(path, shuffle, epochs)
  return z.data.Loader(path, {
    seq = seq,
    batch = args.batch,
    micro_batch = args.micro_batch,
    epochs = epochs,
    shuffle = shuffle,
    seed = args.seed,
    vocab_size = model.vocab_size,
    tokenizer = model.tokenizer,
    eos = model.stop_ids[1],
  })
end
local data_path = args.data or (arg[0]:match("^.*/") or "") .. "sample.txt"
local data = open_data(data_path, not args.no_shuffle, args.epochs)
local validation = args.val_data and open_data(args.val_data, false, 1)
local steps = data.steps or args.steps or 400
local rates = { lr = args.lr or model.folder and 1e-4 or 1e-3, warmup = args.warmup }
if args.schedule == "cosine" then rates.steps = math.max(steps, 1) end
local schedule = z.optim.schedule[args.schedule](rates)

-- The data comes first, because a resumed run keeps its micro-batch, which the plan depends on.
local checkpoints = args.out and args.out .. "/checkpoints"
if args.resume and not args.plan then z.trainer.lock(args.out) end
local checkpoint = args.resume and z.checkpoint.open(checkpoints)
if checkpoint then checkpoint:restore { data = data } end
local done, optimizer = data.step, nil
if checkpoint and done > steps then
  z.trainer.refuse("%s is after step %d, and this run has only %d", checkpoint.path, done, steps)
end

-- The planner calls this in dry runs, and then we do, with the layout that it chose.
local function setup(layout)
  model = load_model(layout.recompute)
  local ranks = z.dist.Group { tp = args.tp }
  z.dist.distribute(model, z.models.layout(model), ranks.tp)
  local group = z.shard(model, {
    stage = args.stage,
    precision = args.precision,
    ordered = not args.unordered,
    chunk_size = layout.chunk_size,
    blocks = layout.blocks,
  })
  local matrices, vectors = {}, {}
  for _, parameter in model:named_parameters() do
    if parameter:requires_grad() then
      table.insert(parameter:dim() >= 2 and matrices or vectors, parameter)
    end
  end
  optimizer = z.optim.AdamW({
    { params = matrices, weight_decay = args.weight_decay },
    { params = vectors, weight_decay = 0 },
  }, { lr = rates.lr, clip = args.clip })
  if checkpoint and not args.plan then
    checkpoint:restore { model = model, optimizer = optimizer }
  end

  local function train(step)
    local micro_batches, labelled = data:micro_batches(step, ranks.dp)
    local loss = z.accumulate(micro_batches, function(micro_batch)
      local ids, labels = micro_batch:read()
      return model:loss(ids, labels, { reduction = "sum" }) / labelled
    end, { group = ranks.dp })
    return loss, labelled, optimizer:step { lr = schedule(step) }
  end
  return train, group, model.recomputable
end

local plan = z.memory.plan(setup, {
  ram = args.memory,
  gpu = args.gpu_memory,
  layout = { chunk_size = args.chunk_size, recompute = args.recompute and model.recomputable },
  ranks = args.ranks,
  machine = args.machine,
  detailed = args.plan,
})
if args.device and args.device ~= (plan.gpu and "cuda" or "cpu") then
  z.trainer.refuse(
    "--device is %s, but the machine %s computes on the other",
    args.device,
    plan.machine
  )
end
if args.plan then return z.dist.rank() == 0 and print(args.json and plan:json() or plan) end
z.memory.configure { ram = args.memory, gpu = args.gpu_memory }

args.seq, args.lr, args.chunk_size = seq, rates.lr, plan.layout.chunk_size -- for the report
local report = z.trainer.Report {
  steps = steps,
  out = args.out,
  resumed = args.resume and done or nil,
  profile = args.profile,
  settings = args,
}
local train = setup(plan.layout)
local flags = { "steps", "lr", "schedule", "warmup", "weight_decay", "clip", "dropout" }
local settings = { steps = steps, lr = rates.lr }
for _, flag in ipairs(flags) do
  settings[flag] = settings[flag] or args[flag]
end
local job = { model = model, optimizer = optimizer, data = data, state = settings }
local size, trained = 0, 0
for _, parameter in model:named_parameters() do
  size = size + parameter:numel()
  trained = trained + (parameter:requires_grad() and parameter:numel() or 0)
end
report:say("%s: %.2f million parameters, at stage %d", args.model, size / 1e6, args.stage)
if adapts then report:say("training the %.3f million in its adapters", trained / 1e6) end
report:say("%s: %s, in steps of %d x %d", data_path, data:describe(), args.batch, seq)
if plan.disk_space > 0 then
  report:say("spilling up to %s a rank; --plan has the details", z.memory.format(plan.disk_space))
end

if checkpoint then
  report:say("resuming after step %d, from %s", done, checkpoint.path)
  for _, flag in ipairs(flags) do
    local before = (checkpoint.state or settings)[flag]
    if before ~= settings[flag] then
      report:say("--%s was %s, and is now %s", flag:gsub("_", "-"), before, settings[flag])
    end
  end
end

z.stop_requested() -- from here on, a signal waits for the end of the step
for step = done + 1, steps do
  local started = z.seconds()
  local loss, labelled, grad_norm, skipped, reason = report:run(step, train)
  if skipped then report:say("step %d skipped: %s", step, reason) end
  local seconds = z.seconds() - started
  local evaluates = validation and (step == steps or step % (args.eval_every or steps) == 0)
  report:step {
    step = step,
    loss = loss,
    grad_norm = grad_norm,
    lr = schedule(step),
    seconds = seconds,
    tokens_per_second = labelled / seconds,
    val_loss = evaluates and z.trainer.evaluate(model, validation) or nil,
  }
  local stops = z.stop_requested() and step < steps
  local is_due = (args.save_every or args.resume)
    and (step == steps or step % (args.save_every or steps) == 0)
  if checkpoints and (stops or is_due) then
    report:sync()
    z.checkpoint.save(checkpoints, job)
  end
  if stops or step == steps then report:finish() end
  if stops then
    return report:say(
      "stopped after step %d; %s",
      step,
      checkpoints and "--resume goes on from here" or "without --out nothing is saved"
    )
  end
end
if validation and steps == 0 then
  report:say("validation loss %.4f  perplexity %.2f", z.trainer.evaluate(model, validation))
end

if args.out and adapts then
  z.models.export_adapter(model, args.out .. "/adapter")
  report:say("saved the adapters in %s/adapter", args.out)
end
if args.out and (args.merge or not adapts) then
  z.models.export(model, args.out .. "/model", { dtype = args.out_dtype })
  report:say("saved the model in %s/model", args.out)
end
if args.save_trace and z.dist.rank() == 0 then
  z.memory.save_trace(args.save_trace, z.memory.trace())
end
-- Only a small model makes a sample quickly.
if data.is_text and steps > 0 and size < 1e7 then
  report:say("\nsample:\n%s", z.trainer.sample(model, data, 240))
end
