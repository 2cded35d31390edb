local command = require "spec.support.command"
local harness = require "spec.memory.harness"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local toy = require "spec.support.toy"
local z = require "zlua"

local unit, visit, spilled, counted = harness.unit, harness.visit, harness.spilled, harness.counted

before_each(harness.reset)
after_each(harness.reset)

describe("the buffer manager", function()
  it("drops a clean buffer without a write, and writes a changed one once", function()
    local parameters = spilled(3)
    harness.room_for(1.5, "lru")
    local moved = counted(visit, parameters, { 0, 1, 2, 0 })
    assert.same({ 4, 4, 3, 0 }, { moved.loads, moved.misses, moved.evictions, moved.stores })
    assert.same({ 4 * unit, 0 }, { moved.bytes_read, moved.bytes_written })
    z.no_grad(function() parameters[0]:copy_(7) end)
    moved = counted(visit, parameters, { 1, 0, 2, 0, 1 })
    assert.same({ 1, unit }, { moved.stores, moved.bytes_written })
    assert.equal(7, parameters[0]:detach():mean():item())
  end)

  it("collects garbage before it evicts live data", function()
    local live = z.ones(unit / 4)
    harness.room_for(8, "lru")
    collectgarbage("stop")
    finally(function() collectgarbage("restart") end)
    local moved = counted(function()
      for _ = 1, 40 do
        z.zeros(unit / 4)
      end
    end)
    assert.same({ 0, "ram" }, { moved.stores, live:tier() })
  end)

  it("prefetches once it has a trace", function()
    local parameters, all = spilled(12), { 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11 }
    harness.room_for(8, "belady")
    local warmup = counted(visit, parameters, all)
    assert.same({ 0, 12 }, { warmup.prefetch_hits, warmup.misses })
    visit(parameters, all)
    local later = counted(visit, parameters, all)
    assert.equal(0, later.misses)
    harness.at_most(later.prefetch_hits, 4)
  end)

  it("evicts at once when the budget falls, and counts bytes by tier and kind", function()
    local parameters, other = spilled(3), z.ones(unit / 4)
    visit(parameters, { 0, 1 })
    local stats = z.memory.stats()
    assert.same({ 2 * unit, unit }, { stats.ram.parameter, stats.ram.activation })
    assert.same({ 3 * unit, 3 * unit }, { stats.ram.used, stats.disk.parameter })
    z.memory.configure { ram = 1.5 * unit + 4096, reserve = 4096, policy = "lru" }
    stats = z.memory.stats()
    assert.same({ 1.5 * unit, 4096, unit }, { stats.capacity, stats.reserve, stats.ram.used })
    assert.same({ "disk", unit }, { other:tier(), stats.disk.activation })
  end)

  it("measures the reserve unless it is given with the budget", function()
    z.memory.configure { ram = "4GiB" }
    local stats = z.memory.stats()
    harness.at_most(stats.reserve, stats.resident - stats.held)
    assert.equal(stats.budget - stats.reserve, stats.capacity)
    assert.fails(function() z.memory.configure { ram = "1MiB" } end, "leaves no room for tensors")
  end)

  it("refuses a use that cannot fit, with a budget that works", function()
    local parameters = spilled(3)
    local function all() z.memory.use({ parameters[0], parameters[1], parameters[2] }, os.time) end
    harness.room_for(2.8)
    local _, message = pcall(all)
    local least = tostring(message):match("a budget of at least ([%d.]+ ?%a+)")
    z.memory.configure { ram = assert(least, message), reserve = 0 }
    all()
  end)

  it("passes on the results and errors of a use, and unpins", function()
    local tensor = z.ones(2)
    assert.same({ 2, 1 }, { z.memory.use({ tensor }, function(a, b) return b, a end, 1, 2) })
    assert.fails(function() z.memory.use({ tensor }, error, "boom") end, "boom")
    assert.equal(0, native.census().pins)
  end)

  it("keeps its policy when another part of the configuration is refused", function()
    local parameters = spilled(1)
    for _, options in ipairs { { ram = "lots" }, { spill_dir = "/absent" }, { ram = 0 } } do
      options.policy = "offload"
      assert.has_error(function() z.memory.configure(options) end)
      assert.same({ "0" }, visit(parameters, { 0 }))
    end
  end)
end)

