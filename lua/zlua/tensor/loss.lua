-- Losses. Each is the mean over its terms, unless `reduction` is "sum" or "none".
local arguments = require "zlua.tensor.arguments"
local ops = require("zlua.native").ops

---@class zlua
local functions = {}

---@alias zlua.LossOptions { reduction: "mean"|"sum"|"none"? }
---@alias zlua.LabelOptions { reduction: "mean"|"sum"|"none"?, ignore_index: integer? }

local function checked(reduction)
  local known = reduction == nil or reduction == "mean" or reduction == "sum" or reduction == "none"
  return arguments.that(known, reduction, "reduction", '"mean", "sum" or "none"') or "mean"
end

local label_options = arguments.optional(0, "reduction", "ignore_index")
local head_options = arguments.optional(0, "reduction", "ignore_index", "softcap")

local function label_loss(labels, per_label, reduction, ignored, softcap)
  reduction, ignored = checked(reduction), ignored or -100
  local losses = per_label { ignore_index = ignored, softcap = softcap }
  if reduction == "none" then return losses end
  return reduction == "sum" and losses:sum() or losses:sum() / labels:ne(ignored):sum()
end

---@param logits zlua.Tensor [..., classes]
---@param labels zlua.Tensor int64 [...], from 0; `ignore_index` (-100) marks those left out
---@param options zlua.LabelOptions?
---@return zlua.Tensor
function functions.cross_entropy(logits, labels, options)
  local function per_label(settings) return ops.cross_entropy(logits, labels, settings) end
  return label_loss(labels, per_label, label_options(options))
end

---The cross-entropy of `z.linear(x, weight)`, whose logits are never held in one piece.
---@param x zlua.Tensor [..., width]
---@param weight zlua.Tensor [classes, width]
---@param labels zlua.Tensor
---@param options zlua.LabelOptions|{ softcap: number? }|nil a cap c makes a logit c tanh(logit / c)
---@return zlua.Tensor
function functions.linear_cross_entropy(x, weight, labels, options)
  local function per_label(settings) return ops.linear_cross_entropy(x, weight, labels, settings) end
  return label_loss(labels, per_label, head_options(options))
end

---Likewise, of `z.linear(x, weight) + z.linear(hidden, up)`.
---@param x zlua.Tensor
---@param weight zlua.Tensor
---@param labels zlua.Tensor
---@param hidden zlua.Tensor [..., rank]
---@param up zlua.Tensor [classes, rank]
---@param options zlua.LabelOptions|{ softcap: number? }
---@return zlua.Tensor
local function adapted_cross_entropy(x, weight, labels, hidden, up, options)
  local function per_label(settings)
    return ops.adapted_cross_entropy(x, weight, labels, hidden, up, settings)
  end
  return label_loss(labels, per_label, head_options(options))
end

local reduction_option = arguments.optional(0, "reduction")

-- Broadcasting [n, 1] against [n] would quietly compare every pair.
local function pointwise_loss(x, target, options, per_element)
  local reduction = checked(reduction_option(options))
  local shape = arguments.shape_text(arguments.tensor(x, "the input"))
  local target_shape = arguments.shape_text(arguments.tensor(target, "the target"))
  if shape ~= target_shape then
    arguments.fail("the input has shape %s and the target %s", shape, target_shape)
  end
  local losses = per_element(x, target)
  if reduction == "none" then return losses end
  return reduction == "sum" and losses:sum() or losses:mean()
end

local function squared_error(x, target) return (x - target):square() end
local function absolute_error(x, target) return (x - target):abs() end
local function logistic_error(x, target)
  return x:maximum(0) - x * target + x:abs():neg():exp():log1p()
end

---@param x zlua.Tensor
---@param target zlua.Tensor of the same shape
---@param options zlua.LossOptions?
---@return zlua.Tensor
function functions.mse_loss(x, target, options)
  return pointwise_loss(x, target, options, squared_error)
end

---@param x zlua.Tensor
---@param target zlua.Tensor of the same shape
---@param options zlua.LossOptions?
---@return zlua.Tensor
function functions.l1_loss(x, target, options)
  return pointwise_loss(x, target, options, absolute_error)
end

---@param logits zlua.Tensor
---@param target zlua.Tensor probabilities, of the same shape
---@param options zlua.LossOptions?
---@return zlua.Tensor
function functions.binary_cross_entropy_with_logits(logits, target, options)
  return pointwise_loss(logits, target, options, logistic_error)
end

return { functions = functions, adapted_cross_entropy = adapted_cross_entropy }
