-- Gemma 3's text model: Gemma 2 with norms on each head in place of the cap on scores, fewer global
-- blocks, and a RoPE of their own for the others.
local gemma2 = require "zlua.models.described.gemma2"
local merged = require("zlua.base.tables").merged

local settings =
  merged(gemma2.settings, { sliding_window_pattern = "count", rope_local_base_freq = "positive" })
local defaults = merged(gemma2.defaults --[[@as table]], {
  vocab_size = 262208,
  max_position_embeddings = 131072,
  sliding_window_pattern = 6,
  rope_theta = 1e6,
  rope_local_base_freq = 1e4,
})
settings.attn_logit_softcapping, defaults.attn_logit_softcapping = nil, nil
defaults.final_logit_softcapping = nil

---@type zlua.Description
return {
  model_type = "gemma3_text",
  architecture = "Gemma3ForCausalLM",
  settings = settings,
  defaults = defaults,
  block = function(...) return merged(gemma2.block(...), { qk_norms = "head" }) end,
}
