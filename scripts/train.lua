-- Trains a language model. This script uses only zlua's public names: copy it and change it.
local z = require "zlua"

local parser = z.trainer.parser("train.lua", "Trains a language model, sharded over the ranks.")
parser:option("--model", "A preset (tiny, gpt2, gpt2-medium, gpt2-xl) or a model's folder.", "tiny")
parser:option("--data", "A text file, a folder of them, or a .bin token file.")
parser:mutex(
  parser:integer("--steps", "How many steps to take. (default: 400)"),
  parser:number("--epochs", "How many times to go through the data.", nil, 0, 1e6)
)
parser:integer("--seq", "Tokens in a sequence. (default: 256, or all the model's if fewer)", nil, 1)
parser:integer("--batch", "Sequences in a step, over all ranks.", 4, 1, 2 ^ 24)
parser:integer("--micro-batch", "Sequences that a rank runs at once. (default: its share)", nil, 1)
parser:number("--lr", "The peak learning rate. (default: 1e-3, or 1e-4 for a folder)")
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
parser:size("--chunk-size", "The bytes in a chunk. (default: searched for)")
parser:integer("--threads", "Threads on each rank. (default: its share of cores)", nil, 1, 1024)
parser:option("--device", "Where to compute.", "cpu"):choices { "cpu" }
parser:option("--precision", "The arithmetic.", "fp32"):choices { "fp32" }
parser:flag("--recompute", "Recompute each block's activations, to save memory.")
parser:option("--out", "A folder for metrics.jsonl and the trained model.")
local args = parser:parse()
if args.eval_every and not args.val_data then z.trainer.refuse("--eval-every needs --val-data") end
if args.out == "" then z.trainer.refuse("--out needs a folder's name") end

if args.threads then z.set_threads(args.threads) end
z.seed(args.seed)
local options = { dropout = args.dropout, recompute = args.recompute }
local model = z.init({ device = "meta" }, function() return z.models.load(args.model, options) end)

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
  })
end
local data_path = args.data or (arg[0]:match("^.*/") or "") .. "sample.txt"
local data = open_data(data_path, not args.no_shuffle, args.epochs)
local validation = args.val_data and open_data(args.val_data, false, 1)
local steps = data.steps or args.steps or 400

z.shard(model, { stage = args.stage, chunk_size = args.chunk_size })
local matrices, vectors, size = {}, {}, 0
for _, parameter in model:named_parameters() do
  table.insert(parameter:dim() >= 2 and matrices or vectors, parameter)
  size = size + parameter:numel()
end
local peak = args.lr or model.folder and 1e-4 or 1e-3
local optimizer = z.optim.AdamW({
  { params = matrices, weight_decay = args.weight_decay },
  { params = vectors, weight_decay = 0 },
}, { lr = peak, clip = args.clip > 0 and args.clip or nil })
local schedule = args.schedule == "constant"
    and z.optim.schedule.constant { lr = peak, warmup = args.warmup }
  or z.optim.schedule.cosine { lr = peak, warmup = args.warmup, steps = math.max(steps, 1) }

local report = z.trainer.Report { steps = steps, out = args.out }
report:say("%s: %.2f million parameters, at stage %d", args.model, size / 1e6, args.stage)
report:say("%s: %d tokens, in steps of %d x %d", data_path, data.tokens, args.batch, seq)

for step = 1, steps do
  local started = z.seconds()
  local micro_batches, labelled = data:micro_batches(step)
  local loss = z.accumulate(micro_batches, function(micro_batch)
    local ids, labels = micro_batch:read()
    return model:loss(ids, labels, { reduction = "sum" }) / labelled
  end)
  local lr = schedule(step)
  local grad_norm, skipped, reason = optimizer:step { lr = lr }
  if skipped then report:say("step %d skipped: %s", step, reason) end
  local seconds = z.seconds() - started
  local evaluates = validation and (step == steps or step % (args.eval_every or steps) == 0)
  report:step {
    step = step,
    loss = loss,
    grad_norm = grad_norm,
    lr = lr,
    seconds = seconds,
    tokens_per_second = labelled / seconds,
    val_loss = evaluates and z.trainer.evaluate(model, validation) or nil,
  }
end
if validation and steps == 0 then
  report:say("validation loss %.4f", z.trainer.evaluate(model, validation))
end

if args.out then
  z.models.export(model, args.out .. "/model")
  report:say("saved the model in %s/model", args.out)
end
-- Each byte costs a forward pass, which only a small model makes quickly.
if data.is_text and steps > 0 and size < 1e7 then
  report:say("\nsample:\n%s", z.trainer.sample(model, data, 240))
end
