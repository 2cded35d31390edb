local command = require "spec.support.command"
local native = require "zlua.native"
local plan = require "spec.dist.jobs"()
local scratch = require "spec.support.scratch"
local z = require "zlua"

local function figures(result) return { result.losses, result.norms } end

local function weights_in(folder)
  local weights = {}
  for name, parameter in z.models.load(folder):named_parameters() do
    weights[name] = parameter:totable()
  end
  return weights
end

describe("tensor-parallel training, with dropout,", function()
  local one = plan(1, { evaluate = true })

  for name, case in pairs {
    ["tp 2"] = { 2, { tp = 2, valued = true } },
    ["tp 2 in slabs"] = { 2, { tp = 2, slab = 100 } },
    ["tp 4"] = { 4, { tp = 4 } },
    ["tp 2 x dp 2, stage 0"] = { 4, { tp = 2, stage = 0, valued = true, own_seeds = true } },
    ["tp 2 x dp 2, stage 1"] = { 4, { tp = 2, stage = 1, own_seeds = true } },
    ["tp 2 x dp 2, stage 2, recomputed"] = { 4, { tp = 2, stage = 2, recompute = true } },
    ["tp 2 x dp 2, stage 3, within a budget"] = { 4, { tp = 2, stage = 3, ram = 40 * 1024 } },
  } do
    local options = case[2]
    options.evaluate, options.export = true, scratch.folder() .. "/model"
    local run = plan(case[1], options)
    it(("at %s matches one rank over ten steps, evaluation and export"):format(name), function()
      local result = run()
      assert.same({ 48 / options.tp, 16 }, result.tile)
      assert.same_bits(one().initial, result.initial)
      assert.equal(10, #result.losses)
      assert.close(figures(one()), figures(result), 1e-4)
      assert.close(one().evaluation, result.evaluation, 1e-4)
      assert.close(one().weights, result.weights, 1e-4)
      assert.close(result.weights, weights_in(options.export), 1e-12)
      assert.equal(options.ram ~= nil, result.spilled > 0)
    end)
  end

  local waves = {}
  for _, wave in ipairs { 1, 3 } do
    waves[wave] = plan(4, { tp = 2, batch = 10, steps = 3, wave = wave, recompute = true })
  end
  it(
    "has the same bits in waves, with an idle rank",
    function() assert.same_bits(waves[1]().weights, waves[3]().weights) end
  )

  local slabbed = {
    plan(4, { tp = 4, slab = 40, steps = 0 }),
    plan(4, { tp = 2, slab = 70, steps = 0, valued = true }),
  }
  it("starts from the same bits when slabs cut across the tiles", function()
    for _, run in ipairs(slabbed) do
      assert.same_bits(one().initial, run().initial)
    end
  end)

  local clipped, clipped_at_two =
    plan(1, { clip = 0.01, steps = 3 }), plan(2, { tp = 2, clip = 0.01, steps = 3 })
  it("clips by the norm of one rank", function()
    assert.is_true(clipped().norms[1] > 0.1)
    assert.close(figures(clipped()), figures(clipped_at_two()))
    assert.close(clipped().weights, clipped_at_two().weights)
  end)

  for precision, bound in pairs { bf16 = 3e-2, fp16 = 5e-3 } do
    local options =
      { tp = 2, precision = precision, steps = 4, export = scratch.folder() .. "/model" }
    local alone, run = plan(1, { precision = precision, steps = 4 }), plan(2, options)
    it(
      ("in %s stays within %g of one rank, and exports the master weights"):format(precision, bound),
      function()
        assert.close(figures(alone()), figures(run()), bound)
        assert.are_not.equal(one().losses[1], run().losses[1])
        assert.close(run().weights, weights_in(options.export), 1e-12)
      end
    )
  end

  local fixture = "spec/fixtures/gpt2"
  local loaded = plan(1, { folder = fixture, steps = 3 })
  for name, options in pairs { meta = {}, valued = { valued = true }, slabbed = { slab = 100 } } do
    options.tp, options.folder, options.steps = 3, fixture, 3
    local run = plan(3, options)
    it(("at tp 3 continues from a folder, loaded %s"):format(name), function()
      assert.close(weights_in(fixture), run().initial, 1e-12)
      assert.close(figures(loaded()), figures(run()), 1e-4)
    end)
  end
end)

describe("train.lua --tp", function()
  local function train(ranks, tp)
    local folder = scratch.folder { ["a.txt"] = ("some text to learn "):rep(12) }
    local words = { "train.lua", "--tp", tp }
    local flags = "--data a.txt --val-data a.txt --steps 2 --seq 8 --micro-batch 2 --dropout 0.1 "
    for word in (flags .. "--threads 1 --out run"):gmatch("%S+") do
      words[#words + 1] = word
    end
    return command.zlua(words, { ranks = ranks, cwd = folder }), folder .. "/run/metrics.jsonl"
  end

  local function metrics(job, path)
    assert.same({ 0, "" }, { job.status, job.stderr })
    local steps = {}
    for line in io.lines(path) do
      local step = native.json_decode(line)
      steps[step.step] = { step.loss, step.grad_norm, step.val_loss }
    end
    assert.equal(3, #steps[2])
    return steps
  end

  it(
    "matches one rank",
    function() assert.close(metrics(train(1, 1)), metrics(train(2, 2)), 1e-4) end
  )

  it("is refused at the start, with the degrees that work", function()
    local job = train(3, 3)
    assert.equal(1, job.status)
    assert.matches("tp may be 1, 2 or 4", job.stderr, 1, true)
  end)
end)

describe("eight ranks at tp 2", function()
  it("make four pairs, and two groups of four", function()
    local job = command.lua(
      [[
      local z = require "zlua"
      local grid, rank = z.dist.Group { tp = 2 }, z.dist.rank()
      local function members(group) return table.concat(z.dist.all_gather(rank, { group = group })) end
      local pair = ({ "01", "23", "45", "67" })[math.floor(rank / 2) + 1]
      local right = members(grid.tp) .. members(grid.dp) == pair .. (rank % 2 == 0 and "0246" or "1357")
      local count = z.dist.all_reduce(right and 1 or 0)
      if rank == 0 then print(count) end
    ]],
      { ranks = 8 }
    )
    assert.same({ 0, "8\n" }, { job.status, job.stdout })
  end)
end)
