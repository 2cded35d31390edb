-- Qwen3: a norm on each head of q and k, and windows in the later blocks if it asks for them.

---@type zlua.Description
return {
  model_type = "qwen3",
  architecture = "Qwen3ForCausalLM",
  settings = {
    attention_bias = "boolean",
    use_sliding_window = "boolean",
    sliding_window = "whole?",
    max_window_layers = "whole",
    layer_types = "layer_types",
  },
  defaults = {
    vocab_size = 151936,
    intermediate_size = 22016,
    max_position_embeddings = 32768,
    head_dim = 128,
    attention_bias = false,
    use_sliding_window = false,
    sliding_window = 4096,
    max_window_layers = 28,
  },
  block = function(config, number)
    local slides = number > config.max_window_layers
    if config.layer_types then slides = config.layer_types[number] == "sliding_attention" end
    return {
      qk_norms = "head",
      window = config.use_sliding_window and slides and config.sliding_window,
    }
  end,
}
