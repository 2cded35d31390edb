-- Gemma 2: a norm on each side of each branch, windows in every other block, and capped scores
-- and logits.

---@type zlua.Description
return {
  model_type = "gemma2",
  architecture = "Gemma2ForCausalLM",
  settings = {
    hidden_act = "ignored",
    hidden_activation = { "gelu_pytorch_tanh", "gelu_new", "gelu_fast" },
    attention_bias = "boolean",
    query_pre_attn_scalar = "count",
    sliding_window = "count?",
    layer_types = "layer_types",
    attn_logit_softcapping = "positive?",
    final_logit_softcapping = "positive?",
    use_bidirectional_attention = { false },
  },
  defaults = {
    vocab_size = 256000,
    hidden_size = 2304,
    intermediate_size = 9216,
    num_hidden_layers = 26,
    num_attention_heads = 8,
    num_key_value_heads = 4,
    head_dim = 256,
    max_position_embeddings = 8192,
    tie_word_embeddings = true,
    pad_token_id = 0,
    eos_token_id = 1,
    query_pre_attn_scalar = 256,
    sliding_window = 4096,
    attn_logit_softcapping = 50,
    final_logit_softcapping = 30,
  },
  block = function(config, number)
    local slides = number % (config.sliding_window_pattern or 2) ~= 0
    if config.layer_types then slides = config.layer_types[number] == "sliding_attention" end
    return {
      window = slides and config.sliding_window,
      rope = config.rope_parameters[slides and "sliding_attention" or "full_attention"],
      score_scale = config.query_pre_attn_scalar ^ -0.5,
      score_cap = config.attn_logit_softcapping,
      activation = "gelu",
      names = {
        after_attention = "post_attention_layernorm",
        before_mlp = "pre_feedforward_layernorm",
        after_mlp = "post_feedforward_layernorm",
      },
      offset_norms = true,
      embedding_scale = math.sqrt(config.hidden_size),
      logit_cap = config.final_logit_softcapping,
    }
  end,
}
