-- Going through validation data.
local accumulate = require "zlua.execution.accumulate"
local check = require "zlua.base.check"
local data_group = require("zlua.chunk.shard").data_group
local inference = require "zlua.nn.inference"
local is_module = require("zlua.nn.module").is_module
local native = require "zlua.native"

local evaluation = {}

local function each_batch(caller, model, data, fn)
  check.that(type(data) == "table" and data.steps, data, caller, "the data", "a loader with epochs")
  local group = data_group(check.that(is_module(model), model, caller, "the model", "a module"))
  for step = 1, native.is_dry() and 1 or data.steps do -- a dry run's first is its largest
    inference.run(caller, model, fn, data:micro_batches(step, group))
  end
end

---Collective. Calls `fn` on each step of a loader, with no gradients and the model in evaluation mode.
---@param model zlua.Module
---@param data zlua.Loader made with `epochs`
---@param fn fun(micro_batches: zlua.MicroBatch[], labelled: integer)
function evaluation.each_batch(model, data, fn)
  local caller = "z.trainer.each_batch"
  each_batch(caller, model, data, check.callable(fn, caller, "the body"))
end

---Collective. The mean loss over all of a loader's labelled tokens.
---@param model zlua.Module with a `loss` method
---@param data zlua.Loader made with `epochs = 1`, to count each sample once
---@param options { wave: integer? }? as for `z.accumulate`
---@return number loss
---@return number perplexity
function evaluation.mean_loss(model, data, options)
  local caller = "z.trainer.evaluate"
  local wave, total, count = check.options(options, caller, "wave").wave, 0, 0
  local function summed_loss(micro_batch)
    local ids, labels, positions = micro_batch:read()
    return model:loss(ids, labels, { reduction = "sum", positions = positions })
  end
  each_batch(caller, model, data, function(micro_batches, labelled)
    total = total
      + accumulate(micro_batches, summed_loss, { group = data_group(model), wave = wave })
    count = count + labelled
  end)
  return total / count, math.exp(total / count)
end

return evaluation
