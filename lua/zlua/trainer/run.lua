-- z.trainer.run: a whole job, from its flags to its export.
local building = require "zlua.trainer.job"
local check = require "zlua.base.check"
local files = require "zlua.io.files"
local mixture = require "zlua.models.mixture"
local most_skips = require "zlua.optim.most_skips"
local native = require "zlua.native"
local parse = require "zlua.trainer.arguments"
local saving = require "zlua.trainer.saving"
local showing = require "zlua.trainer.showing"
local z = require "zlua"

---What is a job's own.
---@class zlua.Recipe
---@field name string of the script, for its help
---@field description string?
---@field step fun(job: zlua.TrainingJob, step: integer): zlua.StepResult
---@field evaluate? fun(job: zlua.TrainingJob): number the validation loss
---@field open? fun(path: string, options: zlua.LoaderOptions): zlua.Loader `z.data.Loader` by default
---@field rows "examples"|"preferences"|"prompts"|nil what its data holds
---@field lr number? the default rate for a pretrained model, which adapters take ten times
---@field baseline? fun(model: zlua.Module, micro_batch: zlua.MicroBatch): zlua.Tensor for `job.baselines`
---@field keeps_start? fun(args: table): boolean whether it will call `job.at_start`
---@field data string? the default for `--data`
---@field flags? fun(parser: any) adds the job's own
---@field metrics string[]? the names of its own
---@field arguments string[]? by default the script's

---It may also have a number for each of the recipe's metrics.
---@class zlua.StepResult
---@field loss number
---@field tokens number that were trained on
---@field grad_norm number?
---@field skipped string? why, if the optimizer made no update

---@class zlua.Run
---@field recipe zlua.Recipe
---@field job zlua.TrainingJob
---@field report zlua.Report
---@field own_flags string[]
---@field saved integer? the step of the newest checkpoint
---@field pending { step: integer, saving: zlua.Saving }? a newer one, which is still being written
---@field bad_steps integer how many of the last were not finite

local caller = "z.trainer.run"
local most_bad_steps = most_skips - 1 -- after which the optimizer would give up, less clearly

local function is_finite(number) return number - number == 0 end

local function checked(recipe)
  local keys = { "name", "description", "step", "evaluate", "open", "data", "flags", "metrics" }
  recipe = check.options(
    recipe,
    caller,
    "arguments",
    "rows",
    "lr",
    "baseline",
    "keeps_start",
    unpack(keys)
  )
  check.that(type(recipe.name) == "string", recipe.name, caller, "name", "a string")
  check.callable(recipe.step, caller, "step")
  for _, key in ipairs { "evaluate", "open", "flags", "baseline", "keeps_start" } do
    if recipe[key] ~= nil then check.callable(recipe[key], caller, key) end
  end
  for key, kind in pairs {
    description = "string",
    data = "string",
    rows = "string",
    lr = "number",
    metrics = "table",
    arguments = "table",
  } do
    check.that(
      recipe[key] == nil or type(recipe[key]) == kind,
      recipe[key],
      caller,
      key,
      "a " .. kind
    )
  end
  return recipe
end

local function evaluate(recipe, job)
  if not recipe.evaluate then
    return (z.trainer.evaluate(job.model, job.validation, { wave = job.wave }))
  end
  local loss = recipe.evaluate(job)
  return check.that(type(loss) == "number", loss, caller, "what evaluate returns", "a number")
end

local function count_parameters(model)
  local size, trained = 0, 0
  for _, parameter in model:named_parameters() do
    size = size + parameter:numel()
    trained = trained + (parameter:requires_grad() and parameter:numel() or 0)
  end
  return size, trained
end

-- Only a small model makes one quickly.
local function sample(job)
  if not job.data.is_text or job.steps == 0 or count_parameters(job.model) >= 1e7 then
    return nil
  end
  return z.trainer.sample(job.model, job.data, 240)
end

