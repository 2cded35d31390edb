-- Group relative policy optimization (Shao et al., 2024): samples a group of answers to each prompt,
-- and makes those with more reward than the rest likelier. This script uses only zlua's public names.
local z = require "zlua"

local reward_of ---@type fun(completion_text: string, row: table): number

local function load_reward(path)
  local chunk, problem = loadfile(path)
  reward_of = (chunk or z.trainer.refuse("--reward: %s", problem))()
  if type(reward_of) == "function" then return path end
  z.trainer.refuse("--reward: %s must return a function(completion_text, row)", path)
end

local function score(job, ids, row)
  local tokenizer, bytes = job.model.tokenizer, {} -- without one, bytes are the tokens
  for i, id in ipairs(tokenizer and {} or ids) do
    bytes[i] = id < 256 and string.char(id) or "?"
  end
  local text = tokenizer and tokenizer:decode(ids, { special = false }) or table.concat(bytes)
  local ok, reward = pcall(reward_of, text, row)
  if ok and type(reward) == "number" and math.abs(reward) < 1e30 then return reward end
  local problem = (ok and "it must return a finite number, not " or "") .. tostring(reward)
  z.trainer.refuse("%s fails on the row %.99s: %s", job.args.reward, z.json.encode(row), problem)
end

-- Each answer is learnt with the token that stopped it, so that the model also learns when to stop.
local function lay_out(prompts, answers, endings)
  local ids, labels, width = {}, {}, 1
  for i, prompt in ipairs(prompts) do
    table.insert(answers[i], endings[i] or nil)
    width = math.max(width, #prompt + #answers[i] - 1)
  end
  for i, prompt in ipairs(prompts) do
    ids[i], labels[i] = {}, {}
    for at = 1, width do
      ids[i][at] = prompt[at] or answers[i][at - #prompt] or 0
      labels[i][at] = answers[i][at + 1 - #prompt] or -100
    end
  end
  return z.tensor(ids, { dtype = "int64" }), z.tensor(labels, { dtype = "int64" })
end

-- Samples and scores a group of answers to each of a micro-batch's prompts.
local function roll_out(job, micro_batch)
  local prompts, rows, seeds = micro_batch:read()
  local group, repeated = job.args.group, {}
  local options = { tokens = job.args.tokens, seed = {}, stop = job.stop_ids, logprobs = true }
  for i = 1, #prompts * group do
    repeated[i], options.seed[i] = prompts[math.ceil(i / group)], seeds[math.ceil(i / group)]
  end
  local answers, _, endings = z.models.generate(job.model, repeated, options)
  local rewards = job.agreed(function()
    local scores = {}
    for i, answer in ipairs(answers) do
      scores[i] = job.is_planning and 0 or score(job, answer, rows[math.ceil(i / group)])
    end
    return scores
  end)
  local ids, labels = lay_out(repeated, answers, endings)
  return { ids = ids, labels = labels, rewards = rewards:reshape(-1, group) }
end

-- Gives the rollouts that this rank makes, and a function that sums a measure over all the ranks'.
local function roll_out_all(job, micro_batches)
  local rollouts = {}
  local function total(measure)
    return z.no_grad(z.accumulate, micro_batches, function(micro_batch, i)
      rollouts[i] = rollouts[i] or roll_out(job, micro_batch)
      return measure(rollouts[i]):to("float32"):sum()
    end, { group = job.group })
  end
  return rollouts, total
end

local function rewards_of(rollout) return rollout.rewards end
local function answers_of(rollout) return z.ones_like(rollout.rewards) end
local function tokens_of(rollout) return rollout.labels:ne(-100) end

-- There is one update for each batch of answers, so the ratio to the model that sampled them is 1.
local function summed_loss(job, rollout)
  local shifted = rollout.rewards - rollout.rewards:narrow(2, 1, 1) -- so that equal ones give 0 exactly
  local advantages = (shifted - shifted:mean(2, true)) / (shifted:std(2, { keepdim = true }) + 1e-4)
  local labels, penalty = rollout.labels, 0
  advantages = advantages:reshape(-1, 1)
  if not rollout.at_start then labels = z.where(advantages:ne(0), labels, -100) end
  local logprobs = job.model:logprobs(rollout.ids, labels)
  if rollout.at_start then
    local gap = rollout.at_start - logprobs
    penalty = (gap:exp() - gap - 1) * job.args.kl
  end
  return ((logprobs - logprobs:detach()):exp() * (penalty - advantages) * labels:ne(-100)):sum()
end

---@param job zlua.TrainingJob
---@param step integer
---@return zlua.StepResult
local function train(job, step)
  local micro_batches = job.data:micro_batches(step, job.group)
  local rollouts, total = roll_out_all(job, micro_batches)
  local reward, answers, tokens = total(rewards_of), total(answers_of), total(tokens_of)
  if job.args.kl > 0 then
    job.at_start(function(model)
      total(function(rollout)
        rollout.at_start = model:logprobs(rollout.ids, rollout.labels)
        return rollout.at_start
      end)
    end)
  end
  local loss = z.accumulate(
    micro_batches,
    function(_, i) return summed_loss(job, rollouts[i]) / tokens end,
    { group = job.group, wave = job.wave }
  )
  local grad_norm, _, skipped = job.optimizer:step { lr = job.schedule(step) }
  local result = { loss = loss, tokens = tokens, grad_norm = grad_norm, skipped = skipped }
  result.reward, result.length = reward / answers, tokens / answers
  return result
end

---@param job zlua.TrainingJob
---@return number loss the mean reward, negated
local function evaluate(job)
  local reward, answers = 0, 0
  z.trainer.each_batch(job.model, job.validation, function(micro_batches)
    local _, total = roll_out_all(job, micro_batches)
    reward, answers = reward + total(rewards_of), answers + total(answers_of)
  end)
  return -reward / answers
end

z.trainer.run {
  name = "grpo.lua",
  description = "Tunes a language model to give answers that a function of yours rewards.",
  rows = "prompts",
  lr = 1e-6,
  flags = function(parser)
    local help = "A Lua file that returns function(completion_text, row)."
    parser:option("--reward", help, nil, load_reward):count(1)
    parser:integer("--group", "Answers to sample for each prompt.", 8, 2, 2 ^ 12)
    parser:integer("--tokens", "The most tokens in an answer.", 128, 1, 2 ^ 20)
    parser:number("--kl", "The weight of the penalty for leaving the starting model.", 0)
  end,
  metrics = { "reward", "length" },
  keeps_start = function(args) return args.kl > 0 end,
  step = train,
  evaluate = evaluate,
}
