-- Tunes a model through NF4, and leaves in a folder what quantized.py checks with bitsandbytes.
local files = require "zlua.io.files"
local z = require "zlua"

---@class compare.Tools main.lua's
---@field folder string
---@field train fun(name: string, out: string, ...: string|number)
---@field save_logits fun(model: zlua.Module, ids: integer[], name: string)

---@param ours { model: string, texts: string[], ids: integer[][]?, lr: number }
---@param tools compare.Tools whose folder has `nested`, as bitsandbytes saved it
return function(ours, tools)
  local folder, name = tools.folder, ours.model
  local model = z.quantize(z.models.load(name):eval(), { format = "nf4" })
  ours.ids = {}
  for i, text in ipairs(ours.texts) do
    ours.ids[i] = model.tokenizer:encode(text)
  end
  z.models.export(model, folder .. "/decoded", { base = "quantized" })
  tools.save_logits(z.models.load(folder .. "/nested"):eval(), ours.ids[2], "nested")

  tools.train(name, "/start", "--lora", 16, "--lora-targets", "all-linear", "--steps", 0)
  local start = folder .. "/start/adapter"
  tools.train(name, "/tuned", "--adapter", start, "--quantize", "nf4", "--lr", ours.lr)
  files.write_json(folder .. "/zlua.json", ours)
end
