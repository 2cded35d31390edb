-- Runs of dpo.lua and grpo.lua on the small chat model.
local cases = require "spec.data.cases"
local command = require "spec.support.command"
local native = require "zlua.native"
local runs = require "spec.checkpoint.runs"
local scratch = require "spec.support.scratch"
local succeeded = require("spec.memory.harness").succeeded

local tuning =
  { folder = command.root .. "/spec/fixtures/tuning/", model = cases.folder .. "model" }

-- A folder to run in. Its reward is a row's weight for each vowel.
function tuning.place()
  local rows = ""
  for i, prompt in ipairs { "Say a", "Go on, then", "x", "And", "What next?" } do
    rows = rows .. native.json_encode { prompt = prompt, weight = 1 + i / 4 } .. "\n"
  end
  return scratch.folder {
    ["prompts.jsonl"] = rows,
    ["pairs.jsonl"] = scratch.read(tuning.folder .. "messages.jsonl"),
    ["reward.lua"] = "return function(text, row) return row.weight * #text:gsub('[^aeiouAEIOU]', '') end",
  }
end

tuning.lines = {
  dpo = "dpo.lua --data pairs.jsonl --batch 5 --micro-batch 2 --lr 2e-3",
  grpo = "grpo.lua --data prompts.jsonl --reward reward.lua --batch 3 --micro-batch 1 --group 6 "
    .. "--tokens 12 --lr 2e-3",
}

-- The options are command.lua's, and `before`: Lua to run first.
function tuning.try(cwd, line, options)
  local words, own = {}, { cwd = cwd }
  for key, value in pairs(options or {}) do
    own[key] = value
  end
  if own.before then
    words, own.before = { "-e", own.before }, nil
  end
  for word in (line .. " --threads 1 --schedule constant --out run"):gmatch("%S+") do
    words[#words + 1] = word
  end
  return command.zlua(table.move({ "--model", tuning.model }, 1, 2, #words + 1, words), own)
end

-- Returns each step's metrics, less its timing; the checksums of the export; and what was printed.
function tuning.run(cwd, line, options)
  local printed, steps = succeeded(tuning.try(cwd, line, options)).stdout, {}
  for text in io.lines(cwd .. "/run/metrics.jsonl") do
    local step = assert(native.json_decode(text))
    steps[#steps + 1], step.seconds, step.tokens_per_second = step, nil, nil
  end
  local outcome = runs.outcome(cwd)
  return steps, { outcome.model, outcome.adapter }, printed
end

return tuning
