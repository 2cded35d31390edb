-- What the specs of the memory budget share: buffers of one size, and children that train.
local command = require "spec.support.command"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local toy = require "spec.support.toy"
local z = require "zlua"

local MiB = 2 ^ 20
local harness = { MiB = MiB, unit = MiB / 2 }

function harness.reset()
  z.memory.configure { ram = "1GiB", reserve = 0, policy = "belady" }
  toy.held()
  collectgarbage()
  native.settle()
  native.forget_traces()
end

function harness.room_for(units, policy)
  z.memory.configure { ram = math.floor(units * harness.unit), reserve = 0, policy = policy }
end

-- Parameters of one unit each, on the disk. The list counts from 0, and number i is full of i.
function harness.spilled(count)
  local parameters = {}
  for i = 0, count - 1 do
    parameters[i] = z.nn.Parameter(z.full({ harness.unit / 4 }, i))
    native.evict(parameters[i])
  end
  harness.reset()
  return parameters
end

-- One iteration. Returns which parameters were resident after each use, like "02".
function harness.visit(parameters, order)
  local resident = {}
  z.iteration("visit", function()
    for use, number in ipairs(order) do
      z.memory.use({ parameters[number] }, native.settle)
      resident[use] = ""
      for i = 0, #parameters do
        if parameters[i]:tier() == "ram" then resident[use] = resident[use] .. i end
      end
    end
  end)
  return resident
end

-- How much each counter of the statistics grew during `fn(...)`.
function harness.counted(fn, ...)
  local before = z.memory.stats()
  fn(...)
  local change = z.memory.stats()
  for key, value in pairs(change) do
    change[key] = type(value) == "number" and value - before[key] or nil
  end
  return change
end

harness.sanitized = scratch.read("/proc/self/maps"):find("lib[at]san") ~= nil
harness.late = (os.getenv("LUA_INIT") or ""):find("late = true", 1, true) ~= nil
harness.why_no_sizes = "the sanitizer's own memory hides resident sizes"

-- A folder with a GPT-2's config.json and no weights.
function harness.config(width, layers, vocabulary)
  local text = '{"model_type":"gpt2","n_embd":%d,"n_layer":%d,"n_head":4,"n_positions":256,'
    .. '"vocab_size":%d}'
  return scratch.folder { ["config.json"] = text:format(width, layers, vocabulary) }
end

-- A folder with a model of that config, and random weights.
function harness.model(config)
  local source = scratch.folder { ["config.json"] = native.json_encode(config) }
  local folder = scratch.folder()
  local script =
    'local z = require "zlua" z.models.export(z.models.load(%q, { weights = false }), %q)'
  harness.succeeded(command.lua(script:format(source, folder)))
  return folder
end

-- Runs train.lua in a new folder. The result also has `folder`, and `peak`: the kernel's figure for
-- the most that any rank had resident.
function harness.train(flags, ranks)
  local folder = scratch.folder {
    ["measured.lua"] = [[
      local path = table.remove(arg, 1)
      arg[0] = path
      dofile(path)
      local status = assert(io.open("/proc/self/status")):read("*a")
      print("VmHWM " .. require("zlua").dist.all_reduce(tonumber(status:match("VmHWM:%s*(%d+)")), { op = "max" }))]],
  }
  local words = { "measured.lua", command.root .. "/scripts/train.lua", "--threads", 1 }
  for word in flags:gmatch("%S+") do
    words[#words + 1] = word
  end
  local result = command.zlua(words, { cwd = folder, ranks = ranks })
  result.folder = folder
  result.peak = result.status == 0 and 1024 * result.stdout:match("VmHWM (%d+)")
  return result
end

function harness.succeeded(result)
  assert(result.status == 0 and result.stderr == "", result.stdout .. result.stderr)
  return result
end

function harness.at_most(limit, value)
  assert(value <= limit, ("%.6g is more than %.6g"):format(value, limit))
end

return harness
