-- Gradients, ops written in Lua, recomputation and gradient hooks.
local check = require "zlua.base.check"
local execution = require "zlua.execution"
local hooks = require "zlua.execution.hooks"
local native = require "zlua.native"
local pack = require("zlua.base.tables").pack
local wave = require "zlua.execution.wave"

local autograd = {}

---@class zlua.Tensor
local Tensor = native.Tensor
Tensor.requires_grad = native.requires_grad
Tensor.backward = native.backward
Tensor.grad = native.grad

autograd.no_grad = execution.no_grad

-- Backward cannot yield, so a body that does is simply resumed.
local function without_yields(body)
  return function()
    local thread = coroutine.create(body)
    while coroutine.status(thread) == "suspended" do
      local ok, failure = coroutine.resume(thread)
      if not ok then error(failure, 0) end
    end
  end
end

---One run of a recomputed function.
---@class zlua.SegmentRun
---@field results any[] of the first run's calls of `autograd.once`
---@field repeated integer? how many of those a later run has taken
---@field outer zlua.SegmentRun?

local function leave_run(carried, run, ok, ...)
  carried.run = run.outer
  if not ok then error(..., 0) end
  return ...
end

---Calls `fn(...)`, unless this is a recomputation, which gets the result that it first had.
---@generic T
---@param fn fun(...): T
---@param ... any
---@return T
function autograd.once(fn, ...)
  local innermost = native.carried().run
  local replay = innermost
  while replay and not replay.repeated do
    replay = replay.outer
  end
  if replay then replay.repeated = replay.repeated + 1 end
  local result, run = replay and replay.results[replay.repeated] or fn(...), innermost
  while run and run ~= replay do
    run.results[#run.results + 1], run = result, run.outer
  end
  return result
end

---Calls `fn(...)` without keeping its activations, and calls it again when backward needs them.
---@param fn function|zlua.Module
---@param ... any
---@return any ...
function autograd.recompute(fn, ...)
  check.callable(fn, "z.recompute", "the body")
  if not native.is_recording() then return fn(...) end
  local arguments, results, repeated = pack(...), {}, nil
  local function body()
    local carried = native.carried()
    local run = { results = results, repeated = repeated, outer = carried.run }
    carried.run, repeated = run, 0
    return leave_run(carried, run, pcall(fn --[[@as function]], unpack(arguments, 1, arguments.n)))
  end
  local carried = native.carried()
  wave.give_way(carried)
  local may_yield = execution.can_yield() and not carried.wave
  return execution.within(native.enter_segment(may_yield and without_yields(body) or body), body)
end

---What a `z.Function`'s forward passes to its backward. Other fields are the user's own.
---@class zlua.Context
---@field package _saved table
---@field [string] any
local Context = {}
Context.__index = Context

---Keeps tensors for backward, on the tape, where they can be recomputed and are checked for writes.
---@param ... zlua.Tensor?
function Context:save(...)
  self._saved = pack(...)
  for i = 1, self._saved.n do
    local value = self._saved[i]
    check.that(
      value == nil or native.role(value),
      value,
      "ctx:save",
      "each value",
      "a tensor (keep others in fields of ctx)"
    )
  end
end

---@return zlua.Tensor ...
function Context:saved() return unpack(self._saved, 1, self._saved.n) end

local nothing = pack()

local function finish_backward(ctx, ...)
  ctx._saved = nothing
  return ...
end

-- Apart from the forward call, whose tensors the closure would otherwise keep alive.
local function backward_for(backward, ctx, output_count)
  return function(...)
    ctx._saved = pack(select(output_count + 1, ...))
    return finish_backward(ctx, backward(ctx, unpack({ ... }, 1, output_count)))
  end
end

---@class zlua.FunctionDefinition
---@field name string?
---@field forward fun(ctx: zlua.Context, ...): zlua.Tensor, ...
---@field backward fun(ctx: zlua.Context, ...: zlua.Tensor): zlua.Tensor?, ... a gradient for each argument

---Defines an op with a backward of its own.
---@param definition zlua.FunctionDefinition
---@return fun(...): zlua.Tensor, ...
function autograd.Function(definition)
  definition = check.options(definition, "z.Function", "name", "forward", "backward")
  local name = definition.name or "z.Function"
  check.that(type(name) == "string", name, "z.Function", "name", "a string")
  local forward = check.callable(definition.forward, name, "forward")
  local backward = check.callable(definition.backward, name, "backward")
  return function(...)
    local ctx = setmetatable({ _saved = nothing }, Context)
    local outputs = { execution.no_grad(forward, ctx, ...) }
    check.tensor(outputs[1], name, "forward's result")
    local saved = ctx._saved
    ctx._saved = nothing
    return native.record_function(
      name,
      backward_for(backward, ctx, #outputs),
      pack(...),
      saved,
      outputs
    )
  end
end

-- A value refers to its key, so both are weak. The leaf keeps its value alive, through `chain`.
local gradient_hooks = setmetatable({}, { __mode = "kv" })

local function chain(owner)
  return function(gradient)
    for _, entry in ipairs(owner.list) do
      gradient = entry.fn(gradient) or gradient
    end
    return gradient
  end
end

---Calls `fn` with this leaf's complete local gradient in each backward pass, before it is reduced.
---@param fn fun(gradient: zlua.Tensor): zlua.Tensor? may return a replacement
---@return zlua.Hook
function Tensor:hook(fn)
  local entry = { fn = check.callable(fn, "hook", "the hook") }
  local owner = gradient_hooks[self] or { leaf = self }
  native.set_gradient_hook(self, chain(owner))
  gradient_hooks[self] = owner
  return hooks.add(owner, "list", entry, function()
    if not owner.list then native.set_gradient_hook(self, nil) end
  end)
end

return autograd
