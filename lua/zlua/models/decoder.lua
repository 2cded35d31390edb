-- The decoder of Llama and its relatives. A family's description says how its blocks differ.
local Mixture = require("zlua.models.mixture").Mixture
local nn = require "zlua.nn"
local parts = require "zlua.models.language_model"
local rope = require "zlua.models.rope"
local z = require "zlua.tensor"

-- Its weight is stored less 1.
local OffsetNorm = nn.RMSNorm:extend("OffsetRMSNorm")

---@param width integer
---@param options { eps: number }
function OffsetNorm:init(width, options)
  self.eps, self.weight = options.eps, nn.Parameter(z.zeros(width))
end

---@param x zlua.Tensor
---@return zlua.Tensor
function OffsetNorm:forward(x) return z.rms_norm(x, self.weight + 1, self.eps) end

local function rms_norm(width, config, traits)
  return (traits.offset_norms and OffsetNorm or nn.RMSNorm)(width, { eps = config.rms_norm_eps })
end

local function linear(inputs, outputs, config, biased)
  return parts.linear(inputs, outputs, config.initializer_range, biased == true)
end

local function through(module, x) return module and module(x) or x end

local Attention = nn.Module:extend("Attention")

---@param config zlua.DecoderConfig
---@param traits zlua.Traits
function Attention:init(config, traits)
  local width, head_width = config.hidden_size, config.head_dim
  local queries = config.num_attention_heads * head_width
  local keys = config.num_key_value_heads * head_width
  self.head_width, self.attention_dropout = head_width, config.attention_dropout
  self.window, self.score_scale, self.score_cap =
    traits.window, traits.score_scale, traits.score_cap
  if traits.fused then
    self.qkv_proj, self.sizes =
      linear(width, queries + 2 * keys, config, traits.qkv_bias), { queries, keys, keys }
  else
    self.q_proj = linear(width, queries, config, traits.qkv_bias)
    self.k_proj = linear(width, keys, config, traits.qkv_bias)
    self.v_proj = linear(width, keys, config, traits.qkv_bias)
  end
  self.o_proj = linear(queries, width, config, traits.output_bias)
  self.norms_each_head = traits.qk_norms == "head"
  if traits.qk_norms then
    self.q_norm = rms_norm(self.norms_each_head and head_width or queries, config, traits)
    self.k_norm = rms_norm(self.norms_each_head and head_width or keys, config, traits)
  end
end

---@param x zlua.Tensor [batch, positions, width]
---@param cos zlua.Tensor? nil in a block without RoPE
---@param sin zlua.Tensor?
---@param ... any the cache and the packed positions
---@return zlua.Tensor
function Attention:forward(x, cos, sin, ...)
  local function by_head(t, norm)
    if not self.norms_each_head then t = through(norm, t) end
    t = parts.split_heads(t, self.head_width)
    return (self.norms_each_head and through(norm, t) or t):transpose(2, 3)
  end
  local function turned(t) return cos and z.rope(t, cos, sin, { width = 2 * cos:size(-1) }) or t end
  local fused = self.qkv_proj and self.qkv_proj(x):split(self.sizes, 3) or {}
  local q = turned(by_head(fused[1] or self.q_proj(x), self.q_norm))
  local k = turned(by_head(fused[2] or self.k_proj(x), self.k_norm))
  return self.o_proj(parts.attend(self, q, k, by_head(fused[3] or self.v_proj(x)), ...))
end

local MLP = nn.Module:extend("MLP")

---@param config zlua.DecoderConfig
---@param traits zlua.Traits
---@param inner integer
function MLP:init(config, traits, inner)
  local width, names = config.hidden_size, traits.names
  self.names, self.is_gelu = names, traits.activation == "gelu"
  if traits.fused then
    self.gate_up_proj = linear(width, 2 * inner, config, traits.mlp_bias)
  else
    self[names.gate] = linear(width, inner, config, traits.mlp_bias)
    self[names.up] = linear(width, inner, config, traits.mlp_bias)
  end
  self[names.down] = linear(inner, width, config, traits.mlp_bias)
end

---@param x zlua.Tensor
---@return zlua.Tensor
function MLP:forward(x)
  local names, fused = self.names, self.gate_up_proj and self.gate_up_proj(x):chunk(2, -1) or {}
  local gate, up = fused[1] or self[names.gate](x), fused[2] or self[names.up](x)
  local gated = self.is_gelu and gate:gelu { approximate = "tanh" } * up or z.swiglu(gate, up)
  return self[names.down](gated)
end

local Block = nn.Module:extend("Block")

