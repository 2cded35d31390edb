-- The parts of ZeRO, which z.shard wires together and users may wire by hand.
local check = require "zlua.base.check"
local columns = require "zlua.base.columns"
local experts = require "zlua.nn.experts"
local modules = require "zlua.nn.module"
local native = require "zlua.native"
local schedulers = require "zlua.chunk.schedulers"
local wording = require "zlua.base.wording"

local chunk = { Pool = native.pool, Group = native.chunk_group, schedulers = schedulers }

---@class zlua.Fetcher
local Fetcher = native.Fetcher

---@class zlua.Tensor
local Tensor = native.Tensor
Tensor.state, Tensor.release, Tensor.master = native.state, native.release, native.master

native.metatables.Pool.__tostring = function(pool)
  local info = pool:info()
  return ("Pool(%d of %d public blocks of %s in use, %d of %d private)"):format(
    info.blocks_used,
    info.blocks,
    native.size_text(info.block_size),
    info.private_used,
    info.private
  )
end

native.metatables.ChunkGroup.__tostring = function(group)
  local rows = { { "  chunk", "parameters", "dtype", "gathered", "used", "elements" } }
  for i, member in ipairs(group:chunks()) do
    local info = member:info()
    local names = info.parameters
    rows[i + 1] = {
      "  " .. info.id,
      #names > 2 and ("%s and %d more"):format(names[1], #names - 1) or table.concat(names, ", "),
      info.dtype,
      info.gathered and "yes" or "no",
      ("%d"):format(info.used),
      ("%d"):format(info.elements),
    }
  end
  local title = ("ChunkGroup(%s)"):format(wording.count(#rows - 1, "chunk"))
  return rows[2] and title .. "\n" .. columns(rows, 4) or title
end

native.metatables.Chunk.__tostring = function(self)
  local info = self:info()
  return ("Chunk(id %d, %d of %d %s elements used, %s)"):format(
    info.id,
    info.used,
    info.elements,
    info.dtype,
    info.gathered and "gathered" or "not gathered"
  )
end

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
function Fetcher:attach(model)
  check.that(modules.is_module(model), model, "attach", "the model", "a module")
  for _, module in model:named_modules() do
    local parameters = modules.own_parameters(module)
    if parameters[1] then modules.Module.hook(module, hints_for(self, parameters)) end
  end
  experts.withhold(model)
  -- An error or an early return leaves hints behind.
  modules.Module.hook(model, { post_iteration = function() native.clear_hints(self) end })
end

return chunk
