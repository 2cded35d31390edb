-- Draws whole jobs and checks the four promises on each. A *task* is what decides the bits: a model,
-- data and settings. It runs once in the plainest way, and then as jobs with other placements,
-- some of which are killed or meet a fault, and are resumed with yet another.
local command = require "spec.support.command"
local faults = require "spec.faults.job"
local harness = require "spec.memory.harness"
local merged = require("zlua.base.tables").merged
local native = require "zlua.native"
local runs = require "spec.checkpoint.runs"
local scratch = require "spec.support.scratch"

local soak = {}

local sigalrm = 14

local function generator(seed)
  local state = seed % 2147483646 + 1
  local function draw(choices)
    state = state * 48271 % 2147483647
    if type(choices) == "number" then return math.floor(state / 64) % choices + 1 end
    return choices[draw(#choices)]
  end
  draw(1)
  draw(1)
  return draw
end

-- A few tokens leave some of Qwen's experts idle, and others needed by only one rank.
local kinds = {
  { model_type = "gpt2" },
  { model_type = "llama" },
  { model_type = "qwen2" },
  { model_type = "qwen3" },
  { model_type = "gpt2" },
  {
    model_type = "qwen3_moe",
    num_experts = 12,
    num_experts_per_tok = 2,
    moe_intermediate_size = 8,
  },
  { model_type = "mixtral", num_local_experts = 4, router_jitter_noise = 0.1, sliding_window = 9 },
  { model_type = "gemma2", sliding_window = 9 },
}

local function draw_config(draw)
  local kind = draw(kinds)
  local width, layers, vocabulary = draw { 16, 32, 96 }, draw(3), draw { 256, 259, 3001 }
  local config = merged(kind, { vocab_size = vocabulary })
  if kind.model_type == "gpt2" then
    config.n_embd, config.n_layer, config.n_head, config.n_positions = width, layers, 4, 64
    return config
  end
  config.hidden_size, config.intermediate_size = width, draw { 20, 4 * width }
  config.num_hidden_layers, config.head_dim = layers, width / 4
  config.num_attention_heads, config.num_key_value_heads = 4, draw { 1, 2, 4 }
  config.max_position_embeddings, config.tie_word_embeddings = 64, draw(2) == 1
  return config
end

local function draw_text(draw, length)
  local letters = {}
  for i = 1, length do
    letters[i] = string.char(96 + draw(26))
  end
  return table.concat(letters)
end

-- Rows have uneven lengths, and some have tokens without labels.
local function draw_data(draw, extension, rows)
  if extension == "txt" then return draw_text(draw, 40 * rows + draw(40)) end
  local lines = {}
  for i = 1, rows do
    local text, prompt = draw_text(draw, 1 + draw(40)), draw_text(draw, draw(20))
    local row = draw(2) == 1 and { text = text } or { prompt = prompt, completion = text }
    lines[i] = native.json_encode(row) .. "\n"
  end
  return table.concat(lines)
end

local function draw_task(draw, seen)
  local data, validation = draw { "txt", "jsonl" }, draw { false, "txt", "jsonl" }
  local config = draw_config(draw)
  local model, is_routed = harness.model(config), config.num_experts or config.num_local_experts
  local inputs = { ["train." .. data] = draw_data(draw, data, 30) }
  if validation then inputs["val." .. validation] = draw_data(draw, validation, draw(5)) end
  local folder = scratch.folder(inputs)
  local precision, habit =
    draw { "fp32", "bf16", "fp16" }, draw { "none", "reuse", "borrow", "neglect" }
  local adapting = draw { "", "", "--lora 2", "--lora 2 --merge" }
  local flags = {
    draw { 2 ^ 20, 2 ^ 14, 2 ^ 12 }, -- the elements in a slab
    ("--model %s --data %s/train.%s"):format(model, folder, data),
    ("--steps %d --seq %d"):format(1 + draw(3), draw { 8, 13, 32 }),
    ("--batch %d --micro-batch %d"):format(draw(5), draw(2)),
    ("--seed %d --dropout %g"):format(draw(100), draw { 0, 0.1 }),
    ("--precision %s --habit %s --out run"):format(precision, habit),
    adapting,
    is_routed and "--router-loss 0.1" or "",
    validation and ("--val-data %s/val.%s --eval-every 2"):format(folder, validation) or "",
  }
  local format = adapting ~= "" and draw { false, "nf4", "int8" }
  flags[#flags + 1] = format and "--quantize " .. format or nil
  seen(format and "a quantized base")
  seen(data, precision, "habit " .. habit, adapting ~= "" and "LoRA", validation and "evaluation")
  seen(is_routed and "experts")
  return table.concat(flags, " ")
end

local function draw_placement(draw, seen)
  local ranks, stage = draw { 1, 1, 2, 2, 3 }, draw(4) - 1
  local policy = draw { "belady", "belady", "auto", "offload", "resident", "static", "lru" }
  local flags = {
    ("--stage %d --policy %s --threads %d"):format(stage, policy, draw { 1, 1, 2 }),
    draw { "", "--recompute", "--wave 2", "--wave 5 --recompute" },
    draw { "", "--chunk-size 16KiB", "--chunk-size 256KiB" },
    ("--save-every %d --resume --timeout 60"):format(draw(2)),
  }
  seen(("stage %d on %s"):format(stage, ranks > 1 and "several ranks" or "one rank"))
  return { ranks = ranks, flags = table.concat(flags, " "), is_tight = draw(2) == 1 }
end

local function run(cwd, ranks, flags)
  local words = { command.root .. "/spec/soak/job.lua" }
  for word in flags:gmatch "%S+" do
    words[#words + 1] = word
  end
  local began = native.seconds()
  local result = command.zlua(words, { cwd = cwd, ranks = ranks > 1 and ranks or nil }) -- or it hangs
  result.seconds = native.seconds() - began
  function result.expect(holds, what)
    local format = "%s\nzlua -n %d %s\nstatus %d\n%s%s"
    local line = table.concat(words, " ")
    if holds then return end
    error(format:format(what, ranks, line, result.status, result.stdout, result.stderr), 0)
  end
  return result
end

-- With the least budget that a refusal offers, if the placement is tight.
local function run_placed(cwd, task, placement, disturbance, seen)
  local flags, budget = task .. " " .. placement.flags, nil
  if placement.is_tight and not harness.sanitized then -- whose own memory would fill it
    local refused = run(cwd, placement.ranks, flags .. " --memory 1MiB")
    budget = refused.stderr:match "the least that works is (%d+)MiB"
    refused.expect(refused.status == 1 and budget, "no budget was offered")
    flags = ("%s --memory %sMiB"):format(flags, budget)
  end
  local result = run(cwd, placement.ranks, flags .. " " .. disturbance)
  local peak, spilled = result.stdout:match "peak (%d+) spilled (%d+)"
  if budget and peak then
    result.expect(tonumber(peak) <= budget * harness.MiB, "the budget was passed")
    seen("least budget", spilled ~= "0" and "spilling")
  end
  return result
end

local function outcome(cwd)
  local metrics = scratch.read(cwd .. "/run/metrics.jsonl")
  local lines = {}
  for line in metrics:gmatch "[^\n]+" do
    local step = assert(native.json_decode(line))
    local format = "%d %a %a %a"
    lines[#lines + 1] =
      format:format(step.step, step.loss, step.grad_norm or -1, step.val_loss or -1)
  end
  for _, folder in ipairs { "model", "adapter" } do
    for name, sum in pairs(runs.contents(cwd .. "/run/" .. folder)) do
      lines[#lines + 1] = ("%s/%s %s"):format(folder, name, sum)
    end
  end
  table.sort(lines)
  return table.concat(lines, "\n")
end

local function draw_disturbance(draw, ranks)
  local kind, victim = draw { "none", "kill", "fault" }, " --victim " .. draw(ranks) - 1
  if kind == "kill" then
    return kind, ("--kill-after %d"):format(draw(2 ^ (11 + draw(6)))) .. victim
  end
  if kind == "none" then return kind, "" end
  local gate = draw { "allocate", "read", "write", "fsync", "rename" }
  local nth = draw(({ allocate = 3000, read = 20, write = 60 })[gate] or 6)
  return kind, ("--fault %s:%d"):format(gate, nth) .. victim
end

local function has_published(folder)
  for _, name in ipairs(native.list_folder(folder) or {}) do
    if name:sub(1, 1) ~= "." then return true end
  end
  return false
end

local function run_job(draw, task, expected, seen)
  local cwd, placement = scratch.folder(), draw_placement(draw, seen)
  local kind, disturbance = draw_disturbance(draw, placement.ranks)
  local result = run_placed(cwd, task, placement, disturbance, seen)
  local is_whole = kind == "fault" and result.stderr:find "only the last checkpoint is missing"
  if result.status ~= 0 and kind ~= "none" and not is_whole then
    local gate = disturbance:match "fault (%a+)"
    local has_reason = gate and result.status == 1 and faults.names_cause(gate, result.stderr)
    local was_killed = result.status == 128 + sigalrm or result.stderr:find("signal " .. sigalrm)
    result.expect(has_reason or not gate and was_killed, "it failed for another reason")
    local has_checkpoint = has_published(cwd .. "/run/checkpoints")
    seen(kind)
    result = run_placed(cwd, task, draw_placement(draw, seen), "", seen)
    result.expect(not result.stdout:find "damaged", "a checkpoint was damaged")
    result.expect(result.stdout:find "resuming after" or not has_checkpoint, "it started afresh")
    seen(has_checkpoint and "resume")
  end
  result.expect(result.status == 0 or is_whole, "the job failed")
  local actual = outcome(cwd)
  result.expect(
    actual == expected,
    ("the bits differ:\n%s\nshould be\n%s"):format(actual, expected)
  )
  require("pl.dir").rmtree(cwd)
end

-- Runs that many jobs of the seed's task, and adds what they reached to the counts.
function soak.task(seed, jobs, counts)
  local function seen(...)
    for _, name in pairs { ... } do
      if name then counts[name] = (counts[name] or 0) + 1 end
    end
  end
  local draw, cwd = generator(seed), scratch.folder()
  local task = draw_task(draw, seen)
  local plain = run(cwd, 1, task .. " --stage 0 --threads 1")
  plain.expect(plain.status == 0, "the plain run failed")
  local expected = outcome(cwd)
  for job = 1, jobs do
    run_job(generator(1000 * seed + job), task, expected, seen)
    seen "jobs"
  end
end

return soak
