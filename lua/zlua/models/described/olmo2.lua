-- OLMo 2: norms after each branch and none before, and on all the heads of q and k together.

---@type zlua.Description
return {
  model_type = "olmo2",
  architecture = "Olmo2ForCausalLM",
  settings = { attention_bias = "boolean" },
  defaults = { vocab_size = 50304, rms_norm_eps = 1e-5, pad_token_id = 1, eos_token_id = 50279 },
  block = function()
    return {
      qk_norms = "all",
      names = {
        before_attention = false,
        after_attention = "post_attention_layernorm",
        before_mlp = false,
        after_mlp = "post_feedforward_layernorm",
      },
    }
  end,
}
