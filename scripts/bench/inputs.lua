-- Makes the models and the tokens that zlua and PyTorch share.
local experts = require "scripts.bench.experts"
local files = require "zlua.io.files"
local gpt2 = require "zlua.models.gpt2_format"
local gpu_jobs = require "scripts.bench.gpu_jobs"
local merged = require("zlua.base.tables").merged
local quantized = require "scripts.bench.quantized"
local shell = require "scripts.bench.shell"
local z = require "zlua"

local inputs = {}

local function tiny(layers, positions)
  local config = { model_type = "gpt2", n_head = 4, n_embd = 128, vocab_size = 256 }
  config.n_layer, config.n_positions = layers, positions
  return config
end

-- Models that are not presets.
local shapes = merged(experts.shapes, {
  ["qwen2.5-0.5b"] = gpu_jobs[2].config,
  ["tiny-deep"] = tiny(40, 256),
  ["tiny-long"] = tiny(4, 1024),
  ["small-llama"] = {
    model_type = "llama",
    vocab_size = 4096,
    hidden_size = 256,
    intermediate_size = 768,
    num_hidden_layers = 6,
    num_attention_heads = 4,
    num_key_value_heads = 2,
    tie_word_embeddings = true,
  },
  ["tiny-llama"] = {
    model_type = "llama",
    vocab_size = 256,
    hidden_size = 96,
    intermediate_size = 256,
    num_hidden_layers = 4,
    num_attention_heads = 3,
    num_key_value_heads = 1,
    tie_word_embeddings = true,
  },
})

---Exports random weights, the first time that they are asked for.
---@param paths bench.Paths
---@param name string a preset, or one of the shapes above
---@return string folder
function inputs.model(paths, name)
  if quantized.shapes[name] then return quantized.folder(paths, name) end
  local out = paths.scratch .. "/" .. name
  local folder = out .. "/model"
  if files.exists(out) then return folder end
  if shapes[name] then
    files.make_folder(out)
    files.write_json(out .. "/config.json", shapes[name])
    z.models.export(z.models.load(out, { weights = false, dropout = 0 }), folder)
  else -- in another process, which gives its memory back
    local program, script = paths.root .. "/build/zlua", paths.root .. "/scripts/train.lua"
    shell.run { program, script, "--model", name, "--device", "cpu", "--steps", 0, "--out", out }
  end
  return folder
end

---@param paths bench.Paths
---@param name string
---@return string model for `--model`, where no peer needs the same weights
function inputs.preset_or_folder(paths, name)
  return shapes[name] and inputs.model(paths, name) or name
end

---@param paths bench.Paths
---@param name string
---@return table
function inputs.config(paths, name)
  local preset = gpt2.presets[name] -- needs no export, which for the largest is 6 GB
  if preset then return setmetatable({ model_type = "gpt2" }, { __index = preset }) end
  return files.read_json(inputs.model(paths, name) .. "/config.json")
end

---Draws tokens by Zipf's law. That gives the model something to learn, so a wrong update shows in
---the next loss. A longer file starts as a shorter one does.
---@param paths bench.Paths
---@param work bench.Work
---@param steps integer
---@return string path
function inputs.tokens(paths, work, steps)
  local vocabulary = math.min(inputs.config(paths, work.model).vocab_size, 2 ^ 16) -- two bytes each
  math.randomseed(1)
  local bytes = {}
  for i = 1, steps * work.batch * work.seq + 1 do
    local id = math.floor(vocabulary ^ math.random()) - 1
    bytes[i] = string.char(id % 256, math.floor(id / 256))
  end
  local path = paths.scratch .. "/tokens.bin"
  files.write_text(path, table.concat(bytes))
  return path
end

return inputs
