local command = require "spec.support.command"
local device = require "spec.support.device"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local slices = require "spec.support.slices"

-- Only the last step is profiled. The optimizer's state stays in RAM, so the CPU updates it.
local script = [[
local z = require "zlua"
local native = require "zlua.native"
local out = ...
z.set_device("cuda")
z.memory.configure {
  gpu = z.memory.stats().gpu.reserve + 3 * 2 ^ 16,
  policy = z.policy.static { optimizer = { ram = 1 } },
}
z.seed(1)
local layers = {}
for i = 1, 12 do layers[i] = z.nn.Linear(64, 64) end
local model = z.nn.Sequential(unpack(layers))
z.shard(model, { stage = 3, chunk_size = 4 * 64 * 65, update = "cpu" })
local optimizer, x = z.optim.AdamW(model, { lr = 1e-2 }), z.randn(8, 64)
local function counts()
  local stats = z.memory.stats().gpu
  return { stats.bytes_read, stats.bytes_written, native.traffic().bytes_sent }
end
local result = {}
local function train()
  result.before = counts()
  local batches = { 1, 2, 3, 4 }
  result.loss = z.accumulate(batches, function(i) return z.mse_loss(model(x * i), x) end, { wave = 2 })
  optimizer:step()
  result.after = counts()
end
local report = z.trainer.Report { steps = 3, out = out, profile = out ~= nil }
for step = 1, 3 do report:run(step, train) end
report:finish()
report:say("%s", native.json_encode(result))
]]

local function run(out, ranks)
  local path = scratch.folder { ["job.lua"] = script } .. "/job.lua"
  local job = command.zlua({ path, out }, { env = device.env(), ranks = ranks })
  assert.same({ 0, "" }, { job.status, job.stderr })
  return native.json_decode(job.stdout:match("([^\n]*)\n$")), job.stdout
end

local function bytes_and_names(lane)
  local bytes, names = 0, {}
  for i, slice in ipairs(lane) do
    bytes, names[i] = bytes + (slice.args and slice.args.bytes or 0), slice.name
  end
  return bytes, table.concat(names, "\n")
end

device.describe("a profile on two GPUs", function()
  it("has every upload, download and collective, and changes no bit", function()
    local out = scratch.folder()
    local result, stdout = run(out, 2)
    local lanes, page = slices(out .. "/trace.json")[1], scratch.read(out .. "/report.html")
    for i, lane in ipairs { "transfers: uploads", "transfers: downloads", "GPU collectives" } do
      local bytes, names = bytes_and_names(lanes[lane])
      assert.is_true(bytes > 0)
      assert.equal(result.after[i] - result.before[i], bytes, lane)
      assert.matches("chunk %d+", names)
      local title = lane:gsub("transfers: ", "")
      assert.matches(">" .. title .. "<", page)
      assert.matches(("\n  %s, %s "):format(title, native.size_text(bytes)), stdout, 1, true)
    end
    assert.matches("optimizer update", (select(2, bytes_and_names(lanes["compute on the CPU"]))))
    assert.not_matches("optimizer update", (select(2, bytes_and_names(lanes.compute))))
    assert.matches(">kernels on the CPU<", page)
    assert.equal(run(nil, 2).loss, result.loss)
  end)
end, 2)
