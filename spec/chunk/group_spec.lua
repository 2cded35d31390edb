-- ranks: 1 2 4
local toy = require "spec.support.toy"
local z = require "zlua"

local nn, rank, ranks = z.nn, z.dist.rank(), z.dist.size()

local function new_group(blocks, private)
  return z.chunk.Group(z.chunk.Pool { block_size = 32, blocks = blocks, private = private })
end

describe("a chunk", function()
  it("is padded to a multiple of the ranks, and rank r owns the r-th share", function()
    local model = toy.vectors(5)
    local info = z.shard(model, { strategy = "per_tensor" }):chunk(model.p1):info()
    assert.equal(({ 5, 6, [4] = 8 })[ranks], info.elements)
    assert.equal(5, info.used)
    assert.same(({ { 5 }, { 3, 2 }, [4] = { 2, 2, 1, 0 } })[ranks], z.dist.all_gather(info.valid))
    assert.same({ 1, 2, 3, 4, 5 }, model.p1:totable())
  end)

  it("packs parameters end to end, straddling ranks", function()
    local model, group = toy.vectors(3, 4, 1), new_group(1)
    local chunk = group:allocate(model:parameters())
    assert.equal(8, chunk:info().used)
    assert.equal(chunk:info().id, group:chunk(model.p3):info().id)
    assert.same({ p1 = { 1, 2, 3 }, p2 = { 4, 5, 6, 7 }, p3 = { 8 } }, toy.weights(model))
  end)

  it("describes itself, its group, its pool and its ranks", function()
    local group = new_group(2)
    local chunk = group:allocate(toy.vectors(3):parameters())
    assert.equal("Chunk(id 1, 3 of 8 float32 elements used, not gathered)", tostring(chunk))
    group:access(chunk)
    assert.matches(
      "^ChunkGroup%(1 chunk%)\n  chunk +parameters +dtype +gathered +used +elements\n"
        .. "  1 .* float32 +yes +3 +8$",
      tostring(group)
    )
    assert.equal(
      "Pool(1 of 2 public blocks of 32 B in use, 0 of 0 private)",
      tostring(group:pool())
    )
    assert.equal(
      ("ProcessGroup(rank %d of %d)"):format(rank, ranks),
      tostring(require("zlua.native").process_group())
    )
  end)

  it("leaves a parameter its shape and dtype without a replica", function()
    local weight = nn.Parameter(z.ones(2, 3))
    local chunk = new_group(1):allocate { weight }
    assert.same({ { 2, 3 }, "float32", "free" }, { weight:shape(), weight:dtype(), weight:state() })
    assert.is_false(chunk:info().gathered)
  end)

  it("refuses what does not fit or belong, and changes nothing", function()
    local model, group = toy.vectors(6, 3, 2), new_group(2)
    local chunk = group:allocate { model.p1 }
    local before = chunk:info()
    local counts = nn.Parameter(toy.integers { 1 })
    assert.fails(function() chunk:append(model.p2) end, "chunk 1 is full")
    assert.fails(function() chunk:append(counts) end, "the chunk holds float32")
    assert.fails(function() chunk:append(z.ones(1)) end, "not a parameter")
    assert.fails(function() group:allocate { model.p3, model.p1 } end, "already in chunk 1")
    assert.fails(function() group:allocate { model.p3, model.p3 } end, "listed twice")
    assert.fails(function() new_group(1):allocate { model.p1 } end, "another group")
    assert.fails(function() group:allocate({ model.p2 }, { size = 8 }) end, "do not fit")
    assert.fails(function() group:chunk(model.p3) end, "in no chunk")
    assert.same(before, chunk:info())
    assert.equal(1, #group:chunks())
    chunk:append(model.p3)
    assert.same(
      { p1 = { 1, 2, 3, 4, 5, 6 }, p2 = { 7, 8, 9 }, p3 = { 10, 11 } },
      toy.weights(model)
    )
  end)
end)

describe("a pool", function()
  it("lends a public block to one chunk at a time", function()
    local model, group = toy.vectors(8, 8), new_group(1)
    local first, second = group:allocate { model.p1 }, group:allocate { model.p2 }
    group:access(first)
    assert.equal(1, group:pool():info().blocks_used)
    assert.fails(function() group:access(second) end, "no block is free")
    group:release(first)
    assert.equal(0, group:pool():info().blocks_used)
    group:access(second)
    assert.same({ "free", "hold" }, { model.p1:state(), model.p2:state() })
  end)

  it("keeps public blocks for floats, and has a private block for each request", function()
    local model = toy.vectors(4, 4)
    local counts = nn.Parameter(toy.integers { 1, 2 })
    local group = new_group(1, { { size = 16 }, { size = 16, dtype = "int64" } })
    assert.fails(function() group:allocate { counts } end, "must be fused")
    group:allocate({ counts }, { fused = true })
    group:allocate({ model.p1 }, { fused = true })
    assert.fails(function() group:allocate({ model.p2 }, { fused = true }) end, "no free private")
    assert.same({ 1, 2 }, counts:totable())
    local info = group:pool():info()
    assert.same({ 2, 2, 0 }, { info.private, info.private_used, info.blocks_used })
  end)

  it("keeps a fused chunk gathered from its first use until its reduce", function()
    local model, group = toy.vectors(4), new_group(0, { { size = 16 } })
    local chunk = group:allocate({ model.p1 }, { fused = true })
    local loss = (model.p1 * model.p1 * (rank + 1)):sum()
    group:release(chunk)
    loss:backward()
    assert.is_true(chunk:info().gathered)
    group:reduce(chunk)
    assert.is_false(chunk:info().gathered)
    assert.equal(1, group:stats().gathers)
    assert.close(z.tensor { 1, 2, 3, 4 } * (ranks + 1), model.p1:grad())
  end)
end)

describe("states moved by hand", function()
  local states = { "free", "hold", "compute", "hold_after_backward", "ready_for_reduce" }
  local legal = {
    free = { hold = true, compute = true },
    hold = { free = true, compute = true },
    compute = { hold = true, hold_after_backward = true },
    hold_after_backward = { compute = true, ready_for_reduce = true },
    ready_for_reduce = { hold = true },
  }

  it("allow nine of the 25 moves, and staying put", function()
    for position, from in ipairs(states) do
      for _, to in ipairs(states) do
        local model = toy.vectors(4)
        local group = z.shard(model)
        for i = 1, position do
          group:transition(model.p1, states[i])
        end
        local allowed = from == to or legal[from][to]
        local function move() group:transition(model.p1, to) end
        if allowed then
          move()
        else
          assert.fails(move, ("p1 cannot move from %s to %s"):format(from, to))
        end
        assert.equal(allowed and to or from, model.p1:state())
      end
    end
  end)

  it("keep a chunk in compute from being released, reduced or evicted", function()
    local model = toy.vectors(4, 4)
    local group = z.shard(model, { strategy = "per_tensor", blocks = 1 })
    local chunk = group:chunk(model.p1)
    group:access(chunk)
    group:transition(model.p1, "compute")
    assert.fails(function() group:release(chunk) end, "p1 is in compute")
    assert.fails(function() group:reduce(chunk) end, "p1 is in compute")
    assert.fails(function() model.p2:sum() end, "no block is free")
    group:transition(model.p1, "hold")
    assert.equal(26, model.p2:sum():item())
  end)
end)

describe("one fused chunk and one private block per parameter, wired by hand", function()
  it("gives the loss and gradients of plain data parallelism", function()
    local plain, losses = toy.model(), {}
    for other = 0, ranks - 1 do
      local loss = plain(toy.batch(other))
      losses[other + 1] = loss:item()
      z.div(loss, ranks):backward()
    end

    local model, private = toy.model(), {}
    for i, parameter in ipairs(model:parameters()) do
      private[i] = { size = 4 * parameter:numel(), dtype = "float32" }
    end
    local group = z.chunk.Group(z.chunk.Pool { blocks = 0, private = private })
    for _, parameter in ipairs(model:parameters()) do
      group:allocate({ parameter }, { fused = true })
    end
    z.chunk.Fetcher(group, "fifo"):attach(model)
    local loss = model(toy.batch(rank))
    loss:backward()
    assert.same({ #private, #private }, { group:stats().gathers, group:stats().reduces })
    assert.same_bits(losses, z.dist.all_gather(loss:item()))
    assert.close(toy.gradients(plain), toy.gradients(model))
  end)
end)
