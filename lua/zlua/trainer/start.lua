-- The model that a job started from, which preferences and rewards are measured against.
--
-- Under new adapters it is the base, and costs nothing. Otherwise a recipe either names the numbers
-- that it needs of each sample, its *baselines*, which are worked out before the first step, or asks
-- for a frozen copy.
local check = require "zlua.base.check"
local inference = require "zlua.nn.inference"
local native = require "zlua.native"
local z = require "zlua"

local start = {}

local caller = "the starting model"

---@param args table<string, any>
---@return boolean
function start.is_base(args) return args.lora ~= nil and not args.adapter end

---@param job zlua.TrainingJob
---@param copy zlua.Module?
---@return fun(fn: fun(model: zlua.Module): any): any
function start.runner(job, copy)
  return function(fn)
    check.callable(fn, "job.at_start", "the body")
    if copy then return inference.run(caller, copy, fn, copy) end
    if not start.is_base(job.args) then
      check.fail("job.at_start needs the recipe's keeps_start")
    end
    return inference.run(caller, job.model, z.without_adapters, job.model, fn, job.model)
  end
end

---@class zlua.Baselines
---@field package job zlua.TrainingJob
---@field package score fun(model: zlua.Module, micro_batch: zlua.MicroBatch): zlua.Tensor
---@field known table<string, zlua.Tensor> by the data's hash, a number for each sample, or NaN
local Baselines = {}
Baselines.__index = Baselines

local function table_for(self, loader)
  local key = loader:state().data
  self.known[key] = self.known[key] or z.full({ loader.samples }, 0 / 0)
  return self.known[key]
end

local function look_up(self, micro_batch)
  local samples = z.tensor(micro_batch:samples(), { dtype = "int64" })
  return table_for(self, micro_batch.loader):gather(1, samples)
end

local function checked_scores(self, model, micro_batch)
  local scores, count = self.score(model, micro_batch), #micro_batch:samples()
  local fits = native.role(scores) and scores:dim() == 1 and #scores == count
  return check.that(
    fits,
    scores,
    "z.trainer.run",
    "what baseline returns",
    "a number for each sample"
  )
end

-- Every rank ends with every result, so that a later run may deal them otherwise.
local function score_all(self, model, micro_batches)
  local group, parts = self.job.group, {}
  for i, micro_batch in ipairs(micro_batches) do
    parts[i] = z.zeros(#micro_batch:samples())
  end
  z.accumulate(micro_batches, function(micro_batch, i)
    local scores = checked_scores(self, model, micro_batch)
    if not native.is_stand_in() then parts[i] = scores:to("float32") end
    return scores:sum()
  end, { group = group, wave = self.job.wave })
  local scores, at = z.dist.all_reduce(z.cat(parts), { group = group }), 0
  for _, micro_batch in ipairs(micro_batches) do
    local known = table_for(self, micro_batch.loader)
    for _, sample in ipairs(micro_batch:samples()) do
      at = at + 1
      known[sample + 1] = z.where(known[sample + 1]:isnan(), scores[at], known[sample + 1])
    end
  end
end

-- `run` calls a function with the starting model.
local function complete(self, micro_batches, run)
  local missing = {}
  for _, micro_batch in ipairs(micro_batches) do
    if native.is_dry() or look_up(self, micro_batch):isnan():any():item() then
      table.insert(missing, micro_batch)
    end
  end
  if missing[1] then run(function(model) score_all(self, model, missing) end) end
end

---Collective. The baselines of each micro-batch's samples.
---@param micro_batches zlua.MicroBatch[]
---@return zlua.Tensor[]
function Baselines:of(micro_batches)
  if start.is_base(self.job.args) then complete(self, micro_batches, self.job.at_start) end
  local found = {}
  for i, micro_batch in ipairs(micro_batches) do
    found[i] = look_up(self, micro_batch)
  end
  return found
end

---Collective. Works out all that the run will need, while the model is still the starting one.
---@param say fun(format: string, ...)
function Baselines:prepare(say)
  local job, told = self.job, -math.huge
  if start.is_base(job.args) then return end
  for _, loader in ipairs { job.data, job.validation } do
    local position, steps = loader.step, loader.steps or job.steps
    local pass = job.args.mix and steps or math.min(steps, math.ceil(loader.samples / loader.batch))
    for step = 1, pass do
      complete(self, (loader:micro_batches(step, job.group)), function(fn)
        if z.seconds() - told >= 10 then
          say("scoring %s with the starting model: batch %d of %d", loader.path, step, pass)
          told = z.seconds()
        end
        inference.run(caller, job.model, fn, job.model)
      end)
    end
    loader.step = position
  end
end

---@param job zlua.TrainingJob
---@param score fun(model: zlua.Module, micro_batch: zlua.MicroBatch): zlua.Tensor
---@param saved table<string, zlua.Tensor>? by a checkpoint
---@return zlua.Baselines
function start.baselines(job, score, saved)
  local self = setmetatable({ job = job, score = score, known = {} }, Baselines)
  for _, loader in ipairs { job.data, job.validation } do
    local key = loader:state().data
    self.known[key] = saved and not native.is_dry() and saved[key] or nil
  end
  return self
end

return start
