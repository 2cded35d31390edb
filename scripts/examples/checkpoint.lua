-- A loop that can be stopped or killed, and goes on where it was, on any number of ranks.
-- Give it a folder; with none it saves nothing.
local z = require "zlua"
local nn, folder = z.nn, arg[1]

z.seed(1)
local model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
z.shard(model, { stage = 3 })
local optimizer = z.optim.AdamW(model, { lr = 0.02 })

local job = { model = model, optimizer = optimizer }
local state = folder and z.checkpoint.load(folder, job) or { step = 0, best = math.huge }
job.state = state

while state.step < 200 do
  local loss = z.accumulate({ 1, 2, 3, 4 }, function()
    local x = z.rand(16, 1) * 6 - 3
    return z.mse_loss(model(x), x:sin()) / 4
  end)
  optimizer:step()
  state.step, state.best = state.step + 1, math.min(state.best, loss)
  local stops = z.stop_requested() -- by Ctrl-C, SIGTERM or SIGUSR1
  if folder and (stops or state.step % 100 == 0) then z.checkpoint.save(folder, job) end
  if stops then break end
end
if z.dist.rank() == 0 then print(("step %d: loss %.9f at best"):format(state.step, state.best)) end
