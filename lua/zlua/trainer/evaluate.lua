local accumulate = require "zlua.accumulate"
local check = require "zlua.check"
local data_group = require("zlua.shard").data_group
local inference = require "zlua.nn.inference"
local native = require "zlua.native"

---Collective. The mean loss over all of a loader's labelled tokens.
---@param model zlua.Module with a `loss` method
---@param data zlua.Loader made with `epochs = 1`, to count each sample once
---@param options { wave: integer? }? as for `z.accumulate`
---@return number loss
---@return number perplexity
return function(model, data, options)
  local caller = "z.trainer.evaluate"
  check.that(type(data) == "table" and data.steps, data, caller, "the data", "a loader with epochs")
  local wave = check.options(options, caller, "wave").wave
  local function summed_loss(micro_batch)
    local ids, labels, positions = micro_batch:read()
    return model:loss(ids, labels, { reduction = "sum", positions = positions })
  end
  local total, count, group = 0, 0, data_group(model)
  for step = 1, native.is_dry() and 1 or data.steps do -- a dry run's first is its largest
    local micro_batches, labelled = data:micro_batches(step, group)
    total = total
      + inference(
        caller,
        model,
        accumulate,
        micro_batches,
        summed_loss,
        { group = group, wave = wave }
      )
    count = count + labelled
  end
  return total / count, math.exp(total / count)
end
