-- The suites of a quantized base: training beside bitsandbytes, a large model in a budget, and
-- generating. They start from bfloat16 folders of random weights, which are kept between runs.
local files = require "zlua.io.files"
local gpu_jobs = require "scripts.bench.gpu_jobs"
local merged = require("zlua.base.tables").merged
local native = require "zlua.native"
local shell = require "scripts.bench.shell"

local quantized = {}

local MiB = 2 ^ 20
local small, large, trial = "qwen2.5-0.5b-bf16", "qwen2.5-7b-bf16", "tiny-qwen-bf16"
local lora = { "--lora", 16, "--lora-targets", "all-linear" }
local qlora = { "--quantize", "nf4", unpack(lora) }

---Configs by name.
quantized.shapes = {
  [small] = gpu_jobs[2].config,
  [large] = gpu_jobs[3].config,
  [trial] = merged(gpu_jobs[2].config, {
    vocab_size = 256,
    hidden_size = 256,
    intermediate_size = 2048,
    num_hidden_layers = 8,
    num_attention_heads = 4,
  }),
}

---Exports random weights, unless an earlier run has.
---@param paths bench.Paths
---@param name string one of the shapes above
---@return string folder
function quantized.folder(paths, name)
  local source = paths.cache .. "/models/" .. name
  local folder = source .. "/model"
  if files.exists(folder .. "/config.json") then return folder end -- which an export writes last
  io.stderr:write("Making random weights in ", folder, "\n")
  files.make_folder(source)
  files.write_json(source .. "/config.json", quantized.shapes[name])
  local script = paths.root .. "/scripts/bench/random_folder.lua"
  shell.run { paths.root .. "/build/zlua", script, source, folder }
  return folder
end

---Saves the adapters that zlua's runs start from, for a peer.
---@param paths bench.Paths
---@param model string a folder
---@return string folder
function quantized.adapter(paths, model)
  local out = paths.scratch .. "/start"
  if not files.exists(out) then
    local program, script = paths.root .. "/build/zlua", paths.root .. "/scripts/train.lua"
    local flags = { "--model", model, "--device", "cpu", "--steps", 0, "--out", out, unpack(lora) }
    shell.run { program, script, unpack(flags) }
  end
  return out .. "/adapter"
end

local function nf4(options, setup, budget)
  local name = "zlua, NF4" .. (budget and " in " .. native.size_text(budget) or "")
  local fields = { flags = qlora, script = "bench/counted.lua", untimed = options.untimed }
  return setup(name, "zlua", merged(fields, { budget = budget }))
end

local function work(options, model, batch, seq, setups)
  if options.model == "tiny" then
    model, seq = trial, 16
  end
  return { { model = model, batch = batch, seq = seq, timed = options.steps, setups = setups } }
end

---@alias bench.MakeSetup fun(name: string, program: string, fields: table): bench.Setup

---@param options table
---@param setup bench.MakeSetup
---@return bench.Work[]
function quantized.small_works(options, setup)
  local is_trial = options.model == "tiny"
  local function peer(name, fields)
    fields.mode, fields.adapts, fields.untimed = "eager", true, options.untimed
    return setup("PEFT with bitsandbytes, " .. name, "pytorch", fields)
  end
  -- Naming its model keeps its losses out of the comparison.
  local whole = { flags = lora, model = is_trial and trial or small, untimed = options.untimed }
  return work(options, small, 4, 256, {
    setup("zlua, unquantized", "zlua", whole),
    nf4(options, setup),
    nf4(options, setup, (is_trial and 64 or 1280) * MiB),
    peer("tuned", { key = "tuned", tuned = true }),
    peer("recomputing", { key = "recompute", recompute = true }),
  })
end

---@param options table
---@param setup bench.MakeSetup
---@return bench.Work[]
function quantized.large_works(options, setup)
  local is_trial = options.model == "tiny"
  return work(options, large, 1, 512, {
    nf4(options, setup, (is_trial and 256 or 8192) * MiB),
    nf4(options, setup, (is_trial and 32 or 2048) * MiB),
  })
end

---@param options table
---@param setup bench.MakeSetup
---@return bench.Work[]
function quantized.generation_works(options, setup)
  local function stored_as(name, format)
    local fields = { key = "zlua", format = format, untimed = options.untimed }
    return setup("zlua, " .. name, "generation", fields)
  end
  local setups = { stored_as("bf16"), stored_as("NF4", "nf4"), stored_as("int8", "int8") }
  local works = work(options, small, 1, 64, setups)
  local model = options.model == "tiny" and trial or "Qwen2.5-0.5B shape"
  works[1].title = ("A generated token of %s, after a prompt of %d"):format(model, works[1].seq)
  return works
end

---@param rows bench.Row[]
---@return string markdown empty for the rows of other suites
function quantized.notes(rows)
  local lines = {}
  for _, row in ipairs(rows) do
    local note = row.setup.program == "generation"
        and ("%.1f tokens a second"):format(1 / row.seconds)
      or row.spilled and native.size_text(row.spilled) .. " of weights were on the disk"
    lines[#lines + 1] = note and ("- %s: %s.\n"):format(row.setup.name, note) or nil
  end
  return table.concat(lines) .. (lines[1] and "\n" or "")
end

return quantized
