-- A training loop by hand: a small network learns sin(x), and each rank takes its own points.
local z = require "zlua"
local nn = z.nn

z.seed(1)
local model = z.init(
  { device = "meta" },
  function() return nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1)) end
)
z.shard(model, { stage = 3 })
local optimizer = z.optim.AdamW(model, { clip = 1 })
local rate = z.optim.schedule.cosine { lr = 0.05, warmup = 10, steps = 200 }

for step = 1, 200 do
  local x = (z.rand(z.dist.size(), 32, 1) * 6 - 3)[z.dist.rank() + 1]
  local loss = z.mse_loss(model(x), x:sin())
  loss:backward() -- the gradients become the mean over ranks
  optimizer:step { lr = rate(step) }
  if step == 1 or step % 50 == 0 then
    local mean = z.dist.all_reduce(loss:item(), { op = "mean" })
    if z.dist.rank() == 0 then print(("step %d: loss %.4f"):format(step, mean)) end
  end
end
