-- A convolutional network tells noisy horizontal stripes from vertical ones. With z.accumulate it
-- prints the same numbers on any number of ranks.
local z = require "zlua"
local nn = z.nn

local function say(...)
  if z.dist.rank() == 0 then print(string.format(...)) end
end

local function stripes(count)
  local labels = z.randint(0, 2, { count })
  local lines = z.randn(count, 1, 8, 1)
  local images = z.where(labels:eq(0):view(count, 1, 1, 1), lines, lines:transpose(3, 4))
  return { images = images + z.randn(count, 1, 8, 8) * 0.3, labels = labels }
end

z.seed(1)
local model = nn.Sequential {
  nn.Conv2d(1, 8, 3),
  nn.ReLU(),
  nn.MaxPool2d(2),
  nn.Flatten(),
  nn.Linear(8 * 3 * 3, 2),
}
z.shard(model)
local optimizer = z.optim.AdamW(model, { lr = 0.02 })

for step = 1, 60 do
  local loss = z.accumulate(
    { stripes(16), stripes(16) },
    function(batch) return z.cross_entropy(model(batch.images), batch.labels) / 2 end
  )
  optimizer:step()
  if step == 1 or step % 20 == 0 then say("step %d: loss %.4f", step, loss) end
end

local unseen = stripes(200)
local guesses = z.no_grad(model, unseen.images):argmax(2)
say("right on %d of 200 new images", guesses:eq(unseen.labels):sum():item())
