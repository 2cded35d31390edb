local command = require "spec.support.command"
local harness = require "spec.memory.harness"
local lfs = require "lfs"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local system = require "system"
local toy = require "spec.support.toy"
local z = require "zlua"

local MiB, at_most, succeeded = harness.MiB, harness.at_most, harness.succeeded
local nn = z.nn

before_each(harness.reset)
after_each(harness.reset)

local function checksum(result)
  local path = succeeded(result).folder .. "/run/model/model.safetensors"
  local sum = succeeded(command.run { "cksum", path }).stdout:match("^%d+ %d+")
  os.remove(path)
  return sum
end

describe("under a budget", function()
  it("gradient shards that are evicted between micro-batches keep their bits", function()
    local options = { clip = 0.5, tokens = 256 }
    local expected = toy.train(toy.model(0.1), { stage = 3, chunk_size = 256 }, options)
    z.memory.configure {
      policy = {
        victim = z.policy.lru.victim,
        after_use = function(candidate) return candidate.kind == "gradient" end,
      },
    }
    local spilled = 0
    function options.loss(model, batch)
      native.settle()
      assert.equal(0, z.memory.stats().ram.gradient)
      spilled = math.max(spilled, z.memory.stats().disk.gradient)
      return model(batch)
    end
    assert.same_bits(expected, toy.train(toy.model(0.1), { stage = 3, chunk_size = 256 }, options))
    at_most(spilled, 1)
  end)

  local width = 128
  local matrix = 4 * width * width
  local Block = nn.Module:extend("Block")
  function Block:init(frozen)
    self.base = nn.Linear(width, width, { bias = false })
    self.base.weight:requires_grad(not frozen)
    self.down, self.up = nn.Linear(width, 2), nn.Linear(2, width)
    self.drop = nn.Dropout(0.1)
  end
  function Block:forward(x) return x + self.base(x):gelu() + self.up(self.down(self.drop(x))) end

  local Stack = nn.Module:extend("Stack")
  function Stack:init(depth, frozen)
    self.blocks = {}
    for i = 1, depth do
      self.blocks[i] = Block(frozen)
    end
  end
  function Stack:forward(x, skipped)
    for i, block in ipairs(self.blocks) do
      if i ~= skipped then x = self.recompute and z.recompute(block, x) or block(x) end
    end
    return x
  end

  -- Returns the model, and a function that takes a step.
  local function job(depth, frozen)
    z.seed(3)
    local model, x = Stack(depth, frozen), z.randn(8, width)
    z.shard(model, { stage = 3, chunk_size = matrix })
    local optimizer = z.optim.AdamW(model, { lr = 0.01, clip = 1 })
    return model,
      function()
        local loss = z.accumulate({ x }, function(batch) return z.mse_loss(model(batch), batch) end)
        return { loss, (optimizer:step()) }
      end
  end

  it("a frozen base with adapters and dropout trains in the room of about one block", function()
    local function train(recompute)
      local model, step = job(8, true)
      model.recompute = recompute
      local steps = { step(), step(), step() }
      assert.equal(0, native.census().pins)
      local most = 0
      for _, use in ipairs(z.memory.trace()) do
        most = math.max(most, use.model_bytes)
      end
      -- The adapters with their gradients and state take under two matrices.
      assert.close(1, most / (9 * matrix), 1 / 9)
      return { steps, toy.weights(model) }
    end
    local expected = train(false)
    harness.reset()
    z.memory.configure { ram = 2.5 * matrix, reserve = 0 }
    local moved = harness.counted(function() assert.same_bits(expected, train(true)) end)
    at_most(moved.bytes_read, 3 * 8 * matrix)
  end)

  describe("evaluating, generating and skipping a block after step 4", function()
    local function interrupt(model)
      model:eval()
      z.iteration("evaluation", z.no_grad, model, z.ones(8, width))
      for length = 1, 3 do
        z.iteration("generation", z.no_grad, model, z.ones(length, width))
      end
      z.no_grad(model, z.ones(8, width), 5)
      model:train()
    end
    local function train(interrupted)
      local model, step = job(12)
      local steps, hit_rates, misses = {}, {}, {}
      -- A slow disk would leave no room for loads, so it is given time before each block.
      local function wait() native.settle() end
      for _, block in ipairs(model.blocks) do
        block:hook { pre_forward = wait, pre_backward = wait }
      end
      for i = 1, 7 do
        local moved = harness.counted(function() steps[i] = step() end)
        hit_rates[i] = moved.prefetch_hits / (moved.prefetch_hits + moved.misses)
        misses[i] = moved.misses
        if i == 4 and interrupted then interrupt(model) end
      end
      return { steps, toy.weights(model) }, hit_rates, misses
    end

    it("changes no bit, and the next step prefetches", function()
      local expected = train(false)
      harness.reset()
      z.memory.configure { ram = 24 * matrix, reserve = 0 }
      local actual, hit_rates, misses = train(true)
      assert.same_bits(expected, actual)
      at_most(hit_rates[7], 2 / 3)
      at_most(2, misses[5]) -- it finds most in RAM, so it has too few loads for a rate
    end)

    it("leaves step 5 its prefetches, in a budget where it has weights to load", function()
      z.memory.configure { ram = 12 * matrix, reserve = 0 }
      at_most(select(2, train(true))[5], 2 / 3)
    end)

    it("leaves step 6 its prefetches too", function()
      z.memory.configure { ram = 24 * matrix, reserve = 0 }
      at_most(select(2, train(true))[6], 2 / 3)
    end)
  end)

  it("a short policy splits the optimizer's state to within a chunk", function()
    z.memory.configure { policy = z.policy.static { optimizer = { ram = 0.6, disk = 0.4 } } }
    local model, step = job(20)
    for _ = 1, 3 do
      step()
    end
    toy.weights(model) -- settles the updates
    native.settle()
    local stats = z.memory.stats()
    local total = stats.ram.optimizer + stats.disk.optimizer
    at_most(total, 20 * 2 * matrix)
    at_most(2 * matrix, math.abs(stats.disk.optimizer - 0.4 * total))
  end)
end)

