-- Pointwise ops that compose from others, and writes in place.
local arguments = require "zlua.tensor.arguments"
local native = require "zlua.native"

local ops = native.ops

---@class zlua.Tensor
local methods = {}

---@return zlua.Tensor
function methods:square() return self * self end

---@return zlua.Tensor
function methods:reciprocal() return 1 / self end

---@return zlua.Tensor
function methods:rsqrt() return 1 / self:sqrt() end

---log(1 + x), accurate near 0.
---@return zlua.Tensor
function methods:log1p()
  local sum = self + 1
  local rounded = sum:detach()
  local lost = (self:detach() - (rounded - 1)) / rounded
  return sum:log() + ops.where(lost:isfinite(), lost, 0)
end

---log(1 + exp(x)), without overflow.
---@return zlua.Tensor
function methods:softplus() return self:maximum(0) + (-self:abs()):exp():log1p() end

local slope_option = arguments.optional(1, "negative_slope")

---@param ... number|{ negative_slope: number } 0.01 by default
---@return zlua.Tensor
function methods:leaky_relu(...)
  local slope = slope_option(...) or 0.01
  arguments.that(type(slope) == "number", slope, "negative_slope", "a number")
  return ops.where(self:gt(0), self, self * slope)
end

local bound_options = arguments.optional(2, "min", "max")

---@param ... zlua.Operand?|{ min: zlua.Operand?, max: zlua.Operand? }
---@return zlua.Tensor
function methods:clamp(...)
  local x, low, high = self, bound_options(...)
  if not low and not high then arguments.fail("give min, max or both") end
  if low then x = x:maximum(low) end
  if high then x = x:minimum(high) end
  return x
end

---@return zlua.Tensor
function methods:isnan() return self:ne(self) end

---@return zlua.Tensor
function methods:isfinite() return self:detach():abs():lt(math.huge) end

local function truth(x) return arguments.tensor(x, "other"):to("bool") end

---@return zlua.Tensor
function methods:logical_not() return self:eq(0) end

---@param other zlua.Tensor
---@return zlua.Tensor
function methods:logical_and(other)
  local own = truth(self)
  return ops.where(own, truth(other), own)
end

---@param other zlua.Tensor
---@return zlua.Tensor
function methods:logical_or(other)
  local own = truth(self)
  return ops.where(own, own, truth(other))
end

---@param other zlua.Tensor
---@return zlua.Tensor
function methods:logical_xor(other) return truth(self):ne(truth(other)) end

---Writes `source`, broadcast and converted, into this tensor. No write is recorded for backward.
---@param source zlua.Operand
---@return zlua.Tensor self
function methods:copy_(source)
  ops.copy_(self, source)
  return self
end

---@param value number
---@return zlua.Tensor self
function methods:fill_(value) return self:copy_(arguments.scalar(self, value)) end

---@return zlua.Tensor self
function methods:zero_() return self:copy_(0) end

-- A half would lose a small change, so one that has a master starts from that.
local function update(x, op, other)
  local start = native.has_master(x) and x:master() or x
  local result = op(start, other)
  if result:dtype() ~= start:dtype() then
    arguments.fail("the result is %s, which this %s tensor cannot hold", result:dtype(), x:dtype())
  end
  return x:copy_(result)
end

---@param other zlua.Operand
---@return zlua.Tensor self
function methods:add_(other) return update(self, ops.add, other) end

---@param other zlua.Operand
---@return zlua.Tensor self
function methods:sub_(other) return update(self, ops.sub, other) end

---@param other zlua.Operand
---@return zlua.Tensor self
function methods:mul_(other) return update(self, ops.mul, other) end

---@param other zlua.Operand
---@return zlua.Tensor self
function methods:div_(other) return update(self, ops.div, other) end

return { methods = methods }
