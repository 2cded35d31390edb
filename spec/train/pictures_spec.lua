local Series = require "zlua.pictures.series"
local bit = require "bit"
local command = require "spec.support.command"
local device = require "spec.support.device"
local ffi = require "ffi"
local files = require "zlua.io.files"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local slices = require "spec.support.slices"

-- A small sharded model under a reserve of 0, so that the budget is the same in every build.
local script = [[
local z = require "zlua"
local job = require("zlua.native").json_decode(...)
if job.gpu then z.set_device("cuda") end
if job.skew and z.dist.rank() == 1 then -- another host's clock
  local native = require "zlua.native"
  local seconds, interval, level = native.seconds, native.profile_interval, native.profile_level
  function native.seconds() return seconds() + job.skew end
  function native.profile_interval(number)
    local lane, name, detail, from, to, bytes = interval(number)
    if lane then return lane, name, detail, from + job.skew, to + job.skew, bytes end
  end
  function native.profile_level(number)
    local time, bytes = level(number)
    return time and time + job.skew, bytes
  end
end
local gpu = job.gpu and z.memory.stats().gpu.reserve + job.gpu
z.memory.configure { ram = job.ram, gpu = gpu, reserve = job.ram and 0 }
z.seed(1)
local model, width = z.nn.Module:extend("Model")(), job.width or 64
model[job.name or "layers"] = {}
local layers = model[job.name or "layers"]
for i = 1, job.layers or 8 do layers[i] = z.nn.Linear(width, width) end
z.shard(model, { stage = 3, chunk_size = 4 * width * (width + 1) })
local optimizer, x = z.optim.AdamW(model, { lr = 1e-2 }), z.randn(8, width)
local function train()
  local y = x
  for _, layer in ipairs(layers) do y = layer(y):tanh() end
  for _ = 1, job.ops or 0 do z.zeros(1) end
  local loss = z.mse_loss(y, x)
  loss:backward()
  optimizer:step()
  return loss:item()
end
local report = z.trainer.Report {
  steps = job.steps or 5, out = job.out, resumed = job.resumed, profile = job.profile, settings = job.settings,
}
report:say("%s", job.name or "a model")
for step = (job.resumed or 0) + 1, job.last or job.steps or 5 do
  local loss = report:run(step, train)
  if job.block == step then os.execute("mkdir '" .. job.out .. "/report.html.partial'") end
  report:say("bits %a", loss)
  report:step { step = step, loss = job.loss and job.loss + step or loss, tokens_per_second = 10 }
end
report:finish()
]]

local function run(job, options)
  local folder = scratch.folder { ["job.lua"] = script }
  if job.out == true then job.out = folder .. "/run" end
  local result = command.zlua({ folder .. "/job.lua", native.json_encode(job) }, options)
  assert.same({ 0, "" }, { result.status, result.stderr })
  local path = result.stdout:match("the report is in ([^\n]*)")
  return path and scratch.read(path), result.stdout
end

local function has(text, part) assert(text:find(part, 1, true), "there is no " .. part) end
local function count(text, pattern) return select(2, text:gsub(pattern, "")) end
local function bits(stdout)
  return (stdout:gsub("[^\n]*\n", function(line) return line:match("^bits.*") or "" end))
end