local function make_plan(recipe, opened, checkpoint, recomputable)
  local args = opened.args
  local function setup(layout)
    local job, chunks = building.lay_out(recipe, opened, layout, checkpoint)
    local function the_rest()
      if job.validation then evaluate(recipe, job) end
      if args.out then
        saving.save(job, {})
        saving.export(job)
      end
      sample(job)
    end
    return function(step) recipe.step(job, step) end, chunks, recomputable, the_rest
  end
  local plan = z.memory.plan(setup, {
    ram = args.memory,
    gpu = args.gpu_memory,
    layout = {
      chunk_size = args.chunk_size,
      wave = args.wave,
      replicas = args.replicas,
      recompute = args.recompute and recomputable,
    },
    waves = true,
    ranks = args.ranks,
    machine = args.machine,
    detailed = args.plan,
  })
  if args.device and args.device ~= (plan.gpu and "cuda" or "cpu") then
    local format = "--device is %s, but the machine %s computes on the other"
    files.refuse(format, args.device, plan.machine)
  end
  return plan
end

local function introduce(run, plan, checkpoint)
  local job, args, report = run.job, run.job.args, run.report
  local size, trained = count_parameters(job.model)
  report:say("%s: %.2f million parameters, at stage %d", args.model, size / 1e6, args.stage)
  if trained < size then report:say("training the %.3f million in its adapters", trained / 1e6) end
  report:say("%s", showing.summary(job))
  local machine = z.machine()
  -- A smaller model spends too little of its time in products to gain much.
  if machine.multiplies_bfloat16 and not (machine.gpu or args.precision) and size > 1e7 then
    report:say("this processor multiplies bf16 much faster than fp32; try --precision bf16")
  end
  if plan.layout.replicas > 1 then
    report:say("the ranks hold %d replicas of the weights", plan.layout.replicas)
  end
  if plan.disk_space > 0 then
    report:say("spilling up to %s a rank; --plan has the details", z.memory.format(plan.disk_space))
  end
  if not checkpoint then return end
  report:say("resuming after step %d, from %s", run.saved, checkpoint.path)
  saving.report_changes(run, checkpoint)
end

-- It becomes a refusal, so that no second traceback is added where it is raised again.
local function with_traceback(failure)
  if type(failure) ~= "string" then return failure end
  return (select(2, pcall(files.refuse, "%s", debug.traceback(failure, 2))))
end

local function check_validation(run, loss)
  if is_finite(loss) then return end
  local out = run.job.args.out
  local doubt = out and (", and what was exported to %s may be useless"):format(out)
  files.refuse("the validation loss is not finite, so the model may have diverged%s", doubt or "")
end

-- All that follows a step's checkpoint. The export comes first, so that it rests on nothing else.
local function conclude(run, step, unreported)
  local job, report = run.job, run.report
  local is_last = step == job.steps
  local ok, failure = xpcall(function()
    if is_last and job.args.out and run.bad_steps == 0 then report:say("%s", saving.export(job)) end
    if not unreported then return end
    unreported.val_loss = evaluate(run.recipe, job)
    report:step(unreported)
  end, with_traceback)
  if not ok then saving.rescue(run, failure, step, unreported) end
  if not is_last then return end
  report:finish()
  if run.bad_steps > 0 then saving.refuse_diverged(run, step) end
  if unreported then check_validation(run, unreported.val_loss) end
end

-- Until the optimizer is called, a step that fails has changed nothing but what is put back here.
local function run_step(run, step)
  local job = run.job
  local calls, random, position = job.optimizer.calls, native.random_state(), job.data.step
  local ok, result = xpcall(
    run.report.run,
    with_traceback,
    run.report,
    step,
    function() return run.recipe.step(job, step) end
  )
  if ok then return result end
  if job.optimizer.calls ~= calls then error(result, 0) end
  native.set_random_state(random)
  job.data.step = position
  saving.rescue(run, result, step - 1)
end

