-- Direct preference optimization (Rafailov et al., 2023): makes each chosen answer likelier than
-- its rejected one, by more than it was at the start. This script uses only zlua's public names.
local z = require "zlua"

---For each pair, the chosen answer's log-probability less the rejected one's.
---@param model zlua.Module
---@param micro_batch zlua.MicroBatch
---@return zlua.Tensor
local function preference(model, micro_batch)
  local ids, labels = micro_batch:read()
  local chosen, rejected = unpack(model:logprobs(ids, labels):sum(2):reshape(-1, 2):unbind(2))
  return chosen - rejected
end

---Runs backward too, unless gradients are off.
---@param job zlua.TrainingJob
---@param micro_batches zlua.MicroBatch[]
---@return number loss the mean over the pairs
---@return integer pairs
---@return zlua.Tensor[] margins by micro-batch, of those that this rank ran
local function mean_loss(job, micro_batches)
  local at_start, count, margins = job.baselines(micro_batches), 0, {}
  for _, preferences in ipairs(at_start) do
    count = count + #preferences
  end
  local loss = z.accumulate(micro_batches, function(micro_batch, i)
    local margin = (preference(job.model, micro_batch) - at_start[i]) * job.args.beta
    margins[i] = margin:detach()
    return z.binary_cross_entropy_with_logits(margin, z.ones_like(margin), { reduction = "sum" })
      / count
  end, { group = job.group, wave = job.wave })
  return loss, count, margins
end

---@param job zlua.TrainingJob
---@param step integer
---@return zlua.StepResult
local function train(job, step)
  local micro_batches, labelled = job.data:micro_batches(step, job.group)
  local loss, count, margins = mean_loss(job, micro_batches)
  local function mean(measure)
    local function total(_, i) return measure(margins[i]):to("float32"):sum() end
    return z.no_grad(z.accumulate, micro_batches, total, { group = job.group }) / count
  end
  local margin, accuracy = mean(z.clone), mean(function(each) return each:gt(0) end)
  local grad_norm, _, skipped = job.optimizer:step { lr = job.schedule(step) }
  return {
    loss = loss,
    tokens = labelled,
    grad_norm = grad_norm,
    skipped = skipped,
    margin = margin,
    accuracy = accuracy,
  }
end

---@param job zlua.TrainingJob
---@return number
local function evaluate(job)
  local total, all_pairs = 0, 0
  z.trainer.each_batch(job.model, job.validation, function(micro_batches)
    local loss, count = mean_loss(job, micro_batches)
    total, all_pairs = total + loss * count, all_pairs + count
  end)
  return total / all_pairs
end

z.trainer.run {
  name = "dpo.lua",
  description = "Tunes a language model to prefer each row's chosen answer to its rejected one.",
  rows = "preferences",
  lr = 1e-6,
  flags = function(parser)
    parser:number("--beta", "Higher keeps the model nearer to where it started.", 0.1, 1e-9)
  end,
  metrics = { "margin", "accuracy" },
  baseline = preference,
  step = train,
  evaluate = evaluate,
}
