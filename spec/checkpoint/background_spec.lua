-- ranks: 1 2
local command = require "spec.support.command"
local files = require "zlua.io.files"
local harness = require "spec.memory.harness"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local z = require "zlua"

local folders, MiB = 0, 2 ^ 20

local function new_folder()
  folders = folders + 1
  return scratch.shared("background-" .. folders)
end

-- 8 MiB of weights, so that the steps come long before the writer has finished.
local function build()
  z.seed(1)
  local model = z.nn.Module()
  for i = 1, 8 do
    model["p" .. i] = z.nn.Parameter(z.randn(MiB / 4))
  end
  z.shard(model, { strategy = "per_tensor", blocks = 2 })
  local job = { model = model, optimizer = z.optim.AdamW(model, { lr = 0.1 }) }
  return job,
    function()
      local sums = {}
      for i, parameter in ipairs(model:parameters()) do
        local loss = parameter:square():sum()
        loss:backward()
        sums[i] = loss:item()
      end
      job.optimizer:step()
      return sums
    end
end

after_each(harness.reset)

describe("a save in the background", function()
  for name, room in
    require("pl.tablex").sort {
      ["with room for a copy"] = 256,
      ["with no room for one"] = 40,
      ["with most of the state on the disk"] = 12,
    }
  do
    it("keeps the values that it began with, " .. name, function()
      local budget = room * MiB / (room > 12 and z.dist.size() or 1)
      z.memory.configure { ram = budget, reserve = 0 }
      if z.machine().gpu and room < 256 then
        z.memory.configure { gpu = z.memory.stats().gpu.reserve + 12 * MiB }
      end
      local folder, job, step = new_folder(), build()
      step()
      job.state = { z.full({ 3 }, 7) }
      local saving = z.checkpoint.save(folder, job, { wait = false })
      job.state[1]:add_(1)
      local expected = { step(), step(), step() }
      assert.is_true(z.memory.stats().ram.used <= budget)
      assert.is_false(files.exists(folder .. "/checkpoint-000001"))
      z.dist.barrier()
      assert.equal(folder .. "/checkpoint-000001", saving:wait())
      assert.same({ 7, 7, 7 }, z.checkpoint.load(folder, job)[1]:totable())
      assert.same_bits(expected, { step(), step(), step() })
    end)
  end

  it("is completed by the next save, and by a load", function()
    local folder = new_folder()
    local first = z.checkpoint.save(folder, { state = { z.ones(1) } }, { wait = false })
    z.checkpoint.save(folder, { state = { z.ones(2) } }, { wait = false })
    assert.equal(folder .. "/checkpoint-000001", first:ready())
    assert.same({ 1, 1 }, z.checkpoint.load(folder, {})[1]:totable())
  end)

  it("fails on every rank if one cannot write, and leaves the last one", function()
    local folder = new_folder()
    z.checkpoint.save(folder, { state = { 1 } })
    if z.dist.rank() == z.dist.size() - 1 then native.arm_fault("fsync", 1) end
    local saving = z.checkpoint.save(folder, { state = { 2, z.ones(3) } }, { wait = false })
    for _ = 1, 2 do
      assert.fails(function() saving:wait() end, "cannot write " .. folder)
    end
    native.arm_fault()
    assert.same({ 1 }, z.checkpoint.load(folder, {}))
    assert.equal(folder .. "/checkpoint-000002", z.checkpoint.save(folder, { state = { 3 } }))
  end)

  if z.dist.size() > 1 then return end

  it("is completed by asking after it, and by the end of the job", function()
    local folder = scratch.folder()
    local source = [[local z = require "zlua"
      local function save(n) return z.checkpoint.save(%q, { state = { z.full({ 1 }, n) } }, { wait = false, keep = 1 }) end
      local saving = save(1)
      repeat until saving:ready()
      saving = save(2)
      repeat until saving:ready()
      save(3)]]
    local result = command.lua(source:format(folder), { ranks = 2 })
    assert.same({ 0, "" }, { result.status, result.stderr })
    assert.equal(".lock checkpoint-000003", require("spec.checkpoint.runs").names_in(folder))
    assert.equal(3, z.checkpoint.load(folder, {})[1]:item())
  end)
end)
