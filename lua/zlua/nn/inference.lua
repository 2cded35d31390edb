-- Running a model for its results alone.
local check = require "zlua.base.check"
local execution = require "zlua.execution"
local is_module = require("zlua.nn.module").is_module
local iteration = require "zlua.execution.iteration"

local inference = {}

---Runs `fn(...)` with no gradients and the model in evaluation mode.
---@param model zlua.Module
---@param fn function
---@param ... any
---@return any result
function inference.evaluating(model, fn, ...)
  local modes = {}
  for _, module in model:named_modules() do
    modes[module], module.training = module.training, false
  end
  local ok, result = pcall(execution.no_grad, fn, ...)
  for module, training in pairs(modes) do
    module.training = training
  end
  if not ok then error(result, 0) end
  return result
end

---Likewise, as an iteration named `caller`.
---@param caller string
---@param model zlua.Module
---@param fn function
---@param ... any
---@return any result
function inference.run(caller, model, fn, ...)
  check.that(is_module(model), model, caller, "the model", "a module")
  return inference.evaluating(model, iteration.run, caller, fn, ...)
end

return inference
