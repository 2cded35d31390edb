-- The flags that every training job has, and which of them go together.
local files = require "zlua.io.files"
local flags = require "zlua.trainer.flags"
local rows = require "zlua.data.rows"

local function parse_mix(text)
  local shares = {}
  for word in (text .. ","):gmatch("([^,]*),") do
    local share = tonumber(word)
    if not (share and share >= 1e-9 and share <= 1e15) then
      files.refuse("--mix must be numbers above 0, as 0.7,0.3, not '%s'", text)
    end
    shares[#shares + 1] = share
  end
  return shares
end

local function parse_columns(text)
  local columns, known = {}, " " .. table.concat(rows.names, " ") .. " "
  for pair in (text .. ","):gmatch("([^,]*),") do
    local ours, theirs = pair:match("^%s*([%w_]+)%s*=%s*(.-)%s*$")
    if not ours or not known:find(" " .. ours .. " ", 1, true) or columns[ours] then
      local format = "--columns takes NAME=COLUMN, once for each NAME among %s; not '%s'"
      files.refuse(format, table.concat(rows.names, ", "), pair)
    end
    columns[ours] = theirs
  end
  return columns
end

local units = { preferences = "Pairs", prompts = "Prompts" }

local function add_flags(parser, recipe)
  local samples, tunes = units[recipe.rows] or "Sequences", units[recipe.rows] ~= nil
  local rate = recipe.lr and ("%g, or ten times that for adapters"):format(recipe.lr)
    or "1e-3, or 1e-4 to fine-tune"
  parser:option(
    "--model",
    "A preset, such as gpt2; a model's folder; or ORG/NAME on the Hub.",
    "tiny"
  )
  parser:option("--data", "A file, a folder or hf://datasets/ORG/NAME; may be repeated."):count("*")
  parser:option("--mix", "Each --data's share of the samples, as 0.7,0.3.", nil, parse_mix)
  parser:option(
    "--columns",
    "The rows' own names, as prompt=question,completion=answer.",
    nil,
    parse_columns
  )
  parser
    :option("--token-dtype", "Of a .bin file with no header. (default: uint16)")
    :choices { "uint16", "uint32" }
  parser:option("--chat-template", "A Jinja file, in place of the model's template.")
  parser
    :flag("--pack", "Let examples share samples, with attention kept within each.")
    :hidden(tunes)
  parser:integer(
    "--show-data",
    "Print so many samples with their labels, and train nothing.",
    nil,
    1
  )
  parser:mutex(
    parser:integer("--steps", "How many steps to take. (default: 400)"),
    parser:number("--epochs", "How many times to go through the data.", nil, 0, 1e6)
  )
  parser:integer(
    "--seq",
    "Tokens in a sequence. (default: 256, or all the model's if fewer)",
    nil,
    1
  )
  parser:integer("--batch", samples .. " in a step, over all ranks.", 4, 1, 2 ^ 24)
  parser:integer(
    "--micro-batch",
    samples .. " that a rank runs at once. (default: its share)",
    nil,
    1
  )
  parser:option("--optimizer", "adamw, sgd, muon, or a .lua file that returns a rule.", "adamw")
  parser:number("--lr", "The peak learning rate. (default: " .. rate .. ")")
  parser:option("--schedule", "How the rate changes.", "cosine"):choices { "cosine", "constant" }
  parser:integer("--warmup", "Steps over which the rate rises.", 0)
  parser:number("--weight-decay", "The decay of the weights, for matrices only.", 0.1)
  parser:number("--clip", "The largest gradient norm; 0 is off.", 1)
  parser:number("--dropout", "The probability of each dropout.", 0, 0, 1)
  parser
    :number("--router-loss", "The weight of a mixture of experts' balancing loss.", 0)
    :hidden(tunes)
  parser:integer("--seed", "For the weights, the order of samples, and dropout.", 0)
  parser:flag("--no-shuffle", "Take the samples in order.")
  parser
    :option("--val-data", "Data to evaluate on after the last step; may be repeated.")
    :count("*")
  parser:number("--val-split", "The fraction of --data to hold out and evaluate on.", nil, 0, 1)
  parser:integer("--eval-every", "Also evaluate every so many steps.", nil, 1)
  parser:integer("--stage", "The ZeRO stage.", 3, 0, 3)
  parser:integer("--tp", "Ranks that split each layer between them.", 1, 1)
  parser:integer(
    "--replicas",
    "Groups of ranks that each hold all the weights. (default: planned)",
    nil,
    1
  )
  parser:size("--chunk-size", "The bytes in a chunk. (default: searched for)")
  parser:integer("--threads", "Threads on each rank. (default: its share of cores)", nil, 1, 1024)
  parser:option("--device", "Where to compute. (default: a GPU if any)"):choices { "cpu", "cuda" }
  parser
    :option("--precision", "(default: bf16 on a GPU, else fp32)")
    :choices { "fp32", "bf16", "fp16" }
  parser:flag("--unordered", "Sum the gradients as is fastest, which ties their bits to the ranks.")
  parser:flag("--recompute", "Recompute each block's activations, to save memory.")
  parser:integer(
    "--wave",
    "Micro-batches that go through the model together. (default: planned)",
    nil,
    1
  )
  parser:integer("--lora", "Freeze the model, and train adapters of this rank.", nil, 1, 2 ^ 16)
  parser:number(
    "--lora-alpha",
    "Adapters are scaled by this over the rank. (default: the rank)",
    nil,
    1e-9
  )
  parser:option("--lora-targets", "The layers to adapt, as q_proj,v_proj or all-linear.")
  parser:option("--lora-extra", "Modules to train whole beside them, as embed_tokens,lm_head.")
  parser:option("--adapter", "Saved adapters to start from.")
  parser
    :option("--quantize", "Keep the frozen base's linear layers in fewer bits.")
    :choices { "nf4", "int8" }
  parser:flag("--merge", "Also export the model with its adapters merged in.")
  parser
    :option(
      "--merge-base",
      "Which of a quantized base's values to merge into. (default: the original, if any)"
    )
    :choices { "original", "quantized" }
  parser:size("--memory", "A rank's peak resident size. (default: its share of what is free)")
  parser:size("--gpu-memory", "What a rank may use of its GPU. (default: nearly all)")
  parser:option("--spill-dir", "Where to keep what does not fit. (default: $TMPDIR or /var/tmp)")
  parser:option(
    "--policy",
    "belady, auto, offload, resident, static, lru or a .lua file.",
    "belady"
  )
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
  parser:integer(
    "--save-every",
    "Save a checkpoint every so many steps, and after the last.",
    nil,
    1
  )
  parser:flag("--save-async", "Go on training while a checkpoint is written.")
  parser:flag("--resume", "Go on from the newest checkpoint in --out, if there is one.")
  parser:number("--timeout", "Seconds to wait for a slow rank; 0 is for ever.", 1800)
end

local function check_together(args)
  if args.eval_every and not (args.val_data or args.val_split) then
    files.refuse("--eval-every needs --val-data or --val-split")
  end
  if args.val_data and args.val_split then
    files.refuse("give --val-data or --val-split, not both")
  end
  if args.val_split == 0 or args.val_split == 1 then
    files.refuse("--val-split must be above 0 and below 1")
  end
  if args.mix and #args.mix ~= (type(args.data) == "table" and #args.data or 1) then
    files.refuse("--mix needs one share for each --data")
  end
  if args.show_data and args.plan then files.refuse("give --show-data or --plan, not both") end
  if args.ranks and not args.plan then
    files.refuse("--ranks needs --plan; use zlua -n to train")
  end
  if (args.machine or args.json) and not args.plan then
    files.refuse("--machine and --json need --plan")
  end
  local adapts = args.lora or args.adapter
  if (args.lora_alpha or args.lora_targets or args.lora_extra or args.merge) and not adapts then
    files.refuse("--lora-alpha, --lora-targets, --lora-extra and --merge need --lora or --adapter")
  end
  if args.quantize and not adapts then
    files.refuse("--quantize needs --lora or --adapter, since only frozen weights are quantized")
  end
  if args.merge_base and not args.merge then files.refuse("--merge-base needs --merge") end
  if (args.merge or args.save_every or args.resume) and not args.out then
    files.refuse("--merge, --save-every and --resume need --out")
  end
  if args.save_async and not args.save_every then
    files.refuse("--save-async needs --save-every")
  end
  if args.out == "" then files.refuse("--out needs a folder's name") end
end

---@param recipe zlua.Recipe
---@return table<string, any> args by their names, with underscores
---@return string[] own the names of the recipe's flags
return function(recipe)
  local parser = flags.parser(recipe.name, recipe.description)
  add_flags(parser, recipe)
  local usual, own = #parser._options, {}
  if recipe.flags then recipe.flags(parser) end
  for i = usual + 1, #parser._options do
    own[#own + 1] = parser._options[i]._target or parser._options[i]:_get_default_target()
  end
  local args = parser:parse(recipe.arguments)
  for _, name in ipairs { "data", "val_data" } do
    if #args[name] < 2 then args[name] = args[name][1] end
  end
  check_together(args)
  if args.router_loss > 0 and units[recipe.rows] then
    files.refuse(
      "--router-loss is for train.lua; the loss of %s has no balancing term",
      recipe.name
    )
  end
  return args, own
end
