-- From raw results to medians, checks and Markdown.
local quantized = require "scripts.bench.quantized"
local waves = require "scripts.bench.waves"

local summary = {}

---@class bench.Results
---@field suite string
---@field machine string
---@field rates bench.Rates[] before the first round, and after the last
---@field works bench.Work[]

-- Rounding grows with each step, so only the first are held to the tolerance.
local compared_steps, tolerances = 10, { fp32 = 1e-4, bf16 = 1e-2 }

---@param numbers number[]
---@return number median
---@return number least
---@return number most
function summary.median(numbers)
  local sorted = {}
  for i, number in ipairs(numbers) do
    sorted[i] = number
  end
  table.sort(sorted)
  local middle = (#sorted + 1) / 2
  return (sorted[math.floor(middle)] + sorted[math.ceil(middle)]) / 2, sorted[1], sorted[#sorted]
end

---@class bench.Row
---@field setup bench.Setup
---@field seconds number the median over the timed steps of all rounds
---@field least number
---@field most number
---@field count integer of timed steps
---@field peak number the largest of any round
---@field overhead number? the median of the rounds
---@field counts bench.Counts? of the last run; the rest follow from them
---@field moved number?
---@field gathers number? for each chunk
---@field rate number? FLOP/s
---@field spilled number? of the last run

---@param work bench.Work
---@return bench.Row[] rows for the set-ups that have run and never failed
function summary.rows(work)
  local rows = {}
  for _, setup in ipairs(work.setups) do
    local seconds, overheads, peak = {}, {}, 0
    for _, run in ipairs(setup.runs) do
      peak, overheads[#overheads + 1] = math.max(peak, run.peak), run.overhead
      for _, step in ipairs(run.seconds) do
        seconds[#seconds + 1] = step
      end
    end
    if #seconds > 0 and not setup.failure then
      local row = { setup = setup, count = #seconds, peak = peak }
      row.seconds, row.least, row.most = summary.median(seconds)
      if #overheads > 0 then row.overhead = summary.median(overheads) end
      row.spilled = setup.runs[#setup.runs].spilled
      waves.add_figures(row)
      rows[#rows + 1] = row
    end
  end
  return rows
end

local model_names = {
  gpt2 = "GPT-2 124M",
  ["gpt2-xl"] = "GPT-2 XL",
  ["small-mixtral"] = "A mixture of 8 experts",
  ["smollm2-135m"] = "SmolLM2-135M shape",
  ["qwen2.5-0.5b"] = "Qwen2.5-0.5B shape",
  ["qwen2.5-0.5b-bf16"] = "Qwen2.5-0.5B shape with LoRA",
  ["qwen2.5-7b-bf16"] = "Qwen2.5-7B shape with LoRA",
}

---@param work bench.Work
---@return string
function summary.title(work)
  if work.title then return work.title end
  local where = work.device and (", on %s in %s"):format(work.device, work.precision) or ""
  return ("%s, %s × %d tokens%s"):format(
    model_names[work.model] or work.model,
    work.accumulates and work.batch .. " micro-batches of 1" or work.batch,
    work.seq,
    where
  )
end

local function largest_difference(losses, expected, steps)
  local largest = 0
  for i = 1, math.min(#losses, #expected, steps) do
    largest = math.max(largest, math.abs(losses[i] - expected[i]) / expected[i])
  end
  return largest
end

local function last_lines(text) return (text:match("[^\n]*\n?[^\n]*$"):gsub("\n", "; ")) end

---@param work bench.Work
---@return string[] problems
---@return number difference the largest between a run's losses and the first run's, relative
---@return table<bench.Setup, boolean> faulty
function summary.check(work)
  local problems, difference, faulty = {}, 0, {}
  local expected, first_zlua = {}, {}
  for _, setup in ipairs(work.setups) do
    local function complain(format, ...)
      problems[#problems + 1] = ("%s: %s"):format(setup.name, format:format(...))
      faulty[setup] = true
    end
    if setup.failure and not setup.optional then
      complain("failed: %s", last_lines(setup.failure))
    end
    if not setup.failure and #setup.runs == 0 then complain("did not run") end
    for _, run in ipairs(setup.model and {} or setup.runs) do -- another model has other losses
      -- Runs differ in length, so each step's loss is that of the first run to get so far.
      for step = #expected + 1, #run.losses do
        expected[step] = run.losses[step]
      end
      local own = largest_difference(run.losses, expected, compared_steps)
      if not setup.precision then difference = math.max(difference, own) end
      if own > tolerances[setup.precision or work.precision or "fp32"] then
        complain("its losses are off by %.1e, relative", own)
      end
      if setup.program == "zlua" or setup.program == "counted" then
        -- The number of ranks sets the micro-batch here, and so the bits.
        local alike = setup.ranks .. (setup.precision or "")
        first_zlua[alike] = first_zlua[alike] or run
        if largest_difference(run.losses, first_zlua[alike].losses, math.huge) > 0 then
          complain("its losses do not have the same bits as zlua's first run")
        end
      end
      if run.peak > (setup.budget or math.huge) then
        complain("it went %d KiB over its budget", (run.peak - setup.budget) / 1024)
      end
    end
  end
  return problems, difference, faulty
end

local function what_held(work, difference)
  local steps, has_budget, zlua_runs, repeats = { zlua = 0, pytorch = 0 }, false, {}, false
  for _, setup in ipairs(work.setups) do
    has_budget = has_budget or setup.budget ~= nil
    if steps[setup.program] and #setup.runs > 0 then
      steps[setup.program] = math.max(steps[setup.program], #setup.runs[1].losses)
    end
    local has_losses = setup.runs[1] and setup.runs[1].losses[1] and not setup.model
    if (setup.program == "zlua" or setup.program == "counted") and has_losses then
      zlua_runs[setup.ranks] = (zlua_runs[setup.ranks] or 0) + #setup.runs
      repeats = repeats or zlua_runs[setup.ranks] > 1
    end
  end
  local agreement = "Up to step %d, the losses agree to %.1e, relative. "
  local compared = math.min(compared_steps, steps.zlua, steps.pytorch)
  local text = (compared > 0 and agreement:format(compared, difference) or "")
    .. (repeats and "zlua's runs on as many ranks gave the same losses bit for bit. " or "")
    .. (has_budget and "Every budget held. " or "")
  return text:sub(1, -2)
end

local function verdict(work)
  local problems, difference = summary.check(work)
  local lines = { #problems == 0 and what_held(work, difference) or nil }
  for _, problem in ipairs(problems) do
    lines[#lines + 1] = "- FAILED " .. problem
  end
  for _, setup in ipairs(work.setups) do
    if setup.failure and setup.optional then
      lines[#lines + 1] = ("- NOT RUN %s: %s"):format(setup.name, last_lines(setup.failure))
    end
  end
  return table.concat(lines, "\n"), #problems == 0
end

local function table_of(work)
  local rows = summary.rows(work)
  local unit, scale, digits = "s", 1, "%.2f"
  if rows[1] and rows[1].seconds < 1 then
    unit, scale, digits = "ms", 1000, "%.1f"
  end
  local function time(seconds) return digits:format(seconds * scale) end
  local has_overhead = rows[1] and rows[1].overhead
  local heading =
    "| Set-up | Ranks | %s (%s) | Range | %s timed | Time ratio | Peak per rank (MiB) |"
  local timed = work.title and "Run" or "Step"
  local lines = {
    heading:format(timed, unit, timed .. "s")
      .. (has_overhead and " Overhead per op (µs) |" or ""),
    "|---|--:|--:|--:|--:|--:|--:|" .. (has_overhead and "--:|" or ""),
  }
  local baselines = {}
  for _, row in ipairs(rows) do
    local ranks = row.setup.ranks
    baselines[ranks] = baselines[ranks] or row.seconds
    lines[#lines + 1] = ("| %s | %d | %s | %s to %s | %d | %.2f | %.0f |"):format(
      row.setup.name,
      ranks,
      time(row.seconds),
      time(row.least),
      time(row.most),
      row.count,
      row.seconds / baselines[ranks],
      row.peak / 2 ^ 20
    ) .. (has_overhead and (" %.1f |"):format(1e6 * row.overhead) or "")
  end
  return table.concat(lines, "\n")
end

local function median_rate(all_rates, key)
  local values = {}
  for _, rates in ipairs(all_rates) do
    values[#values + 1] = rates[key]
  end
  if #values > 0 then return summary.median(values) end
end

local function products_note(work, all_rates)
  for _, row in ipairs(summary.rows(work)) do
    local flops = row.setup.runs[1].flops
    if flops then
      local rate = flops / row.seconds
      local format = "The products are %.1f GFLOP, at %.0f GFLOP/s: %.0f%% of the FMA peak.\n"
      return format:format(flops / 1e9, rate / 1e9, 100 * rate / median_rate(all_rates, "fma"))
    end
  end
  return ""
end

local function packing_note(work)
  local lines, first = {}, nil
  for _, row in ipairs(summary.rows(work)) do
    local run = row.setup.runs[1]
    if not run.labelled then return "" end
    local rate = run.labelled / row.seconds
    first = first or rate
    local format = "- %s: %.0f labelled tokens a second, %.2f times the first%s.\n"
    lines[#lines + 1] =
      format:format(row.setup.name, rate, rate / first, run.note and "; " .. run.note or "")
  end
  return table.concat(lines)
end

local limits = {
  { "fma", "FMA peak (GFLOP/s)", 1e9 },
  { "flops", "One large matrix product (GFLOP/s)", 1e9 },
  { "memory", "Memory, reads plus writes (GB/s)", 1e9 },
  { "read", "Disk, direct reads (MB/s)", 1e6 },
  { "written", "Disk, direct writes (MB/s)", 1e6 },
}

---@param all bench.Results[] of several suites
---@return string markdown the machine and its limits
function summary.machine(all)
  local lines, all_rates, seen = {}, {}, {}
  for _, results in ipairs(all) do
    -- Results that are only redrawn may come from several runs.
    if not seen[results.machine] then lines[#lines + 1] = results.machine .. "\n" end
    seen[results.machine] = true
    for _, rates in ipairs(results.rates) do
      all_rates[#all_rates + 1] = rates
    end
  end
  lines[#lines + 1] = "| Limit | Median | Range |\n|---|--:|--:|"
  for _, limit in ipairs(limits) do
    local key, name, unit = unpack(limit)
    local median, least, most = median_rate(all_rates, key)
    if median then
      local format = "| %s | %.0f | %.0f to %.0f |"
      lines[#lines + 1] = format:format(name, median / unit, least / unit, most / unit)
    end
  end
  return table.concat(lines, "\n") .. "\n"
end

---@param results bench.Results
---@return string markdown
---@return boolean passed
function summary.markdown(results)
  local parts, all_passed = {}, true
  for i, work in ipairs(results.works) do
    local text, passed = verdict(work)
    local figures = products_note(work, results.rates)
      .. packing_note(work)
      .. quantized.notes(summary.rows(work))
    local notes = (waves.table_of(summary.rows(work)) .. figures .. text):gsub("^%s+", "")
    parts[i] = ("### %s: %s\n\n%s\n\n%s")
      :format(results.suite, summary.title(work), table_of(work), notes)
      :gsub("%s+$", "")
    all_passed = all_passed and passed
  end
  return table.concat(parts, "\n\n") .. "\n", all_passed
end

return summary
