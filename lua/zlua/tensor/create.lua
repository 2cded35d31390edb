-- More ways to make a tensor, and to draw one.
local arguments = require "zlua.tensor.arguments"
local ops = require("zlua.native").ops

---@class zlua.Tensor
local methods = {}
---@class zlua
local functions = {}

local dtype_option = arguments.optional(0, "dtype")

---@param x zlua.Tensor
---@param value number
---@param options zlua.DtypeOption? the dtype is `x`'s by default
---@return zlua.Tensor
function functions.full_like(x, value, options)
  local dtype = dtype_option(options) or arguments.tensor(x, "input"):dtype()
  return ops.full(arguments.tensor(x, "input"):shape(), value, { dtype = dtype })
end

---@param x zlua.Tensor
---@param options zlua.DtypeOption?
---@return zlua.Tensor
function functions.zeros_like(x, options) return functions.full_like(x, 0, options) end

---@param x zlua.Tensor
---@param options zlua.DtypeOption?
---@return zlua.Tensor
function functions.ones_like(x, options) return functions.full_like(x, 1, options) end

---@param x zlua.Tensor
---@return zlua.Tensor
function functions.rand_like(x) return ops.rand(arguments.tensor(x, "input"):shape()) end

---@param x zlua.Tensor
---@return zlua.Tensor
function functions.randn_like(x) return ops.randn(arguments.tensor(x, "input"):shape()) end

local eye_options = arguments.optional(1, "columns", "dtype")

---@param rows integer
---@param ... integer|zlua.DtypeOption the number of columns, and options
---@return zlua.Tensor
function functions.eye(rows, ...)
  local columns, dtype = eye_options(...)
  local down = ops.arange(arguments.integer(rows, "rows", 0)):unsqueeze(2)
  local across = ops.arange(arguments.integer(columns or rows, "columns", 0))
  return down:eq(across):to(dtype or "float32")
end

---Whole numbers from `low` up to, but not including, `high`.
---@param low integer
---@param high integer at most 2^24 above `low`, which is how many values `z.rand` has
---@param shape integer[]
---@return zlua.Tensor
function functions.randint(low, high, shape)
  arguments.integer(low, "low")
  arguments.integer(high, "high", low + 1, low + 2 ^ 24)
  arguments.that(type(shape) == "table", shape, "the shape", "a list of sizes")
  return (ops.rand(shape) * (high - low)):to("int64") + low
end

---@param index zlua.Tensor int64, from 0
---@param classes integer
---@return zlua.Tensor encoded int64 with a new last dim
function functions.one_hot(index, classes)
  index = arguments.tensor(index, "the index"):unsqueeze(-1)
  local ones = arguments.valued(ops.ones, index:shape())
  local shape = index:shape()
  shape[#shape] = arguments.integer(classes, "the number of classes", 1)
  return arguments.valued(ops.zeros, shape):scatter_add(-1, index, ones):to("int64")
end

-- Counts the running totals that each draw has passed, by a binary search.
local function draw_with_replacement(weights, count)
  local totals, shape, classes = weights:cumsum(-1), weights:shape(), weights:size(-1)
  shape[#shape] = count
  local draws = arguments.valued(ops.rand, shape) * totals:narrow(-1, classes, 1)
  local passed = arguments.valued(ops.zeros, shape, { dtype = "int64" })
  for power = select(2, math.frexp(classes)) - 1, 0, -1 do
    local probe = (passed + 2 ^ power):minimum(classes)
    passed = ops.where(ops.gather(totals, -1, probe - 1):le(draws), probe, passed)
  end
  return passed
end

-- The largest of weight / exponential noise are a draw without replacement.
local function draw_without_replacement(weights, count)
  local noise = -arguments.valued(ops.rand, weights:shape()):maximum(2 ^ -25):log()
  return ops.argtopk(weights:log() - noise:log(), count)
end

local replacement_option = arguments.optional(1, "replacement")

---Draws indices, from 0, in proportion to the weights along the last dim.
---@param count integer
---@param ... boolean|{ replacement: boolean? }
---@return zlua.Tensor
function methods:multinomial(count, ...)
  local replacement = arguments.flag(replacement_option(...), "replacement")
  arguments.integer(count, "the count", 1)
  local weights = self:detach():to("float32")
  local needed = replacement and 1 or count
  if not weights:ge(0):all():item() or not weights:sum(-1):isfinite():all():item() then
    arguments.fail("the weights must be finite and not negative")
  elseif weights:gt(0):sum(-1):lt(needed):any():item() then
    arguments.fail("each row needs at least %d positive weight%s", needed, needed > 1 and "s" or "")
  end
  if not replacement then return draw_without_replacement(weights, count) end
  return draw_with_replacement(weights / weights:sum(-1, true), count)
end

return { methods = methods, functions = functions }
