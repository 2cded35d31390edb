-- An optimizer of your own: Lion (Chen et al., 2023), which moves every weight by the same amount.
local z = require "zlua"

local Lion = z.optim.define {
  name = "Lion",
  state = { "momentum" },
  options = { lr = 1e-4, betas = { 0.9, 0.99 } },
  update = function(weights, gradient, state, settings)
    local beta1, beta2 = unpack(settings.betas)
    local direction = (state.momentum * beta1 + gradient * (1 - beta1)):sign()
    weights:sub_((direction + weights * settings.weight_decay) * settings.lr)
    state.momentum = state.momentum * beta2 + gradient * (1 - beta2)
  end,
}

z.seed(1)
local model = z.nn.Sequential(z.nn.Linear(1, 32), z.nn.Tanh(), z.nn.Linear(32, 1))
z.shard(model)
local optimizer, points = Lion(model, { clip = 1 }), (z.rand(2, 32, 1) * 6 - 3):unbind(1)
for step = 1, 200 do
  local loss = z.accumulate(points, function(x) return z.mse_loss(model(x), x:sin()) / 2 end)
  optimizer:step { lr = 0.02 * (1 - step / 200) }
  if step % 199 == 1 and z.dist.rank() == 0 then
    print(("step %d: loss %.4f"):format(step, loss))
  end
end
