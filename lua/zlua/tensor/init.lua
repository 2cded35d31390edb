-- A tensor's operators and methods, and the functions on tensors that `z` exports: the ops that C
-- declares, and those composed from them under tensor/.
local arguments = require "zlua.tensor.arguments"
local check = require "zlua.base.check"
local native = require "zlua.native"

local ops = native.ops
local Tensor = native.Tensor
local metatable = native.metatables.Tensor

---@type table<string, function>
local functions = { tensor = native.tensor }

local function finish(name, ok, ...)
  if ok then return ... end
  local failure = ...
  if type(failure) ~= "string" then error(failure, 0) end
  local place = failure:match("^.-:%d+: ") or ""
  local inner, cause = failure:match("^([%w_]+)(: .*)", #place + 1)
  local ours = inner and (ops[inner] or functions[inner] or Tensor[inner])
  error(ours and place .. name .. cause or failure, 0)
end

-- Errors name the function that the user called, not the op inside it that failed.
local function public(name, fn, is_method)
  local signature = debug.getinfo(fn, "u")
  local most = signature.isvararg and math.huge or signature.nparams
  return function(...)
    if is_method then check.tensor(..., name, "input") end
    if select("#", ...) > most then arguments.at_most(most, name, ...) end
    return finish(name, pcall(fn, ...))
  end
end

local function add(name, fn, is_method)
  if is_method then Tensor[name] = fn end
  if name:sub(-1) ~= "_" then functions[name] = fn end
end

local not_methods = " zeros ones full rand randn arange cat where embedding linear layer_norm "
  .. "rms_norm swiglu rope attention "
local internal = {
  adapted_cross_entropy = true,
  adapted_linear = true,
  argtopk = true,
  cross_entropy = true,
  linear_cross_entropy = true,
  copy_ = true,
}
for name, op in pairs(ops) do
  if not internal[name] then add(name, op, not not_methods:find(" " .. name .. " ", 1, true)) end
end

for _, family in ipairs { "create", "shape", "pointwise", "reduce", "window", "loss" } do
  local composed = require("zlua.tensor." .. family)
  for name, fn in pairs(composed.methods or {}) do
    add(name, public(name, fn, true), true)
  end
  for name, fn in pairs(composed.functions or {}) do
    add(name, public(name, fn, false), false)
  end
end

---With a dim and an index, the op. With neither, gathers a sharded parameter's chunk.
---@param ... any
---@return zlua.Tensor
function Tensor:gather(...)
  return (select("#", ...) == 0 and native.gather or ops.gather)(self, ...)
end

metatable.__add, metatable.__sub = ops.add, ops.sub
metatable.__mul, metatable.__div, metatable.__pow = ops.mul, ops.div, ops.pow
function metatable.__unm(tensor) return ops.neg(tensor) end
function metatable.__len(tensor) return tensor:size(1) end
metatable.__tostring = require "zlua.tensor.text"

local function row(tensor, position) return ops.select(tensor, 1, position) end
local get_row = public("t[i]", row)

function metatable.__index(tensor, key)
  if type(key) == "string" then return Tensor[key] end
  return get_row(tensor, key)
end

metatable.__newindex = public(
  "t[i] = value",
  function(tensor, position, value) ops.copy_(row(tensor, position), value) end
)

return functions
