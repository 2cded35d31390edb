-- GPT-2. Its parts and settings have the names that Hugging Face's files give them.
local nn = require "zlua.nn"
local parts = require "zlua.models.language_model"

local function layer_norm(config)
  return nn.LayerNorm(config.n_embd, { eps = config.layer_norm_epsilon })
end

-- Each block adds to the residual stream twice, and all those sums together keep its scale.
local function residual_projection(inputs, config)
  return parts.linear(
    inputs,
    config.n_embd,
    config.initializer_range / math.sqrt(2 * config.n_layer)
  )
end

local Attention = nn.Module:extend("Attention")

---@param config zlua.GPT2Config
function Attention:init(config)
  self.head_width, self.attention_dropout = config.n_embd / config.n_head, config.attn_pdrop
  self.c_attn = parts.linear(config.n_embd, 3 * config.n_embd, config.initializer_range)
  self.c_proj = residual_projection(config.n_embd, config)
  self.dropout = nn.Dropout(config.resid_pdrop)
end

---@param x zlua.Tensor [batch, positions, width]
---@param ... any the cache and the packed positions
---@return zlua.Tensor
function Attention:forward(x, ...)
  local function by_head(t) return parts.split_heads(t, self.head_width):transpose(2, 3) end
  local q, k, v = unpack(self.c_attn(x):split(x:size(3), 3))
  return self.dropout(self.c_proj(parts.attend(self, by_head(q), by_head(k), by_head(v), ...)))
end

local MLP = nn.Module:extend("MLP")

---@param config zlua.GPT2Config
function MLP:init(config)
  local inner = config.n_inner or (4 * config.n_embd)
  self.c_fc = parts.linear(config.n_embd, inner, config.initializer_range)
  self.c_proj = residual_projection(inner, config)
  self.dropout = nn.Dropout(config.resid_pdrop)
end

---@param x zlua.Tensor
---@return zlua.Tensor
function MLP:forward(x) return self.dropout(self.c_proj(self.c_fc(x):gelu { approximate = "tanh" })) end

local Block = nn.Module:extend("Block")

---@param config zlua.GPT2Config
function Block:init(config)
  self.ln_1, self.attn = layer_norm(config), Attention(config)
  self.ln_2, self.mlp = layer_norm(config), MLP(config)
  self.recompute = false
end

---@param x zlua.Tensor
---@param ... any what attention takes after its input
---@return zlua.Tensor
function Block:forward(x, ...)
  x = x + self.attn(self.ln_1(x), ...)
  return x + self.mlp(self.ln_2(x))
end

local GPT2 = parts.LanguageModel:extend("GPT2")

---@param config zlua.GPT2Config
function GPT2:init(config)
  self.config, self.vocab_size, self.positions = config, config.vocab_size, config.n_positions
  self.wte = parts.embedding(config.vocab_size, config.n_embd, config.initializer_range)
  self.wpe = parts.embedding(config.n_positions, config.n_embd, config.initializer_range)
  self.dropout = nn.Dropout(config.embd_pdrop)
  self.h = {}
  for i = 1, config.n_layer do
    self.h[i] = Block(config)
  end
  self.ln_f = layer_norm(config)
  if not config.tie_word_embeddings then
    self.lm_head = parts.linear(config.n_embd, config.vocab_size, config.initializer_range, false)
  end
end

---@param ids zlua.Tensor
---@param positions zlua.Tensor
---@param ... any the cache and the packed positions
---@return zlua.Tensor features
---@return zlua.Tensor head
function GPT2:features(ids, positions, ...)
  local x = self.dropout(self.wte(ids) + self.wpe(positions))
  return self.ln_f((parts.run_blocks(self.h, x, ...))), (self.lm_head or self.wte).weight
end

return GPT2
