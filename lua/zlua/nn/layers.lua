-- The common layers, with PyTorch's shapes and initial values.
local check = require "zlua.base.check"
local native = require "zlua.native"
local Parameter = require("zlua.nn.context").Parameter
local tensor = require "zlua.tensor"
local Module = require("zlua.nn.module").Module
local is_module = require("zlua.nn.module").is_module

local layers = {}

-- For `layer.forward(x)`, written with a dot, and `nn.Linear:init(3, 4)`, which has no layer.
local function check_self(self, name)
  if not is_module(self) then native.type_error(self, "nn." .. name, "self", "a layer") end
end

-- Only scaled and shifted, so that it also works on meta tensors.
local function uniform_parameter(fan_in, ...)
  local bound = 1 / math.sqrt(fan_in)
  return Parameter(tensor.rand(...) * (2 * bound) - bound)
end

layers.Linear = Module:extend("Linear")

---@param inputs integer
---@param outputs integer
---@param options { bias: boolean? }?
function layers.Linear:init(inputs, outputs, options)
  check_self(self, "Linear")
  check.integer(inputs, "nn.Linear", "the number of inputs", 1)
  check.integer(outputs, "nn.Linear", "the number of outputs", 1)
  options = check.options(options, "nn.Linear", "bias")
  local biased = check.boolean(options.bias, "nn.Linear", "bias", true)
  self.weight = uniform_parameter(inputs, outputs, inputs)
  if biased then self.bias = uniform_parameter(inputs, outputs) end
end

---@param x zlua.Tensor [..., inputs]
---@return zlua.Tensor
function layers.Linear:forward(x)
  check_self(self, "Linear")
  return tensor.linear(x, self.weight, self.bias)
end

layers.Embedding = Module:extend("Embedding")

---@param count integer
---@param width integer
function layers.Embedding:init(count, width)
  check_self(self, "Embedding")
  check.integer(count, "nn.Embedding", "the count", 1)
  check.integer(width, "nn.Embedding", "the width", 1)
  self.weight = Parameter(tensor.randn(count, width))
end

---@param ids zlua.Tensor int64, from 0
---@return zlua.Tensor
function layers.Embedding:forward(ids)
  check_self(self, "Embedding")
  return tensor.embedding(ids, self.weight)
end

layers.LayerNorm = Module:extend("LayerNorm")

---@param width integer
---@param options { eps: number?, bias: boolean? }?
function layers.LayerNorm:init(width, options)
  check_self(self, "LayerNorm")
  check.integer(width, "nn.LayerNorm", "the width", 1)
  options = check.options(options, "nn.LayerNorm", "eps", "bias")
  self.eps = check.number(options.eps or 1e-5, "nn.LayerNorm", "eps", 0)
  self.weight = Parameter(tensor.ones(width))
  if check.boolean(options.bias, "nn.LayerNorm", "bias", true) then
    self.bias = Parameter(tensor.zeros(width))
  end
end

---@param x zlua.Tensor [..., width]
---@return zlua.Tensor
function layers.LayerNorm:forward(x)
  check_self(self, "LayerNorm")
  return tensor.layer_norm(x, self.weight, self.bias, self.eps)
end

layers.RMSNorm = Module:extend("RMSNorm")

---@param width integer
---@param options { eps: number? }?
function layers.RMSNorm:init(width, options)
  check_self(self, "RMSNorm")
  check.integer(width, "nn.RMSNorm", "the width", 1)
  options = check.options(options, "nn.RMSNorm", "eps")
  self.eps = check.number(options.eps or 1e-6, "nn.RMSNorm", "eps", 0)
  self.weight = Parameter(tensor.ones(width))
end

---@param x zlua.Tensor [..., width]
---@return zlua.Tensor
function layers.RMSNorm:forward(x)
  check_self(self, "RMSNorm")
  return tensor.rms_norm(x, self.weight, self.eps)
end

layers.Dropout = Module:extend("Dropout")

---@param p number? the share of elements dropped, 0.5 by default
function layers.Dropout:init(p)
  check_self(self, "Dropout")
  self.p = check.number(p or 0.5, "nn.Dropout", "p", 0, 1)
end

---@param x zlua.Tensor
---@return zlua.Tensor
function layers.Dropout:forward(x)
  check_self(self, "Dropout")
  if not self.training or self.p == 0 then return x end
  return tensor.dropout(x, self.p)
end

