-- Runs of train.lua on a very small model, into the folder `run` of a scratch folder.
local command = require "spec.support.command"
local files = require "zlua.io.files"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"

local runs = {}

local fixtures = command.root .. "/spec/fixtures"
local common = "train.lua --model FIXTURES/gpt2 --seq 16 --batch 7"
  .. " --dropout 0.1 --lr 0.01 --warmup 2 --threads 1 --out run "

-- Later flags replace the common ones. The options are command.lua's, and `stop_after`: the step
-- that a stop is requested in.
function runs.start(cwd, flags, options)
  options = options or {}
  local words = {}
  if options.stop_after then
    local stop = [[
      local trainer, step = require("zlua").trainer, 0
      local Report = trainer.Report
      function trainer.Report(options)
        local report = Report(options)
        local record = report.step
        function report:step(metrics) step = metrics.step record(self, metrics) end
        return report
      end
      require("zlua").stop_requested = function() return step == %d end]]
    words = { "-e", stop:format(options.stop_after) }
  end
  if not flags:find("--data", 1, true) then flags = "--data FIXTURES/gpt2/tokens.bin " .. flags end
  for word in (common .. flags):gmatch("%S+") do
    words[#words + 1] = word:gsub("^FIXTURES", function() return fixtures end)
  end
  return command.start(command.zlua_words(words, options), { cwd = cwd, env = options.env })
end

-- Returns what the run printed.
function runs.train(cwd, flags, options)
  local result = runs.start(cwd, flags, options):wait()
  assert(result.status == 0 and result.stderr == "", result.stdout .. result.stderr)
  return result.stdout
end

-- Each step's figures, less its timing.
function runs.metrics(cwd)
  local steps = {}
  for line in io.lines(cwd .. "/run/metrics.jsonl") do
    local step = assert(native.json_decode(line))
    steps[#steps + 1] = { step.step, step.loss, step.grad_norm or -1, step.lr }
  end
  return steps
end

-- The checksum of each file.
function runs.contents(folder)
  local sums = {}
  for _, path in ipairs(files.exists(folder) and files.under(folder) or {}) do
    sums[path:sub(#folder + 2)] = native.checksum(path)
  end
  return sums
end

function runs.outcome(cwd)
  local model, adapter = runs.contents(cwd .. "/run/model"), runs.contents(cwd .. "/run/adapter")
  assert(next(model) or next(adapter), "nothing was exported")
  return { metrics = runs.metrics(cwd), model = model, adapter = adapter }
end

function runs.unbroken(flags, options)
  local cwd = scratch.folder()
  runs.train(cwd, flags, options)
  return runs.outcome(cwd)
end

function runs.copy(cwd)
  local copy = scratch.folder()
  assert(command.run({ "cp", "-r", cwd .. "/.", copy }).status == 0)
  return copy
end

function runs.names_in(folder)
  local names = assert(native.list_folder(folder))
  table.sort(names)
  return table.concat(names, " ", 3) -- after . and ..
end

function runs.flip(path, position)
  local bytes = scratch.read(path)
  position = position or math.ceil(#bytes / 2)
  local flipped = string.char(require("bit").bxor(bytes:byte(position), 1))
  scratch.write(path, bytes:sub(1, position - 1) .. flipped .. bytes:sub(position + 1))
end

return runs
