-- Qwen3's mixtures of experts, some of whose blocks may be dense.

local function is_dense(config, number)
  for _, layer in ipairs(config.mlp_only_layers or {}) do
    if layer == number - 1 then return true end
  end
  return config.num_experts == 0 or number % config.decoder_sparse_step ~= 0
end

---@type zlua.Description
return {
  model_type = "qwen3_moe",
  architecture = "Qwen3MoeForCausalLM",
  settings = {
    attention_bias = "boolean",
    use_sliding_window = "boolean",
    sliding_window = "whole?",
    num_experts = "whole",
    num_experts_per_tok = "count",
    moe_intermediate_size = "count",
    norm_topk_prob = "boolean",
    decoder_sparse_step = "count",
    mlp_only_layers = "wholes",
  },
  aliases = { num_experts = "num_local_experts" },
  defaults = {
    vocab_size = 151936,
    hidden_size = 2048,
    intermediate_size = 6144,
    num_hidden_layers = 24,
    num_key_value_heads = 4,
    max_position_embeddings = 32768,
    attention_bias = false,
    use_sliding_window = false,
    sliding_window = 4096,
    num_experts = 128,
    num_experts_per_tok = 8,
    moe_intermediate_size = 768,
    norm_topk_prob = false,
    decoder_sparse_step = 1,
  },
  block = function(config, number)
    return {
      qk_norms = "head",
      window = config.use_sliding_window and config.sliding_window,
      experts = not is_dense(config, number) and {
        count = config.num_experts,
        active = config.num_experts_per_tok,
        width = config.moe_intermediate_size,
        renormalize = config.norm_topk_prob,
      },
    }
  end,
}
