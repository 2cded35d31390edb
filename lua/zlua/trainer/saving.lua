-- What a run keeps, and when: checkpoints, the export, and what can be rescued after a failure.
local files = require "zlua.io.files"
local z = require "zlua"

local saving = {}

local remembered_flags =
  { "steps", "lr", "schedule", "warmup", "weight_decay", "clip", "dropout", "router_loss" }

local bases = {
  original = ", merged into the original base and not the quantized one",
  quantized = ", merged into the quantized base, decoded",
}

---@param job zlua.TrainingJob
---@param state table
---@param waits boolean?
---@return string|zlua.Saving
function saving.save(job, state, waits)
  state.baselines = job.kept_baselines
  return z.checkpoint.save(
    job.args.out .. "/checkpoints",
    { model = job.model, optimizer = job.optimizer, data = job.data, state = state },
    { wait = waits }
  )
end

---@param job zlua.TrainingJob
---@return string what it has to say
function saving.export(job)
  local args, lines = job.args, {}
  local adapts, folder = args.lora or args.adapter, args.out .. "/model"
  if adapts then
    z.models.export_adapter(job.model, args.out .. "/adapter")
    lines[1] = ("saved the adapters in %s/adapter"):format(args.out)
  end
  if args.merge or not adapts then
    local base =
      z.models.export(job.model, folder, { dtype = args.out_dtype, base = args.merge_base })
    lines[#lines + 1] = "saved the model in " .. folder .. (bases[base] or "")
  elseif files.exists(folder) then
    lines[#lines + 1] = folder .. " is from an earlier run; --resume --merge renews it"
  end
  return table.concat(lines, "\n")
end

local function settings_of(run)
  local settings, args = { steps = run.job.steps, own = {} }, run.job.args
  for _, flag in ipairs(remembered_flags) do
    settings[flag] = settings[flag] or args[flag]
  end
  for _, flag in ipairs(run.own_flags) do
    local kind = type(args[flag])
    settings.own[flag] = (kind == "number" or kind == "string") and args[flag] or nil
  end
  return settings
end

---Says which of the flags that a checkpoint remembers are different now.
---@param run zlua.Run
---@param checkpoint zlua.Checkpoint
function saving.report_changes(run, checkpoint)
  local function compare(flags, before, now)
    for _, flag in ipairs(flags) do
      if before[flag] ~= nil and before[flag] ~= now[flag] then
        run.report:say("--%s was %s, and is now %s", flag:gsub("_", "-"), before[flag], now[flag])
      end
    end
  end
  local before, now = checkpoint.state or {}, settings_of(run)
  compare(remembered_flags, before, now)
  compare(run.own_flags, before.own or {}, now.own)
end

-- A run that `ends` waits, and goes on past a failure to the newer checkpoint that it will save.
local function settle_pending(run, waits, ends)
  local pending = run.pending
  if not pending then return end
  local ok, result = pcall(pending.saving[(waits or ends) and "wait" or "ready"], pending.saving)
  run.pending = ok and not result and pending or nil
  if ok and result then run.saved = pending.step end
  if ok then return end
  if not (ends and files.is_shared(result)) then error(result, 0) end
  run.report:say("step %d could not be saved: %s", pending.step, tostring(result))
end

-- A step is saved before it is evaluated, so its metrics wait in the checkpoint for their last one.
local function save_step(run, step, unreported, waits)
  settle_pending(run, true, waits)
  if run.saved == step then return end
  local state = settings_of(run)
  state.step, state.unreported, state.diverged = step, unreported, run.bad_steps > 0 or nil
  run.report:sync()
  local result = saving.save(run.job, state, waits)
  if waits then
    run.saved = step
  else
    run.pending = { step = step, saving = result }
  end
end

local function how_to_go_on(run)
  return ("step %d is saved in %s/checkpoints"):format(run.saved, run.job.args.out)
end

---Saves the step if the ranks can, and raises the failure that followed it.
---@param run zlua.Run
---@param failure any
---@param step integer
---@param unreported table? its metrics, if they wait for its evaluation
function saving.rescue(run, failure, step, unreported)
  if not run.job.args.out or step == 0 or run.bad_steps > 1 then error(failure, 0) end
  if run.saved ~= step then
    if not files.is_shared(failure) then error(failure, 0) end
    local ok, problem = pcall(save_step, run, step, unreported, true)
    if not ok then
      files.refuse("%s; nor could step %d be saved: %s", tostring(failure), step, tostring(problem))
    end
  end
  files.refuse(
    "%s; %s, so mend that and add --resume to go on",
    tostring(failure),
    how_to_go_on(run)
  )
end

---@param run zlua.Run
---@param step integer
function saving.refuse_diverged(run, step)
  local format = "the run has diverged: the loss or the gradient of step %d is not finite, so nothing "
    .. "is exported; a lower --lr may help%s"
  local kept = run.saved
    and ("; %s, from which --resume and more --steps go on"):format(how_to_go_on(run))
  files.refuse(format, step, kept or "")
end

---Saves a step that is due, or that the run ends after.
---@param run zlua.Run
---@param step integer
---@param unreported table? its metrics, if they wait for its evaluation
---@param is_interrupted boolean whether the run ends here, before its last step
---@return any failure of the last step's checkpoint, to be raised once the smaller export is made
function saving.after_step(run, step, unreported, is_interrupted)
  local args, is_last = run.job.args, step == run.job.steps
  local is_due = (args.save_every or args.resume) and is_last
    or args.save_every and step % args.save_every == 0
  local ends = is_last or is_interrupted
  local ok, problem = pcall(function()
    settle_pending(run, run.bad_steps > 1, ends)
    -- One bad step may be a bad batch. After more, an older checkpoint is the better one.
    if not args.out or run.bad_steps > 1 and run.saved then return end
    if is_due or is_interrupted or is_last and run.bad_steps > 0 then
      save_step(run, step, unreported, ends or not args.save_async)
    end
  end)
  if not ok and not (is_last and files.is_shared(problem)) then error(problem, 0) end
  return not ok and problem or nil
end

return saving