local function convolution(name, rank, convolve)
  local class, caller = Module:extend(name), "nn." .. name

  ---@param inputs integer channels
  ---@param outputs integer channels
  ---@param size zlua.Extent
  ---@param options zlua.ConvOptions|{ bias: boolean? }?
  function class:init(inputs, outputs, size, options)
    check_self(self, name)
    options = check.options(options, caller, "stride", "padding", "dilation", "bias")
    local listed = type(size) == "table"
    check.that(
      not listed or #size == rank,
      size,
      caller,
      "the size",
      "a number, or a list of " .. rank
    )
    local fan_in = check.integer(inputs, caller, "the number of inputs", 1)
    local shape = { check.integer(outputs, caller, "the number of outputs", 1), inputs }
    for i = 1, rank do
      shape[2 + i] = check.integer(listed and size[i] or size, caller, "the size", 1)
      fan_in = fan_in * shape[2 + i]
    end
    local biased = check.boolean(options.bias, caller, "bias", true)
    self.weight = uniform_parameter(fan_in, shape)
    if biased then self.bias = uniform_parameter(fan_in, outputs) end
    self.options =
      { stride = options.stride, padding = options.padding, dilation = options.dilation }
  end

  ---@param x zlua.Tensor [batch, inputs, ...]
  ---@return zlua.Tensor
  function class:forward(x)
    check_self(self, name)
    return convolve(x, self.weight, self.bias, self.options)
  end

  return class
end

layers.Conv1d = convolution("Conv1d", 1, tensor.conv1d)
layers.Conv2d = convolution("Conv2d", 2, tensor.conv2d)

layers.BatchNorm = Module:extend("BatchNorm")

---@param channels integer
---@param options { eps: number?, momentum: number? }?
function layers.BatchNorm:init(channels, options)
  check_self(self, "BatchNorm")
  check.integer(channels, "nn.BatchNorm", "the number of channels", 1)
  options = check.options(options, "nn.BatchNorm", "eps", "momentum")
  self.eps = check.number(options.eps or 1e-5, "nn.BatchNorm", "eps", 0)
  self.momentum = check.number(options.momentum or 0.1, "nn.BatchNorm", "momentum", 0, 1)
  self.weight = Parameter(tensor.ones(channels))
  self.bias = Parameter(tensor.zeros(channels))
  self.running_mean = native.buffer(tensor.zeros(channels))
  self.running_var = native.buffer(tensor.ones(channels))
end

---@param x zlua.Tensor [batch, channels, ...]
---@return zlua.Tensor
function layers.BatchNorm:forward(x)
  check_self(self, "BatchNorm")
  local channels = self.weight:size(1)
  if check.tensor(x, "nn.BatchNorm", "the input"):dim() < 2 or x:size(2) ~= channels then
    check.fail(
      "nn.BatchNorm: the input must be [batch, %d, ...], not [%s]",
      channels,
      table.concat(x:shape(), ", ")
    )
  end
  local by_channel = x:transpose(2, -1)
  local mean, variance = self.running_mean, self.running_var
  if self.training then
    local count, momentum = x:numel() / channels, self.momentum
    if count < 2 then check.fail("nn.BatchNorm: training needs several values for each channel") end
    local rows = by_channel:reshape(count, channels)
    mean, variance = rows:mean(1), rows:var(1, { correction = 0 })
    self.running_mean:copy_(self.running_mean * (1 - momentum) + mean:detach() * momentum)
    local unbiased = variance:detach() * (count / (count - 1))
    self.running_var:copy_(self.running_var * (1 - momentum) + unbiased * momentum)
  end
  local scale = self.weight / (variance + self.eps):sqrt()
  return ((by_channel - mean) * scale + self.bias):transpose(2, -1)
end

layers.Sequential = Module:extend("Sequential")

---@param ... zlua.Module|function|(zlua.Module|function)[] the steps, or one list of them
function layers.Sequential:init(...)
  check_self(self, "Sequential")
  local listed = select("#", ...) == 1 and type(...) == "table" and not getmetatable(...)
  local steps = listed and ... or { ... }
  for i = 1, listed and #steps or select("#", ...) do
    self[i] = check.callable(steps[i], "nn.Sequential", "step " .. i)
  end
end

---@param x any
---@return any
function layers.Sequential:forward(x)
  check_self(self, "Sequential")
  for _, step in ipairs(self) do
    x = step(x)
  end
  return x
end

-- A module whose arguments are the function's, after the input.
local function stateless(name, fn)
  local class = Module:extend(name)
  function class:init(...)
    check_self(self, name)
    self.arguments = { n = select("#", ...), ... }
  end
  function class:forward(x)
    check_self(self, name)
    return fn(x, unpack(self.arguments, 1, self.arguments.n))
  end
  return class
end

layers.ReLU = stateless("ReLU", tensor.relu)
layers.LeakyReLU = stateless("LeakyReLU", tensor.leaky_relu)
layers.GELU = stateless("GELU", tensor.gelu)
layers.SiLU = stateless("SiLU", tensor.silu)
layers.Tanh = stateless("Tanh", tensor.tanh)
layers.Sigmoid = stateless("Sigmoid", tensor.sigmoid)
layers.MaxPool2d = stateless("MaxPool2d", tensor.max_pool2d)
layers.AvgPool2d = stateless("AvgPool2d", tensor.avg_pool2d)
layers.Flatten = stateless(
  "Flatten",
  function(x, first, ...) return tensor.flatten(x, first or 2, ...) end
)

return layers
