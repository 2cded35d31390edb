-- Makes the inputs that zlua and PyTorch share, and runs one set-up on them.
local files = require "zlua.io.files"
local native = require "zlua.native"
local shell = require "scripts.bench.shell"

---@class bench.Paths
---@field root string the repository
---@field scratch string
---@field python string

local measure = {}

local function zlua(paths, ranks)
  local program, script = paths.root .. "/build/zlua", paths.root .. "/scripts/train.lua"
  return ranks == 1 and { program, script } or { program, "-n", ranks, script }
end

local function inputs(paths, work)
  local folder = paths.scratch .. "/" .. work.model
  local tokens = ("%s/%dx%d.bin"):format(folder, work.batch, work.seq)
  return folder, tokens
end

---Exports the preset's random weights, and draws tokens by Zipf's law. That gives the model
---something to learn, so a wrong update shows in the next loss.
---@param paths bench.Paths
---@param work bench.Work
function measure.prepare(paths, work)
  local folder, tokens = inputs(paths, work)
  if not files.exists(folder) then
    local flags = { "--model", work.model, "--device", "cpu", "--steps", 0, "--out", folder }
    local exported, output = shell.try(zlua(paths, 1), flags)
    if not exported then files.refuse("cannot export %s:\n%s", work.model, output) end
  end
  local vocabulary = files.read_json(folder .. "/model/config.json").vocab_size
  local steps = 0
  for _, setup in ipairs(work.setups) do
    steps = math.max(steps, setup.untimed + work.timed)
  end
  math.randomseed(1)
  local bytes = {}
  for i = 1, steps * work.batch * work.seq + 1 do
    local id = math.floor(vocabulary ^ math.random()) - 1
    bytes[i] = string.char(id % 256, math.floor(id / 256))
  end
  shell.write(tokens, table.concat(bytes))
end

local function command(paths, work, setup)
  local words
  local function add(...)
    for _, word in ipairs { ... } do
      words[#words + 1] = word
    end
  end
  if setup.program == "zlua" then
    words = zlua(paths, setup.ranks)
    add("--no-shuffle", "--schedule", "constant", "--stage", 3)
    add("--micro-batch", work.batch / setup.ranks)
  else
    words = { "env", "HF_HUB_OFFLINE=1", paths.python, paths.root .. "/scripts/bench/peer.py" }
    add("--ranks", setup.ranks)
  end
  local folder, tokens = inputs(paths, work)
  add("--model", folder .. "/model", "--data", tokens, "--batch", work.batch, "--seq", work.seq)
  add("--steps", setup.untimed + work.timed, "--lr", 1e-4, "--weight-decay", 0.1, "--clip", 1)
  add("--device", work.device or "cpu", "--precision", work.precision or "fp32")
  if setup.budget then add("--memory", setup.budget, "--spill-dir", paths.scratch) end
  if setup.recompute then add("--recompute") end
  return words
end

---@param paths bench.Paths
---@param work bench.Work
---@param setup bench.Setup
---@return bench.Run? run
---@return string? failure
function measure.run(paths, work, setup)
  local out, usage = paths.scratch .. "/out", paths.scratch .. "/usage.txt"
  shell.run { "rm", "-rf", out }
  -- Around a launcher, time gives the peak of the largest process under it.
  local timer = { "/usr/bin/time", "-v", "-o", usage }
  local succeeded, output = shell.try(timer, command(paths, work, setup), { "--out", out })
  local account = shell.run { "cat", usage }
  if not succeeded then return nil, output .. "\n" .. account:match("[^\n]*") end

  local kibibytes = account:match("Maximum resident set size %(kbytes%): (%d+)")
  local run = { losses = {}, seconds = {}, peak = 1024 * kibibytes }
  for line in io.lines(out .. "/metrics.jsonl") do
    local metrics = native.json_decode(line)
    if not (metrics and metrics.loss) then return nil, "a step has no finite loss: " .. line end
    table.insert(run.losses, metrics.loss)
    if #run.losses > setup.untimed then table.insert(run.seconds, metrics.seconds) end
  end
  return run
end

return measure