describe("report.html", function()
  it("pictures a step that spills, without changing a bit", function()
    local page, stdout = run({ out = true, ram = "96KiB" }, { ranks = 2 })
    for _, part in ipairs { "Step 4 on rank 0", "budget, 96 KiB", "<h3>Disk", "reading the disk" } do
      has(page, part)
    end
    has(page, "<title>optimizer state of chunk 8 (layers.")
    has(page, "<td>linear</td>")
    assert.is_true(count(page, '"on%-ram s4"') >= 24 and count(page, '"on%-disk s4"') >= 8)
    assert.equal(
      0,
      count(page, '[ "MLHV%-]nan') + count(page, '[ "MLHV%-]inf') + count(page, "http[s:]")
    )
    assert.equal(5, count(bits(stdout), "bits"))
    assert.equal(bits(select(2, run({}, { ranks = 2 }))), bits(stdout))
  end)

  it("keeps users' text as text", function()
    local text = "<script>&\"'%s"
    local page = run { out = scratch.folder() .. "/<i>", name = text, settings = { [text] = text } }
    assert.equal(0, count(page, "<script") + count(page, "<i>"))
    assert.is_true(count(page, "&#60;script&#62;&#38;&#34;&#39;%%s") > 8)
  end)

  it("stays small with many chunks, and says if the budget cut the records short", function()
    local page = run { out = true, layers = 300, width = 2, steps = 1 }
    has(page, "A row is 8 of the 300 chunks")
    has(page, "still warming up")
    assert.is_true(#page < 2 ^ 17)
    has(run { out = true, ram = "1MiB", ops = 12000, steps = 1 }, "room to record only its first")
  end)

  it("is given up, and not the run, if it cannot be written", function()
    local _, stdout = run { out = true, block = 1 }
    assert.matches("goes on without its pictures: cannot write.*step 5/5", stdout)
  end)

  it("keeps a spike among a million steps, in a few hundred points", function()
    local series = Series()
    for step = 1, 1e6 do
      series:add(step, step == 123457 and 4097 or step == 5 and 0 / 0 or 1)
    end
    local points = series:points()
    assert.same({ 245, 4096, 999999 }, { #points, series.width, series.count })
    assert.same({ step = 124928.5, mean = 2, least = 1, most = 4097 }, points[31])
  end)
end)

device.describe("report.html on a GPU", function()
  it("has three tiers", function()
    local job = { out = true, ram = "192KiB", gpu = 3 * 2 ^ 16, layers = 16 }
    local page = run(job, { env = device.env() })
    for _, part in ipairs { "<h3>GPU", "<h3>RAM", "<h3>Disk", '"on-gpu', '"on-ram', '"on-disk' } do
      has(page, part)
    end
  end)
end)

describe("TensorBoard's events", function()
  -- Bit by bit, and checked against the standard's value below.
  local function crc32c(text)
    local crc = -1
    for i = 1, #text do
      crc = bit.bxor(crc, text:byte(i))
      for _ = 1, 8 do
        crc = bit.bxor(bit.rshift(crc, 1), bit.band(-bit.band(crc, 1), 0x82F63B78))
      end
    end
    return bit.bnot(crc) % 2 ^ 32
  end

  local function checked(bytes, first, length)
    local text, crc =
      bytes:sub(first, first + length - 1), bytes:sub(first + length, first + length + 3)
    assert.equal((bit.ror(crc32c(text), 15) + 0xA282EAD8) % 2 ^ 32, native.unpack_words(crc)[1])
    return text
  end

  -- Each event's step, and its loss or else its fields.
  local function read(path)
    local bytes, position, events = scratch.read(path), 1, {}
    while position <= #bytes do
      local length = native.unpack_words(checked(bytes, position, 8))[1]
      local step, fields = checked(bytes, position + 12, length):match("^\9........\16(.)(.*)")
      local loss = fields:match("^\42.\10\11\10\4loss\21(....)")
      events[#events + 1] = { step:byte(), loss and ffi.cast("const float *", loss)[0] or fields }
      position = position + length + 16
    end
    return events
  end

  it("start again where a run resumes, and the page has each step once", function()
    assert.equal(0xE3069283, crc32c("123456789"))
    local out = scratch.folder()
    has(run { out = out, last = 3, loss = 100 }, "No step has been recorded")
    local page = run { out = out, resumed = 2, loss = 200 }
    local paths, version, start =
      files.under(out .. "/tensorboard"), "\26\13brain.Event:2", "\58\2\8\1"
    assert.same(
      { { 0, version }, { 1, start }, { 1, 101 }, { 2, 102 }, { 3, 103 } },
      read(paths[1])
    )
    assert.same(
      { { 0, version }, { 3, start }, { 3, 203 }, { 4, 204 }, { 5, 205 } },
      read(paths[2])
    )
    local losses = {}
    for loss in page:gmatch('class="training" cx[^>]*><title>step %d: (%d+)') do
      losses[#losses + 1] = tonumber(loss)
    end
    assert.same({ 101, 102, 203, 204, 205 }, losses)
  end)
end)

describe("waves", function()
  local function train(batch, wave, ranks)
    local out = scratch.folder()
    local words = { "train.lua", "--steps", 1, "--seq", 8, "--profile", "--out", out }
    for _, word in ipairs { "--batch", batch, "--micro-batch", 1, "--wave", wave } do
      words[#words + 1] = word
    end
    local result = command.zlua(words, { ranks = ranks })
    assert.same({ 0, "" }, { result.status, result.stderr })
    return slices(out .. "/trace.json"), scratch.read(out .. "/report.html"), result.stdout
  end

  local function names_of(lane, within)
    local names = {}
    for _, slice in ipairs(lane) do
      local is_within = not within or slice.ts >= within.ts and slice.ts < within.ts + within.dur
      names[#names + 1] = is_within and slice.name or nil
    end
    return names
  end

  it("are shown with their passes, micro-batches and turns", function()
    local ranks, page, stdout = train(6, 2, 2)
    local passes, turns = ranks[2].waves, ranks[2].turns
    assert.same({
      "forward: micro-batches 2, 4",
      "backward: micro-batches 2, 4",
      "forward: micro-batch 6",
      "backward: micro-batch 6",
    }, names_of(passes))
    local forward, backward = names_of(turns, passes[1]), names_of(turns, passes[2])
    assert.equal(#turns, #forward + #backward)
    assert.is_true(#forward > 8 and #backward > 8)
    local turn, last = "micro-batch %d, stretch %d", #forward / 2 - 1
    for i, name in ipairs(forward) do
      assert.equal(turn:format(4 - i % 2 * 2, (i - 1) / 2), name)
    end
    assert.same({ turn:format(2, last), turn:format(4, last) }, { backward[1], backward[2] })
    has(page, "2 waves recorded")
    has(page, "<title>backward: micro-batches 1, 3, ")
    has(page, ("<title>micro-batch 3: %d turns"):format(#turns / 2))
    has(stdout, "forward in 2 waves")
  end)

  it("share rows of the page when they are wide", function()
    local ranks, page = train(34, 34)
    assert.equal("forward: micro-batches 1, 2, ..., 34", ranks[1].waves[1].name)
    has(page, "<title>micro-batches 33 to 34: ")
  end)
end)

describe("the Perfetto trace", function()
  it("has each rank's lanes for three steps, on one clock", function()
    local job = { profile = true, steps = 8, ram = "96KiB", skew = 1000, name = ('é"\\'):rep(30) }
    local _, stdout = run(job, { ranks = 2 })
    local path = stdout:match("a Perfetto trace of 3 steps is in ([^\n]*)")
    local names, lanes, seen = {}, {}, {}
    for _, event in ipairs(files.read_json(path, 2 ^ 24).traceEvents) do
      if event.name == "process_name" then names[event.pid] = event.args.name end
      if event.name == "thread_name" then
        lanes[event.tid] = { name = event.args.name, ended = 0 }
      end
      if event.ph == "C" then seen[names[event.pid] .. " " .. event.name] = event end
      if event.ph == "X" then
        local lane = lanes[event.tid]
        assert(event.ts >= lane.ended - 1e-4 and event.dur >= 0, lane.name .. " has an overlap")
        lane.ended = event.ts + event.dur
        seen[names[event.pid] .. " " .. (lane.name == "steps" and event.name or lane.name)] = event
      end
    end
    local expected = { "compute", "stalls", "transfers: reads", "transfers: writes", "collectives" }
    for _, name in ipairs { "ram bytes:", "disk bytes:", "step 4", "step 6", unpack(expected) } do
      assert(seen["rank 0 " .. name] and seen["rank 1 " .. name], name)
    end
    assert.is_nil(seen["rank 0 step 7"])
    local first, second = seen["rank 0 step 6"], seen["rank 1 step 6"]
    assert.is_true(first.ts < second.ts + second.dur and second.ts < first.ts + first.dur)
  end)
end)
