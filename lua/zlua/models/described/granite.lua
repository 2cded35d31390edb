-- Granite: Llama with four multipliers.

---@type zlua.Description
return {
  model_type = "granite",
  architecture = "GraniteForCausalLM",
  settings = {
    attention_bias = "boolean",
    mlp_bias = "boolean",
    embedding_multiplier = "positive",
    attention_multiplier = "positive",
    residual_multiplier = "positive",
    logits_scaling = "positive",
  },
  defaults = { eos_token_id = 2, attention_multiplier = 1, logits_scaling = 1 },
  block = function(config)
    return {
      embedding_scale = config.embedding_multiplier,
      score_scale = config.attention_multiplier,
      branch_scale = config.residual_multiplier,
      logit_scale = 1 / config.logits_scaling,
    }
  end,
}
