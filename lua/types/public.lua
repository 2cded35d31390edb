---@meta
-- The public names that loops copy into `z` and `z.nn`, where an editor cannot follow them.

---@class zlua.Layer: zlua.Module
---@overload fun(x: zlua.Tensor): zlua.Tensor

---A class whose arguments are those of the function that it applies, after the input.
---@alias zlua.PlainLayer zlua.Module|fun(...: any): zlua.Layer

---@class zlua.nn
---@field Linear zlua.Module|fun(inputs: integer, outputs: integer, options: { bias: boolean? }?): zlua.Layer
---@field Embedding zlua.Module|fun(count: integer, width: integer): zlua.Layer
---@field LayerNorm zlua.Module|fun(width: integer, options: { eps: number?, bias: boolean? }?): zlua.Layer
---@field RMSNorm zlua.Module|fun(width: integer, options: { eps: number? }?): zlua.Layer
---@field BatchNorm zlua.Module|fun(channels: integer, options: { eps: number?, momentum: number? }?): zlua.Layer
---@field Dropout zlua.Module|fun(p: number?): zlua.Layer
---@field Conv1d zlua.Module|fun(inputs: integer, outputs: integer, size: zlua.Extent, options: zlua.ConvOptions|{ bias: boolean? }?): zlua.Layer
---@field Conv2d zlua.Module|fun(inputs: integer, outputs: integer, size: zlua.Extent, options: zlua.ConvOptions|{ bias: boolean? }?): zlua.Layer
---@field Sequential zlua.Module|fun(...: any): zlua.Layer
---@field ReLU zlua.PlainLayer
---@field LeakyReLU zlua.PlainLayer
---@field GELU zlua.PlainLayer
---@field SiLU zlua.PlainLayer
---@field Tanh zlua.PlainLayer
---@field Sigmoid zlua.PlainLayer
---@field MaxPool2d zlua.PlainLayer
---@field AvgPool2d zlua.PlainLayer
---@field Flatten zlua.PlainLayer

---@class zlua.Tensor
local Tensor = {}

---@class zlua
local z = {}

z.all = Tensor.all
z.any = Tensor.any
z.argmax = Tensor.argmax
z.argmin = Tensor.argmin
z.argsort = Tensor.argsort
z.clamp = Tensor.clamp
z.flatten = Tensor.flatten
z.flip = Tensor.flip
z.index_select = Tensor.index_select
z.isfinite = Tensor.isfinite
z.isnan = Tensor.isnan
z.leaky_relu = Tensor.leaky_relu
z.log1p = Tensor.log1p
z.logical_and = Tensor.logical_and
z.logical_not = Tensor.logical_not
z.logical_or = Tensor.logical_or
z.logical_xor = Tensor.logical_xor
z.logsumexp = Tensor.logsumexp
z.masked_fill = Tensor.masked_fill
z.max = Tensor.max
z.mean = Tensor.mean
z.min = Tensor.min
z.multinomial = Tensor.multinomial
z.norm = Tensor.norm
z.pad = Tensor.pad
z.reciprocal = Tensor.reciprocal
z.repeated = Tensor.repeated
z.rsqrt = Tensor.rsqrt
z.softplus = Tensor.softplus
z.sort = Tensor.sort
z.split = Tensor.split
z.square = Tensor.square
z.squeeze = Tensor.squeeze
z.std = Tensor.std
z.t = Tensor.t
z.topk = Tensor.topk
z.tril = Tensor.tril
z.triu = Tensor.triu
z.unbind = Tensor.unbind
z.unsqueeze = Tensor.unsqueeze
z.var = Tensor.var
