-- The suites of what follows supervised tuning, on SmolLM2-135M-Instruct: DPO and GRPO beside trl,
-- and generating a batch beside transformers.
local files = require "zlua.io.files"
local merged = require("zlua.base.tables").merged
local native = require "zlua.native"
local z = require "zlua"

local tuning = { model = "HuggingFaceTB/SmolLM2-135M-Instruct", lean_mebibytes = 1792 }

local function work(options, job, title, fields, setups)
  local model = options.model == "tiny" and "tiny-chat" or tuning.model
  fields = merged(fields, { job = job, title = title, model = model, timed = options.steps })
  fields.setups = setups
  return { fields }
end

local function trl(setup, is_tuned)
  local fields = { key = "tuned", tuned = true }
  return is_tuned and setup("trl, tuned", "pytorch", fields)
    or setup("trl, recomputing", "pytorch", { key = "recompute", recompute = true })
end

---@param options table
---@param setup bench.MakeSetup
---@return bench.Work[]
function tuning.dpo_works(options, setup)
  local budget = tuning.lean_mebibytes * 2 ^ 20
  return work(options, "dpo", "A step of DPO on 2 pairs", { batch = 2, seq = 500 }, {
    setup("zlua", "zlua", {}),
    setup("zlua in " .. native.size_text(budget), "zlua", { budget = budget }),
    trl(setup, true),
    trl(setup, false),
  })
end

---@param options table
---@param setup bench.MakeSetup
---@return bench.Work[]
function tuning.grpo_works(options, setup)
  local title = "A step of GRPO on 8 answers of up to 64 tokens"
  local setups = { setup("zlua", "zlua", {}), trl(setup, true) }
  return work(options, "grpo", title, { batch = 1, seq = 256, group = 8, tokens = 64 }, setups)
end

---@param options table
---@param setup bench.MakeSetup
---@return bench.Work[]
function tuning.batch_works(options, setup)
  return work(options, "generate", "A token of sampled answers of 128", { tokens = 128 }, {
    setup("zlua, one prompt", "zlua", { prompts = 1 }),
    setup("zlua, 16 prompts", "zlua", { prompts = 16 }),
    setup(
      "transformers, 16 prompts, tuned",
      "pytorch",
      { key = "tuned", tuned = true, prompts = 16 }
    ),
  })
end

-- Words of the sample text, of a log-normal number, as the lengths of real turns are.
local function passage(words, median)
  local normal = math.sqrt(-2 * math.log(1 - math.random())) * math.cos(2 * math.pi * math.random())
  local count = math.min(math.ceil(median * math.exp(0.4 * normal)), 2 * median)
  local first = math.random(#words - count)
  return table.concat(words, " ", first, first + count)
end

local function write_rows(paths, is_trial, has_answers)
  local words, lines = {}, {}
  for word in files.read_text(paths.root .. "/scripts/sample.txt", 2 ^ 20):gmatch("%S+") do
    words[#words + 1] = word
  end
  local function said(role, opening, median)
    return { { role = role, content = opening .. passage(words, is_trial and 5 or median) } }
  end
  math.randomseed(1)
  for i = 1, 64 do
    local row = { prompt = said("user", "Write a long story that has these words: ", 12) }
    if has_answers then
      row.chosen, row.rejected = said("assistant", "", 80), said("assistant", "", 80)
    end
    lines[i] = native.json_encode(row) .. "\n"
  end
  files.write_text(paths.scratch .. "/rows.jsonl", table.concat(lines))
  return paths.scratch .. "/rows.jsonl"
end

local function folder_of(paths, name)
  if name ~= tuning.model then return paths.root .. "/spec/fixtures/data/model" end
  return z.init({ device = "meta" }, function() return z.models.load(name) end).folder
end

---The flags that zlua's scripts and tuning.py share.
---@param paths bench.Paths
---@param job bench.Work
---@param setup bench.Setup
---@return (string|number)[]
function tuning.flags(paths, job, setup)
  local words = {}
  local function add(flag, value)
    if value then table.move({ flag, value }, 1, 2, #words + 1, words) end
  end
  add("--model", folder_of(paths, job.model))
  add("--data", write_rows(paths, job.model ~= tuning.model, job.job == "dpo"))
  add("--steps", setup.untimed + job.timed)
  add("--batch", setup.prompts or job.batch)
  add("--seq", job.seq)
  add("--group", job.group)
  add("--tokens", job.tokens)
  add("--memory", setup.budget)
  add("--spill-dir", setup.budget and paths.scratch)
  if job.job == "grpo" and setup.program == "zlua" then
    files.write_text(
      paths.scratch .. "/reward.lua",
      "return function(text) return #text:gsub('[^e]', '') end"
    )
    add("--reward", paths.scratch .. "/reward.lua")
  end
  return words
end

---@param output string with a line for each step
---@param job bench.Work
---@param untimed integer
---@return bench.Run? run without its peak
function tuning.read_run(output, job, untimed)
  local run, step = { losses = {}, seconds = {}, peak = 0 }, 0
  for line in output:gmatch("measured (%b{})") do
    local measured = assert(native.json_decode(line))
    step = step + 1
    -- The peers sample other answers, so only DPO's losses can be compared.
    run.losses[step] = job.job == "dpo" and measured.loss or nil
    if step > untimed then table.insert(run.seconds, measured.seconds) end
  end
  return step == untimed + job.timed and run or nil
end

return tuning
