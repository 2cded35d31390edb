-- A tensor's operators and methods, from the ops that C declares.
local native = require "zlua.native"

local ops = native.ops
local Tensor = native.Tensor
local metatable = native.metatables.Tensor

local not_methods = {}
for name in ("zeros ones full rand randn arange cat where argtopk embedding linear layer_norm attention cross_entropy linear_cross_entropy"):gmatch("%S+") do
  not_methods[name] = true
end
for name, op in pairs(ops) do
  if not not_methods[name] then Tensor[name] = op end
end

function Tensor:copy_(source)
  ops.copy_(self, source)
  return self
end

metatable.__add, metatable.__sub = ops.add, ops.sub
metatable.__mul, metatable.__div, metatable.__pow = ops.mul, ops.div, ops.pow
function metatable.__unm(tensor) return ops.neg(tensor) end
function metatable.__len(tensor) return tensor:size(1) end

function metatable.__index(tensor, key)
  if type(key) == "number" then return ops.select(tensor, 1, key) end
  return Tensor[key]
end

function metatable.__newindex(tensor, position, value) ops.copy_(ops.select(tensor, 1, position), value) end

function Tensor:mean() return self:sum() / self:numel() end

local functions = { tensor = native.tensor }
for name, op in pairs(ops) do
  functions[name] = op
end

function Tensor:t() return self:transpose(1, 2) end

function Tensor:split(sizes, dim)
  dim = dim or 1
  local parts, start, total = {}, 1, self:size(dim)
  while start <= total do
    local length = type(sizes) == "table" and sizes[#parts + 1] or math.min(sizes, total - start + 1)
    parts[#parts + 1] = self:narrow(dim, start, length)
    start = start + length
  end
  return parts
end

local function reduce(losses, labels, options)
  if options.reduction == "none" then return losses end
  if options.reduction == "sum" then return losses:sum() end
  return losses:sum() / labels:ne(options.ignore_index or -100):sum()
end

function functions.cross_entropy(logits, labels, options)
  options = options or {}
  return reduce(ops.cross_entropy(logits, labels, { ignore_index = options.ignore_index }), labels, options)
end

function functions.linear_cross_entropy(x, weight, labels, options)
  options = options or {}
  return reduce(ops.linear_cross_entropy(x, weight, labels, { ignore_index = options.ignore_index }), labels, options)
end

function functions.mse_loss(x, target)
  local difference = x - target
  return (difference * difference):mean()
end

return functions
