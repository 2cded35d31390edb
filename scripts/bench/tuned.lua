-- Does one job of the tuning suites, and prints what each step took.
-- Usage: zlua tuned.lua dpo|grpo|generate FLAGS
local z = require "zlua"

local name = table.remove(arg, 1)

local function report(seconds, loss)
  print("measured " .. z.json.encode { seconds = seconds, loss = loss })
end

local function time_generation()
  local parser = z.trainer.parser("tuned.lua generate")
  for _, flag in ipairs { "--model", "--data", "--steps", "--batch", "--tokens" } do
    parser:option(flag, "", nil, function(text) return tonumber(text) or text end)
  end
  local args = parser:parse()
  z.set_device("cpu")
  local model = z.init({ device = "meta" }, function() return z.models.load(args.model) end)
  for _, parameter in model:named_parameters() do
    parameter:requires_grad(false)
  end
  z.shard(model)
  local options = { rows = "prompts", seq = 256, batch = args.batch, micro_batch = args.batch }
  options.tokenizer, options.shuffle = model.tokenizer, false
  local data = z.data.Loader(args.data, options)
  for step = 1, args.steps do
    local prompts = data:micro_batches(step)[1]:read()
    local started = z.seconds()
    z.models.generate(model, prompts, { tokens = args.tokens, stop = {}, seed = step })
    report((z.seconds() - started) / (args.tokens * #prompts))
  end
end

if name == "generate" then return time_generation() end

-- DPO scores the pairs with the starting model ahead of the first step. Each step is charged for
-- its own, which are one micro-batch. The planner's dry runs never score.
local run, scoring = z.trainer.run, {}

---@diagnostic disable-next-line: duplicate-set-field
function z.trainer.run(recipe)
  local train, baseline = recipe.step, recipe.baseline
  recipe.baseline = baseline
    and function(model, micro_batch)
      local started = z.seconds()
      local scores = baseline(model, micro_batch)
      scores:totable()
      table.insert(scoring, z.seconds() - started)
      return scores
    end
  function recipe.step(job, step)
    local started = z.seconds()
    local result = train(job, step)
    if job.is_planning then return result end
    report(z.seconds() - started + (baseline and scoring[step] or 0), result.loss)
    return result
  end
  recipe.arguments = { "--no-shuffle", "--schedule", "constant", "--device", "cpu", unpack(arg) }
  return run(recipe)
end

dofile((arg[0]:gsub("bench/tuned.lua$", name .. ".lua")))
