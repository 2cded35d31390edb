-- ranks: 1 2
local fixtures = require "spec.models.fixtures"
local harness = require "spec.memory.harness"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local toy = require "spec.support.toy"
local z = require "zlua"

local nn, folders, sorted = z.nn, 0, require("pl.tablex").sort -- all ranks need one order

local function new_folder()
  folders = folders + 1
  return scratch.shared("checkpoints-" .. folders)
end

local function adam(model) return z.optim.AdamW(model, { lr = 0.01, clip = 1 }) end

-- A case has `optimizer`, and may have `prepare` and `loss`. With no layout it is not sharded.
local function build(case, layout)
  local model = z.init({ device = layout and "meta" or "cpu" }, function()
    local made = toy.model(0.2)
    if case.prepare then case.prepare(made) end
    return made
  end)
  if layout then z.shard(model, layout) end
  local job = { model = model, optimizer = (case.optimizer or adam)(model) }
  local function train(first, last)
    local figures = {}
    for step = first, last do
      local batches = { toy.batch(step), toy.batch(step + 10), toy.batch(step + 20), toy.batch(7) }
      figures[step - first + 1] = {
        (layout and z.accumulate or toy.accumulate_alone)(
          batches,
          function(batch) return model(batch) + (case.loss and case.loss(model, step) or 0) end
        ),
      }
      for _, optimizer in ipairs(job.optimizer[1] and job.optimizer or { job.optimizer }) do
        table.insert(figures[step - first + 1], (optimizer:step()))
      end
    end
    return figures
  end
  return job, train
end

local masters = toy.masters

-- It saves twice, so that nothing of the first save can be mistaken for the second's.
local function assert_resumes(case, before, after)
  local job, train = build(case, before)
  local expected = { { unpack(train(1, 5), 3) }, masters(job.model) }
  local folder = new_folder()
  job, train = build(case, before)
  for step = 1, 2 do
    train(step, step)
    z.checkpoint.save(folder, job)
  end
  assert.same_bits(expected, { train(3, 5), masters(job.model) })
  assert.same({}, z.checkpoint.load(folder, job)) -- back, over state that is in use
  assert.same_bits(expected, { train(3, 5), masters(job.model) })
  job, train = build(case, after)
  z.seed(99)
  z.checkpoint.load(folder, job)
  assert.same_bits(expected, { train(3, 5), masters(job.model) })
end

local small, whole = { stage = 3, chunk_size = 100, blocks = 2 }, { stage = 1, chunk_size = "1MiB" }

after_each(fixtures.release)

