-- Placement: three 4 MiB tensors are used in the order 1 2 3 1 2, with room in RAM for two.
local z = require "zlua"

local tensors = {}
for i = 1, 3 do
  tensors[i] = z.nn.Parameter(z.zeros(2 ^ 20))
end
collectgarbage()

local function iterate(count)
  for _ = 1, count do
    z.iteration("visit", function()
      for _, i in ipairs { 1, 2, 3, 1, 2 } do
        z.memory.use({ tensors[i] }, function() end)
      end
    end)
  end
end

for _, policy in ipairs { "lru", "auto", "belady" } do
  z.memory.configure { ram = "11MiB", reserve = 0, policy = policy }
  iterate(4) -- the first records the order of uses
  local before = z.memory.stats().loads
  iterate(4)
  local loads = (z.memory.stats().loads - before) / 4
  if z.dist.rank() == 0 then print(("%s loads %g times an iteration"):format(policy, loads)) end
end
