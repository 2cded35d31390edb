-- Trains for three steps on the emulator, and prints how many launches the last one made.
local z = require "zlua"

local emulator = require "spec.support.cuda.emulator"

local function count() return emulator.count "kernels" + emulator.count "products" end

local launches
local function step(job)
  local before = count()
  local micro_batches, labelled = job.data:micro_batches(1)
  local loss = z.accumulate(micro_batches, function(micro_batch)
    local ids, labels = micro_batch:read()
    return job.model:loss(ids, labels, { reduction = "sum" }) / labelled
  end)
  job.optimizer:step()
  launches = count() - before
  return { loss = loss, tokens = labelled }
end

local arguments = { "--device", "cuda", "--steps", "3", "--batch", "2", unpack(arg) }
local recipe = { name = "launches.lua", data = "spec/fixtures/gpt2/tokens.bin", step = step }
recipe.arguments = arguments
if z.trainer.run(recipe) then print("launches " .. launches) end
