-- The parts of ZeRO, which z.shard wires together and users may wire by hand.
local check = require "zlua.check"
local modules = require "zlua.nn.module"
local native = require "zlua.native"
local schedulers = require "zlua.chunk.schedulers"

local chunk = { Pool = native.pool, Group = native.chunk_group, schedulers = schedulers }

local Tensor = native.Tensor
Tensor.state, Tensor.release = native.state, native.release

---Makes a chunk group gather, move states and reduce by itself, around each op.
---@param group zlua.ChunkGroup
---@param scheduler zlua.Scheduler|"fifo"|"prefetch"|nil
---@return zlua.Fetcher
function chunk.Fetcher(group, scheduler)
  scheduler = scheduler or "prefetch"
  if type(scheduler) == "string" then
    scheduler =
      schedulers[check.choice(scheduler, "z.chunk.Fetcher", "the scheduler", "fifo", "prefetch")]()
  end
  return native.fetcher(group, scheduler)
end

local function hints_for(fetcher, parameters)
  local function want() native.hint(fetcher, parameters, true) end
  local function let_go() native.hint(fetcher, parameters, false) end
  return { pre_forward = want, post_forward = let_go, pre_backward = want, post_backward = let_go }
end

---Adds ZeRO's module hook: each module's own parameters stay gathered while it runs. Ops fetch what
---they need without it.
---@param model zlua.Module
function native.Fetcher:attach(model)
  check.that(modules.is_module(model), model, "attach", "the model", "a module")
  for _, module in model:named_modules() do
    local parameters = modules.own_parameters(module)
    if parameters[1] then modules.Module.hook(module, hints_for(self, parameters)) end
  end
  -- An error or an early return leaves hints behind.
  modules.Module.hook(model, { post_iteration = function() native.clear_hints(self) end })
end

return chunk
