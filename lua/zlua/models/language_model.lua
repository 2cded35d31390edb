-- What the built-in models share: a stack of blocks between token ids and a head.
local adapted_cross_entropy = require("zlua.tensor.loss").adapted_cross_entropy
local autograd = require "zlua.tensor.autograd"
local check = require "zlua.base.check"
local is_packed = require("zlua.data.batch").is_packed
local lora = require "zlua.nn.lora"
local mixture = require "zlua.models.mixture"
local nn = require "zlua.nn"
local without_padding = require "zlua.models.unpadded"
local z = require "zlua.tensor"

local parts = {}

---@param deviation number
---@param ... integer the shape
---@return zlua.Tensor
function parts.normal(deviation, ...) return nn.Parameter(z.randn(...) * deviation) end

---@param inputs integer
---@param outputs integer
---@param deviation number
---@param biased boolean?
---@return zlua.Module
function parts.linear(inputs, outputs, deviation, biased)
  local layer = nn.Linear(inputs, outputs, { bias = biased })
  layer.weight = parts.normal(deviation, outputs, inputs)
  layer.bias = layer.bias and nn.Parameter(z.zeros(outputs))
  return layer
end

---@param count integer
---@param width integer
---@param deviation number
---@return zlua.Module
function parts.embedding(count, width, deviation)
  local layer = nn.Embedding(count, width)
  layer.weight = parts.normal(deviation, count, width)
  return layer
end

---@param x zlua.Tensor [batch, positions, heads * width]
---@param width integer
---@return zlua.Tensor by_head [batch, positions, heads, width]
function parts.split_heads(x, width)
  return x:reshape(x:size(1), x:size(2), x:size(3) / width, width)
end

---Causal attention on [batch, heads, positions, width], after whatever the cache holds.
---@param layer zlua.Module with an `attention_dropout`, and any `window`, `score_scale` and `score_cap`
---@param q zlua.Tensor
---@param k zlua.Tensor
---@param v zlua.Tensor
---@param cache zlua.Cache?
---@param packed zlua.Tensor? the positions, if a sequence holds several examples
---@return zlua.Tensor joined [batch, positions, heads * width]
function parts.attend(layer, q, k, v, cache, packed)
  if cache then
    k, v = cache:extend(layer, k, v)
  end
  local dropout = layer.training and layer.attention_dropout or 0
  local y = z.attention(q, k, v, {
    causal = true,
    dropout = dropout,
    positions = packed,
    window = layer.window,
    scale = layer.score_scale,
    softcap = layer.score_cap,
  })
  return y:transpose(2, 3):reshape(y:size(1), y:size(3), y:size(2) * y:size(4))
end

