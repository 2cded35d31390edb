-- Generates several texts, and prints for each the seconds that a token took after the prompt.
-- Usage: zlua generation.lua MODEL PROMPT_LENGTH TEXTS [nf4|int8]
local z = require "zlua"

local folder, length, texts, format = arg[1], tonumber(arg[2]), tonumber(arg[3]), arg[4]
local timed_tokens = 32

z.set_device("cpu")
local model = z.init({ device = "meta" }, function() return z.models.load(folder) end)
for _, parameter in model:named_parameters() do
  parameter:requires_grad(false)
end
if format then z.quantize(model, { format = format }) end
z.shard(model)

local prompt = {}
for i = 1, length do
  prompt[i] = i * i % model.vocab_size
end
for _ = 1, texts do
  local times = {} -- the first token comes of the prompt's pass
  z.models.generate(model, prompt, {
    tokens = 1 + timed_tokens,
    temperature = 0,
    stop = {},
    on_token = function() table.insert(times, z.seconds()) end,
  })
  print(("a token took %.9f"):format((times[1 + timed_tokens] - times[1]) / timed_tokens))
end
