-- GPT-2 in a Hugging Face folder: its config.json, its tensors' names, and the presets.
local files = require "zlua.io.files"
local settings = require "zlua.models.settings"

---@class zlua.GPT2Config
---@field vocab_size integer
---@field n_positions integer
---@field n_embd integer
---@field n_layer integer
---@field n_head integer
---@field n_inner integer?
---@field layer_norm_epsilon number
---@field initializer_range number
---@field embd_pdrop number
---@field attn_pdrop number
---@field resid_pdrop number
---@field tie_word_embeddings boolean

local rules = {
  { "vocab_size", settings.count(2 ^ 24), 50257 },
  { "n_positions", settings.count(2 ^ 24), 1024 },
  { "n_embd", settings.count(2 ^ 20), 768 },
  { "n_layer", settings.count(1024), 12 },
  { "n_head", settings.count(2 ^ 20), 12 },
  { "n_inner", settings.count(2 ^ 22) },
  { "layer_norm_epsilon", settings.fraction, 1e-5 },
  { "initializer_range", settings.fraction, 0.02 },
  { "embd_pdrop", settings.fraction, 0.1 },
  { "attn_pdrop", settings.fraction, 0.1 },
  { "resid_pdrop", settings.fraction, 0.1 },
  {
    "activation_function",
    settings.one_of("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "gelu_new",
  },
  { "scale_attn_weights", settings.one_of(true), true },
  { "scale_attn_by_inverse_layer_idx", settings.one_of(false), false },
  { "add_cross_attention", settings.one_of(false), false },
  { "tie_word_embeddings", settings.boolean, true },
  { "bos_token_id", settings.anything },
  { "eos_token_id", settings.anything },
  { "pad_token_id", settings.anything },
}

local function preset(layers, heads, width, positions, vocab_size, end_of_text)
  return {
    n_layer = layers,
    n_head = heads,
    n_embd = width,
    n_positions = positions,
    vocab_size = vocab_size,
    bos_token_id = end_of_text,
    eos_token_id = end_of_text,
    embd_pdrop = 0,
    attn_pdrop = 0,
    resid_pdrop = 0,
  }
end

---@type zlua.Family
return {
  model_type = "gpt2",
  Model = require "zlua.models.gpt2",
  presets = {
    tiny = preset(4, 4, 128, 256, 256, 0),
    gpt2 = preset(12, 12, 768, 1024, 50257, 50256),
    ["gpt2-medium"] = preset(24, 16, 1024, 1024, 50257, 50256),
    ["gpt2-xl"] = preset(48, 25, 1600, 1024, 50257, 50256),
  },
  dropouts = { "embd_pdrop", "attn_pdrop", "resid_pdrop" },
  lora_targets = { "c_attn" },
  prefix = "transformer.",
  tied = { head = "lm_head.weight", embedding = "wte.weight" },

  configure = function(values, origin)
    local config = settings.read(values, rules, origin)
    if config.n_embd % config.n_head ~= 0 then
      files.refuse("%s: n_head (%d) must divide n_embd (%d)", origin, config.n_head, config.n_embd)
    end
    config.model_type, config.architectures = "gpt2", { "GPT2LMHeadModel" }
    return config
  end,

  -- llama.cpp's converter reads the older name.
  complete = function(members) members.n_ctx = members.n_ctx or members.n_positions end,

  -- Attention is split by heads, the MLP by its inner features, and the tied matrix by vocabulary.
  layout = function(config)
    return {
      wte = "row",
      ["h.*.attn.c_attn"] = { "column", sections = 3, units = config.n_head },
      ["h.*.attn.c_proj"] = "row",
      ["h.*.mlp.c_fc"] = "column",
      ["h.*.mlp.c_proj"] = "row",
    }
  end,

  -- Files count blocks from 0, and hold their matrices as [in, out].
  stored_as = function(name)
    local block, rest = name:match("^h%.(%d+)(%..*)$")
    if not block then return name, false end
    return ("h.%d%s"):format(block - 1, rest), rest:find("%.c_%a+%.weight$") ~= nil
  end,

  -- Old files hold each block's causal mask.
  is_ignored = function(name)
    local last = name:match("^h%.%d+%.attn%.([%a_]+)$")
    return last == "bias" or last == "masked_bias"
  end,
}
