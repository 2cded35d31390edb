-- The planner tries layouts in dry runs of the job itself, and keeps the one that ends soonest.
local builtin = require "zlua.memory.builtin_policies"
local check = require "zlua.base.check"
local connect = require "zlua.dist.connect"
local dist = require "zlua.dist"
local dry = require "zlua.memory.dry"
local files = require "zlua.io.files"
local machines = require "zlua.memory.machines"
local measure_rates = require "zlua.memory.rates"
local native = require "zlua.native"
local policies = require "zlua.memory.policies"
local report = require "zlua.memory.report"
local search = require "zlua.memory.search"
local trials = require "zlua.memory.trials"

local MiB = 2 ^ 20
local spill_margin = 1.05
local small_job, steps_of_small_job = 512 * MiB, 8
local timed_steps = dry.steps_to_settle + 4
local steady_seconds = 0.25 -- of the host, in a step that is timed well enough by one try

---Builds the job. It returns a function that takes one step, the chunk group, how many parts of
---the model could be recomputed, and a function for what else the job does, such as evaluating.
---@alias zlua.Setup fun(layout: zlua.Layout): fun(step: integer), zlua.ChunkGroup?, integer?, function?

-- What the process will add to itself once it trains: stacks and MPI's buffers.
local function growth(job)
  return (1 + native.machine().threads) * MiB + math.min(job.ranks - 1, 8) * MiB
end

-- Tries a layout with RAM to spare, to find what RAM it needs. A dry run has a real one's tape,
-- traces and Lua heap, so the process's own size shows what those take.
local function probe(job, layout, steps)
  local trial = trials.run(job, layout, dry.unlimited, steps)
  local stats = trial.stats
  dry.clean_up()
  local resident = stats.peak_resident + (steps == 1 and stats.trace_bytes or 0)
  local reserve = math.max(job.reserve, native.least_reserve(resident) + job.reserve_elsewhere)
  trial.bookkeeping, trial.capacity = reserve - job.reserve, job.budget - reserve - growth(job)
  -- The reserve comes out a little higher in another run, and in one that evicts.
  local needed = (job.never_evicts and stats.ram.peak or stats.peak_pinned) + trial.bookkeeping / 4
  local least = math.ceil((needed + reserve + growth(job)) / MiB + 2) * MiB
  job.least_budget = math.min(job.least_budget or least, least)
  return trial
end

local function pinned_in_ram(trial) return trial.stats.peak_pinned end
local function pinned_on_gpu(trial) return trial.stats.gpu.peak_pinned end

-- Chunks set the least budget unless they are as small as the slabs allow. With no `capacity_of`,
-- it goes straight to those.
local function shrink_chunks(job, trial, capacity_of, pinned)
  pinned = pinned or pinned_in_ram
  while trial.chunk_size and not job.fixed.chunk_size and not trial.is_smallest do
    local capacity = capacity_of and capacity_of(trial) or 0
    if pinned(trial) <= capacity then break end
    local size = capacity > 0 and math.ceil(trial.chunk_size / 4) or 1
    local steps = job.offloads and dry.steps_to_settle or capacity > 0 and 2 or 1
    local smaller = probe(job, trials.with(trial.layout, { chunk_size = size }), steps)
    if pinned(smaller) >= pinned(trial) and size == 1 then
      trial.is_smallest = true
    elseif pinned(smaller) >= pinned(trial) and smaller.chunks == trial.chunks then
      break
    else
      trial, smaller.is_smallest = smaller, size == 1
    end
  end
  return trial
end

local function least_budget(job)
  if not job.never_evicts then shrink_chunks(job, job.first) end
  return job.least_budget
end

local function refuse_budget(job)
  files.refuse(
    "a budget of %s is too small for this job; the least that works is %dMiB%s",
    native.size_text(job.budget),
    least_budget(job) / MiB,
    job.never_evicts and ", since the policy 'resident' never evicts" or ""
  )
end

