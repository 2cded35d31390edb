-- What is measured. A suite is a list of works, and a work is done by several set-ups.

---@class bench.Run
---@field losses number[] of every step
---@field seconds number[] of the timed steps
---@field peak number resident bytes of the largest rank

---@class bench.Setup
---@field name string
---@field program "zlua"|"pytorch"
---@field ranks integer
---@field budget number? in bytes
---@field recompute boolean?
---@field untimed integer the steps before it is steady
---@field runs bench.Run[] one for each round so far
---@field failure string? what a run that failed printed

---@class bench.Work
---@field model string a preset
---@field batch integer
---@field seq integer
---@field device "cuda"? or else the CPU
---@field precision "fp32"|"bf16"|nil
---@field timed integer steps in a run
---@field setups bench.Setup[] times are given relative to the first on as many ranks

local files = require "zlua.io.files"
local native = require "zlua.native"

local function setup(name, program, fields)
  fields = fields or {}
  fields.name, fields.program, fields.runs = name, program, {}
  fields.ranks, fields.untimed = fields.ranks or 1, fields.untimed or 1
  return fields
end

local function step(options)
  local function eager() return { setup("PyTorch eager", "pytorch"), setup("zlua", "zlua") } end
  local all = eager()
  all[3] = setup("PyTorch FSDP2", "pytorch", { ranks = 2 })
  all[4] = setup("zlua, stage 3", "zlua", { ranks = 2 })
  return {
    { model = options.model, batch = 4, seq = 256, timed = options.steps, setups = all },
    { model = "tiny", batch = 12, seq = 64, timed = 40 * options.steps, setups = eager() },
  }
end

-- The trace takes three steps to settle. The run with no budget takes them too, so that each loss
-- has one to be compared with.
local function with_budgets(sizes)
  local setups = { setup("zlua, no budget", "zlua", { untimed = 3 }) }
  for _, size in ipairs(sizes) do
    local is_size, bytes = pcall(native.size, size, "--budgets", "a budget")
    if not is_size then files.refuse("--budgets: '%s' is not a size, such as 1.5GiB", size) end
    local name = "zlua in " .. size:gsub("(%d)(%a)", "%1 %2")
    setups[#setups + 1] = setup(name, "zlua", { untimed = 3, budget = bytes })
  end
  return setups
end

local function budget(options)
  local curve = with_budgets(options.budgets)
  curve[#curve + 1] = setup("PyTorch eager", "pytorch")
  curve[#curve + 1] = setup("PyTorch, recomputing", "pytorch", { recompute = true })
  local large = with_budgets { "1GiB" }
  return {
    { model = options.model, batch = 4, seq = 256, timed = options.steps, setups = curve },
    { model = options.model, batch = 16, seq = 256, timed = options.steps, setups = large },
  }
end

local function gpu(options)
  local works = {}
  for i, precision in ipairs { "bf16", "fp32" } do
    works[i] = {
      model = options.model,
      batch = 16,
      seq = 256,
      device = "cuda",
      precision = precision,
      timed = 10 * options.steps,
      setups = {
        setup("PyTorch eager", "pytorch", { untimed = 3 }),
        setup("zlua", "zlua", { untimed = 3 }),
      },
    }
  end
  return works
end

---@type table<string, { rounds: integer, works: fun(options: table): bench.Work[] }>
return {
  step = { rounds = 2, works = step },
  budget = { rounds = 1, works = budget },
  gpu = { rounds = 2, works = gpu },
}
