-- ranks: 1 2
local toy = require "spec.support.toy"
local z = require "zlua"

local function three_chunks(blocks, scheduler)
  local model = toy.vectors(4, 4, 4)
  return model, z.shard(model, { strategy = "per_tensor", blocks = blocks, scheduler = scheduler })
end

local function states(model) return { model.p1:state(), model.p2:state(), model.p3:state() } end

describe("the fifo scheduler", function()
  it("evicts the chunk that has been releasable longest", function()
    local fifo = z.chunk.schedulers.fifo()
    for _, id in ipairs { 0, 1, 2, 0 } do
      fifo.add(id)
    end
    assert.equal(0, fifo.victim())
    fifo.remove(0)
    assert.equal(1, fifo.victim())
    fifo.add(0)
    assert.equal(1, fifo.victim())
    fifo.remove(1)
    assert.equal(2, fifo.victim())
  end)
end)

describe("the prefetch scheduler", function()
  local function run(model, group, order)
    for _, chunk in ipairs(group:chunks()) do
      group:release(chunk)
    end
    local before = group:stats().gathers
    z.iteration("trace", function()
      for _, index in ipairs(order) do
        model["p" .. index + 1]:sum()
      end
    end)
    return group:stats().gathers - before
  end

  for blocks, loads in ipairs { 5, 4, 3 } do
    it(("loads 0 1 2 2 1 0 %d times with %d blocks"):format(loads, blocks), function()
      local model, group = three_chunks(blocks, "prefetch")
      run(model, group, { 0, 1, 2, 2, 1, 0 })
      assert.equal(loads, run(model, group, { 0, 1, 2, 2, 1, 0 }))
      assert.equal(blocks > 1, group:stats().prefetched > 0)
    end)
  end

  it("evicts the farthest next use, where fifo misses every time", function()
    for loads = 4, 6, 2 do
      local scheduler = loads == 4 and z.chunk.schedulers.prefetch { depth = 0 } or "fifo"
      local model, group = three_chunks(2, scheduler)
      run(model, group, { 0, 1, 2, 0, 1, 2 })
      assert.equal(loads, run(model, group, { 0, 1, 2, 0, 1, 2 }))
    end
  end)
end)

describe("the fetcher", function()
  it("moves parameters through their states", function()
    local model, seen = toy.vectors(4, 4, 4), {}
    local group = z.shard(model, { chunk_size = 48 })
    assert.same({ "free", "free", "free" }, states(model))
    local hook = model.p1:hook(function() seen = states(model) end)
    local loss = (model.p1 * z.ones(4):requires_grad(true) * model.p2):sum()
    assert.same({ "hold", "hold", "hold" }, states(model))
    loss:backward()
    hook:remove()
    assert.same({ "hold_after_backward", "ready_for_reduce", "hold" }, seen)
    assert.same({ "hold", "hold", "hold" }, states(model))
    assert.equal(1, group:stats().reduces)
  end)

  it("reduces a chunk as soon as its gradients are complete", function()
    local model, group = three_chunks(3)
    local reduces
    local hook = model.p1:hook(function() reduces = group:stats().reduces end)
    z.sum(model.p1:exp() * model.p2 * model.p3):backward()
    hook:remove()
    assert.equal(2, reduces)
  end)

  it("keeps a module's parameters gathered while it runs, in both directions", function()
    local model, seen = z.nn.Sequential(z.nn.Linear(3, 3), z.nn.Linear(3, 3)), {}
    z.shard(model, { chunk_size = 48, blocks = 1 })
    local function look()
      seen[#seen + 1] = model[1].weight:state() .. " " .. model[2].weight:state()
    end
    model[1]:hook { pre_forward = look, pre_backward = look }
    model[2]:hook { pre_forward = look, pre_backward = look }
    model(z.ones(1, 3)):sum():backward()
    assert.same({ "hold free", "free hold", "free hold", "hold free" }, seen)
  end)

  it("never evicts an operand of the running op", function()
    local model = three_chunks(1)
    assert.fails(function() return model.p1 + model.p2 end, "give the pool more blocks")
    assert.equal(42, model.p3:sum():item())
    model = three_chunks(2)
    assert.same({ 6, 8, 10, 12 }, (model.p1 + model.p2):totable())
    assert.same({ 10, 12, 14, 16 }, (model.p1 + model.p3):totable())
    assert.same({ "hold", "free", "hold" }, states(model))
  end)

  it("loses no finished gradient to an eviction", function()
    local model = toy.vectors(2, 2, 4)
    local group = z.shard(model, { chunk_size = 16, blocks = 1 })
    z.sum(model.p1:square():sum() + model.p3:square():sum() + model.p2:square():sum()):backward()
    assert.is_true(group:stats().evictions >= 4)
    assert.same({ p1 = { 2, 4 }, p2 = { 6, 8 }, p3 = { 10, 12, 14, 16 } }, toy.gradients(model))
  end)

  it("keeps a parameter from gather until release", function()
    local model = three_chunks(2)
    model.p1:gather()
    model.p2:sum()
    model.p3:sum()
    assert.same({ "hold", "free", "hold" }, states(model))
    model.p2:gather()
    assert.fails(function() model.p3:gather() end, "no block is free")
    model.p1:release()
    model.p1:release()
    assert.same({ "free", "hold", "free" }, states(model))
    assert.fails(function() toy.vectors(1).p1:gather() end, "in no chunk")
  end)

  it("shows a gathered parameter its update", function()
    local model = three_chunks(2)
    model.p1:gather()
    model.p1:sum():backward()
    z.optim.SGD(model, { lr = 1 }):step()
    assert.same({ 0, 1, 2, 3 }, model.p1:totable())
  end)
end)

describe("a bad scheduler", function()
  local cases = {
    { "add", function() error("no thanks") end, "no thanks" },
    { "remove", function() error {} end, "" },
    { "victim", function() error("no thanks") end, "victim failed" },
    { "victim", function() return 99 end, "named chunk 99" },
    { "victim", function() return "first" end, "the chunk id" },
    { "victim", function() return 0 / 0 end, "the chunk id" },
    { "victim", function() return 3 end, "not releasable" },
    { "victim", function() end, "no block is free" },
    { "victim", function() return z.ones(1):sum():item() end, "scheduler" },
    { "victim", coroutine.yield, "yield" },
    { "prefetch", function() return { -1 } end, "named chunk -1" },
    { "prefetch", function() return 7 end, "a list of chunk ids" },
  }
  for i, case in ipairs(cases) do
    it(("fails the op and leaves the model whole: %s, case %d"):format(case[1], i), function()
      local scheduler, broken = z.chunk.schedulers.fifo(), true
      local sound = scheduler[case[1]]
      scheduler[case[1]] = function(...) return (broken and case[2] or sound)(...) end
      local model = three_chunks(2, scheduler)
      local function sums()
        return { model.p1:sum():item(), model.p2:sum():item(), model.p3:sum():item() }
      end
      assert.fails(function()
        z.iteration("bad", sums)
        z.iteration("bad", sums)
      end, case[3])
      broken = false
      assert.same({ 10, 26, 42 }, sums())
      assert.same({ 10, 26, 42 }, sums())
    end)
  end

  it("is refused if it lacks a function", function()
    local model = toy.vectors(4)
    assert.fails(function() z.shard(model, { scheduler = { add = print } }) end, "remove")
    z.shard(model)
  end)
end)
