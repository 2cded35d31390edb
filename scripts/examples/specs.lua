-- Distributed specs: a tensor is cut and recut, and then a model is split by a layout.
local z = require "zlua"
local dist, nn = z.dist, z.nn

local function say(...)
  if dist.rank() == 0 then print(string.format(...)) end
end

local t = z.arange(16):view(4, 4)
for _, spec in ipairs {
  dist.Shard({ 1 }, { dist.size() }), -- a slice
  dist.Shard({ 2 }, { dist.size() }), -- an all-to-all
  dist.Replicate(), -- an all-gather
} do
  t = t:redistribute(spec)
  say("%s: rank 0 has %s", tostring(t:spec()), table.concat(t:tile():flatten():totable(), " "))
end

local model = nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 4))
local x = z.randn(2, 4):requires_grad(true)
local expected = model(x):detach()
dist.distribute(model, { ["1"] = "column", ["3"] = "row" })

local before = dist.stats().all_reduces
local y = model(x)
y:sum():backward()
say("all-reduces in forward and backward: %d", dist.stats().all_reduces - before)
say("the same result as on one rank: %s", tostring((y - expected):abs():max():item() < 1e-5))
