-- Draws docs/waves.svg: the disk's traffic in a step against its micro-batches, with and without
-- waves. The figures are the planner's, from dry runs for one fixed machine.
local z = require "zlua" -- first, since it makes its own modules known

local root = arg[0]:match("^(.-)/?scripts/bench/traffic.lua$"):gsub("^$", ".")
package.path = root .. "/?.lua;" .. package.path

local files = require "zlua.io.files"
local native = require "zlua.native"
local shell = require "scripts.bench.shell"
local svg = require "scripts.bench.svg"

local counts, seq = { 1, 2, 4, 8, 12, 16, 24, 32 }, 256

-- Two cores of a server, and an NVMe disk.
local machine = {
  version = 1,
  name = "two cores",
  ram = "16GiB",
  ram_reserve = "24MiB",
  rates = { flops = 270e9, memory = 25e9, disk = 2e9, network = 4e9, launches = 2e5 },
}

local parser = z.trainer.parser("traffic.lua", "Draws disk traffic with and without waves.")
parser:option("--model", "The preset.", "gpt2")
parser:option("--memory", "The budget.", "256MiB")
parser:option("--picture", "Where to draw it. (default: docs/waves.svg)")
local args = parser:parse()

local function gibibytes(folder, count, wave)
  local plan = native.json_decode(shell.run {
    root .. "/build/zlua",
    root .. "/scripts/train.lua",
    "--plan",
    "--json",
    "--machine",
    folder .. "/machine.json",
    "--data",
    folder .. "/tokens.bin",
    "--model",
    args.model,
    "--memory",
    args.memory,
    "--batch",
    count,
    "--micro-batch",
    1,
    "--seq",
    seq,
    "--wave",
    wave,
  })
  return (plan.read_bytes + plan.written_bytes) / 2 ^ 30
end

local curves = {
  { name = "one at a time", colour = svg.orange },
  { name = "in one wave", colour = svg.blue, is_wave = true },
}

local function plan_all(folder)
  files.write_json(folder .. "/machine.json", machine)
  files.write_text(folder .. "/tokens.bin", ("\1\0"):rep(8 * counts[#counts] * seq + 1))
  print("| Micro-batches | One at a time (GiB) | In one wave (GiB) |\n|--:|--:|--:|")
  for i, count in ipairs(counts) do
    for _, curve in ipairs(curves) do
      curve[i] = gibibytes(folder, count, curve.is_wave and count or 1)
    end
    print(("| %d | %.2f | %.2f |"):format(count, curves[1][i], curves[2][i]))
  end
end

local function draw()
  local model = args.model == "gpt2" and "GPT-2 124M" or args.model
  local budget = args.memory:gsub("(%d)(%a)", "%1 %2")
  local lines = svg.open(("Disk traffic in a step, as planned: %s in %s"):format(model, budget))
  local most = math.max(0.01, math.max(unpack(curves[1])), math.max(unpack(curves[2])))
  local y = svg.vertical_axis(lines, most, "GiB")
  local function x(count) return svg.left + (svg.right - svg.left) * count / (counts[#counts] + 1) end
  for _, count in ipairs(counts) do
    svg.tick(lines, x(count), tostring(count))
  end
  for number, curve in ipairs(curves) do
    local points = {}
    for i, count in ipairs(counts) do
      points[i] = { x = x(count), y = y(curve[i]) }
    end
    svg.curve(lines, points, curve.colour)
    local text = ("● %s: %.3g GiB for %d"):format(curve.name, curve[#counts], counts[#counts])
    local at = svg.top + 4 + 18 * number
    svg.text(lines, svg.left + 12, at, "start", curve.colour, text, ' font-weight="bold"')
  end
  return svg.close(lines, ("micro-batches of 1 × %d tokens in a step"):format(seq))
end

local folder = shell.run { "mktemp", "-d" }
local ok, failure = pcall(plan_all, folder)
shell.run { "rm", "-r", folder }
if not ok then error(failure, 0) end
files.write_text(args.picture or root .. "/docs/waves.svg", draw())
