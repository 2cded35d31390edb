-- From raw results to medians, checks and Markdown.
local summary = {}

---@class bench.Results
---@field machine string
---@field rates bench.Rates[] before the first round, and after each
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

---@param work bench.Work
---@return bench.Row[] rows for the set-ups that have run and never failed
function summary.rows(work)
  local rows = {}
  for _, setup in ipairs(work.setups) do
    local seconds, peak = {}, 0
    for _, run in ipairs(setup.runs) do
      peak = math.max(peak, run.peak)
      for _, step in ipairs(run.seconds) do
        seconds[#seconds + 1] = step
      end
    end
    if #seconds > 0 and not setup.failure then
      local row = { setup = setup, count = #seconds, peak = peak }
      row.seconds, row.least, row.most = summary.median(seconds)
      rows[#rows + 1] = row
    end
  end
  return rows
end

local model_names = { gpt2 = "GPT-2 124M" }

---@param work bench.Work
---@return string
function summary.title(work)
  local where = work.device and (", on %s in %s"):format(work.device, work.precision) or ""
  return ("%s, %d × %d tokens%s"):format(
    model_names[work.model] or work.model,
    work.batch,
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

---@param work bench.Work
---@return string[] problems
---@return number difference the largest between a run's losses and the first run's, relative
function summary.check(work)
  local problems, difference = {}, 0
  local first, first_zlua = nil, {}
  for _, setup in ipairs(work.setups) do
    local function complain(format, ...)
      problems[#problems + 1] = ("%s: %s"):format(setup.name, format:format(...))
    end
    if setup.failure then complain("failed: %s", setup.failure:match("[^\n]*\n?[^\n]*$")) end
    if not setup.failure and #setup.runs == 0 then complain("did not run") end
    for _, run in ipairs(setup.runs) do
      first = first or run
      local own = largest_difference(run.losses, first.losses, compared_steps)
      difference = math.max(difference, own)
      if own > tolerances[work.precision or "fp32"] then
        complain("its losses are off by %.1e, relative", own)
      end
      if setup.program == "zlua" then
        -- The number of ranks sets the micro-batch here, and so the bits.
        first_zlua[setup.ranks] = first_zlua[setup.ranks] or run
        if largest_difference(run.losses, first_zlua[setup.ranks].losses, math.huge) > 0 then
          complain("its losses do not have the same bits as zlua's first run")
        end
      end
      if run.peak > (setup.budget or math.huge) then
        complain("it went %d KiB over its budget", (run.peak - setup.budget) / 1024)
      end
    end
  end
  return problems, difference
end

local function verdict(work)
  local problems, difference = summary.check(work)
  if #problems > 0 then
    for i, problem in ipairs(problems) do
      problems[i] = "- FAILED " .. problem:gsub("\n", "; ")
    end
    return table.concat(problems, "\n"), false
  end
  local has_peer, has_budget, zlua_runs, repeats = false, false, {}, false
  local fewest_untimed = math.huge
  for _, setup in ipairs(work.setups) do
    fewest_untimed = math.min(fewest_untimed, setup.untimed)
    has_peer, has_budget = has_peer or setup.program ~= "zlua", has_budget or setup.budget ~= nil
    if setup.program == "zlua" then
      zlua_runs[setup.ranks] = (zlua_runs[setup.ranks] or 0) + #setup.runs
      repeats = repeats or zlua_runs[setup.ranks] > 1
    end
  end
  local agreement = "Up to step %d, the losses agree to %.1e, relative. "
  local steps = math.min(compared_steps, work.timed + fewest_untimed)
  local text = (has_peer and agreement:format(steps, difference) or "")
    .. (repeats and "zlua's runs on as many ranks gave the same losses bit for bit. " or "")
    .. (has_budget and "Every budget held. " or "")
  return text:sub(1, -2), true
end

local function table_of(work)
  local rows = summary.rows(work)
  local unit, scale, digits = "s", 1, "%.2f"
  if rows[1] and rows[1].seconds < 1 then
    unit, scale, digits = "ms", 1000, "%.1f"
  end
  local function time(seconds) return digits:format(seconds * scale) end
  local lines = {
    ("| Set-up | Ranks | Step (%s) | Range | Steps timed | Time ratio | Peak per rank (MiB) |"):format(
      unit
    ),
    "|---|--:|--:|--:|--:|--:|--:|",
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
    )
  end
  return table.concat(lines, "\n")
end

local function rate(results, key, unit)
  local values = {}
  for i, rates in ipairs(results.rates) do
    values[i] = rates[key] / unit
  end
  return ("%.0f (%.0f to %.0f)"):format(summary.median(values))
end

---@param results bench.Results
---@return string markdown
---@return boolean passed
function summary.markdown(results)
  local parts = {
    results.machine,
    ("Matrix products: %s GFLOP/s. Direct I/O: reads %s MB/s, writes %s MB/s."):format(
      rate(results, "flops", 1e9),
      rate(results, "read", 1e6),
      rate(results, "written", 1e6)
    ),
    "A step is the median over all rounds, and its ratio is to the first row on as many ranks.",
  }
  local all_passed = true
  for _, work in ipairs(results.works) do
    local text, passed = verdict(work)
    parts[#parts + 1] = ("### %s\n\n%s\n\n%s"):format(summary.title(work), table_of(work), text)
    all_passed = all_passed and passed
  end
  return table.concat(parts, "\n\n") .. "\n", all_passed
end

return summary
