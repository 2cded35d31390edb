-- Mistral: a sliding window, in every block unless `layer_types` says otherwise.

---@type zlua.Description
return {
  model_type = "mistral",
  architecture = "MistralForCausalLM",
  settings = { sliding_window = "count?", layer_types = "layer_types" },
  defaults = {
    intermediate_size = 14336,
    num_key_value_heads = 8,
    max_position_embeddings = 131072,
    eos_token_id = 2,
    sliding_window = 4096,
  },
  block = function(config, number)
    local slides = not config.layer_types or config.layer_types[number] == "sliding_attention"
    return { window = slides and config.sliding_window }
  end,
}
