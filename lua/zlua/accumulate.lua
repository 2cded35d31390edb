-- Gradient accumulation whose bits do not depend on the number of ranks.
local check = require "zlua.check"
local files = require "zlua.io.files"
local native = require "zlua.native"

local function run(fn, batch, index)
  local loss = fn(batch, index)
  check.that(
    native.role(loss) and loss:numel() == 1,
    loss,
    "z.accumulate",
    "the function's result",
    "a loss of one element"
  )
  if native.is_recording() then loss:backward() end
  return loss:detach():reshape(1)
end

-- Each rank's numbers end with how many of its reads failed.
local function raise_together(failures, numbers, per_rank)
  failures.is_closed = true
  for last = per_rank, #numbers, per_rank do
    if numbers[last] > 0 then files.share_failure(failures[1]) end
  end
end

---Deals a step's micro-batches to the ranks, runs backward on each loss that `fn` returns, and sums
---gradients and losses in the order of the list. Every rank passes the same list. A rank with no
---micro-batch left repeats one, to keep in step, and adds nothing. Under `z.no_grad` it only sums.
---@generic T
---@param batches T[]
---@param fn fun(batch: T, index: integer): zlua.Tensor
---@param options { group: zlua.ProcessGroup? }?
---@return number loss the total, the same on every rank
local function accumulate(batches, fn, options)
  check.that(type(batches) == "table", batches, "z.accumulate", "the micro-batches", "a list")
  check.callable(fn, "z.accumulate", "the second argument")
  local group = check.options(options, "z.accumulate", "group").group or native.process_group()
  local rank, size, count = native.ProcessGroup.rank(group), group:size(), #batches
  local failures = size > 1 and size == native.process_group():size() and {} or nil
  local first_number = native.deal(count)
  local losses = {}
  for dealt = 0, count - 1, size do
    local contributors = math.min(size, count - dealt)
    local j = dealt + rank % contributors
    local kind = getmetatable(batches[j + 1])
    if type(kind) == "table" and rawget(kind, "__deal") then
      kind.__deal(batches[j + 1], group, failures)
    end
    losses[#losses + 1] = native.micro_batch(
      first_number + j,
      group,
      contributors,
      dealt + size >= count,
      run,
      fn,
      batches[j + 1],
      j + 1
    )
  end
  local rounds = #losses
  -- Read together, so that a device is waited for once.
  if rounds > 0 then losses = native.ops.cat(losses):totable() end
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