---@param config zlua.DecoderConfig
---@param traits zlua.Traits
function Block:init(config, traits)
  local names, routing = traits.names, traits.experts
  self.names, self.rope, self.branch_scale = names, traits.rope, traits.branch_scale
  self.self_attn, self.branch_dropout, self.recompute =
    Attention(config, traits), traits.dropout, false
  if routing then
    local experts = {}
    for i = 1, routing.count do
      experts[i] = MLP(config, traits, routing.width)
    end
    self[names.mlp] = Mixture(linear(config.hidden_size, routing.count, config), experts, routing)
  else
    self[names.mlp] = MLP(config, traits, config.intermediate_size)
  end
  for _, place in ipairs { "before_attention", "after_attention", "before_mlp", "after_mlp" } do
    if names[place] then self[names[place]] = rms_norm(config.hidden_size, config, traits) end
  end
end

local function add_branch(block, x, norm_name, y, routing)
  y = through(block[norm_name], y)
  if block.training and (block.branch_dropout or 0) > 0 then
    y = z.dropout(y, block.branch_dropout)
  end
  return x + (block.branch_scale and y * block.branch_scale or y), routing
end

---@param x zlua.Tensor
---@param tables table<zlua.RopeSettings, zlua.Tensor[]> the cosines and sines of each kind of RoPE
---@param ... any the cache and the packed positions
---@return zlua.Tensor
---@return zlua.Routing? routing in a mixture of experts
function Block:forward(x, tables, ...)
  local names, turns = self.names, tables[self.rope] or {}
  local attended = self.self_attn(through(self[names.before_attention], x), turns[1], turns[2], ...)
  x = add_branch(self, x, names.after_attention, attended)
  return add_branch(self, x, names.after_mlp, self[names.mlp](through(self[names.before_mlp], x)))
end

local Decoder = parts.LanguageModel:extend("Decoder")

---@param config zlua.DecoderConfig
---@param traits zlua.Traits[] of each block; the first's also hold for the model
function Decoder:init(config, traits)
  local width, vocab_size, first = config.hidden_size, config.vocab_size, traits[1]
  self.config, self.vocab_size = config, vocab_size
  self.positions, self.longest_short = config.max_position_embeddings, rope.longest_short(config)
  self.embedding_scale = first.embedding_scale
  self.logit_scale, self.logit_cap = first.logit_scale, first.logit_cap
  self.embed_tokens = parts.embedding(vocab_size, width, config.initializer_range)
  self.layers = {}
  for i, own in ipairs(traits) do
    self.layers[i] = Block(config, own)
    if own.experts then self.router_loss = 0 end
  end
  self.norm = rms_norm(width, config, first)
  if not config.tie_word_embeddings then self.lm_head = linear(width, vocab_size, config) end
end

-- For each token, whether its example goes past the limit.
local function in_long_examples(packed, limit)
  local rows = packed:totable()
  for _, row in ipairs(rows) do
    local goes_past = false
    for at = #row, 1, -1 do
      local position = row[at]
      goes_past = goes_past or position >= limit
      row[at], goes_past = goes_past, goes_past and position > 0
    end
  end
  return z.tensor(rows):unsqueeze(-1)
end

-- LongRoPE's frequencies depend on how long a text is. Packed examples and generated texts each
-- count by themselves, so the answer may be a tensor.
local function is_long(model, ids, cache, packed)
  local limit = model.longest_short
  if not limit then return false end
  if not cache then
    return ids:size(2) > limit and (not packed or in_long_examples(packed, limit))
  end
  local is_first_long = cache.totals[1] > limit
  for _, total in ipairs(cache.totals) do
    if (total > limit) ~= is_first_long then
      return z.tensor(cache.totals):gt(limit):reshape(-1, 1, 1)
    end
  end
  return is_first_long
end

local function rope_tables(scaling, config, positions, long)
  if type(long) == "boolean" then return rope.tables(scaling, config, positions, long) end
  local far = rope.tables(scaling, config, positions, true)
  local near = rope.tables(scaling, config, positions, false)
  return { z.where(long, far[1], near[1]), z.where(long, far[2], near[2]) }
end

---@param ids zlua.Tensor
---@param positions zlua.Tensor
---@param ... any the cache and the packed positions
---@return zlua.Tensor features
---@return zlua.Tensor head
---@return zlua.Routing[] routings
function Decoder:features(ids, positions, ...)
  local x, padding = self.embed_tokens(ids), self.config.pad_token_id
  -- As in transformers, looking up the padding token gives its embedding no gradient.
  if padding and x:requires_grad() then
    x = z.where(ids:eq(padding % self.vocab_size):unsqueeze(-1), x:detach(), x)
  end
  if self.embedding_scale then x = x * self.embedding_scale end
  local tables, long = {}, is_long(self, ids, ...)
  for _, block in ipairs(self.layers) do
    if block.rope and not tables[block.rope] then
      tables[block.rope] = rope_tables(block.rope, self.config, positions, long)
    end
  end
  local last, routings = parts.run_blocks(self.layers, x, tables, ...)
  x = self.norm(last)
  if self.logit_scale then x = x * self.logit_scale end
  return x, (self.lm_head or self.embed_tokens).weight, routings
end

return Decoder
