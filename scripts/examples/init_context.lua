-- The init context: a model is made with no values and already cut, and filled in afterwards.
local z = require "zlua"
local nn = z.nn

local function say(...)
  if z.dist.rank() == 0 then print(string.format(...)) end
end

local function build()
  z.seed(1)
  local model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10))
  model[2].weight = model[1].weight
  return model
end

local by_columns = z.dist.Shard({ 2 }, { z.dist.size() })
local model, fallbacks = z.init({ device = "meta", spec = by_columns }, build)
say("%s", tostring(model))
for _, fallback in ipairs(fallbacks or {}) do
  say("%s stays replicated: %s", fallback.name, fallback.reason)
end
say("%d modules share 1.weight", #model[1].weight:modules())

z.shard(model)
say("%s", tostring(model))
local weight = model[1].weight:redistribute(z.dist.Replicate())
say("the values that it would have had: %s", tostring(weight:eq(build()[1].weight):all():item()))