-- What RAM must hold depends on what the GPU cannot, so the GPU's budget is applied first.
local function fit_gpu(job, first)
  local capacity = job.gpu_budget - job.gpu_reserve
  first = shrink_chunks(job, first, function() return capacity end, pinned_on_gpu)
  local function needed(trial) return trial.stats.gpu[job.never_evicts and "peak" or "peak_pinned"] end
  if needed(first) > capacity then
    local least =
      math.ceil((needed(shrink_chunks(job, first, nil, pinned_on_gpu)) + job.gpu_reserve) / MiB)
    local format = "a GPU budget of %s is too small for this job; the least that works is %dMiB"
    files.refuse(format, native.size_text(job.gpu_budget), least)
  end
  job.gpu_capacity, job.offloads = capacity, first.stats.gpu.peak > capacity
  if not job.offloads then return first end
  job.least_budget = nil -- RAM has held nothing so far
  -- A host that runs far ahead of the network fills any GPU, and only has to wait.
  if job.ranks > 1 then
    first = probe(job, first.layout, 2)
    job.offloads = first.stats.gpu.evictions > 0
    if not job.offloads then return first end
  end
  return probe(job, first.layout, dry.steps_to_settle)
end

local function survey(job)
  local first = probe(job, trials.with(job.fixed), 2)
  if job.gpu_budget then first = fit_gpu(job, first) end
  job.first = shrink_chunks(job, first, function(trial) return trial.capacity end)
  job.capacity = job.first.capacity
  if job.first.stats.peak_pinned > job.capacity then refuse_budget(job) end
  job.spills = job.first.stats.ram.peak > job.capacity
  local peak = (job.first.stats.gpu or job.first.stats.ram).peak
  local room = math.min(peak, job.capacity, job.gpu_capacity or peak)
  return { room = room, spills = job.spills, offloads = job.offloads }
end

local function decide(job, needs_search, detailed)
  local ok, best = true, job.first
  if needs_search then
    ok, best = pcall(search.best, job)
  end
  if not ok and job.never_evicts and native.was_over_budget() then refuse_budget(job) end
  if not ok then error(best, 0) end
  if detailed and job.gpu_budget then
    -- Only now is the host's real time let in, so that its noise cannot sway the choice.
    local steps = best.stats.host_seconds > steady_seconds and dry.steps_to_settle or timed_steps
    best = trials.run(job, best.layout, search.capacity(job, best.layout), steps, true)
  elseif detailed and not job.spills and best.stats.ram.peak < small_job then
    -- Much of a small job's peak is garbage, which takes several steps to build up.
    best = trials.run(job, best.layout, search.capacity(job, best.layout), steps_of_small_job)
  end
  local stats, rest = best.stats, job.process + growth(job) + best.stats.trace_bytes
  return {
    layout = trials.with(best.layout, { chunk_size = best.chunk_size, blocks = best.blocks }),
    micro_batches = best.micro_batches,
    chunks = best.chunks,
    recomputable = best.recomputable,
    ranks = job.ranks,
    policy = select(2, policies.resolve(job.policy)),
    budget = job.budget,
    least_budget = detailed and least_budget(job) or nil,
    peak = math.min(job.budget, rest + stats.held),
    peak_without_budget = rest + math.max(stats.held, job.first.stats.held),
    gpu = stats.gpu,
    gpu_budget = job.gpu_budget,
    gpu_reserve = job.gpu_reserve,
    machine = job.machine,
    ram = stats.ram,
    disk = stats.disk,
    disk_space = stats.spill_file,
    bytes_read = stats.bytes_read,
    bytes_written = stats.bytes_written,
    bytes_sent = stats.bytes_sent,
    bytes_sent_far = stats.bytes_sent_far,
    hosts = search.hosts(job),
    seconds = detailed and stats.seconds or nil,
    host_seconds = detailed and stats.host_seconds or nil,
    launches = detailed and stats.launches or nil,
    stall_seconds = detailed and stats.stall_seconds or nil,
    rates = detailed and job.rates or nil,
  }
end

-- Rank 0 works it out, and all get the same answer or the same refusal.
local function from_first_rank(fn, ...)
  local text = files.on_first_rank(
    function(...) return files.need(native.json_encode(fn(...))) end,
    ...
  )
  return files.need(native.json_decode(text))
end

local function disk_share()
  return select(2, native.spill_space()) / spill_margin / native.machine().ranks_on_host
end

-- A detailed plan is for reading, so it only says what is short.
local function check_disk_space(plan, detailed)
  if plan.disk_space <= disk_share() then return end
  local folder, free = native.spill_space()
  local needed = spill_margin * plan.disk_space * native.machine().ranks_on_host
  plan.disk_shortage = ("%s has only %s free"):format(folder, native.size_text(free))
  if detailed then return end
  files.refuse(
    "this job spills %s, but %s has only %s free; name another spill folder, or give it a budget nearer the %s that needs none",
    native.size_text(needed),
    folder,
    native.size_text(free),
    native.size_text(plan.peak_without_budget)
  )