describe("a job resumes with the unbroken run's bits", function()
  for name, case in sorted {
    ["with AdamW"] = {},
    ["with plain SGD"] = { optimizer = function(model) return z.optim.SGD(model, { lr = 0.1 }) end },
    ["with momentum"] = {
      optimizer = function(model) return z.optim.SGD(model, { lr = 0.1, momentum = 0.9 }) end,
    },
    ["with two optimizers in one chunk"] = {
      optimizer = function(model)
        local rest = model.blocks[2]:parameters()
        rest[#rest + 1] = model.embedding.weight
        return { adam(model.blocks[1]:parameters()), z.optim.SGD(rest, { momentum = 0.5 }) }
      end,
    },
    ["with a frozen parameter, and a scalar that is first used later"] = {
      prepare = function(model)
        model.blocks[1].up.weight:requires_grad(false)
        model.blocks[1].late = nn.Parameter(z.full({}, 2))
      end,
      loss = function(model, step) return step > 3 and model.blocks[1].late:square() end,
    },
  } do
    it(name, function()
      assert_resumes(case, whole, small)
      assert_resumes(case, small, nil)
      assert_resumes(case, nil, { stage = 2, chunk_size = 400 })
    end)
  end

  it("from each stage in the next", function()
    for stage = 0, 3 do
      assert_resumes({}, { stage = stage, chunk_size = 400 }, { stage = (stage + 1) % 4 })
    end
  end)

  it("in bf16, from its masters", function()
    assert_resumes(
      {},
      { stage = 3, chunk_size = 100, precision = "bf16" },
      { stage = 1, precision = "bf16" }
    )
    assert_resumes({}, { stage = 2, precision = "bf16" }, { chunk_size = 200, precision = "bf16" })
  end)

  it("with a parameter in slabs", function()
    native.configure { slab_elements = 21 }
    finally(function() native.configure { slab_elements = 2621440 } end)
    assert_resumes({}, small, whole)
    assert_resumes({}, whole, small)
  end)

  it("when its state is on the disk and its updates are owed", function()
    finally(harness.reset)
    z.memory.configure { policy = z.policy.static { optimizer = { disk = 1 } } }
    local moved = harness.counted(assert_resumes, {}, small, { stage = 2, chunk_size = 400 })
    assert.is_true(moved.bytes_read > 0)
  end)
end)

describe("a checkpoint", function()
  it("gives another precision the masters, and keeps the loss scale and its age", function()
    local folder, job, train = new_folder(), build({}, { precision = "fp16" })
    native.set_loss_scale(256, 10)
    train(1, 2)
    z.checkpoint.save(folder, job)
    for _, precision in ipairs { "fp32", "bf16", "fp16" } do
      native.set_loss_scale(65536, 0)
      local other = build({}, { precision = precision, chunk_size = 200 })
      z.checkpoint.load(folder, other)
      assert.same_bits(masters(job.model), masters(other.model))
      assert.same({ 256, 12 }, { native.loss_scale() })
    end
  end)

  it("holds rank 0's buffers, and whole numbers exactly", function()
    local function make(offset)
      local model = toy.vectors(3)
      model.ids = nn.Parameter(toy.integers { 2 ^ 40 + offset, -1 })
      model.count = nn.Buffer(toy.integers(2 ^ 50 + offset))
      model.mask = nn.Buffer(z.tensor({ 0, 1, 2 }):eq(offset))
      model.table = nn.Buffer(z.tensor({ { 1, 2, 3 }, { 4, 5, offset } }):transpose(1, 2))
      model.mean, model.none = nn.Buffer(z.zeros(2)), nn.Buffer(z.zeros(0))
      z.shard(model)
      model.mean:copy_(z.full({ 2 }, offset + z.dist.rank()))
      return model
    end
    local folder, saved, model = new_folder(), make(1), make(2)
    z.checkpoint.save(folder, { model = saved })
    z.checkpoint.load(folder, { model = model })
    for _, name in ipairs { "ids", "count", "mask", "table", "none" } do
      assert.same(saved[name]:totable(), model[name]:totable())
    end
    assert.same({ 1, 1 }, model.mean:totable())
  end)

  it("gives each rank its own random numbers back", function()
    local folder, job = new_folder(), { model = toy.vectors(3) }
    for _, seed in ipairs { 5, 5 + z.dist.rank() } do
      z.seed(seed)
      for _ = 0, z.dist.rank() do
        z.rand(1):item()
      end
      z.checkpoint.save(folder, job)
      local expected = z.rand(3):totable()
      z.checkpoint.load(folder, job)
      assert.same(expected, z.rand(3):totable())
    end
  end)

  it("knows a parameter that was added after the optimizer was made", function()
    local function make()
      local model = toy.vectors(2)
      local job = { model = model, optimizer = adam(model) }
      model.added = nn.Parameter(z.ones(2))
      return job,
        function()
          model.added:square():sum():backward()
          job.optimizer:step()
          return model.added:totable()
        end
    end
    local folder, job, step = new_folder(), make()
    step()
    z.checkpoint.save(folder, job)
    local expected = step()
    job, step = make()
    z.checkpoint.load(folder, job)
    assert.same_bits(expected, step())
  end)

  it("makes backward refuse weights that it has replaced", function()
    local folder, model = new_folder(), toy.vectors(2)
    z.checkpoint.save(folder, { model = model })
    local loss = model.p1:square():sum()
    z.checkpoint.load(folder, { model = model })
    assert.fails(function() loss:backward() end, "written")
  end)

  it("changes nothing in a job that it does not fit", function()
    local folder, job, train = new_folder(), build({}, small)
    train(1, 1)
    z.checkpoint.save(folder, job)
    for message, case in sorted {
      ["extra was absent, and is now [2]"] = {
        prepare = function(model) model.extra = nn.Parameter(z.ones(2)) end,
      },
      ["blocks.2.up.bias was [11], and is now [1, 11]"] = {
        prepare = function(model) model.blocks[2].up.bias = nn.Parameter(z.ones(1, 11)) end,
      },
      ["it was AdamW exp_avg exp_avg_sq, and is now SGD"] = { optimizer = z.optim.SGD },
      ["was trained, and is now not"] = {
        optimizer = function(model) return adam { model.embedding.weight } end,
      },
    } do
      local other = build(case, small)
      local before = masters(other.model)
      assert.fails(function() z.checkpoint.load(folder, other) end, message)
      assert.same_bits(before, masters(other.model))
    end
  end)
end)

describe("weights that came from files", function()
  local base = scratch.shared("bfloat16")
  setup(
    function() z.models.export(z.models.load(fixtures.llama.folder), base, { dtype = "bfloat16" }) end
  )

  local function load(sharded, frozen)
    local model = z.init(
      { device = sharded and "meta" or "cpu" },
      function() return z.models.load(base) end
    )
    for _, parameter in model:named_parameters() do
      parameter:requires_grad(not frozen)
    end
    if sharded then z.shard(model) end
    return model
  end

  it("are saved once they have been trained or restored, even if frozen since", function()
    local folder, trained = new_folder(), load(true)
    fixtures.trainer(trained, z.dist.Group({ tp = 1 }).dp)()
    z.checkpoint.save(folder, { model = trained })
    for _, sharded in ipairs { false, true } do
      local model = load(sharded)
      z.checkpoint.load(folder, { model = model })
      for _, parameter in model:named_parameters() do
        parameter:requires_grad(false)
      end
      z.checkpoint.save(folder, { model = model })
      model = load(sharded)
      z.checkpoint.load(folder, { model = model })
      assert.same_bits(masters(trained), masters(model))
    end
    assert.fails(
      function() z.checkpoint.load(folder, { model = load(true, true) }) end,
      "would round"
    )
  end)
end)
