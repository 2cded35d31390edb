-- GPT-2. Its parts and settings have the names that Hugging Face's files give them.
local autograd = require "zlua.autograd"
local check = require "zlua.check"
local nn = require "zlua.nn"
local z = require "zlua.tensor"

local function normal(deviation, ...) return nn.Parameter(z.randn(...) * deviation) end

local function linear(inputs, outputs, deviation)
  local layer = nn.Linear(inputs, outputs)
  layer.weight, layer.bias = normal(deviation, outputs, inputs), nn.Parameter(z.zeros(outputs))
  return layer
end

local function embedding(count, config)
  local layer = nn.Embedding(count, config.n_embd)
  layer.weight = normal(config.initializer_range, count, config.n_embd)
  return layer
end

local function layer_norm(config)
  return nn.LayerNorm(config.n_embd, { eps = config.layer_norm_epsilon })
end

-- Each block adds to the residual stream twice, and all those sums together keep its scale.
local function residual_projection(inputs, config)
  return linear(inputs, config.n_embd, config.initializer_range / math.sqrt(2 * config.n_layer))
end

local Attention = nn.Module:extend("Attention")

---@param config zlua.GPT2Config
function Attention:init(config)
  self.heads, self.attention_dropout = config.n_head, config.attn_pdrop
  self.c_attn = linear(config.n_embd, 3 * config.n_embd, config.initializer_range)
  self.c_proj = residual_projection(config.n_embd, config)
  self.dropout = nn.Dropout(config.resid_pdrop)
end

---@param x zlua.Tensor [batch, positions, width]
---@return zlua.Tensor
function Attention:forward(x)
  local batch, positions, width = unpack(x:shape())
  local function by_head(t)
    return t:reshape(batch, positions, self.heads, width / self.heads):transpose(2, 3)
  end
  local q, k, v = unpack(self.c_attn(x):split(width, 3))
  local dropout = self.training and self.attention_dropout or 0
  local y = z.attention(by_head(q), by_head(k), by_head(v), { causal = true, dropout = dropout })
  return self.dropout(self.c_proj(y:transpose(2, 3):reshape(batch, positions, width)))
end

local MLP = nn.Module:extend("MLP")

---@param config zlua.GPT2Config
function MLP:init(config)
  local inner = config.n_inner or (4 * config.n_embd)
  self.c_fc = linear(config.n_embd, inner, config.initializer_range)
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
---@return zlua.Tensor
function Block:forward(x)
  x = x + self.attn(self.ln_1(x))
  return x + self.mlp(self.ln_2(x))
end

local GPT2 = nn.Module:extend("GPT2")

---@param config zlua.GPT2Config
function GPT2:init(config)
  self.config, self.vocab_size, self.positions = config, config.vocab_size, config.n_positions
  self.wte, self.wpe = embedding(config.vocab_size, config), embedding(config.n_positions, config)
  self.dropout = nn.Dropout(config.embd_pdrop)
  self.h = {}
  for i = 1, config.n_layer do
    self.h[i] = Block(config)
  end
  self.ln_f = layer_norm(config)
end

---@param ids zlua.Tensor int64 [batch, positions]
---@param head? fun(x: zlua.Tensor, weight: zlua.Tensor): zlua.Tensor
---@return zlua.Tensor logits [batch, positions, vocabulary], or what `head` makes instead
function GPT2:forward(ids, head)
  check.tensor(ids, "GPT2", "the ids")
  if ids:dim() ~= 2 or ids:size(2) > self.positions then
    local format = "GPT2: the ids must be [batch, positions] with at most %d positions, not [%s]"
    check.fail(format, self.positions, table.concat(ids:shape(), ", "))
  end
  head = check.callable(head or z.linear, "GPT2", "the head (labels go to model:loss)")
  local x = self.dropout(self.wte(ids) + self.wpe(z.arange(ids:size(2))))
  for _, block in ipairs(self.h) do
    x = block.recompute and autograd.recompute(block, x) or block(x)
  end
  return head(self.ln_f(x), self.wte.weight)
end

---The cross-entropy of the logits, which are never held whole.
---@param ids zlua.Tensor
---@param labels zlua.Tensor the token that follows each id
---@param options table? those of `z.linear_cross_entropy`
---@return zlua.Tensor
function GPT2:loss(ids, labels, options)
  return self(
    ids,
    function(x, weight) return z.linear_cross_entropy(x, weight, labels, options) end
  )
end

return GPT2
