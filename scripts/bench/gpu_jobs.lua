-- The jobs by which speed on a GPU is judged: real shapes, in one micro-batch.

local function qwen(width, inner, layers, heads, groups, vocabulary, is_tied)
  return {
    model_type = "qwen2",
    hidden_size = width,
    intermediate_size = inner,
    num_hidden_layers = layers,
    num_attention_heads = heads,
    num_key_value_heads = groups,
    vocab_size = vocabulary,
    tie_word_embeddings = is_tied,
    max_position_embeddings = 32768,
  }
end

local function flags(batch, seq, ...)
  return { "--batch", batch, "--micro-batch", batch, "--seq", seq, ... }
end

---@type { name: string, preset: string?, config: table?, flags: (string|integer)[] }[]
return {
  { name = "GPT-2 124M, 16 x 1024", preset = "gpt2", flags = flags(16, 1024) },
  {
    name = "Qwen2.5-0.5B's shape, 4 x 2048",
    config = qwen(896, 4864, 24, 14, 2, 151936, true),
    flags = flags(4, 2048),
  },
  {
    name = "Qwen2.5-7B's shape with LoRA, 4 x 2048",
    config = qwen(3584, 18944, 28, 28, 4, 152064, false),
    flags = flags(4, 2048, "--lora", 8, "--lora-targets", "all-linear"),
  },
}
