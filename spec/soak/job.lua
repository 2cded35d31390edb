-- train.lua for the soak test, with flags that make its step less ordinary, or that disturb it.
local z = require "zlua" -- first, since it makes its own modules known

local ffi = require "ffi"
local native = require "zlua.native"

ffi.cdef "unsigned ualarm(unsigned microseconds, unsigned interval);"

local function flags(parser)
  parser:option("--habit", "What else the step does with the parameters.", "none")
  parser:option("--victim", "The rank to disturb.", "0")
  parser:option("--kill-after", "Microseconds from the first step until the victim dies.")
  parser:option("--fault", "A gate and a count, as write:3, from the first step on.")
end

local is_disturbed = false

local function disturb(args)
  if is_disturbed or native.is_dry() or z.dist.rank() ~= tonumber(args.victim) then return end
  is_disturbed = true
  if args.kill_after then ffi.C.ualarm(tonumber(args.kill_after), 0) end -- nothing catches it
  if args.fault then
    local gate, nth = args.fault:match "(%a+):(%d+)"
    native.arm_fault(gate, tonumber(nth))
  end
end

local function last_trained(model)
  local last
  for _, parameter in model:named_parameters() do
    last = parameter:requires_grad() and parameter or last
  end
  return last
end

local function step(job, number)
  disturb(job.args)
  local habit = job.args.habit
  local micro_batches, labelled = job.data:micro_batches(number, job.group)
  local loss = z.accumulate(micro_batches, function(micro_batch)
    local ids, labels = micro_batch:read()
    local function usual() return job.model:loss(ids, labels, { reduction = "sum" }) / labelled end
    local function borrowed() return last_trained(job.model):to("float32"):abs():mean() end
    if habit == "reuse" then return usual() + usual() / 2 end
    if habit == "borrow" then return usual() + borrowed() end
    if habit == "neglect" and number == 2 then return borrowed() end
    return usual()
  end, { group = job.group })
  local grad_norm, _, skipped = job.optimizer:step { lr = job.schedule(number) }
  return { loss = loss, tokens = labelled, grad_norm = grad_norm, skipped = skipped }
end

native.configure { slab_elements = tonumber(table.remove(arg, 1)) }
z.trainer.run { name = "job.lua", flags = flags, step = step }
ffi.C.ualarm(0, 0)
native.arm_fault()
local status = assert(io.open "/proc/self/status"):read "*a"
local peak = z.dist.all_reduce(1024 * status:match "VmHWM:%s*(%d+)", { op = "max" })
local spilled = z.memory.stats().bytes_written
if z.dist.rank() == 0 then print(("peak %d spilled %d"):format(peak, spilled)) end
