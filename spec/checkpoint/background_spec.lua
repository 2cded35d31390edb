-- ranks: 1 2
local command = require "spec.support.command"
local files = require "zlua.io.files"
local harness = require "spec.memory.harness"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local z = require "zlua"

local folders, unit = 0, z.machine().gpu and 2 ^ 17 or 2 ^ 20 -- the emulator is slow

local function new_folder()
  folders = folders + 1
  return scratch.shared("background-" .. folders)
end

-- Large enough that the steps come long before the writer has finished.
local function build()
  z.seed(1)
  local model = z.nn.Module()
  for i = 1, 8 do
    model["p" .. i] = z.nn.Parameter(z.randn(unit / 4))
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

after_each(function()
  harness.reset()
  if z.machine().gpu then z.memory.configure { gpu = z.memory.stats().gpu.reserve + 2 ^ 26 } end
end)

describe("a save in the background", function()
  for name, room in
    require("pl.tablex").sort {
      ["with room for a copy"] = 256,
      ["with no room for one"] = 40,
      ["with most of the state on the disk"] = 12,
    }
  do
    it("keeps the values that it began with, " .. name, function()
      local budget = room * unit / (room > 12 and z.dist.size() or 1)
      z.memory.configure { ram = budget, reserve = 0 }
      if z.machine().gpu and room < 256 then
        z.memory.configure { gpu = z.memory.stats().gpu.reserve + 12 * unit }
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

  it("streams a master and a part of a parameter that are larger than the budget", function()
    native.configure { slab_elements = unit / 8 }
    finally(function() native.configure { slab_elements = false } end)
    local folder, model = new_folder(), z.nn.Embedding(2048, unit / 1024)
    z.shard(model, { precision = "bf16", chunk_size = 1, blocks = 2 })
    local state = { model.weight:master(), model.weight:detach():narrow(1, 2, 2000) }
    z.memory.configure { ram = 3 * unit, reserve = 0 }
    z.checkpoint.save(folder, { state = state })
    harness.reset()
    for i, loaded in ipairs(z.checkpoint.load(folder, {})) do
      assert.is_true(loaded:eq(state[i]):all():item())
    end
  end)

  if z.dist.size() > 1 or z.machine().gpu then return end

  it("is found by the next load if its job died once it was written, and not before", function()
    local source = [[local z = require "zlua"
      local saving = z.checkpoint.save(%q, { state = { z.ones(2) } }, { wait = false })
      saving.snapshot:finish()
      z.dist.barrier()
      error "too late"]]
    for _, is_cut in ipairs { false, true } do
      local folder = scratch.folder()
      assert.equal(1, command.lua(source:format(folder), { ranks = 2 }).status)
      local staging = require("spec.checkpoint.runs").names_in(folder):match("%.partial%S+")
      if is_cut then scratch.write(("%s/%s/receipt-00002.txt"):format(folder, staging), "0123") end
      local state = z.checkpoint.load(folder, {})
      assert.same(not is_cut and { 1, 1 } or nil, state and state[1]:totable())
    end
  end)

  it("is refused if the ranks list different sharded tensors", function()
    local source = [[local z = require "zlua"
      local model = z.nn.Linear(2, 2); z.shard(model)
      z.checkpoint.save(%q, { state = { z.dist.rank() == 0 and model.bias or model.weight } })]]
    local result = command.lua(source:format(scratch.folder()), { ranks = 2 })
    assert.matches("ranks disagree: rank 0 wants to save the sharded tensors", result.stderr)
  end)

  it("is completed by asking after it, and by the end of the job", function()
    local folder = scratch.folder()
    local source = [[local z = require "zlua"
      require("zlua.native").configure { late = false } -- a late writer would wait to be waited for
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
