-- Chunks, the pool and the fetcher, wired by hand: three layers take turns in two blocks.
local z = require "zlua"
local nn = z.nn

local function say(...)
  if z.dist.rank() == 0 then print(string.format(...)) end
end

z.seed(1)
local model = nn.Sequential(nn.Linear(7, 8), nn.Linear(8, 7), nn.Linear(7, 8))
local x = z.randn(4, 7)
local expected = model(x):sum():item()

local group = z.chunk.Group(z.chunk.Pool { block_size = 1024, blocks = 2 })
for _, layer in ipairs(model) do
  group:allocate(layer:parameters())
end
z.chunk.Fetcher(group, "fifo"):attach(model)

local loss = model(x):sum()
for i, layer in ipairs(model) do
  say("after forward, layer %d is %s", i, layer.weight:state())
end
loss:backward()

local stats = group:stats()
say("%d gathers, %d evictions, %d reduces", stats.gathers, stats.evictions, stats.reduces)
say("the same loss as without chunks: %s", tostring(loss:item() == expected))
