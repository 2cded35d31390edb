-- Llama 2 and 3, and SmolLM2. The other families are described by how they differ from it.

---@type zlua.Description
return {
  model_type = "llama",
  architecture = "LlamaForCausalLM",
  settings = { attention_bias = "boolean", mlp_bias = "boolean" },
  defaults = { attention_bias = false, mlp_bias = false },
  presets = {
    ["smollm2-135m"] = {
      vocab_size = 49152,
      hidden_size = 576,
      intermediate_size = 1536,
      num_hidden_layers = 30,
      num_attention_heads = 9,
      num_key_value_heads = 3,
      max_position_embeddings = 8192,
      rms_norm_eps = 1e-5,
      rope_theta = 100000,
      tie_word_embeddings = true,
      bos_token_id = 0,
      eos_token_id = 0,
    },
  },
}
