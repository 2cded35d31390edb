-- Mixtral: Mistral with a mixture of experts in each block.

---@type zlua.Description
return {
  model_type = "mixtral",
  architecture = "MixtralForCausalLM",
  settings = {
    sliding_window = "count?",
    num_local_experts = "count",
    num_experts_per_tok = "count",
    router_jitter_noise = "fraction",
  },
  aliases = { num_local_experts = "num_experts" },
  defaults = {
    intermediate_size = 14336,
    num_key_value_heads = 8,
    max_position_embeddings = 131072,
    rms_norm_eps = 1e-5,
    rope_theta = 1e6,
    eos_token_id = 2,
    num_local_experts = 8,
    num_experts_per_tok = 2,
  },
  block = function(config)
    return {
      window = config.sliding_window,
      names = { mlp = "block_sparse_moe", gate = "w1", up = "w3", down = "w2" },
      experts = {
        count = config.num_local_experts,
        active = config.num_experts_per_tok,
        width = config.intermediate_size,
        renormalize = true,
        jitter = config.router_jitter_noise,
      },
    }
  end,
}
