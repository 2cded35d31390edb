local command = require "spec.support.command"
local dry = require "zlua.memory.dry"
local machines = require "zlua.memory.machines"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local shapes = require "scripts.bench.gpu_jobs"
local z = require "zlua"

local MiB, GiB = 2 ^ 20, 2 ^ 30
local fixture = "spec/fixtures/machine-v1.json"
local text = scratch.folder { ["text.txt"] = ("to be or not "):rep(2000) } .. "/text.txt"

local function at_most(limit, value) assert(value <= limit, value .. " is more than " .. limit) end

local function train(flags)
  local words = { "train.lua", "--data", text }
  for word in flags:gmatch("%S+") do
    words[#words + 1] = word
  end
  return command.zlua(words)
end

local function plan(flags)
  local result = train("--plan --json " .. flags)
  assert.same({ 0, "" }, { result.status, result.stderr })
  return native.json_decode(result.stdout)
end

local function flags_of(job)
  local model = job.preset or scratch.folder { ["config.json"] = native.json_encode(job.config) }
  return ("--machine h200 --model %s %s"):format(model, table.concat(job.flags, " "))
end

describe("a plan for an H200", function()
  for i, limits in ipairs {
    { launches = 600, peak = 7.82 * GiB },
    { launches = 1400, peak = 16.4 * GiB },
    { launches = 3500, peak = 52 * GiB },
  } do
    it("keeps launches and memory down for " .. shapes[i].name, function()
      local result = plan(flags_of(shapes[i]))
      at_most(limits.launches, result.launches)
      at_most(limits.peak, result.peak_gpu_bytes)
      at_most(MiB, result.uploaded_bytes + result.downloaded_bytes)
      assert.same({ true, 0, 0 }, { result.estimate, result.read_bytes, result.sent_bytes })
      assert.is_true(result.host_seconds > result.launches * 4.3e-6)
    end)
  end

  it("fits GPT-2 at 16 x 1024 in 1.5GiB, with the driver's share", function()
    local result = plan(flags_of(shapes[1]) .. " --gpu-memory 1.5GiB")
    assert.is_true(result.gpu_reserve_bytes > 700 * MiB and result.uploaded_bytes > GiB)
    at_most(1.5 * GiB, result.peak_gpu_bytes + result.gpu_reserve_bytes)
  end)

  it("refuses a budget that the driver or its libraries would fill", function()
    for flag, refusal in pairs {
      ["--gpu-memory 512MiB"] = "a GPU budget of 512.- is too small .* least that works is %d+MiB",
      ["--memory 512MiB"] = "a budget of 512.- is too small .* least that works is 6%d%dMiB",
      ["--gpu-memory 200GiB"] = "more than the 137.- that h200 has",
      ["--device cpu"] = "%-%-device is cpu, but the machine h200",
    } do
      local result = train("--plan --machine h200 " .. flag)
      assert.equal(1, result.status)
      assert.matches(refusal, result.stderr)
    end
  end)

  it("says that it is an estimate", function()
    local result = train("--plan --machine h200")
    assert.matches("^machine +h200; all that follows is an estimate\n", result.stdout)
    assert.matches("\nhost time +%S+ s, with %d+ launches\n", result.stdout)
  end)
end)

describe("a plan for several hosts", function()
  local function cluster(far_network, flags)
    local machine = machines.resolve(fixture)
    machine.rates.ranks_per_host, machine.rates.far_network = 4, far_network
    local file = scratch.folder { ["cluster.json"] = native.json_encode(machine) }
      .. "/cluster.json"
    local common =
      "--model gpt2 --ranks 16 --batch 32 --micro-batch 1 --seq 64 --wave 1 --chunk-size 8MiB"
    return ("--machine %s %s --precision fp32 %s"):format(file, common, flags or "")
  end
  local weights = 4 * 124439808

  it(
    "has a replica on each host if the link between them is slow, and says what crosses it",
    function()
      local result = plan(cluster(1e8))
      assert.same({ 4, 4 }, { result.hosts, result.replicas })
      -- Three quarters of two gradients, and three of the four shares in a quarter of the weights.
      assert.close(2 * 3 / 4 + 3 / 16, result.sent_between_hosts_bytes / weights, 1e-3)
      local shown = train("--plan " .. cluster(1e8, "--unordered")).stdout
      assert.matches("\nreplicas +4, of 4 ranks each\n", shown)
      assert.matches("\n  between hosts +178 MiB, which takes 1.87 s at 0.1 GB/s\n", shown)
    end
  )

  it("has one if the link is as fast, or if it is told to", function()
    assert.equal(1, plan(cluster(1e13)).replicas)
    assert.equal(1, plan(cluster(1e8, "--replicas 1")).replicas)
    assert.matches(
      "does not divide the 16 ranks",
      train("--plan " .. cluster(1e8, "--replicas 3")).stderr
    )
  end)
end)

describe("a dry GPU", function()
  local rates = machines.resolve(fixture).rates

  local function run(ranks, setup)
    local machine = { ranks = ranks, capacity = dry.unlimited, policy = "belady", rates = rates }
    return dry.run(machine, 4, setup)
  end

  local function halves(...) return z.zeros({ ... }, { dtype = "bfloat16" }) end

  for outputs, rate in pairs { [8192] = 4e13, [8191] = 1e13 } do
    it(("multiplies by %d outputs at %g a second"):format(outputs, rate), function()
      local stats = run(1, function()
        local x, weight = halves(4096, 1024), halves(outputs, 1024)
        return function() z.linear(x, weight) end
      end)
      assert.close(1, stats.seconds / (2 * 4096 * 1024 * outputs / rate), 1e-3)
      assert.equal(1, stats.launches)
    end)
  end

  it("runs the head of an odd vocabulary as fast as an even one's", function()
    local function seconds(classes)
      return run(1, function()
        local x, weight = halves(4096, 1024):requires_grad(true), halves(classes, 1024)
        local labels = z.zeros({ 4096 }, { dtype = "int64" })
        return function() z.linear_cross_entropy(x, weight, labels):backward() end
      end).seconds
    end
    assert.close(1, seconds(8191) / seconds(8192), 0.03)
  end)

  it("sends to other hosts at their own rate, with their two cards sharing what enters", function()
    for ranks, expected in pairs { [2] = 2 ^ 28 / 1e10, [4] = 3 / 2 * 2 ^ 28 / 1e9 } do
      local stats = run(ranks, function()
        local x = z.zeros(2 ^ 26)
        return function() z.dist.all_gather(x):narrow(1, 1, 1):sum():item() end
      end)
      assert.close(1, (stats.seconds - 2 ^ 28 / 3e11) / expected, 0.02)
    end
  end)

  it("has Lua's heap collected about once a step, however large the tensors", function()
    local collections, counts, is_done = 0, {}, false
    local function watch()
      getmetatable(newproxy(true)).__gc = function()
        collections = collections + 1
        if not is_done then watch() end
      end
    end
    run(1, function()
      local layer = z.init({ device = "meta" }, function() return z.nn.Linear(4096, 4096) end)
      z.shard(layer)
      local optimizer, x = z.optim.AdamW(layer), halves(8192, 4096)
      watch()
      return function(step)
        local before, y = collections, x
        for _ = 1, 50 do
          y = layer(y):gelu()
        end
        y:sum():backward()
        optimizer:step()
        counts[step] = collections - before
      end
    end)
    is_done = true
    assert.is_true(counts[1] > 10) -- while the peak was still growing
    at_most(2, counts[4])
  end)
end)

describe("a machine's file", function()
  it("of version 1 sets the device, the budgets and the name", function()
    local result = train("--plan --machine " .. fixture)
    assert.matches(
      "^machine +a small card;.*\nbudget +16.-GiB.*\ngpu budget +8.-GiB",
      result.stdout
    )
  end)

  it("is saved by zlua doctor, and plans as the machine itself does", function()
    local path = scratch.folder() .. "/here.json"
    assert.equal(0, command.zlua({ "doctor", "--save-machine", path }).status)
    local here, there = plan(""), plan("--machine " .. path)
    assert.same({ here.launches, 0 }, { there.launches, there.peak_gpu_bytes })
    assert.matches("^cpu", there.machine)
  end)

  local good = scratch.read(fixture)

  it("may have a byte-order mark and CRLF", function()
    local folder = scratch.folder { ["m.JSON"] = "\239\187\191" .. good:gsub("\n", "\r\n") }
    assert.same(machines.resolve(fixture), machines.resolve(folder .. "/m.JSON"))
  end)

  for _, case in ipairs {
    { '"version": 1', '"version": 2', "reads machines of version 1, and its version is 2" },
    { '"flops": 1e13', '"flop": 1e13', "flop'.*flops" },
    { '"memory": 3e11', '"memory": 0', "the rate memory must be a number of at least 1" },
    { '"link": 1.2e10,', "", "a GPU needs the rates link and host_memory" },
    { '"ram": 17179869184', '"ram": "lots"', "ram" },
    { "{", "", "is not a JSON object" },
  } do
    it("is refused in one line with " .. case[2] .. " for " .. case[1], function()
      local path = scratch.folder { ["m.json"] = good:gsub(case[1], case[2], 1) } .. "/m.json"
      local result = train("--plan --machine " .. path)
      assert.equal(1, result.status)
      assert.matches("^[^\n]*m%.json[^\n]*" .. case[3] .. "[^\n]*\n$", result.stderr)
    end)
  end

  it("must exist, and needs --plan", function()
    assert.matches("no machine 'h100'; use h200", train("--plan --machine h100").stderr)
    assert.matches("need %-%-plan", train("--machine h200").stderr)
  end)
end)
