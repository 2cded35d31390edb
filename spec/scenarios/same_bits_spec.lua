-- Each job trains the same models under placements of its own, and prints every float exactly.
local command = require "spec.support.command"

local job = [[
  local toy = require "spec.support.toy"
  local z = require "zlua"
  local ranks = z.dist.size()
  math.randomseed(ranks)
  local function pick(...) return (select(math.random(select("#", ...)), ...)) end

  local function digest(value)
    if type(value) == "number" then return ("%a"):format(value) end
    local parts = {}
    for key, item in pairs(value) do
      parts[#parts + 1] = key .. "=" .. digest(item)
    end
    table.sort(parts)
    return table.concat(parts, " ")
  end

  for case, micro_batches in ipairs { 1, 2, 3, 5, 4, 7, 1, 6 } do
    local sharding = SHARDED and {
      stage = (case + ranks) % 4,
      chunk_size = pick(4, 100, 400, 1000, "1MiB", nil),
      blocks = pick(2, 3, 5, nil),
      scheduler = pick("fifo", "prefetch"),
      strategy = pick("bucketed", "bucketed", "per_tensor"),
    }
    local device = SHARDED and pick("cpu", "meta") or "cpu"
    local model = z.init({ device = device }, function() return toy.model(0.25) end)
    model.recompute = SHARDED and pick(0, 1, 2) or 0
    z.set_threads(SHARDED and ranks == 1 and pick(1, 2, 3) or 1)
    local record = toy.train(model, sharding, { micro_batches = micro_batches, tokens = 260, clip = 1 })
    if z.dist.rank() == ranks - 1 then print(digest(record)) end
  end
]]

local function run(ranks)
  local source = job:gsub("SHARDED", tostring(ranks ~= nil))
  local result = command.lua(source, { ranks = ranks })
  assert.equal(0, result.status, result.stderr)
  local records = {}
  for line in result.stdout:gmatch("[^\r\n]+") do
    records[#records + 1] = line
  end
  assert.equal(8, #records)
  return records
end

describe("losses, gradients, norms and weights under z.accumulate", function()
  local unsharded
  setup(function() unsharded = run() end)

  for ranks = 1, 4 do
    it(("have the bits of an unsharded run on %d ranks"):format(ranks), function()
      for case, record in ipairs(run(ranks)) do
        assert.is_true(record == unsharded[case], "case " .. case)
      end
    end)
  end
end)
