-- Convolution and pooling on [batch, channels, ...], from sliding windows.
local arguments = require "zlua.tensor.arguments"
local ops = require("zlua.native").ops

---@class zlua
local functions = {}

---@alias zlua.Extent integer|integer[] one number, or one for each dim after the channels
---@alias zlua.ConvOptions { stride: zlua.Extent?, padding: zlua.Extent?, dilation: zlua.Extent? }
---@alias zlua.PoolOptions { stride: zlua.Extent?, padding: zlua.Extent? }

local function extents(value, rank, what, least)
  local listed, list = type(value) == "table", {}
  arguments.that(not listed or #value == rank, value, what, "a number, or a list of " .. rank)
  for i = 1, rank do
    list[i] = arguments.integer(listed and value[i] or value, what, least)
  end
  return list
end

local function require_rank(x, rank, what, layout)
  if arguments.tensor(x, what):dim() == rank + 2 then return end
  local sizes = rank == 1 and "length" or "height, width"
  arguments.fail("%s must be [%s, %s], not %s", what, layout, sizes, arguments.shape_text(x))
end

-- [batch, channels, positions..., window...]
local function windows(x, size, stride, padding, dilation, fill)
  local rank = #size
  stride, padding = extents(stride, rank, "stride", 1), extents(padding or 0, rank, "padding", 0)
  dilation = extents(dilation or 1, rank, "dilation", 1)
  local amounts = {}
  for i = 1, 2 * rank do
    amounts[i] = padding[rank + 1 - math.ceil(i / 2)]
  end
  if math.max(unpack(amounts)) > 0 then x = x:pad(amounts, fill) end
  for i = 1, rank do
    x = x:unfold(2 + i, (size[i] - 1) * dilation[i] + 1, stride[i])
    x = x:narrow(-1, 1, size[i], dilation[i])
  end
  return x
end

local conv_options = arguments.optional(1, "bias", "stride", "padding", "dilation")
local channels_by_window = { { 1, 3, 2, 4 }, { 1, 3, 4, 2, 5, 6 } }
local channels_second = { { 1, 3, 2 }, { 1, 4, 2, 3 } }

local function convolve(rank, x, weight, ...)
  local bias, stride, padding, dilation = conv_options(...)
  require_rank(x, rank, "the input", "batch, channels")
  require_rank(weight, rank, "the weight", "outputs, channels")
  if x:size(2) ~= weight:size(2) then
    arguments.fail("the weight takes %d channels, but the input has %d", weight:size(2), x:size(2))
  end
  local patches = windows(x, { unpack(weight:shape(), 3) }, stride or 1, padding, dilation, 0)
  patches = patches:permute(channels_by_window[rank]):flatten(rank + 2)
  return ops.linear(patches, weight:flatten(2), bias):permute(channels_second[rank])
end

---@param x zlua.Tensor [batch, channels, length]
---@param weight zlua.Tensor [outputs, channels, size]
---@param ... zlua.Tensor?|zlua.ConvOptions a bias, and options
---@return zlua.Tensor
function functions.conv1d(x, weight, ...) return convolve(1, x, weight, ...) end

---@param x zlua.Tensor [batch, channels, height, width]
---@param weight zlua.Tensor [outputs, channels, height, width]
---@param ... zlua.Tensor?|zlua.ConvOptions a bias, and options
---@return zlua.Tensor
function functions.conv2d(x, weight, ...) return convolve(2, x, weight, ...) end

local pool_options = arguments.optional(0, "stride", "padding")

local function pools(rank, x, size, options, fill)
  local stride, padding = pool_options(options)
  require_rank(x, rank, "the input", "batch, channels")
  size = extents(size, rank, "the size", 1)
  for i, amount in ipairs(extents(padding or 0, rank, "padding", 0)) do
    if 2 * amount > size[i] then arguments.fail("padding must be at most half of the size") end
  end
  return windows(x, size, stride or size, padding, 1, fill):flatten(rank + 3)
end

---@param x zlua.Tensor [batch, channels, length]
---@param size integer
---@param options zlua.PoolOptions? the stride is the size by default
---@return zlua.Tensor
function functions.max_pool1d(x, size, options)
  return (pools(1, x, size, options, -math.huge):max(-1))
end

---@param x zlua.Tensor [batch, channels, height, width]
---@param size zlua.Extent
---@param options zlua.PoolOptions?
---@return zlua.Tensor
function functions.max_pool2d(x, size, options)
  return (pools(2, x, size, options, -math.huge):max(-1))
end

---@param x zlua.Tensor [batch, channels, length]
---@param size integer
---@param options zlua.PoolOptions?
---@return zlua.Tensor
function functions.avg_pool1d(x, size, options) return pools(1, x, size, options, 0):mean(-1) end

---@param x zlua.Tensor [batch, channels, height, width]
---@param size zlua.Extent
---@param options zlua.PoolOptions?
---@return zlua.Tensor
function functions.avg_pool2d(x, size, options) return pools(2, x, size, options, 0):mean(-1) end

return { functions = functions }
