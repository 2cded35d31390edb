-- SmolLM3: some blocks have no RoPE, and those may have a window.

---@type zlua.Description
return {
  model_type = "smollm3",
  architecture = "SmolLM3ForCausalLM",
  settings = {
    attention_bias = "boolean",
    mlp_bias = "boolean",
    no_rope_layers = "layer_flags",
    no_rope_layer_interval = "count",
    use_sliding_window = "boolean",
    sliding_window = "count?",
    layer_types = "layer_types",
  },
  defaults = {
    vocab_size = 128256,
    hidden_size = 2048,
    num_hidden_layers = 36,
    num_attention_heads = 16,
    num_key_value_heads = 4,
    max_position_embeddings = 32768,
    rope_theta = 2e6,
    tie_word_embeddings = true,
    pad_token_id = 128004,
    eos_token_id = 128001,
    no_rope_layer_interval = 4,
  },
  block = function(config, number)
    local turns = number % config.no_rope_layer_interval ~= 0
    if config.no_rope_layers then turns = config.no_rope_layers[number] == 1 end
    local slides = config.use_sliding_window and not turns
    if config.layer_types then slides = config.layer_types[number] == "sliding_attention" end
    return { rope = turns and config.rope_parameters, window = slides and config.sliding_window }
  end,
}