---@param blocks zlua.Module[]
---@param x zlua.Tensor
---@param ... any what each block takes after x
---@return zlua.Tensor
---@return zlua.Routing[] routings of the blocks that have experts
function parts.run_blocks(blocks, x, ...)
  local routings = {}
  for _, block in ipairs(blocks) do
    if block.recompute then
      x, routings[#routings + 1] = autograd.recompute(block, x, ...)
    else
      x, routings[#routings + 1] = block(x, ...)
    end
  end
  return x, routings
end

---@param model zlua.Module
---@param x zlua.Tensor
---@param weight zlua.Tensor the head's
---@return zlua.Tensor
function parts.logits(model, x, weight)
  local head, cap = model.lm_head, model.logit_cap
  local logits = head and head.lora_A and head:forward(x) or z.linear(x, weight)
  return cap and (logits / cap):tanh() * cap or logits
end

local function cross_entropy(model, x, weight, labels, options)
  local head = model.lm_head
  local hidden = lora.hidden(head, x)
  if not hidden then return z.linear_cross_entropy(x, weight, labels, options) end
  return adapted_cross_entropy(x, weight, labels, hidden * head.lora_scale, head.lora_B, options)
end

---A subclass has `vocab_size`, `positions`, and `features(ids, positions, cache, packed)`, which
---returns the last hidden state, the head's weight and any routings. Its last two arguments are
---for `attend`.
local LanguageModel = nn.Module:extend("LanguageModel")
parts.LanguageModel = LanguageModel

local function check_unpacked(name, tensor)
  if not is_packed[tensor] then return end
  check.fail(
    "%s: these examples are packed, and would see each other; give the third result of "
      .. "micro_batch:read() as model:loss(ids, labels, { positions = positions })",
    name
  )
end

local function check_ids(model, ids, most)
  local name = model._class_name
  if check.tensor(ids, name, "the ids"):dim() == 2 and ids:size(2) <= most then return end
  local format = "%s: the ids must be [batch, positions] with at most %d positions, not [%s]"
  check.fail(format, name, math.min(most, model.positions), table.concat(ids:shape(), ", "))
end

local function check_positions(name, positions, ids)
  if positions == nil then return check_unpacked(name, ids) end
  local shape = table.concat(check.tensor(positions, name, "positions"):shape(), ", ")
  local expected = table.concat(ids:shape(), ", ")
  if shape ~= expected then
    check.fail("%s: positions must have the ids' shape, [%s], not [%s]", name, expected, shape)
  end
end

---@param ids zlua.Tensor int64 [batch, positions]
---@param head? fun(x: zlua.Tensor, weight: zlua.Tensor, routings: zlua.Routing[]?): zlua.Tensor
---@param cache zlua.Cache? of the tokens before these
---@param packed zlua.Tensor? each id's position in its example, where examples share a sequence
---@return zlua.Tensor logits [batch, positions, vocabulary], or what `head` makes instead
function LanguageModel:forward(ids, head, cache, packed)
  local name, seen = self._class_name, cache and cache.length or 0
  check_ids(self, ids, packed and math.huge or self.positions - seen)
  if head then check.callable(head, name, "the head (labels go to model:loss)") end
  check_positions(name, packed, ids)
  if packed and not cache and ids:size(2) > self.positions then
    check_ids(self, ids, packed:max():item() < self.positions and math.huge or self.positions)
  end
  local x, weight, routings =
    self:features(ids, packed or z.arange(seen, seen + ids:size(2)), cache, packed)
  if cache then cache.length = seen + ids:size(2) end
  if not head then return parts.logits(self, x, weight) end
  return head(x, weight, self.router_loss and routings)
end

---The cross-entropy of the logits, which are never held whole. In training, each labelled token
---also bears `router_loss` times the balancing loss of a mixture of experts.
---@param ids zlua.Tensor
---@param labels zlua.Tensor the token that follows each id
---@param options { reduction: string?, ignore_index: integer?, positions: zlua.Tensor? }? as for
---`z.linear_cross_entropy`, and the positions of a packed micro-batch
---@return zlua.Tensor
function LanguageModel:loss(ids, labels, options)
  options = check.options(options, "loss", "reduction", "ignore_index", "positions")
  if options.positions == nil then check_unpacked("loss", labels) end
  local of_head =
    { reduction = options.reduction, ignore_index = options.ignore_index, softcap = self.logit_cap }
  local function head(x, weight, routings)
    local loss = cross_entropy(self, x, weight, labels, of_head)
    if not (routings and self.training) then return loss end
    local is_label = labels:ne(options.ignore_index or -100)
    local balance = mixture.balance(self, routings, is_label)
    if not balance then return loss end
    if options.reduction == "none" then return loss + balance * is_label end
    return loss + (options.reduction == "sum" and balance * is_label:sum() or balance)
  end
  return self(ids, head, nil, options.positions)
end

---The log-probability of each label, or 0 where it is -100. The logits are never held whole, and
---nothing is computed after a row's last label.
---@param ids zlua.Tensor
---@param labels zlua.Tensor the token that follows each id
---@param options { positions: zlua.Tensor? }? those of a packed micro-batch
---@return zlua.Tensor float32 [batch, positions]
function LanguageModel:logprobs(ids, labels, options)
  local given = check.options(options, "logprobs", "positions").positions
  local function score(inputs, targets, positions)
    local function head(x, weight, routings)
      if routings and self.training then mixture.balance(self, routings, targets:ne(-100)) end
      return -cross_entropy(
        self,
        x,
        weight,
        targets,
        { reduction = "none", softcap = self.logit_cap }
      )
    end
    return self(inputs, head, nil, positions)
  end
  check.tensor(labels, "logprobs", "the labels")
  if given then return score(ids, labels, given) end
  check_ids(self, ids, self.positions)
  check_unpacked("logprobs", labels)
  local shape = table.concat(ids:shape(), ", ")
  if shape ~= table.concat(labels:shape(), ", ") or ids:numel() == 0 then
    local format =
      "logprobs: the ids and the labels must have one shape, not empty, but are [%s] and [%s]"
    check.fail(format, shape, table.concat(labels:shape(), ", "))
  end
  return without_padding(ids, labels, score)
end

return parts
