-- Continues a prompt with a language model. This script uses only zlua's public names.
local z = require "zlua"

local parser = z.trainer.parser("generate.lua", "Continues a prompt, or answers it in a chat.")
parser:option("--model", "A model's folder, or ORG/NAME on the Hub."):count(1)
parser:option("--prompt", "The text to go on from. With --chat and none, it holds a conversation.")
parser:option("--adapter", "Saved LoRA adapters to apply.")
parser:option("--quantize", "Keep the linear layers in fewer bits."):choices { "nf4", "int8" }
parser:flag("--chat", "Send the prompt as a user's message, in the model's chat template.")
parser:option("--system", "With --chat: a system message.")
parser:option("--chat-template", "With --chat: a Jinja file, in place of the model's template.")
parser:integer("--context", "The most tokens of a conversation to keep.", 4096, 2)
parser:integer("--tokens", "The most tokens to make. (default: 200)")
parser:number("--temperature", "Lower is safer; 0 always takes the likeliest token. (default: 0.8)")
parser:integer("--top-k", "Choose among this many of the likeliest tokens.", nil, 1)
parser:number("--top-p", "And among the fewest whose probabilities add up to this.", nil, 0, 1)
parser:number("--min-p", "And among those at least this likely, beside the likeliest.", nil, 0, 1)
parser:number(
  "--repetition-penalty",
  "Above 1, tokens already used are less likely.",
  nil,
  1e-6,
  1e6
)
parser
  :option(
    "--generation-config",
    "Take defaults from the model's generation_config.json, or this file."
  )
  :args("?")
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
if not (args.prompt or args.chat) then z.trainer.refuse("give --prompt, or --chat to converse") end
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

if args.chat and not tokenizer then
  z.trainer.refuse("--chat needs a tokenizer, and %s has none", args.model)
end
local template = args.chat_template and read_template(args.chat_template)
local messages = { args.system and { role = "system", content = args.system } }

local function chat_ids()
  return (z.data.chat(tokenizer, messages, { template = template, generation_prompt = true }))
end

local function read_prompt()
  if args.chat then
    table.insert(messages, { role = "user", content = args.prompt or "Hello" })
    local ids = chat_ids()
    table.remove(messages)
    return ids
  end
  local ids = tokenizer and tokenizer:encode(args.prompt) or {}
  for i = 1, tokenizer and 0 or #args.prompt do
    ids[i] = args.prompt:byte(i)
  end
  ids[1] = ids[1] or model.config.bos_token_id
  return ids
end

local prompt = read_prompt()
if #prompt == 0 or #prompt > model.positions then
  local format = "the prompt has %d tokens, and %s takes 1 to %d"
  z.trainer.refuse(format, #prompt, args.model, model.positions)
end
for _, id in ipairs(prompt) do
  if id >= model.vocab_size then
    z.trainer.refuse("the prompt has id %d, and %s has %d ids", id, args.model, model.vocab_size)
  end
end

local from_file = args.generation_config and (args.generation_config[1] or true)
local options = {
  generation_config = from_file,
  tokens = args.tokens or not from_file and 200 or nil,
  temperature = args.temperature or not from_file and 0.8 or nil,
  top_k = args.top_k,
  top_p = args.top_p,
  min_p = args.min_p,
  repetition_penalty = args.repetition_penalty,
  seed = args.seed,
  stop = { unpack(model.stop_ids) },
}
if args.chat then table.insert(options.stop, tokenizer:id(tokenizer:settings().eos_token or "")) end

-- A conversation is planned for its longest prompt, which leaves an answer some positions.
local context = math.min(args.context, math.ceil(model.positions * 3 / 4))
for i = #prompt + 1, args.prompt and 0 or context do
  prompt[i] = 0
end

-- The planner calls this in dry runs, and then we do, with the layout that it chose.
local function setup(layout)
  model, options.cache = load_model(), not args.prompt and {} or nil
  z.dist.distribute(model, z.models.layout(model), z.dist.Group({ tp = args.tp }).tp)
  local group = z.shard(
    model,
    { precision = args.precision, chunk_size = layout.chunk_size, blocks = layout.blocks }
  )
  return function() z.models.generate(model, prompt, options) end, group
end
local plan = z.memory.plan(setup, { ram = args.memory, gpu = args.gpu_memory })
z.memory.configure { ram = args.memory, gpu = args.gpu_memory }
setup(plan.layout)

local show = z.trainer.printer()

-- A token's text may depend on whether it is the first, so each is decoded with those before it.
local function stream(given)
  local ids = args.chat and {} or table.move(given, 1, #given, 1, {})
  local function text_so_far() return tokenizer and tokenizer:decode(ids, { special = false }) or "" end
  local text = text_so_far()
  function options.on_token(id)
    if not tokenizer then return show(id < 256 and string.char(id) or "?") end
    table.insert(ids, id)
    local shown = #text
    text = text_so_far()
    show(text:sub(shown + 1))
  end
  z.models.generate(model, given, options)
  show()
  return text
end

if args.prompt then
  if not args.chat then show(args.prompt) end
  stream(prompt)
  return
end

local function say(text)
  if z.dist.rank() == 0 then io.stderr:write(text) end
end

-- Rank 0's next line that is not blank, on every rank.
local function read_line()
  local line, bytes = "", {}
  while z.dist.rank() == 0 and line and not line:find("%S") do
    say("> ")
    line = io.read("*l")
  end
  for i = 1, z.dist.broadcast(line and #line or 0) do
    bytes[i] = line:byte(i) or 0
  end
  if not bytes[1] then return nil end
  for i, byte in ipairs(z.dist.broadcast(z.tensor(bytes)):totable()) do
    bytes[i] = string.char(byte)
  end
  return (table.concat(bytes):gsub("^\239\187\191", ""):gsub("\r$", ""))
end

-- An answer may end inside a character, and a template takes only whole ones.
local function as_utf8(text)
  return (
    text:gsub(
      "[\128-\255][\128-\191]*",
      function(character) return not pcall(z.json.encode, character) and "?" or nil end
    )
  )
end

z.dist.configure { patience = 0, timeout = 0 } -- the other ranks wait while the user types
for line in read_line do
  local first = args.system and 2 or 1
  table.insert(messages, { role = "user", content = as_utf8(line) })
  local ids = chat_ids()
  while #ids > context and #messages > first do
    say("(the oldest exchange is forgotten, to fit --context)\n")
    table.remove(messages, first)
    table.remove(messages, first)
    ids = chat_ids()
  end
  if #ids > context then
    say(("that makes %d tokens, and the context has %d\n"):format(#ids, context))
    table.remove(messages)
  else
    table.insert(messages, { role = "assistant", content = as_utf8(stream(ids)) })
    options.seed = options.seed + 1
  end
end
say("\n")
