-- Ops that rearrange, cut, join and pick elements.
local arguments = require "zlua.tensor.arguments"
local ops = require("zlua.native").ops

---@class zlua.Tensor
local methods = {}
---@class zlua
local functions = {}

local most_pieces = 2 ^ 20
local dim_option = arguments.optional(1, "dim")

local function list_of(...) return select("#", ...) == 1 and type(...) == "table" and ... or { ... } end

local function product(shape, first, last)
  local count = 1
  for dim = first, last do
    count = count * shape[dim]
  end
  return count
end

---The transpose of a matrix. A vector or a scalar is its own.
---@return zlua.Tensor
function methods:t()
  if self:dim() > 2 then
    arguments.fail("shape %s is not a matrix; use transpose", arguments.shape_text(self))
  end
  return self:dim() == 2 and self:transpose(1, 2) or self
end

---Merges a range of dims, all by default.
---@param first integer?
---@param last integer?
---@return zlua.Tensor
function methods:flatten(first, last)
  local x = self:dim() == 0 and self:reshape(1) or self
  first, last = arguments.dim(x, first or 1), arguments.dim(x, last or -1)
  if first > last then arguments.fail("dim %d comes after dim %d", first, last) end
  local shape = x:shape()
  shape[first] = product(shape, first, last)
  for _ = first + 1, last do
    table.remove(shape, first + 1)
  end
  return x:reshape(shape)
end

---Removes those of the dims, all by default, whose size is 1.
---@param ... integer|integer[]|{ dim: integer|integer[] }
---@return zlua.Tensor
function methods:squeeze(...)
  local shape, dims = self:shape(), arguments.dims(self, dim_option(...))
  table.sort(dims)
  for i = #dims, 1, -1 do
    if shape[dims[i]] == 1 then table.remove(shape, dims[i]) end
  end
  return self:reshape(shape)
end

---@param dim integer where the result has a new dim of size 1
---@return zlua.Tensor
function methods:unsqueeze(dim)
  local shape = self:shape()
  table.insert(shape, arguments.dim(self, dim, 1), 1)
  return self:reshape(shape)
end

local function piece_count(count)
  if count > most_pieces then arguments.fail("%d pieces are more than 2^20", count) end
  return count
end

---Views along a dim: of the listed sizes, or all of one size but for a shorter last one.
---@param sizes integer|integer[]
---@param ... integer|{ dim: integer } the first dim by default
---@return zlua.Tensor[]
function methods:split(sizes, ...)
  local dim = arguments.dim(self, dim_option(...) or 1)
  local total, listed = self:size(dim), type(sizes) == "table"
  local count = listed and #sizes or math.ceil(total / arguments.integer(sizes, "the size", 1))
  local pieces, used = {}, 0
  for i = 1, math.max(piece_count(count), 1) do
    local size = listed and arguments.integer(sizes[i], "each size", 0)
      or math.min(sizes --[[@as integer]], total - used)
    pieces[i] = self:narrow(dim, used + 1, size)
    used = used + size
  end
  if used < total then
    arguments.fail("the sizes add up to %d, but dim %d has %d", used, dim, total)
  end
  return pieces
end

---At most `count` views along a dim, of one size but for a shorter last one.
---@param count integer
---@param ... integer|{ dim: integer }
---@return zlua.Tensor[]
function methods:chunk(count, ...)
  local dim = dim_option(...) or 1
  local size = math.ceil(self:size(dim) / arguments.integer(count, "the count", 1))
  if size > 0 then return self:split(size, dim) end
  local pieces = {}
  for i = 1, piece_count(count) do
    pieces[i] = self:narrow(dim, 1, 0)
  end
  return pieces
end

---A view for each position of a dim, without that dim.
---@param ... integer|{ dim: integer }
---@return zlua.Tensor[]
function methods:unbind(...)
  local dim, pieces = dim_option(...) or 1, {}
  for i = 1, piece_count(self:size(dim)) do
    pieces[i] = self:select(dim, i)
  end
  return pieces
end

---Joins tensors of one shape along a new dim.
---@param tensors zlua.Tensor[]
---@param ... integer|{ dim: integer }
---@return zlua.Tensor
function functions.stack(tensors, ...)
  arguments.that(type(tensors) == "table", tensors, "tensors", "a list of tensors")
  local dim, pieces = dim_option(...) or 1, {}
  for i = 1, #tensors do
    local shape = arguments.shape_text(arguments.tensor(tensors[i], "each item"))
    local first = arguments.shape_text(tensors[1])
    if shape ~= first then
      arguments.fail("tensor %d has shape %s and the first %s", i, shape, first)
    end
    pieces[i] = tensors[i]:unsqueeze(dim)
  end
  return ops.cat(pieces, dim)
