-- Module hooks see the events that ZeRO works by, on a sharded model as on any other.
local z = require "zlua"
local nn = z.nn

local model = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 1))
z.shard(model, { strategy = "per_tensor" })

local function announce(name, event)
  return function()
    if z.dist.rank() == 0 then print(name .. " " .. event) end
  end
end

for i, name in ipairs { "embedding", "linear" } do
  for _, event in ipairs { "pre_forward", "post_forward", "pre_backward", "post_backward" } do
    model[i]:hook { [event] = announce(name, event) }
  end
end
model:hook {
  pre_iteration = announce("model", "pre_iteration"),
  post_iteration = announce("model", "post_iteration"),
}

model(z.arange(4)):sum():backward()
z.optim.SGD(model):step()
