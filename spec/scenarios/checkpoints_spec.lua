local command = require "spec.support.command"
local harness = require "spec.memory.harness"
local native = require "zlua.native"
local runs = require "spec.checkpoint.runs"
local scratch = require "spec.support.scratch"
local toy = require "spec.support.toy"
local z = require "zlua"

local usual = "--steps 6 --micro-batch 2 "

describe("a checkpoint", function()
  local expected
  setup(function() expected = runs.unbroken(usual) end)

  it("from 4 ranks resumes on 1, 2 and 3, with other chunk sizes and stages", function()
    local saved = scratch.folder()
    runs.train(saved, usual .. "--chunk-size 10KiB", { ranks = 4, stop_after = 3 })
    for ranks, layout in ipairs {
      "--chunk-size 1MiB",
      "--chunk-size 7KiB --stage 1",
      "--chunk-size 23KiB --recompute",
    } do
      local cwd = runs.copy(saved)
      assert.matches(
        "after step 3",
        runs.train(cwd, usual .. "--resume " .. layout, { ranks = ranks })
      )
      assert.same(expected, runs.outcome(cwd))
    end
  end)

  it(
    "goes on at an epoch's end and inside the second, shuffled, with dropout and a schedule",
    function()
      local samples = z.data.Loader("spec/fixtures/gpt2/tokens.bin", { seq = 10 }).samples
      assert.equal(0, samples % 28)
      local flags, cwd =
        "--epochs 2.5 --seq 10 --batch 28 --micro-batch 8 --resume", scratch.folder()
      runs.train(cwd, flags, { stop_after = samples / 28 })
      runs.train(cwd, flags, { stop_after = samples / 28 + 1, ranks = 2 })
      assert.equal(samples / 28 + 1, #runs.metrics(cwd))
      runs.train(cwd, flags)
      assert.same(runs.unbroken(flags), runs.outcome(cwd))
    end
  )

  it("survives a kill at each stage of the next save", function()
    local saved, flags = scratch.folder(), usual .. "--resume --save-every 1"
    runs.train(saved, flags, { stop_after = 2 })
    local killer = [[
      require "zlua"
      local native, ffi, left = require "zlua.native", require "ffi", %d
      ffi.cdef "int raise(int);"
      for name, owner in pairs { make_folder = native, sync_path = native, rename = native, remove = os } do
        local original = owner[name]
        owner[name] = function(path, ...)
          left = left - (path:find("checkpoints") and 1 or 0)
          if left == 0 then ffi.C.raise(9) end
          return original(path, ...)
        end
      end]]
    local reached = {}
    for stage = 1, math.huge do
      local cwd = runs.copy(saved)
      local result =
        runs.start(cwd, flags, { stop_after = 3, env = { LUA_INIT = killer:format(stage) } }):wait()
      if result.status == 0 then break end
      assert.equal(137, result.status, result.stderr)
      reached[stage] = runs.train(cwd, flags):match("resuming after step (%d)")
      assert.same(expected, runs.outcome(cwd))
      assert.equal(
        ".lock checkpoint-000005 checkpoint-000006",
        runs.names_in(cwd .. "/run/checkpoints")
      )
    end
    assert.matches("^2+33333+$", table.concat(reached))
  end)

  it("that is truncated or has a byte flipped is skipped, once and by name", function()
    local saved, name = scratch.folder(), "part-00002-of-00002.bin"
    runs.train(saved, usual .. "--save-every 2", { ranks = 2, stop_after = 4 })
    local function truncate(path) scratch.write(path, scratch.read(path):sub(1, -2)) end
    for _, damage in ipairs { truncate, runs.flip } do
      local cwd = runs.copy(saved)
      damage(cwd .. "/run/checkpoints/checkpoint-000002/" .. name)
      local result = runs.start(cwd, usual .. "--resume", { ranks = 3 }):wait()
      local message =
        "zlua: skipping the damaged run/checkpoints/checkpoint-000002: %s does not match its checksum\n"
      assert.same({ 0, message:format(name) }, { result.status, result.stderr })
      assert.matches("resuming after step 2", result.stdout)
      assert.same(expected, runs.outcome(cwd))
    end
  end)

  it("survives kills at random moments #long", function()
    local result =
      command.zlua { "spec/checkpoint/kills.lua", scratch.folder() .. "/runs", "--kills", 8 }
    assert.matches("^8 kills, .* have the unbroken run's bits\n$", harness.succeeded(result).stdout)
  end)
end)

describe("a tied weight", function()
  it("is saved once from 3 ranks, and is still tied after resume and export", function()
    local cwd = scratch.folder()
    runs.train(cwd, usual, { ranks = 3, stop_after = 3 })
    local function vocabulary_matrices(entries)
      local names = {}
      for _, entry in ipairs(entries) do
        if entry.shape[1] == 67 and not entry.name:find("^optimizer") then
          names[#names + 1] = entry.name
        end
      end
      return names
    end
    local layout = scratch.read(cwd .. "/run/checkpoints/checkpoint-000001/layout-00001.json")
    assert.same({ "model.wte.weight" }, vocabulary_matrices(native.json_decode(layout).tensors))
    runs.train(cwd, usual .. "--resume", { ranks = 3 })
    local _, exported = native.open_safetensors(cwd .. "/run/model/model.safetensors")
    assert.same({ "transformer.wte.weight" }, vocabulary_matrices(exported))

    local folder, model = scratch.folder(), toy.model()
    z.checkpoint.save(folder, { model = toy.model() })
    z.checkpoint.load(folder, { model = model })
    assert.is_true(rawequal(model.embedding.weight, model.head.weight))
  end)
end)

describe("after a disk fills on one rank", function()
  local job = [[
    local ffi, z = require "ffi", require "zlua"
    ffi.cdef "int setrlimit(int, const int64_t *);"
    local folder, full = os.getenv("FOLDER"), os.getenv("FULL")
    z.set_threads(1)
    z.memory.configure { ram = full == "checkpoints" and "1GiB" or "2MiB", reserve = 0, spill_dir = folder }
    local model = z.init({ device = "meta" }, function() return z.models.load("tiny") end)
    z.shard(model, { chunk_size = "256KiB" })
    local job, ids = { model = model, optimizer = z.optim.AdamW(model) }, z.arange(16):view(1, 16)
    job.state = z.checkpoint.load(folder .. "/saved", job) or { step = 0 }
    for step = job.state.step + 1, 3 do
      if step == 2 and full and z.dist.rank() == 1 then
        assert(ffi.C.setrlimit(1, ffi.new("int64_t[2]", 4096, -1)) == 0)
      end
      local loss = z.accumulate({ ids }, function() return model:loss(ids, ids) end)
      job.optimizer:step()
      job.state.step = step
      z.checkpoint.save(folder .. "/saved", job)
      if step > 1 and z.dist.rank() == 0 then print(("%d %a"):format(step, loss)) end
    end]]
  local function run(folder, full, ranks)
    return command.lua(job, { ranks = ranks, env = { FOLDER = folder, FULL = full } })
  end

  for full, file in pairs {
    spills = "the spill file in %s",
    checkpoints = "%s/saved/.partial/part-00002-of-00002.bin",
  } do
    it("with " .. full .. ", all stop with the cause, and the last checkpoint loads", function()
      local folder = scratch.folder()
      local result = run(folder, full, 2)
      assert.same({ 1, "" }, { result.status, result.stdout })
      assert.matches(
        "cannot write " .. file:format(folder) .. ": File too large",
        (result.stderr:gsub("%.partial%-[%x-]+", ".partial")),
        1,
        true
      )
      local output = harness.succeeded(run(folder)).stdout
      assert.matches("^2 %S+\n3 %S+\n$", output)
      assert.equal(run(scratch.folder()).stdout, output)
    end)
  end
end)

describe("saving and resuming", function()
  it("keep to the least budget, and to the bits of a run with none", function()
    if harness.sanitized then return pending(harness.why_no_sizes) end
    local flags, out =
      "--seq 32 --batch 2 --micro-batch 1 --schedule constant --resume --out ", scratch.folder()
    for ranks = 1, 2 do
      local run = ("%s%s/run --steps %d --memory "):format(flags, out, 2 * ranks)
      local least =
        harness.train(run .. "1MiB", ranks).stderr:match("the least that works is (%d+)MiB")
      harness.at_most(
        least * harness.MiB,
        harness.succeeded(harness.train(run .. least .. "MiB", ranks)).peak
      )
    end
    assert.same(runs.outcome(harness.train(flags .. "run --steps 4").folder), runs.outcome(out))
  end)
end)
