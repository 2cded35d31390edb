-- Continues a prompt with a language model. This script uses only zlua's public names.
local z = require "zlua"

local parser = z.trainer.parser("generate.lua", "Continues a prompt, or answers it in a chat.")
parser:option("--model", "A model's folder, or ORG/NAME on the Hub."):count(1)
parser:option("--prompt", "The text to go on from."):count(1)
parser:option("--adapter", "Saved LoRA adapters to apply.")
parser:option("--quantize", "Keep the linear layers in fewer bits."):choices { "nf4", "int8" }
parser:flag("--chat", "Send the prompt as a user's message, in the model's chat template.")
parser:option("--system", "With --chat: a system message.")
parser:option("--chat-template", "With --chat: a Jinja file, in place of the model's template.")
parser:integer("--tokens", "The most tokens to make.", 200)
parser:number("--temperature", "Lower is safer; 0 always takes the likeliest token.", 0.8)
parser:integer("--top-k", "Choose among this many of the likeliest tokens.", nil, 1)
parser:number("--top-p", "And among the fewest whose probabilities add up to this.", 1, 0, 1)
parser:integer("--seed", "For the choices.", 0)
parser:integer("--tp", "Ranks that split each layer between them.", 1, 1)
parser:integer("--threads", "Threads on each rank. (default: its share of cores)", nil, 1, 1024)
parser:option("--device", "Where to compute. (default: a GPU if any)"):choices { "cpu", "cuda" }
parser
  :option("--precision", "(default: bf16 on a GPU, else fp32)")
  :choices { "fp32", "bf16", "fp16" }
parser:size("--memory", "A rank's peak resident size. (default: its share of what is free)")
parser:size("--gpu-memory", "What a rank may use of its GPU. (default: nearly all)")
parser:option("--spill-dir", "Where to keep what does not fit. (default: $TMPDIR or /var/tmp)")
local args = parser:parse()
if args.system and not args.chat then z.trainer.refuse("--system needs --chat") end
if args.chat_template and not args.chat then z.trainer.refuse("--chat-template needs --chat") end

local has_device, problem = pcall(z.set_device, args.device or z.machine().device)
if not has_device then z.trainer.refuse("%s", problem:gsub("^.-:%d+: ", "")) end
if args.threads then z.set_threads(args.threads) end
z.memory.configure { spill_dir = args.spill_dir }

local function load_model()
  local model = z.init({ device = "meta" }, function() return z.models.load(args.model) end)
  if args.adapter then z.lora(model, { adapter = args.adapter }) end
  for _, parameter in model:named_parameters() do
    parameter:requires_grad(false)
  end
  return args.quantize and z.quantize(model, { format = args.quantize }) or model
end
local model = load_model()
local tokenizer = model.tokenizer -- without one, bytes are the tokens

local function read_template(path)
  local file, failure = io.open(path, "rb")
  if not file then z.trainer.refuse("%s", failure) end
  ---@cast file -nil
  local text, reason = file:read(2 ^ 20 + 4) -- enough to be refused as too long
  file:close()
  if not text then z.trainer.refuse("%s: %s", path, reason or "it is empty") end
  if text:find("%z") then z.trainer.refuse("%s is not UTF-8 text", path) end
  return text
end

local prompt = {}
if args.chat then
  if not tokenizer then
    z.trainer.refuse("--chat needs a tokenizer, and %s has none", args.model)
  end
  local messages = { args.system and { role = "system", content = args.system } }
  table.insert(messages, { role = "user", content = args.prompt })
  local template = args.chat_template and read_template(args.chat_template)
  prompt = z.data.chat(tokenizer, messages, { template = template, generation_prompt = true })
elseif tokenizer then
  prompt = tokenizer:encode(args.prompt)
else
  for i = 1, #args.prompt do
    prompt[i] = args.prompt:byte(i)
  end
end
prompt[1] = prompt[1] or model.config.bos_token_id
if #prompt == 0 or #prompt > model.positions then
  local format = "the prompt has %d tokens, and %s takes 1 to %d"
  z.trainer.refuse(format, #prompt, args.model, model.positions)
end
for _, id in ipairs(prompt) do
  if id >= model.vocab_size then
    z.trainer.refuse("the prompt has id %d, and %s has %d ids", id, args.model, model.vocab_size)
  end
end

local options = {
  tokens = args.tokens,
  temperature = args.temperature,
  top_k = args.top_k,
  top_p = args.top_p,
  seed = args.seed,
  stop = { unpack(model.stop_ids) },
}
if args.chat then table.insert(options.stop, tokenizer:id(tokenizer:settings().eos_token or "")) end

-- The planner calls this in dry runs, and then we do, with the layout that it chose.
local function setup(layout)
  model = load_model()
  z.dist.distribute(model, z.models.layout(model), z.dist.Group({ tp = args.tp }).tp)
  local group = z.shard(
    model,
    { precision = args.precision, chunk_size = layout.chunk_size, blocks = layout.blocks }
  )
  return function() z.models.generate(model, prompt, options) end, group
end
local plan = z.memory.plan(setup, { ram = args.memory, gpu = args.gpu_memory })
z.memory.configure { ram = args.memory, gpu = args.gpu_memory }
local generate = setup(plan.layout)

-- A token's text may depend on whether it is the first, so each is decoded with those before it.
local ids = args.chat and {} or table.move(prompt, 1, #prompt, 1, {})
local function text_so_far() return tokenizer and tokenizer:decode(ids, { special = false }) or "" end
local show, shown = z.trainer.printer(), #text_so_far()
function options.on_token(id)
  if not tokenizer then return show(id < 256 and string.char(id) or "?") end
  table.insert(ids, id)
  local text = text_so_far()
  show(text:sub(shown + 1))
  shown = #text
end
if not args.chat then show(args.prompt) end
generate()
show()
