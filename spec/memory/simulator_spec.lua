local command = require "spec.support.command"
local harness = require "spec.memory.harness"
local scratch = require "spec.support.scratch"
local z = require "zlua"

local unit, at_most = harness.unit, harness.at_most

-- Three parameters of 512 MiB, used in the order 0 1 2 0 1, for a second each time.
local fixture = command.root .. "/spec/fixtures/trace-v1.jsonl"

before_each(harness.reset)
after_each(harness.reset)

local function written(text) return scratch.write(scratch.folder() .. "/trace.jsonl", text) end

describe("the simulator", function()
  it("gives the worked case's loads from a version 1 file", function()
    local options = { budgets = { "1.4GiB" }, policies = { "auto", "lru", "belady", "resident" } }
    local results, loads = z.memory.simulate(z.memory.load_trace(fixture), options), {}
    for _, result in ipairs(results) do
      loads[result.policy] = result.failure and "fails" or result.bytes_read / 2 ^ 29
    end
    at_most(2, loads["lower bound"])
    loads["lower bound"] = nil
    assert.same({ auto = 3, lru = 3, belady = 2, resident = "fails" }, loads)
    assert.close(3 * 2 ^ 29 / 750e6, results[2].stall_seconds, 0.01)
    assert.close(5 + results[2].stall_seconds, results[2].seconds, 0.01)
  end)

  local function training(policy, capacity)
    z.memory.configure { ram = capacity, reserve = 0, policy = policy }
    local model = z.models.load("tiny")
    z.shard(model, { stage = 3, chunk_size = unit })
    local optimizer, ids = z.optim.AdamW(model), z.arange(64):view(1, 64)
    local function four_steps()
      for _ = 1, 4 do
        model:loss(ids, ids):backward()
        optimizer:step()
      end
    end
    four_steps()
    return harness.counted(four_steps), z.memory.trace()
  end

  for _, policy in ipairs { "lru", "belady" } do
    it("agrees with the bytes of a real run under " .. policy, function()
      local real, trace = training(policy, "8MiB")
      local result = z.memory.simulate(trace, { budgets = { "8MiB" }, policies = { policy } })[1]
      -- What is prefetched in a real step depends on which writes have ended.
      local moved = (real.bytes_read + real.bytes_written) / 4
      assert.close(1, (result.bytes_read + result.bytes_written) / moved, 0.15)
    end)
  end

  it("finds no policy that beats its lower bound", function()
    local _, trace = training("belady", "1GiB")
    for _, budget in ipairs { "4MiB", "8MiB", "12MiB", "1GiB" } do
      local results = z.memory.simulate(trace, { budgets = { budget } })
      local bound = table.remove(results)
      assert.same({ "lower bound", 6 }, { bound.policy, #results })
      assert.equal(budget == "1GiB", bound.bytes_read == 0)
      for _, result in ipairs(results) do
        assert.equal(result.policy == "resident" and budget ~= "1GiB", result.failure ~= nil)
        for _, key in ipairs(result.failure and {} or { "bytes_read", "bytes_written", "seconds" }) do
          at_most(result[key], bound[key] * (1 - 1e-9))
        end
      end
    end
  end)

  it("prints a table for a trace that train.lua saved", function()
    local flags =
      "--steps 2 --seq 8 --batch 1 --save-trace t --data %s/spec/fixtures/gpt2/tokens.bin"
    local folder = harness.succeeded(harness.train(flags:format(command.root))).folder
    local words = { "simulate.lua", "t", "--memory", "1MiB", "4GiB", "--policy", "lru" }
    local output = harness.succeeded(command.zlua(words, { cwd = folder })).stdout
    assert.matches("^budget +policy +read +written +stalled +step\n", output)
    assert.matches("\n4 ?GiB +lru +0 ?B +0 ?B +0.00 s", output)
    assert.matches("\n4 ?GiB +lower bound", output)
    assert.matches("\nlru in 1 ?MiB: out of memory", output)
  end)
end)

describe("a trace file", function()
  local text = scratch.read(fixture)

  it("reads back as it was saved", function()
    local trace, path = z.memory.load_trace(fixture), written("")
    z.memory.save_trace(path, trace)
    assert.same(trace, z.memory.load_trace(path))
    assert.equal(5, #trace)
  end)

  it("may have CRLF, a byte-order mark, blank lines and no last line end", function()
    local messy = "\239\187\191\r\n" .. text:gsub("\n$", ""):gsub("\n", "\r\n \r\n")
    assert.same(z.memory.load_trace(fixture), z.memory.load_trace(written(messy)))
  end)

  for _, case in ipairs {
    { "is empty", "", " is not a zlua trace" },
    { "is not JSON", "hello\n", " is not a zlua trace" },
    { "is a number", "1\n", " is not a zlua trace" },
    { "is from a later zlua", text:gsub('"version":1', '"version":2'), " is a trace of version 2" },
    { "lacks a line", text:gsub("[^\n]*\n$", ""), " has 4 uses, but its header says 5" },
    { "is cut within a line", text:sub(1, -20), ":6 is not a use" },
    { "has a line that is a number", text .. "1\n", ":7 is not a use" },
    { "has a line that is false", text .. "false\n", ":7 is not a use" },
    { "has an unknown kind", text:gsub("parameter", "weight"), ":2 is not a use" },
    { "has a negative size", text:gsub('"bytes":', "%0-"), ":2 is not a use" },
    { "has a fraction of a byte", text:gsub('"bytes":', '"bytes":0.'), ":2 is not a use" },
  } do
    it("is refused if it " .. case[1], function()
      local path = written(case[2])
      assert.fails(function() z.memory.load_trace(path) end, path .. case[3])
    end)
  end

  it("that is absent gives simulate.lua's one line", function()
    local result = command.zlua { "simulate.lua", "absent.jsonl", "--memory", "1GiB" }
    assert.equal(1, result.status)
    assert.matches("^[^\n]*absent.jsonl[^\n]*No such file[^\n]*\n$", result.stderr)
  end)
end)
