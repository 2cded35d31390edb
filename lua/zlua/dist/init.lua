-- Ranks, and collectives on numbers and tensors. Each returns a new value, which has no gradient.
local check = require "zlua.base.check"
local native = require "zlua.native"

local layouts = require "zlua.dist.layouts"

local dist = {
  Replicate = native.replicate,
  distribute = layouts.distribute,
  register = layouts.register,
  stats = native.traffic,
}

local world = native.process_group

native.metatables.ProcessGroup.__tostring = function(group)
  return ("ProcessGroup(rank %d of %d)"):format(group:rank(), group:size())
end

---This process's rank in the job, from 0.
---@return integer
function dist.rank() return world():rank() end

---@return integer
function dist.size() return world():size() end

---Each is in seconds, and 0 means never.
---@class zlua.WaitOptions
---@field patience number? after which a waiting rank says whom it waits for (30)
---@field timeout number? after which it gives up (1800)
---@field silence number? after which a rank that does not answer is unreachable (20)

---Changes how long this rank waits for others.
---@param options zlua.WaitOptions
function dist.configure(options)
  options = check.options(options, "z.dist.configure", "patience", "timeout", "silence")
  for key, seconds in pairs(options) do
    check.number(seconds, "z.dist.configure", key, 0)
  end
  native.set_waits(options)
end

local function gather_number(value, group, caller, purpose)
  check.that(type(value) == "number", value, caller, "the value", "a number or a tensor")
  return native.gather_numbers(group, { value }, purpose)
end

local function add(a, b) return a + b end
-- Unlike math.max and math.min, these keep a NaN.
local function max(a, b) return (a > b or a ~= a) and a or b end
local function min(a, b) return (a < b or a ~= a) and a or b end
local combine = { sum = add, mean = add, max = max, min = min }

---Combines every rank's value, in order of rank.
---@generic T: number|zlua.Tensor
---@param value T
---@param options { op: "sum"|"mean"|"max"|"min"|nil, group: zlua.ProcessGroup?, ordered: boolean? }?
---@return T
function dist.all_reduce(value, options)
  options = check.options(options, "all_reduce", "op", "group", "ordered")
  local ordered = check.boolean(options.ordered, "all_reduce", "ordered", true)
  local op = check.choice(options.op or "sum", "all_reduce", "op", "sum", "mean", "max", "min")
  local group = options.group or world()
  local total
  if native.role(value) then
    total = native.all_reduce(group, value, op == "mean" and "sum" or op, not ordered)
  else
    for _, number in
      ipairs(gather_number(value, group, "all_reduce", ("all_reduce (%s) a number"):format(op)))
    do
      total = total and combine[op](total, number) or number
    end
  end
  return op == "mean" and total / group:size() or total
end

---Every rank's value: numbers as a list, tensors stacked along a new first dim.
---@param value number|zlua.Tensor
---@param options { group: zlua.ProcessGroup? }?
---@return any
function dist.all_gather(value, options)
  local group = check.options(options, "all_gather", "group").group or world()
  if native.role(value) then
    return native.all_gather(group, value --[[@as zlua.Tensor]])
  end
  return gather_number(value, group, "all_gather", "all_gather a number")
end

---The root's value. The other ranks pass a number, or a tensor of the same shape and dtype.
---@generic T: number|zlua.Tensor
---@param value T
---@param options { root: integer?, group: zlua.ProcessGroup? }?
---@return T
function dist.broadcast(value, options)
  options = check.options(options, "broadcast", "root", "group")
  local group = options.group or world()
  local root =
    check.integer(options.root or 0, "broadcast", "root", 0, native.ProcessGroup.size(group) - 1)
  if native.role(value) then return native.broadcast(group, value, root) end
  return gather_number(value, group, "broadcast", ("broadcast a number from rank %d"):format(root))[root + 1]
end

---@param options { group: zlua.ProcessGroup? }?
function dist.barrier(options)
  native.gather_numbers(
    check.options(options, "barrier", "group").group or world(),
    {},
    "wait at a barrier"
  )
end

local Tensor, ProcessGroup = native.Tensor, native.ProcessGroup
Tensor.spec, Tensor.redistribute, Tensor.tile = native.spec, native.redistribute, native.tile
native.metatables.Spec.__eq, native.metatables.Spec.__tostring =
  native.specs_equal, native.spec_text

local subgroups = setmetatable({}, { __mode = "k" })

function native.metatables.ProcessGroup.__index(group, key)
  return ProcessGroup[key] or subgroups[group] and subgroups[group][key]
end

---All the ranks, as a grid: `.tp` is this rank's `tp` consecutive ones, and `.dp` those `tp` apart.
---@param options { tp: integer? }?
---@return zlua.ProcessGroup
function dist.Group(options)
  local tp = check.options(options, "z.dist.Group", "tp").tp or 1
  local size = dist.size()
  if size % check.integer(tp, "z.dist.Group", "tp", 1) ~= 0 then
    check.fail(
      "z.dist.Group: tp is %d, which does not divide the %d ranks; use %s",
      tp,
      size,
      layouts.divisors(size, size)
    )
  end
  local group = world()
  subgroups[group] = { tp = world(tp, 1), dp = world(size / tp, tp) }
  return group
end

---Cuts each of `dims` into its number of `parts`, which multiply to the group's size.
---@param dims integer[]
---@param parts integer[]
---@param group zlua.ProcessGroup? all the ranks by default
---@return zlua.Spec
function dist.Shard(dims, parts, group) return native.shard(dims, parts, group) end

return dist
