-- Statistics and orderings along dims.
local arguments = require "zlua.tensor.arguments"
local ops = require("zlua.native").ops

---@class zlua.Tensor
local methods = {}

---A dim or a list of them (all by default), then `keepdim`; or either by name.
---@alias zlua.Reduction integer|integer[]|boolean|{ dim: integer|integer[]?, keepdim: boolean? }?

local reduction = arguments.optional(2, "dim", "keepdim")

local function count_along(x, dims)
  local count = 1
  for _, dim in ipairs(arguments.dims(x, dims)) do
    count = count * x:size(dim)
  end
  return count
end

local function drop_unless(keepdim, x, dims)
  return arguments.flag(keepdim, "keepdim") and x or x:squeeze(dims)
end

-- The dim is kept, with size 1.
local function best_index(x, dim, largest)
  if x:size(dim) == 0 then arguments.fail("there are no elements to choose from") end
  return ops.argtopk(x, 1, dim, largest, true)
end

local function peak(x, dims)
  for _, dim in ipairs(arguments.dims(x, dims)) do
    x = ops.gather(x, dim, best_index(x, dim, true))
  end
  return x
end

-- At 0 the slope is infinite, and PyTorch takes it as 0.
local function root(x, degree)
  local zero = x:eq(0)
  x = ops.where(zero, 1, x)
  return ops.where(zero, 0, degree == 2 and x:sqrt() or x ^ (1 / degree))
end

---@param ... zlua.Reduction
---@return zlua.Tensor
function methods:mean(...)
  local dims, keepdim = reduction(...)
  return self:sum(dims, keepdim) / count_along(self, dims)
end

local variance_options = arguments.optional(1, "dim", "keepdim", "correction")

---Divides by the count less `correction`, which is 1 by default.
---@param ... integer|integer[]|{ dim: integer|integer[]?, keepdim: boolean?, correction: integer? }
---@return zlua.Tensor
function methods:var(...)
  local dims, keepdim, correction = variance_options(...)
  local freedom = count_along(self, dims) - arguments.integer(correction or 1, "correction", 0)
  return (self - self:mean(dims, true)):square():sum(dims, keepdim) / math.max(freedom, 0)
end

---@param ... integer|integer[]|{ dim: integer|integer[]?, keepdim: boolean?, correction: integer? }
---@return zlua.Tensor
function methods:std(...) return root(self:var(...), 2) end

local norm_options = arguments.optional(3, "p", "dim", "keepdim")

---@param ... number|zlua.Reduction|{ p: number? } p, 2 by default, then a reduction's arguments
---@return zlua.Tensor
function methods:norm(...)
  local p, dims, keepdim = norm_options(...)
  p = p or 2
  arguments.that(type(p) == "number" and p >= 1, p, "p", "a number of at least 1")
  if p == math.huge then return drop_unless(keepdim, peak(self:abs(), dims), dims) end
  return root((p == 2 and self:square() or self:abs() ^ p):sum(dims, keepdim), p)
end

---@param ... zlua.Reduction
---@return zlua.Tensor
function methods:logsumexp(...)
  local dims, keepdim = reduction(...)
  if self:numel() == 0 then return self:sum(dims, keepdim):log() end
  local shift = peak(self:detach(), dims)
  shift = ops.where(shift:isfinite(), shift, 0)
  return drop_unless(keepdim, (self - shift):exp():sum(dims, true):log() + shift, dims)
end

---@param ... zlua.Reduction
---@return zlua.Tensor
function methods:any(...) return self:to("bool"):sum(reduction(...)):gt(0) end

---@param ... zlua.Reduction
---@return zlua.Tensor
function methods:all(...) return self:eq(0):sum(reduction(...)):eq(0) end

-- Without a dim, the index is into the flattened tensor.
local function extreme(x, largest, dim, keepdim)
  local source = dim == nil and x:flatten() or x
  local index = best_index(source, dim == nil and 1 or arguments.dim(x, dim), largest)
  local values, shape = ops.gather(source, dim or 1, index), x:shape()
  for _, reduced in ipairs(arguments.dims(x, dim)) do
    shape[reduced] = 1
  end
  return drop_unless(keepdim, values:reshape(shape), dim),
    drop_unless(keepdim, index:reshape(shape), dim)
end

local function extreme_values(x, largest, dim, keepdim)
  local values, index = extreme(x, largest, dim, keepdim)
  if dim == nil then return values end
  return values, index
end

---The largest element; or along one dim, the largest ones and their indices, from 0.
---@param ... zlua.Reduction
---@return zlua.Tensor values
---@return zlua.Tensor? indices
function methods:max(...) return extreme_values(self, true, reduction(...)) end

---@param ... zlua.Reduction
---@return zlua.Tensor values
---@return zlua.Tensor? indices
function methods:min(...) return extreme_values(self, false, reduction(...)) end

---@param ... zlua.Reduction
---@return zlua.Tensor
function methods:argmax(...) return (select(2, extreme(self:detach(), true, reduction(...)))) end

---@param ... zlua.Reduction
---@return zlua.Tensor
function methods:argmin(...) return (select(2, extreme(self:detach(), false, reduction(...)))) end

local topk_options = arguments.optional(2, "dim", "largest")

---The `k` largest along a dim, the last by default, best first.
---@param k integer
---@param ... integer|boolean|{ dim: integer?, largest: boolean? }
---@return zlua.Tensor values
---@return zlua.Tensor indices
function methods:topk(k, ...)
  local dim, largest = topk_options(...)
  local index = ops.argtopk(self, k, dim, largest)
  return ops.gather(self, dim or -1, index), index
end

local sort_options = arguments.optional(2, "dim", "descending")

---@param ... integer|boolean|{ dim: integer?, descending: boolean? }
---@return zlua.Tensor
function methods:argsort(...)
  local dim, descending = sort_options(...)
  return ops.argtopk(self, self:size(dim or -1), dim, arguments.flag(descending, "descending"))
end

---Sorts along a dim, the last by default. Equal elements keep their order.
---@param ... integer|boolean|{ dim: integer?, descending: boolean? }
---@return zlua.Tensor values
---@return zlua.Tensor indices
function methods:sort(...)
  local index = self:argsort(...)
  return ops.gather(self, sort_options(...) or -1, index), index
end

return { methods = methods }
