-- Llama, and Qwen2 and Qwen3, which differ from it only in biases and in norms on each head.
local nn = require "zlua.nn"
local parts = require "zlua.models.language_model"
local rope = require "zlua.models.rope"
local z = require "zlua.tensor"

local function rms_norm(width, config) return nn.RMSNorm(width, { eps = config.rms_norm_eps }) end

local function linear(inputs, outputs, config, biased)
  return parts.linear(inputs, outputs, config.initializer_range, biased == true)
end

local Attention = nn.Module:extend("Attention")

---@param config zlua.LlamaConfig
function Attention:init(config)
  local width, head_width = config.hidden_size, config.head_dim
  local queries = config.num_attention_heads * head_width
  local keys = config.num_key_value_heads * head_width
  local biased = config.attention_bias or config.model_type == "qwen2"
  self.head_width, self.attention_dropout = head_width, config.attention_dropout
  self.q_proj = linear(width, queries, config, biased)
  self.k_proj = linear(width, keys, config, biased)
  self.v_proj = linear(width, keys, config, biased)
  self.o_proj = linear(queries, width, config, config.attention_bias)
  if config.model_type == "qwen3" then
    self.q_norm, self.k_norm = rms_norm(head_width, config), rms_norm(head_width, config)
  end
end

---@param x zlua.Tensor [batch, positions, width]
---@param cos zlua.Tensor
---@param sin zlua.Tensor
---@param ... any the cache and the packed positions
---@return zlua.Tensor
function Attention:forward(x, cos, sin, ...)
  local function by_head(projection, norm)
    local heads = parts.split_heads(projection(x), self.head_width)
    return (norm and norm(heads) or heads):transpose(2, 3)
  end
  local q = z.rope(by_head(self.q_proj, self.q_norm), cos, sin)
  local k = z.rope(by_head(self.k_proj, self.k_norm), cos, sin)
  return self.o_proj(parts.attend(self, q, k, by_head(self.v_proj), ...))
end

local MLP = nn.Module:extend("MLP")

---@param config zlua.LlamaConfig
function MLP:init(config)
  local width, inner = config.hidden_size, config.intermediate_size
  self.gate_proj = linear(width, inner, config, config.mlp_bias)
  self.up_proj = linear(width, inner, config, config.mlp_bias)
  self.down_proj = linear(inner, width, config, config.mlp_bias)
end

---@param x zlua.Tensor
---@return zlua.Tensor
function MLP:forward(x) return self.down_proj(z.swiglu(self.gate_proj(x), self.up_proj(x))) end

local Block = nn.Module:extend("Block")

---@param config zlua.LlamaConfig
function Block:init(config)
  self.input_layernorm, self.self_attn = rms_norm(config.hidden_size, config), Attention(config)
  self.post_attention_layernorm, self.mlp = rms_norm(config.hidden_size, config), MLP(config)
  self.recompute = false
end

---@param x zlua.Tensor
---@param ... any what attention takes after its input
---@return zlua.Tensor
function Block:forward(x, ...)
  x = x + self.self_attn(self.input_layernorm(x), ...)
  return x + self.mlp(self.post_attention_layernorm(x))
end

local Llama = parts.LanguageModel:extend("Llama")

---@param config zlua.LlamaConfig
function Llama:init(config)
  local width, vocab_size = config.hidden_size, config.vocab_size
  self.config, self.vocab_size, self.positions = config, vocab_size, config.max_position_embeddings
  self.frequencies = rope.frequencies(config.rope_parameters, config.head_dim)
  self.embed_tokens = parts.embedding(vocab_size, width, config.initializer_range)
  self.layers = {}
  for i = 1, config.num_hidden_layers do
    self.layers[i] = Block(config)
  end
  self.norm = rms_norm(width, config)
  if not config.tie_word_embeddings then self.lm_head = linear(width, vocab_size, config) end
end

---@param ids zlua.Tensor
---@param positions zlua.Tensor
---@param ... any the cache and the packed positions
---@return zlua.Tensor features
---@return zlua.Tensor head
function Llama:features(ids, positions, ...)
  local x, padding = self.embed_tokens(ids), self.config.pad_token_id
  -- As in transformers, looking up the padding token gives its embedding no gradient.
  if padding and x:requires_grad() then
    x = z.where(ids:eq(padding % self.vocab_size):unsqueeze(-1), x:detach(), x)
  end
  local angles = positions:unsqueeze(-1) * z.tensor(self.frequencies)
  x = parts.run_blocks(self.layers, x, angles:cos(), angles:sin(), ...)
  return self.norm(x), (self.lm_head or self.embed_tokens).weight
end

return Llama
