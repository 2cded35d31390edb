-- Gradient accumulation whose bits depend on neither the number of ranks nor the wave.
local check = require "zlua.base.check"
local execution = require "zlua.execution"
local files = require "zlua.io.files"
local native = require "zlua.native"
local wave = require "zlua.execution.wave"

local caller = "z.accumulate"

local function checked_loss(fn, batch, index)
  local loss = fn(batch, index)
  local is_loss = native.role(loss) and loss:numel() == 1
  return check.that(is_loss, loss, caller, "the function's result", "a loss of one element")
end

-- A loader's micro-batch is told who shares it, and where to note a failed read while it runs.
local function deal(batch, group, failures)
  local kind = getmetatable(batch)
  if type(kind) == "table" and rawget(kind, "__deal") then kind.__deal(batch, group, failures) end
end

local function profile_pass(began, pass, indices)
  if began == 0 then return end
  local list = #indices <= 4 and table.concat(indices, ", ")
    or ("%d, %d, ..., %d"):format(indices[1], indices[2], indices[#indices])
  native.profile_pass(began, pass, (indices[2] and "micro-batches " or "micro-batch ") .. list)
end

-- Runs this rank's micro-batch of each round from `first` to `last`, which count from 0.
local function run_wave(job, first, last, contexts, indices)
  local count, size = #job.batches, job.group:size()
  for round = first, last do
    local contributors = math.min(size, count - round * size)
    local j = round * size + job.group:rank() % contributors
    deal(job.batches[j + 1], job.group, job.failures)
    indices[#indices + 1] = j + 1
    local is_last = (round + 1) * size >= count
    contexts[#contexts + 1] = native.micro_batch(
      job.first_number + j,
      job.group,
      contributors,
      is_last,
      first < last,
      j + 1
    )
  end
  local began = native.profile_now()
  local losses = wave.run(indices, function(i)
    local mark = native.enter_micro_batch(contexts[i])
    return execution.within(mark, checked_loss, job.fn, job.batches[indices[i]], indices[i])
  end)
  profile_pass(began, "forward", indices)
  if native.is_recording() then
    began = native.profile_now()
    native.backward_wave(contexts, losses)
    profile_pass(began, "backward", indices)
  end
  for _, loss in ipairs(losses) do
    table.insert(job.losses, loss:detach():reshape(1))
  end
end

local function run_waves(job, rounds, width)
  for first = 0, rounds - 1, width do
    local contexts, indices = {}, {}
    local last = math.min(first + width, rounds) - 1
    local ok, failure = pcall(run_wave, job, first, last, contexts, indices)
    native.take_turn(true, true) -- ends the last stretch
    for _, context in ipairs(contexts) do
      context:finish()
    end
    for _, index in ipairs(indices) do
      deal(job.batches[index], job.group, nil)
    end
    if not ok then error(failure, 0) end
  end
end

-- Each rank's numbers end with how many of its reads failed.
local function raise_together(failures, numbers, per_rank)
  for last = per_rank, #numbers, per_rank do
    if numbers[last] > 0 then files.share_failure(failures[1]) end
  end
end

---@class zlua.AccumulateOptions
---@field group zlua.ProcessGroup? the ranks to deal to, by default all
---@field wave integer? how many of a rank's micro-batches go through the model together (1)

---Deals a step's micro-batches to the ranks, runs backward on each loss that `fn` returns, and sums
---gradients and losses in the order of the list. Every rank passes the same list. A rank with no
---micro-batch left repeats one, to keep in step, and adds nothing. Under `z.no_grad` it only sums.
---@generic T
---@param batches T[]
---@param fn fun(batch: T, index: integer): zlua.Tensor
---@param options zlua.AccumulateOptions?
---@return number loss the total, the same on every rank
local function accumulate(batches, fn, options)
  check.that(type(batches) == "table", batches, caller, "the micro-batches", "a list")
  check.callable(fn, caller, "the second argument")
  options = check.options(options, caller, "group", "wave")
  local group = options.group or native.process_group()
  local width = check.integer(options.wave == nil and 1 or options.wave, caller, "wave", 1)
  local size, count = native.ProcessGroup.size(group), #batches
  local rounds = math.ceil(count / size)
  if native.is_recording() then wave.widest = math.max(wave.widest, rounds) end
  local failures = size > 1 and size == native.process_group():size() and {} or nil
  local job = { batches = batches, fn = fn, group = group, failures = failures, losses = {} }
  job.first_number = native.deal(count)
  run_waves(job, rounds, width)
  -- Read together, so that a device is waited for once.
  local losses = rounds > 0 and native.ops.cat(job.losses):totable() or {}
  losses[rounds + 1] = failures and #failures or 0
  losses =
    native.gather_numbers(group, losses, ("sum the losses of %d micro-batches"):format(count))
  if failures then raise_together(failures, losses, rounds + 1) end
  local total = 0
  for j = 0, count - 1 do
    total = total + losses[j % size * (rounds + 1) + math.floor(j / size) + 1]
  end
  return total
end

return accumulate
