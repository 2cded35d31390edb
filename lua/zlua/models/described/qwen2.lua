-- Qwen2 and Qwen2.5: biases on q, k and v, and windows in the later blocks if it asks for them.

---@type zlua.Description
return {
  model_type = "qwen2",
  architecture = "Qwen2ForCausalLM",
  settings = {
    use_sliding_window = "boolean",
    sliding_window = "whole?",
    max_window_layers = "whole",
    layer_types = "layer_types",
  },
  defaults = {
    vocab_size = 151936,
    intermediate_size = 22016,
    max_position_embeddings = 32768,
    use_sliding_window = false,
    sliding_window = 4096,
    max_window_layers = 28,
  },
  block = function(config, number)
    local slides = number > config.max_window_layers
    if config.layer_types then slides = config.layer_types[number] == "sliding_attention" end
    return {
      qkv_bias = true,
      window = config.use_sliding_window and slides and config.sliding_window,
    }
  end,
}
