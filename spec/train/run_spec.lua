-- z.trainer.run: a job's own parts, and what is kept when something fails late.
local command = require "spec.support.command"
local files = require "zlua.io.files"
local native = require "zlua.native"
local runs = require "spec.checkpoint.runs"
local scratch = require "spec.support.scratch"

local fixture = command.root .. "/spec/fixtures/gpt2"

-- The recipe's other fields go in the gap.
local script = [[
  local z = require "zlua"
  local function usual(job, step)
    local micro_batches, labelled = job.data:micro_batches(step, job.group)
    local loss = z.accumulate(micro_batches, function(micro_batch)
      local ids, labels = micro_batch:read()
      return job.model:loss(ids, labels, { reduction = "sum" }) / labelled
    end, { group = job.group })
    return { loss = loss, tokens = labelled, grad_norm = job.optimizer:step { lr = job.schedule(step) } }
  end
  local recipe = { %s }
  recipe.name, recipe.step = "job.lua", recipe.step or usual
  z.trainer.run(recipe)]]

local function run(path, flags, options)
  options = options or {}
  options.cwd = options.cwd or scratch.folder()
  local words = { path, "--model", fixture }
  if not flags:find("--data", 1, true) then flags = "--data TOKENS " .. flags end
  for word in ("--seq 16 --micro-batch 2 --threads 1 --out run " .. flags):gmatch "%S+" do
    words[#words + 1] = word == "TOKENS" and fixture .. "/tokens.bin" or word
  end
  local result = command.zlua(words, options)
  result.cwd = options.cwd
  return result
end

local function with(fields)
  return scratch.folder { ["job.lua"] = script:format(fields) } .. "/job.lua"
end

local function succeeded(result)
  assert.same({ 0, "" }, { result.status, result.stderr })
  return result
end

local function lines_of(result)
  local lines = {}
  for line in io.lines(result.cwd .. "/run/metrics.jsonl") do
    lines[#lines + 1] = native.json_decode(line)
  end
  return lines
end

describe("a job's own", function()
  local own = [[
    flags = function(parser) parser:number("--gain", "For the metric.", 1) end,
    metrics = { "reward", "rare" },
    evaluate = function(job) return job.args.gain / 2 end,
    step = function(job, step)
      local result = usual(job, step)
      result.reward, result.rare = step * job.args.gain, step == 2 and 7 or nil
      return result
    end]]

  it("flags and metrics reach every output", function()
    local result =
      succeeded(run(with(own), "--steps 3 --gain 1.5 --val-data TOKENS", { ranks = 2 }))
    local lines = lines_of(result)
    assert.same({ 1.5, 3, 4.5 }, { lines[1].reward, lines[2].reward, lines[3].reward })
    assert.same({ nil, 7, 0.75 }, { lines[1].rare, lines[2].rare, lines[3].val_loss })
    assert.matches("step 3/3 .* reward 4.5 ", result.stdout)
    local page = scratch.read(result.cwd .. "/run/report.html")
    assert.matches(">reward<.*>gain<", page)
    assert.matches("reward", scratch.read(files.under(result.cwd .. "/run/tensorboard")[1]))
    assert.matches("%-%-gain", run(with(own), "--help").stdout)
  end)

  for fields, message in pairs {
    ['metrics = { "loss" }'] = "there is already a metric called loss",
    ['metrics = { "<b>" }'] = "a name of letters, digits and underscores",
    ["step = function() end"] = "what step returns must be a table",
    ["step = function() return { loss = 1, tokens = 1, reward = 1 } end"] = "reward",
    ["evalute = print"] = "evalute",
  } do
    it("mistakes are named: " .. fields, function()
      local result = run(with(fields), "--steps 1")
      assert.equal(1, result.status)
      assert.matches(message, result.stderr, 1, true)
    end)
  end
end)

describe("0.1.0's train.lua", function()
  it("still trains, to today's bits, and today's resumes it", function()
    local old, flags =
      command.root .. "/spec/fixtures/train-0.1.0.lua", "--resume --schedule constant "
    local expected = runs.outcome(succeeded(run("train.lua", flags .. "--steps 4")).cwd)
    assert.same(
      expected,
      runs.outcome(succeeded(run(old, flags .. "--steps 4", { ranks = 2 })).cwd)
    )
    local half = succeeded(run(old, flags .. "--steps 2"))
    succeeded(run("train.lua", flags .. "--steps 4", { cwd = half.cwd }))
    assert.same(expected, runs.outcome(half.cwd))
  end)
end)

describe("trained weights", function()
  local failing = [[
    evaluate = function()
      local is_out = z.dist.rank() == 0 and not require("zlua.native").is_dry()
      require("zlua.io.files").share_failure(is_out and "the judge is out" or nil)
      return 1
    end]]
  local flags = "--steps 4 --val-data TOKENS --eval-every 2"

  for _, ranks in ipairs { 1, 2 } do
    it(("outlast an evaluation that fails, on %d ranks"):format(ranks), function()
      local failed = run(with(failing), flags, { ranks = ranks })
      assert.equal(1, failed.status)
      assert.matches(
        "the judge is out; step 2 is saved in run/checkpoints.*%-%-resume",
        failed.stderr
      )
      local resumed = succeeded(run("train.lua", flags .. " --resume", { cwd = failed.cwd }))
      local unbroken = succeeded(run("train.lua", flags))
      assert.same(runs.outcome(unbroken.cwd), runs.outcome(resumed.cwd))
      assert.equal(lines_of(unbroken)[2].val_loss, lines_of(resumed)[2].val_loss)
    end)
  end

  for _, ranks in ipairs { 1, 2 } do
    it(("outlast data that changes, on %d ranks"):format(ranks), function()
      local tokens = scratch.read(fixture .. "/tokens.bin")
      local cwd = scratch.folder { ["own.bin"] = tokens }
      local changing = [[
        step = function(job, step)
          if step == 3 and z.dist.rank() == 0 and not require("zlua.native").is_dry() then
            local file = assert(io.open("own.bin", "r+b"))
            local size = file:seek("end")
            file:seek("set")
            file:write(("\0"):rep(size))
            file:close()
          end
          z.dist.barrier()
          return usual(job, step)
        end]]
      local own = "--steps 4 --dropout 0.1 --data own.bin"
      local failed = run(with(changing), own, { cwd = cwd, ranks = ranks })
      assert.equal(1, failed.status)
      assert.matches("own.bin.*step 2 is saved", failed.stderr)
      scratch.write(cwd .. "/own.bin", tokens)
      succeeded(run("train.lua", own .. " --resume", { cwd = cwd }))
      local unbroken = succeeded(run("train.lua", "--steps 4 --dropout 0.1"))
      assert.same(runs.outcome(unbroken.cwd), runs.outcome(cwd))
    end)
  end

  it("outlast a mistake in the step, whose place is shown", function()
    local mistaken = [[
      step = function(job, step)
        if step == 3 and not require("zlua.native").is_dry() then string.rep() end
        return usual(job, step)
      end]]
    local failed = run(with(mistaken), "--steps 4")
    assert.matches("job.lua:%d+: bad argument.*traceback.*'rep'.*step 2 is saved", failed.stderr)
  end)

  it("are not trained again by a job that asks its loader for other steps", function()
    local stuck = with "step = function(job) return usual(job, 1) end"
    local cwd = succeeded(run(stuck, "--steps 3 --resume")).cwd
    local expected = runs.outcome(cwd)
    local again = succeeded(run(stuck, "--steps 3 --resume", { cwd = cwd }))
    assert.matches("resuming after step 3", again.stdout)
    assert.same(expected, runs.outcome(cwd))
  end)

  it("are exported though the last checkpoint fails", function()
    local cwd = succeeded(run("train.lua", "--steps 1 --resume")).cwd
    local before = runs.outcome(cwd).model
    local lock = assert(native.lock_file(cwd .. "/run/checkpoints/.lock"))
    local failed = run("train.lua", "--steps 2 --resume", { cwd = cwd })
    lock:release()
    assert.equal(1, failed.status)
    assert.matches("another job is saving.*only the last checkpoint is missing", failed.stderr)
    assert.are_not.same(before, runs.outcome(cwd).model)
  end)

  it("are saved when the run diverges, which ends it early", function()
    local failed = run("train.lua", "--steps 100 --lr 1e15")
    assert.equal(1, failed.status)
    assert.matches("^zlua: the run has diverged[^\n]*step 2%d is saved[^\n]*\n$", failed.stderr)
  end)

  it("outlast an export that is refused", function()
    local large = "--steps 1 --lr 1e6 --weight-decay 0 "
    local failed = run("train.lua", large .. "--out-dtype float16")
    assert.equal(1, failed.status)
    assert.matches("float16.*step 1 is saved", failed.stderr)
    succeeded(run("train.lua", large .. "--resume", { cwd = failed.cwd }))
    assert.is_true(files.exists(failed.cwd .. "/run/model/model.safetensors"))
  end)
end)

describe("what an earlier run left", function()
  it("is not taken for this run's pictures", function()
    local cwd = succeeded(run("train.lua", "--steps 1 --profile")).cwd
    local events = cwd .. "/run/tensorboard"
    assert(os.rename(files.under(events)[1], events .. "/events.out.tfevents.1.zlua"))
    scratch.write(events .. "/notes.txt", "mine")
    succeeded(command.run({ "rm", "-r", "run/model", "run/metrics.jsonl" }, { cwd = cwd }))
    succeeded(run("train.lua", "--steps 1", { cwd = cwd }))
    assert.is_false(files.exists(cwd .. "/run/trace.json"))
    assert.matches("^events%.out%.tfevents%.%d%d+%.zlua notes.txt$", runs.names_in(events))
  end)

  it("is pointed out if it is a merged model", function()
    local cwd = succeeded(run("train.lua", "--lora 2 --steps 2 --merge --resume")).cwd
    local result = succeeded(run("train.lua", "--lora 2 --steps 4 --resume", { cwd = cwd }))
    assert.matches("run/model is from an earlier run", result.stdout)
  end)
end)