end

-- The budgets, reserves and rates of the machine that this is running on.
local function describe_here(job, ram, gpu)
  connect()
  local has_gpu, stats = native.machine().gpu, native.memory_stats()
  job.budget = dist.all_reduce(ram or stats.budget, { op = "min" })
  job.reserve, job.reserve_elsewhere = dist.all_reduce(stats.reserve, { op = "max" }), 0
  job.process = stats.reserve > 0 and stats.resident - stats.held or 0
  job.rates = has_gpu and dry.nominal_gpu_rates or dry.nominal_rates
  if not has_gpu then return end
  job.gpu_budget = dist.all_reduce(gpu or stats.gpu.budget, { op = "min" })
  job.gpu_reserve = dist.all_reduce(stats.gpu.reserve, { op = "max" })
end

-- The job's code will make the process there grow as much as it makes this one.
local function describe_elsewhere(job, machine, ram, gpu)
  job.machine, job.rates, job.budget = machine.name, machine.rates, ram or machine.ram
  job.reserve, job.process = machine.ram_reserve, machine.ram_reserve
  job.reserve_elsewhere = machine.ram_reserve - native.least_reserve()
  job.gpu_budget, job.gpu_reserve = machine.gpu and (gpu or machine.gpu), machine.gpu_reserve
  if machine.gpu and job.gpu_budget > machine.gpu then
    local format = "a GPU budget of %s is more than the %s that %s has"
    files.refuse(format, native.size_text(gpu), native.size_text(machine.gpu), machine.name)
  end
end

local Plan = { __tostring = report.plan, __index = { json = report.plan_json } }

---@class zlua.PlanOptions
---@field ram integer|string|nil this rank's budget; by default the one in force
---@field gpu integer|string|nil likewise for its GPU
---@field layout { chunk_size: integer|string|nil, blocks: integer?, recompute: integer?, wave: integer?, replicas: integer?, update: string? }? what is not to be chosen
---@field waves boolean? whether the set-up gives `layout.wave` to `z.accumulate`, so that one may be chosen
---@field ranks integer? to plan for another job than this one
---@field machine string|zlua.MachineModel|nil to plan for another one: a built-in one's name, or a file
---@field detailed boolean? also find the step's time and the least budget

---Collective. Plans for the smallest of the ranks' budgets, or refuses it with one that works.
---@param setup zlua.Setup is called several times, in dry runs
---@param options zlua.PlanOptions?
---@return zlua.Plan
return function(setup, options)
  local caller = "z.memory.plan"
  options =
    check.options(options, caller, "ram", "gpu", "layout", "ranks", "machine", "detailed", "waves")
  local detailed = check.boolean(options.detailed, caller, "detailed", false)
  local ram = options.ram and native.size(options.ram, caller, "ram")
  local gpu = options.gpu and native.size(options.gpu, caller, "gpu")
  local job = {
    setup = check.callable(setup, caller, "the set-up"),
    fixed = check.options(options.layout, caller, unpack(trials.settings)),
    waves = check.boolean(options.waves, caller, "waves", false),
    ranks = check.integer(options.ranks or dist.size(), caller, "ranks", 1),
    policy = policies.current,
    never_evicts = policies.current == "resident" or policies.current == builtin.resident,
  }
  if options.machine ~= nil then
    describe_elsewhere(job, machines.resolve(options.machine), ram, gpu)
  else
    describe_here(job, ram, gpu)
  end
  if gpu and not job.gpu_budget then
    files.refuse("a GPU budget needs a GPU, and the device is the CPU")
  end
  job.gpu_capacity = job.gpu_budget and dry.unlimited
  local outlook = from_first_rank(survey, job)
  local needs_search = detailed or outlook.spills or outlook.offloads or job.ranks > 1
  if needs_search and not job.machine then
    job.rates = measure_rates(outlook.room / 2, outlook.spills)
    native.set_link_rates(job.rates.disk, job.rates.link)
  end
  local runs_here = job.ranks == dist.size() and not job.machine
  job.disk_space = runs_here and outlook.spills and disk_share() or math.huge
  local plan = from_first_rank(decide, job, needs_search, detailed)
  dry.clean_up()
  if plan.disk_space > 0 and runs_here then check_disk_space(plan, detailed) end
  return setmetatable(plan, Plan)
end
