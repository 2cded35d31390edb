-- Runs real models in zlua, and has peer.py check the results with transformers and PEFT.
local z = require "zlua"

local files = require "zlua.io.files"
local lfs = require "lfs"
local safetensors = require "zlua.io.safetensors"
local shell = require "scripts.bench.shell"

local root = arg[0]:match("^(.*)/scripts/compare/")
local parser = z.trainer.parser("scripts/compare/run", "Compares zlua with transformers and PEFT.")
parser:argument("models", "Folders or names on the Hub. (default: three small ones)"):args("*")
parser:option("--venv", "An environment that has requirements.txt. (default: made in build/)")
parser:flag("--exports", "Compare only the exports of the specs' small random models.")
parser:flag("--templates", "Compare only the chat templates of the trl package.")
parser:flag("--quantized", "Compare only SmolLM2 in NF4, with PEFT and bitsandbytes.")
local args = parser:parse()
local models = args.models[1] and args.models
  or { "openai-community/gpt2", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct" }
z.set_device("cpu")

local folder = root .. "/build/compare"
local seq, steps, lr = 64, 10, 1e-4
local prompt = "The oldest bridge in the city was built"
local texts = {
  prompt,
  "It's 1984, they'LL pay $3,141.59\r\nor   not.\n\n\tcafé cafe\204\129 中文 😀<|endoftext|> x ",
  files.read_text(root .. "/scripts/sample.txt", 2 ^ 20),
}
local chat = {
  { role = "system", content = "Be brief." },
  { role = "user", content = "What is 12 + 30?" },
  { role = "assistant", content = "42." },
  { role = "user", content = "Say it in Portuguese, please." },
}

local function train(name, out, ...)
  local words = { root .. "/build/zlua", "train.lua", "--model", name, "--out", folder .. out }
  local flags =
    "--device cpu --seq %d --batch 1 --steps %d --lr %g --schedule constant --no-shuffle"
  for word in flags:format(seq, steps, lr):gmatch("%S+") do
    words[#words + 1] = word
  end
  for _, word in ipairs { ... } do -- the last of a flag counts
    words[#words + 1] = word
  end
  shell.run(words)
end

local function load(name) return z.models.load(name):eval() end

local function save_logits(model, ids, name)
  local logits = z.no_grad(model, z.tensor({ ids }, { dtype = "int64" }))
  safetensors.save {
    { path = ("%s/%s.safetensors"):format(folder, name), name = name, tensor = logits },
  }
end

local function compute(name)
  local model = load(name)
  local tokenizer = model.tokenizer
  local ours = { model = name, texts = texts, ids = {}, seq = seq, steps = steps, lr = lr }
  for i, text in ipairs(texts) do
    ours.ids[i] = tokenizer:encode(text)
  end
  for i, messages in ipairs(tokenizer:settings().chat_template and { chat, { chat[2] } } or {}) do
    ours.chats = ours.chats or {}
    local ids = z.data.chat(tokenizer, messages, { generation_prompt = true })
    ours.chats[i] = { messages = messages, ids = ids }
  end
  ours.greedy = z.models.generate(model, ours.ids[1], { temperature = 0, tokens = 50, stop = {} })
  save_logits(model, ours.ids[2], "base")

  train(name, "/full", "--val-data", root .. "/scripts/sample.txt")
  train(name, "/lora", "--lora", 4, "--lora-alpha", 32, "--lora-targets", "all-linear", "--merge")
  save_logits(z.lora(model, { adapter = folder .. "/lora/adapter" }):eval(), ours.ids[2], "adapted")
  files.write_json(folder .. "/zlua.json", ours)
end

-- Each is trained at a rate that leaves no weight as it was.
local function export_families()
  local fixtures, ids = root .. "/spec/fixtures", {}
  for i = 1, 24 do -- past every window, and into LongRoPE's long factors
    ids[i] = i * i % 61
  end
  for name in lfs.dir(fixtures .. "/decoders") do
    if name:find("^%w") then
      local data = { "--data", fixtures .. "/gpt2/tokens.bin", "--seq", 16, "--lr", 1e-2 }
      train(fixtures .. "/decoders/" .. name, "/" .. name, unpack(data))
      save_logits(load(("%s/%s/model"):format(folder, name)), ids, name)
    end
  end
  files.write_json(folder .. "/ids.json", ids)
end

local venv = args.venv or shell.make_venv(root .. "/build/compare-peer", root .. "/scripts/compare")
local is_whole, all_agree = not (args.templates or args.exports or args.quantized), true

local function begin(title)
  print(title)
  shell.run { "rm", "-rf", folder }
  files.make_folder(folder)
end

local function check_with(script)
  local agrees, output =
    shell.try { venv .. "/bin/python", root .. "/scripts/compare/" .. script, folder }
  print(output)
  all_agree = all_agree and agrees
end

if is_whole or args.templates then
  begin("chat templates")
  shell.run { venv .. "/bin/python", root .. "/scripts/compare/templates.py", folder }
  all_agree = require("scripts.compare.templates")(folder)
end
if is_whole or args.exports then
  begin("exports of each family")
  export_families()
  check_with("exports.py")
end
if is_whole or args.quantized then
  local name = "HuggingFaceTB/SmolLM2-135M-Instruct"
  begin(name .. " in NF4")
  shell.run { venv .. "/bin/python", root .. "/scripts/compare/quantized.py", folder, name }
  -- At this rate, the adapters soon move the loss.
  local ours = { model = name, texts = texts, seq = seq, steps = steps, lr = 1e-3 }
  require("scripts.compare.quantized")(
    ours,
    { folder = folder, train = train, save_logits = save_logits }
  )
  check_with("quantized.py")
end
for _, name in ipairs(is_whole and models or {}) do
  begin(name)
  compute(name)
  check_with("peer.py")
end
shell.run { "rm", "-rf", folder }
if not all_agree then z.trainer.refuse("some results differ") end