local function take_step(run, step)
  local job, own = run.job, run.recipe.metrics or {}
  local started = z.seconds()
  local result = run_step(run, step)
  local seconds = z.seconds() - started
  check.that(type(result) == "table", result, caller, "what step returns", "a table")
  check.options(result, "the step's result", "loss", "tokens", "grad_norm", "skipped", unpack(own))
  for _, key in ipairs { "loss", "tokens" } do
    check.that(type(result[key]) == "number", result[key], caller, "the step's " .. key, "a number")
  end
  if result.skipped then run.report:say("step %d skipped: %s", step, result.skipped) end
  -- In fp16, a skipped step is how the loss scale finds its level.
  local is_bad = not is_finite(result.loss) or result.skipped and job.args.precision ~= "fp16"
  run.bad_steps = is_bad and run.bad_steps + 1 or 0
  local metrics = {
    step = step,
    loss = result.loss,
    grad_norm = result.grad_norm,
    lr = job.schedule(step),
    seconds = seconds,
    tokens_per_second = result.tokens / seconds,
  }
  metrics.expert_load, metrics.idle_experts = mixture.take_load(job.model, job.group)
  for _, key in ipairs(own) do
    metrics[key] = result[key]
  end
  return metrics
end

-- Returns false if a signal stopped it.
local function train(run, done)
  local job, args, steps = run.job, run.job.args, run.job.steps
  z.stop_requested() -- from here on, a signal waits for the end of the step
  for step = done + 1, steps do
    local metrics = take_step(run, step)
    local is_evaluated = step == steps or args.eval_every and step % args.eval_every == 0
    local unreported = job.validation and is_evaluated and metrics or nil
    if not unreported then
      local ok, failure = pcall(run.report.step, run.report, metrics)
      if not ok then saving.rescue(run, failure, step) end
    end
    local stops = z.stop_requested() and step < steps
    local gives_up = run.bad_steps >= most_bad_steps or stops and run.bad_steps > 1
    local unsaved = saving.after_step(run, step, unreported, stops or gives_up)
    conclude(run, step, unreported)
    if unsaved then files.refuse("%s; only the last checkpoint is missing", tostring(unsaved)) end
    if stops or gives_up then run.report:finish() end
    if gives_up then saving.refuse_diverged(run, step) end
    if stops then
      local outcome = args.out and "--resume goes on from here" or "without --out nothing is saved"
      run.report:say("stopped after step %d; %s", step, outcome)
      return false
    end
  end
  return true
end

local function after_training(run)
  local job, args = run.job, run.job.args
  if job.validation and job.steps == 0 then
    local loss = evaluate(run.recipe, job)
    local perplexity = run.recipe.evaluate and "" or ("  perplexity %.2f"):format(math.exp(loss))
    run.report:say("validation loss %.4f%s", loss, perplexity)
    check_validation(run, loss)
  end
  if args.save_trace and z.dist.rank() == 0 then
    z.memory.save_trace(args.save_trace, z.memory.trace())
  end
  local text = sample(job)
  if text then run.report:say("\nsample:\n%s", text) end
end

---Collective. Reads the flags, plans, resumes, takes the recipe's steps, saves, evaluates, reports
---and exports.
---@param recipe zlua.Recipe
---@return zlua.TrainingJob? job nil if it only planned or showed its data, or was stopped
return function(recipe)
  recipe = checked(recipe)
  local args, own_flags = parse(recipe)
  local opened, checkpoint, recomputable, state = building.open(recipe, args)
  if args.show_data then return showing.samples(opened) end
  local done = state.step
  local plan = make_plan(recipe, opened, checkpoint, recomputable)
  if args.plan then
    if z.dist.rank() == 0 then print(args.json and plan:json() or plan) end
    return nil
  end
  z.memory.configure { ram = args.memory, gpu = args.gpu_memory }
  args.chunk_size = plan.layout.chunk_size -- for the report
  local report = z.trainer.Report {
    steps = opened.steps,
    out = args.out,
    resumed = args.resume and done or nil,
    profile = args.profile,
    settings = args,
    perplexity = not recipe.evaluate,
    metrics = opened.has_experts
        and { "expert_load", "idle_experts", unpack(recipe.metrics or {}) }
      or recipe.metrics,
  }
  local function say(...) report:say(...) end
  local run = {
    recipe = recipe,
    job = building.lay_out(recipe, opened, plan.layout, checkpoint, say),
    report = report,
    own_flags = own_flags,
    saved = checkpoint and done,
    bad_steps = state.diverged and 1 or 0,
  }
  introduce(run, plan, checkpoint)
  conclude(run, done, run.job.validation and state.unreported or nil)
  if not train(run, done) then return nil end
  after_training(run)
  return run.job
end
