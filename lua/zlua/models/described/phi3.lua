-- Phi-3 and Phi-4: fused projections, and RoPE that may turn only part of each head.

---@type zlua.Description
return {
  model_type = "phi3",
  architecture = "Phi3ForCausalLM",
  settings = {
    sliding_window = "count?",
    partial_rotary_factor = "fraction",
    original_max_position_embeddings = "count",
    resid_pdrop = "dropout",
  },
  defaults = {
    vocab_size = 32064,
    hidden_size = 3072,
    intermediate_size = 8192,
    max_position_embeddings = 4096,
    original_max_position_embeddings = 4096,
    rms_norm_eps = 1e-5,
    pad_token_id = 32000,
    eos_token_id = 32000,
    partial_rotary_factor = 1,
    resid_pdrop = 0,
  },
  lora_targets = { "qkv_proj" },
  block = function(config)
    return { fused = true, window = config.sliding_window, dropout = config.resid_pdrop }
  end,
}
