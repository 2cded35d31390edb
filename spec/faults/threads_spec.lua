-- ranks: 2
-- Keeps all our threads busy at once, for scripts/test --threads: the team, the disk's two, the
-- collectives' and the heartbeat.
local scratch = require "spec.support.scratch"
local z = require "zlua"
local nn = z.nn

local function train(folder, ram, threads)
  z.memory.configure { ram = ram, reserve = 0 }
  z.set_threads(threads)
  z.seed(1)
  local model =
    nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 256), nn.Linear(256, 128))
  z.shard(model, { chunk_size = "256KiB" })
  local parts = { model = model, optimizer = z.optim.AdamW(model, { clip = 1 }) }
  local x, losses = z.randn(128, 128), {}
  for step = 1, 2 do
    losses[step] = z.accumulate(
      { x, -x },
      function(batch) return z.mse_loss(model(batch), batch) end
    )
    parts.optimizer:step()
    z.checkpoint.save(folder, parts)
    z.checkpoint.load(folder, parts)
  end
  return losses
end

describe("a job that spills, saves and computes on several threads", function()
  it("has the losses of one that has room and one thread", function()
    local busy = train(scratch.shared("busy"), "1MiB", 3)
    assert.is_true(z.memory.stats().loads > 0)
    assert.same_bits(train(scratch.shared("calm"), "1GiB", 1), busy)
  end)
end)