end

---PyTorch's `repeat`: copies side by side, with a count for each dim and for any new first ones.
---@param ... integer|integer[]
---@return zlua.Tensor
function methods:repeated(...)
  local counts = list_of(...)
  local x, shape = self, self:shape()
  if #counts < #shape then
    arguments.fail("shape %s needs a count for each dim", arguments.shape_text(self))
  end
  while #shape < #counts do
    x = x:unsqueeze(1)
    shape = x:shape()
  end
  for dim = 1, #shape do
    local count = arguments.integer(counts[dim], "each count", 0)
    x = x:reshape(product(shape, 1, dim - 1), 1, product(shape, dim, #shape)):expand(-1, count, -1)
    shape[dim] = shape[dim] * count
  end
  return x:clone():reshape(shape)
end

---@param dim integer
---@param index zlua.Tensor an int64 vector, from 0
---@return zlua.Tensor
function methods:index_select(dim, index)
  dim = arguments.dim(self, dim)
  if arguments.tensor(index, "the index"):dim() > 1 then
    arguments.fail("the index must be a vector, not of shape %s", arguments.shape_text(index))
  end
  local shape = self:shape()
  shape[dim] = index:numel()
  index = index:flatten()
  for _ = dim + 1, #shape do
    index = index:unsqueeze(2)
  end
  return ops.gather(self, dim, index:expand(shape))
end

---A copy with these dims reversed.
---@param ... integer|integer[]
---@return zlua.Tensor
function methods:flip(...)
  local dims = list_of(...)
  if #dims == 0 then arguments.fail("name the dims to reverse") end
  local x = self
  for _, dim in ipairs(arguments.dims(self, dims)) do
    x = x:index_select(dim, arguments.valued(ops.arange, x:size(dim) - 1, -1, -1))
  end
  return x
end

local value_option = arguments.optional(1, "value")

---@param amounts integer[] before and after the last dim, then the one before; negative ones cut
---@param ... number|{ value: number } 0 by default
---@return zlua.Tensor
function methods:pad(amounts, ...)
  local paired = type(amounts) == "table" and #amounts > 0 and #amounts % 2 == 0
  arguments.that(paired, amounts, "the amounts", "a list with two numbers for each padded dim")
  local x, value = self, arguments.scalar(self, value_option(...) or 0)
  for i = 1, #amounts / 2 do
    local before = arguments.integer(amounts[2 * i - 1], "each amount")
    local after = arguments.integer(amounts[2 * i], "each amount")
    local dim, shape = arguments.dim(x, -i), x:shape()
    local kept = shape[dim] + math.min(before, 0) + math.min(after, 0)
    local function border(size)
      shape[dim] = math.max(size, 0)
      return value:expand(shape)
    end
    local middle = x:narrow(dim, 1 - math.min(before, 0), kept)
    x = ops.cat({ border(before), middle, border(after) }, dim)
  end
  return x
end

local diagonal_option = arguments.optional(1, "diagonal")

local function triangle(x, compare, diagonal)
  local rows = arguments.valued(ops.arange, x:size(-2)):unsqueeze(2)
  local columns = arguments.valued(ops.arange, x:size(-1))
  local kept = compare(columns, rows + arguments.integer(diagonal or 0, "diagonal"))
  return ops.where(kept, x, arguments.scalar(x, 0))
end

---Zeros above a diagonal of the last two dims: the main one, or that many further up.
---@param ... integer|{ diagonal: integer }
---@return zlua.Tensor
function methods:tril(...) return triangle(self, ops.le, diagonal_option(...)) end

---Zeros below a diagonal.
---@param ... integer|{ diagonal: integer }
---@return zlua.Tensor
function methods:triu(...) return triangle(self, ops.ge, diagonal_option(...)) end

---@param mask zlua.Tensor bool, which broadcasts to this tensor
---@param value number
---@return zlua.Tensor
function methods:masked_fill(mask, value)
  mask = arguments.tensor(mask, "the mask"):expand(self:shape())
  return ops.where(mask, arguments.scalar(self, value), self)
end

return { methods = methods, functions = functions }