describe("the trace", function()
  it("has each use, and the model's and other bytes of its period", function()
    local parameters = spilled(2)
    z.iteration("periods", function()
      z.memory.use({ parameters[1] }, os.time)
      native.discard(z.zeros(unit / 2))
      native.settle()
      z.memory.use({ parameters[0], parameters[1] }, os.time)
    end)
    local trace, summary = z.memory.trace("periods"), {}
    for i, use in ipairs(trace) do
      local touch = use[1]
      summary[i] = { #use, touch.kind, touch.bytes, touch.write, use.model_bytes, use.other_bytes }
    end
    assert.same({
      { 1, "parameter", unit, false, 2 * unit, 0 },
      { 1, "activation", 2 * unit, true, 2 * unit, 2 * unit },
      { 2, "parameter", unit, false, 2 * unit, 0 },
    }, summary)
    assert.equal(trace[1][1].id, trace[3][2].id)
    assert.same({ false, true }, { trace[1][1].new, trace[2][1].new })
    assert.same({ 0, 0 }, { #z.memory.trace(), #z.memory.trace("never run") })
  end)
end)

describe("a deferred update", function()
  local function stepped(policy, after)
    z.memory.configure { policy = policy }
    local model = toy.model()
    z.shard(model, { stage = 3, chunk_size = 256 })
    local optimizer = z.optim.AdamW(model, { lr = 0.01, clip = 0.1 })
    local moved
    for step = 1, 3 do
      model(toy.batch(step)):backward()
      native.settle()
      moved = counted(optimizer.step, optimizer, { lr = 0.01 * step })
    end
    local seen = after(model, optimizer)
    return { seen or false, toy.weights(model) }, moved
  end
  local state_on_disk = {
    victim = z.policy.lru.victim,
    after_use = function(candidate) return candidate.kind == "optimizer" end,
  }

  it("reads no state in the step, but in the next forward pass", function()
    local forward
    local _, step = stepped(
      state_on_disk,
      function(model) forward = counted(model, toy.batch(4)) end
    )
    assert.equal(0, step.loads)
    harness.at_most(forward.loads, 2)
  end)

  it("is settled before an export", function()
    local function exported(policy)
      z.memory.configure { policy = policy }
      local model, folder = z.models.load("spec/fixtures/gpt2", { dropout = 0 }), scratch.folder()
      z.shard(model, { stage = 3, chunk_size = "10KiB" })
      local optimizer, ids = z.optim.AdamW(model), z.arange(8):view(1, 8)
      for _ = 1, 3 do
        model:loss(ids, ids):backward()
        optimizer:step()
      end
      z.models.export(model, folder)
      return scratch.read(folder .. "/model.safetensors")
    end
    assert.is_true(exported("belady") == exported(state_on_disk))
  end)

  for _, case in ipairs {
    { "a read", function(model) return model.embedding.weight:sum():item() end },
    {
      "a write",
      function(model)
        z.no_grad(function() model.blocks[1].up.bias:copy_(z.ones(11)) end)
      end,
    },
    {
      "a gradient",
      function(model)
        model(toy.batch(4)):backward()
        return toy.gradients(model)
      end,
    },
    { "zero_grad", function(_, optimizer) optimizer:zero_grad() end },
    { "a step with no gradients", function(_, optimizer) optimizer:step() end },
    {
      "a step that leaves a block out",
      function(model, optimizer)
        for step = 4, 5 do
          model.order = { step - 3 }
          model(toy.batch(step)):backward()
          optimizer:step()
        end
      end,
    },
  } do
    it("is settled before " .. case[1], function()
      local expected = stepped("belady", case[2])
      assert.same_bits(expected, (stepped(state_on_disk, case[2])))
    end)
  end
end)

describe("z.memory", function()
  it("survives wild values", function()
    local result = command.lua [[
      local z = require "zlua"
      local memory, t = z.memory, z.ones(2)
      local meta = z.init({ device = "meta" }, function() return z.nn.Linear(2, 2) end).weight
      local loop = {}
      loop[1] = loop
      local wild = { 0, -1, 0.5, 0 / 0, 1 / 0, 2 ^ 53, 2 ^ 63, "", "a\0b", "1e99GiB", true, false, {},
        loop, { t, t }, { meta }, t, meta, os.time, io.stdout }
      local function trace(field, value)
        local touch = { id = 1, name = "", kind = "parameter", bytes = 1 }
        local use = { touch, touch, seconds = 0 }
        local whole = { use }
        touch[field], use[field], whole[field] = value, value, value
        return whole
      end
      local refused = 0
      local function try(...) refused = refused + (pcall(...) and 0 or 1) end
      for _, a in ipairs(wild) do
        for _, key in ipairs { "ram", "reserve", "gpu", "spill_dir", "policy" } do
          try(memory.configure, { [key] = a })
          try(z.ones, 3)
          memory.configure { ram = "1GiB", reserve = 0, policy = "belady" }
        end
        for _, name in ipairs { "configure", "trace", "format", "load_trace", "plan", "simulate" } do
          try(memory[name], a)
        end
        try(t.tier, a) try(z.policy.auto, a) try(z.policy.static, { optimizer = a })
        for _, b in ipairs(wild) do
          try(memory.use, a, b) try(z.iteration, a, b) try(memory.save_trace, "/absent/" .. tostring(a), b)
        end
        for _, key in ipairs { "ram", "layout", "ranks", "detailed" } do
          try(memory.plan, function() return function() end end, { [key] = a })
        end
        for _, field in ipairs { "id", "name", "bytes", "write", "new", "seconds", "reserve" } do
          try(memory.simulate, trace(field, a), { budgets = { "1MiB" }, policies = { "belady" } })
        end
        try(memory.simulate, trace("id", 1), { budgets = { a } })
        try(memory.simulate, trace("id", 1), { budgets = { 4096 }, policies = { a } })
        try(memory.simulate, trace("id", 1), { budgets = { 4096 }, disk_rate = a })
      end
      print(refused > 1000, t:sum():item(), require("zlua.native").census().pins)]]
    assert.equal("true\t2\t0\n", harness.succeeded(result).stdout)
  end)
end)
