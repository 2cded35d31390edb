-- The common layers, with PyTorch's shapes and initial values.
local check = require "zlua.check"
local native = require "zlua.native"
local tensor = require "zlua.tensor"
local Module = require("zlua.nn.module").Module

local layers = {}

-- Only scaled and shifted, so that it also works on meta tensors.
local function uniform_parameter(fan_in, ...)
  local bound = 1 / math.sqrt(fan_in)
  return native.parameter(tensor.rand(...) * (2 * bound) - bound)
end

layers.Linear = Module:extend("Linear")

---@param inputs integer
---@param outputs integer
---@param options { bias: boolean? }?
function layers.Linear:init(inputs, outputs, options)
  check.integer(inputs, "nn.Linear", "the number of inputs", 1)
  check.integer(outputs, "nn.Linear", "the number of outputs", 1)
  options = check.options(options, "nn.Linear", "bias")
  local biased = check.boolean(options.bias, "nn.Linear", "bias", true)
  self.weight = uniform_parameter(inputs, outputs, inputs)
  if biased then self.bias = uniform_parameter(inputs, outputs) end
end

---@param x zlua.Tensor [..., inputs]
---@return zlua.Tensor
function layers.Linear:forward(x) return tensor.linear(x, self.weight, self.bias) end

layers.Embedding = Module:extend("Embedding")

---@param count integer
---@param width integer
function layers.Embedding:init(count, width)
  check.integer(count, "nn.Embedding", "the count", 1)
  check.integer(width, "nn.Embedding", "the width", 1)
  self.weight = native.parameter(tensor.randn(count, width))
end

---@param ids zlua.Tensor int64, from 0
---@return zlua.Tensor
function layers.Embedding:forward(ids) return tensor.embedding(ids, self.weight) end

layers.LayerNorm = Module:extend("LayerNorm")

---@param width integer
---@param options { eps: number?, bias: boolean? }?
function layers.LayerNorm:init(width, options)
  check.integer(width, "nn.LayerNorm", "the width", 1)
  options = check.options(options, "nn.LayerNorm", "eps", "bias")
  self.eps = check.number(options.eps or 1e-5, "nn.LayerNorm", "eps", 0)
  self.weight = native.parameter(tensor.ones(width))
  if check.boolean(options.bias, "nn.LayerNorm", "bias", true) then
    self.bias = native.parameter(tensor.zeros(width))
  end
end

---@param x zlua.Tensor [..., width]
---@return zlua.Tensor
function layers.LayerNorm:forward(x) return tensor.layer_norm(x, self.weight, self.bias, self.eps) end

layers.Dropout = Module:extend("Dropout")

---@param p number? the share of elements dropped, 0.5 by default
function layers.Dropout:init(p) self.p = check.number(p or 0.5, "nn.Dropout", "p", 0, 1) end

---@param x zlua.Tensor
---@return zlua.Tensor
function layers.Dropout:forward(x)
  if not self.training or self.p == 0 then return x end
  return tensor.dropout(x, self.p)
end

return layers