describe("the peak resident size", function()
  it("stays far below a 256 MiB model's as it is initialised, exported and imported", function()
    if harness.sanitized then return pending(harness.why_no_sizes) end
    local folder = scratch.folder()
    local script = [[
      local z = require "zlua"
      local folder, rank = %q, z.dist.rank()
      z.set_threads(1)
      z.memory.configure { ram = "64MiB" }
      local function build(make)
        local model = z.init({ device = "meta" }, make)
        z.shard(model, { stage = 3 })
        return model
      end
      z.seed(1)
      local config = %q
      local made = build(function() return z.models.load(config, { weights = false }) end)
      z.models.export(made, folder .. "/made")
      if z.dist.size() == 4 then
        z.models.export(build(function() return z.models.load(folder .. "/made") end), folder .. "/copy")
      end
      local status = assert(io.open("/proc/self/status")):read("*a")
      local peak = z.dist.all_reduce(tonumber(status:match("VmHWM:%%s*(%%d+)")), { op = "max" })
      if rank == 0 then print(1024 * peak) end]]
    script = script:format(folder, harness.config(768, 8, 14000))
    local sums = {}
    for _, ranks in ipairs { 1, 4 } do
      at_most(64 * MiB, tonumber(succeeded(command.lua(script, { ranks = ranks })).stdout))
      for _, name in ipairs(ranks == 4 and { "made", "copy" } or { "made" }) do
        local path = ("%s/%s/model.safetensors"):format(folder, name)
        at_most(lfs.attributes(path, "size"), 256 * MiB)
        sums[#sums + 1] = command.run({ "cksum", path }).stdout:match("^%d+ %d+")
        os.remove(path)
      end
    end
    assert.same({ sums[1], sums[1], sums[1] }, sums)
  end)

  for ranks, name in ipairs { "on one rank", "on two ranks #long" } do
    it("holds, or is refused with one that does, " .. name, function()
      if harness.sanitized then return pending(harness.why_no_sizes) end
      local text = command.root .. "/scripts/sample.txt"
      local held_out = scratch.write(scratch.folder() .. "/a.txt", scratch.read(text):sub(1, 300))
      local flags = "--steps 3 --seq 32 --batch 4 --micro-batch 2 --dropout 0.1 --out run"
        .. " --val-data "
        .. held_out
      local free = harness.train(flags, ranks)
      local expected, least = checksum(free), nil
      local function matches(budget)
        local result = harness.train(("%s --memory %dMiB"):format(flags, budget), ranks)
        least = result.stderr:match("^[^\n]*the least that works is (%d+)MiB\n$")
        if least then
          assert.is_nil(lfs.attributes(result.folder .. "/run"))
          return false
        end
        assert.equal(expected, checksum(result))
        assert.equal(free.stdout:match("sample:.-VmHWM"), result.stdout:match("sample:.-VmHWM"))
        at_most(budget * MiB, result.peak)
        return true
      end
      local budget = math.floor(free.peak / MiB)
      while matches(budget) do
        budget = budget - 12
      end
      at_most(tonumber(least), budget + 1)
      assert.is_true(matches(tonumber(least)))
    end)
  end
end)

describe("the spill disk", function()
  local prelude = [[
    local z = require "zlua"
    local ffi, native = require "ffi", require "zlua.native"
    ffi.cdef "int setrlimit(int, const int64_t *); void *signal(int, intptr_t); int truncate(const char *, long);"
    local function limit_files(bytes)
      ffi.C.signal(25, 1) -- SIGXFSZ is ignored
      assert(ffi.C.setrlimit(1, ffi.new("int64_t[2]", bytes, -1)) == 0)
    end
    z.set_threads(1)
    z.memory.configure { ram = "2MiB", reserve = 0, spill_dir = os.getenv("SPILL") }
    local tensors = {}
    local function fill() for i = #tensors + 1, 12 do tensors[i] = z.full({ 2 ^ 17 }, i) end end
    local function check() for i = 1, 12 do assert(tensors[i]:mean():item() == i) end print("intact") end
  ]]
  local function words(source)
    return command.zlua_words { scratch.write(scratch.folder() .. "/job.lua", prelude .. source) }
  end

  for _, case in ipairs { { "is full", 2 ^ 20 }, { "cuts a write short", 2 ^ 20 + 8192 } } do
    it(("that %s gives the path and the cause, and loses nothing"):format(case[1]), function()
      local folder = scratch.folder()
      local source =
        "limit_files(%d) print(select(2, pcall(fill))) limit_files(-1) pcall(native.settle) fill() check()"
      local result =
        succeeded(command.run(words(source:format(case[2])), { env = { SPILL = folder } }))
      local message = ("cannot write the spill file in %s: File too large\nintact\n"):format(folder)
      assert.matches(message, result.stdout, 1, true)
    end)
  end

  it("that cannot be read gives an error, never wrong values", function()
    local folder = scratch.folder()
    local source = [[
      fill()
      native.settle()
      for descriptor = 3, 64 do
        local path = "/proc/self/fd/" .. descriptor
        local target = require("lfs").symlinkattributes(path, "target") or ""
        if target:find(os.getenv("SPILL"), 1, true) then assert(ffi.C.truncate(path, 0) == 0) end
      end
      z.memory.configure { ram = "1GiB", reserve = 0 }
      for _ = 1, 2 do print(select(2, pcall(check))) end
      print(z.ones(2):sum():item())]]
    local output = succeeded(command.run(words(source), { env = { SPILL = folder } })).stdout
    local message = ("cannot read the spill file in %s: Input/output error\n"):format(folder)
    assert.matches(message .. "2\n", output, 1, true)
    assert.not_matches("intact", output)
  end)

  it("that fills on one rank stops all, with the path and the cause", function()
    local folder = scratch.folder()
    local source = [[
      if z.dist.rank() == 1 then limit_files(2 ^ 20) end
      local model = z.init({ device = "meta" }, function() return z.models.load("tiny") end)
      z.shard(model, { stage = 3, chunk_size = "256KiB" })
      local optimizer, ids = z.optim.AdamW(model), z.arange(16):view(1, 16)
      for _ = 1, 3 do
        model:loss(ids, ids):backward()
        optimizer:step()
      end
      print("trained")]]
    local result = command.lua(prelude .. source, { ranks = 2, env = { SPILL = folder } })
    assert.same({ 1, "" }, { result.status, result.stdout })
    local message = ("cannot write the spill file in %s: File too large"):format(folder)
    assert.matches(message, result.stderr, 1, true)
  end)

  it("is shared by two jobs, and one that is killed leaves nothing", function()
    local folder, signals = scratch.folder(), scratch.folder()
    local source = ([[
      fill()
      print(z.memory.stats().disk.used > 0)
      io.flush()
      while not io.open(%q) do require("system").sleep(0.01) end
      check()]]):format(signals .. "/go")
    local options = { env = { SPILL = folder }, seconds = 60 }
    local killed, spared =
      command.start(words(source), options), command.start(words(source), options)
    for _, job in ipairs { killed, spared } do
      while job:stdout() == "" and not job:finished() do
        system.sleep(0.01)
      end
    end
    killed:signal("KILL")
    local result = killed:wait()
    scratch.write(signals .. "/go", "")
    assert.same({ 137, "true\n" }, { result.status, result.stdout })
    assert.equal("true\nintact\n", succeeded(spared:wait()).stdout)
    assert(lfs.rmdir(folder))
  end)

  it("is not a tmpfs by default", function()
    local function kind(path) return command.run({ "stat", "-fc", "%T", path }).stdout end
    if kind("/dev/shm") ~= "tmpfs\n" then return pending("/dev/shm is not a tmpfs") end
    local source = 'require "zlua" io.write((require("zlua.native").spill_space()))'
    local folder = succeeded(command.lua(source, { env = { TMPDIR = "/dev/shm" } })).stdout
    assert.not_equal("tmpfs\n", kind(folder))
    assert.equal("directory", lfs.attributes(folder, "mode"))
  end)

  it("is refused before training if it is too small", function()
    local folder = scratch.folder()
    local source = [[
      z.memory.plan(function()
        local held = {}
        for i = 1, 1024 do held[i] = z.zeros(2 ^ 38) end
        return function() return held end
      end, { ram = 2 ^ 42 })]]
    local result = command.lua(
      prelude .. source:gsub("^", 'z.memory.configure { ram = "1GiB" }'),
      { env = { SPILL = folder } }
    )
    assert.equal(1, result.status)
    assert.matches(("but %s has only"):format(folder), result.stderr, 1, true)
  end)
end)

describe("with no budget given", function()
  it("a rank takes its share of what is free", function()
    local source = [[local z = require "zlua"
      local budget = z.dist.all_reduce(z.memory.stats().budget, { op = "max" })
      if z.dist.rank() == 0 then print(budget) end]]
    local alone = tonumber(succeeded(command.lua(source)).stdout)
    local shared = tonumber(succeeded(command.lua(source, { ranks = 3 })).stdout)
    at_most(1024 * scratch.read("/proc/meminfo"):match("MemTotal:%s*(%d+)"), alone)
    assert.close(1, 3 * shared / alone, 0.4) -- other processes come and go
  end)
end)
