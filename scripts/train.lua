-- Trains a language model. This script uses only zlua's public names: copy it and change it.
-- z.trainer.run adds the flags, planning, checkpoints, evaluation, reports and export.
local z = require "zlua"

---@param job zlua.TrainingJob
---@param step integer
---@return zlua.StepResult
local function train(job, step)
  local micro_batches, labelled = job.data:micro_batches(step, job.group)
  local loss = z.accumulate(micro_batches, function(micro_batch)
    local ids, labels, positions = micro_batch:read()
    return job.model:loss(ids, labels, { reduction = "sum", positions = positions }) / labelled
  end, { group = job.group, wave = job.wave })
  local grad_norm, _, skipped = job.optimizer:step { lr = job.schedule(step) }
  return { loss = loss, tokens = labelled, grad_norm = grad_norm, skipped = skipped }
end

z.trainer.run {
  name = "train.lua",
  description = "Trains a language model, sharded over the ranks.",
  data = (arg[0]:match("^.*/") or "") .. "sample.txt",
  step = train,
}
