-- The jobs by which speed on a GPU is judged: real shapes, in one micro-batch unless they offload.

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

local qwen_7b = qwen(3584, 18944, 28, 28, 4, 152064, false)

local function accumulated(count, ...)
  return { "--batch", count, "--micro-batch", 1, "--seq", 2048, ... }
end

local qwen_72b = qwen(8192, 29568, 80, 64, 8, 152064, false)

-- Each rank has four micro-batches of 4096 tokens.
local function on_cluster(name, config, ranks, ...)
  return {
    name = table.concat({ ("%s on %d GPUs"):format(name, ranks), ... }, " "),
    config = config,
    ranks = ranks,
    tokens = 4 * 4096,
    flags = { "--batch", 4 * ranks, "--micro-batch", 1, "--seq", 4096, ... },
  }
end

---@alias zlua.GpuJob { name: string, preset: string?, config: table?, flags: (string|integer)[], ranks: integer?, tokens: integer? }

---@type { [integer]: zlua.GpuJob, offloaded: zlua.GpuJob[], clusters: zlua.GpuJob[] }
return {
  { name = "GPT-2 124M, 16 x 1024", preset = "gpt2", flags = flags(16, 1024) },
  {
    name = "Qwen2.5-0.5B's shape, 4 x 2048",
    config = qwen(896, 4864, 24, 14, 2, 151936, true),
    flags = flags(4, 2048),
  },
  {
    name = "Qwen2.5-7B's shape with LoRA, 4 x 2048",
    config = qwen_7b,
    flags = flags(4, 2048, "--lora", 8, "--lora-targets", "all-linear"),
  },
  clusters = {
    on_cluster("7B", qwen_7b, 8),
    on_cluster("7B", qwen_7b, 64),
    on_cluster("7B", qwen_7b, 64, "--unordered"),
    on_cluster("72B", qwen_72b, 64),
    on_cluster("72B", qwen_72b, 64, "--unordered"),
    on_cluster("72B", qwen_72b, 512),
    on_cluster("72B", qwen_72b, 512, "--unordered"),
  },
  offloaded = {
    {
      name = "Qwen2.5-3B's shape, 8 of 1 x 2048, in 12 GiB",
      config = qwen(2048, 11008, 36, 16, 2, 151936, true),
      flags = accumulated(8, "--gpu-memory", "12GiB", "--memory", "100GiB"),
    },
    {
      name = "Qwen2.5-7B's shape, 32 of 1 x 2048, in 16 GiB",
      config = qwen_7b,
      flags = accumulated(32, "--gpu-memory", "16GiB", "--memory", "256GiB"),
    },
    {
      name = "the same with no budget",
      config = qwen_7b,
      flags = accumulated(32, "--memory", "256GiB"),
    },
  },
}
