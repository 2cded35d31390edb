-- The suites of waves: what a step moves, gathers and computes, beside what its plan says.
local native = require "zlua.native"
local product_arguments = require "scripts.bench.products"

local waves = {}

---@class bench.Counts the means of the timed steps, on rank 0
---@field moved number bytes to and from the disk
---@field gathers number
---@field chunks integer
---@field wave integer
---@field flops number of the model's products, with nothing recomputed
---@field plan { step_seconds: number, read_bytes: number, written_bytes: number, recomputed: integer }

---A linear layer has three products, and attention six over the pairs that are not masked.
---@param config table a model's config.json
---@param batch integer
---@param seq integer
---@return number flops in a step
function waves.flops(config, batch, seq)
  local words, weights = product_arguments(config), 0
  for i = 5, #words, 3 do
    weights = weights + words[i] * words[i + 1] * words[i + 2]
  end
  local layers, heads, _, head = unpack(words)
  return 2 * batch * (3 * weights * seq + 6 * layers * heads * head * seq * (seq + 1) / 2)
end

---@param output string of counted.lua
---@param plan string what `--plan --json` printed for the same flags
---@param untimed integer
---@return bench.Run? run without its peak and its operations
function waves.read_run(output, plan, untimed)
  local counted = native.json_decode(output:match("counted (%b{})") or "")
  local counts = { moved = 0, gathers = 0, plan = native.json_decode(plan:match("%b{}") or "") }
  if not (counted and counts.plan) then return nil end
  counts.chunks, counts.wave = counted.chunks, counted.wave
  local run, timed =
    { losses = {}, seconds = {}, peak = 0, counts = counts }, #counted.steps - untimed
  for number, step in ipairs(counted.steps) do
    if type(step.loss) ~= "number" then return nil end
    run.losses[number] = step.loss
    if number > untimed then
      table.insert(run.seconds, step.seconds)
      counts.moved = counts.moved + (step.read + step.written) / timed
      counts.gathers = counts.gathers + step.gathers / timed
    end
  end
  return run
end

---Gives a row the figures that targets judge, from its last run.
---@param row bench.Row
function waves.add_figures(row)
  local counts = row.setup.runs[#row.setup.runs].counts
  if not counts then return end
  row.counts, row.moved = counts, counts.moved
  row.gathers, row.rate = counts.gathers / counts.chunks, counts.flops / row.seconds
end

---@param rows bench.Row[]
---@return string markdown empty unless the rows were counted
function waves.table_of(rows)
  if not (rows[1] and rows[1].counts) then return "" end
  local lines = {
    "| Set-up | Wave | Step (s) | Planned | Disk a step (GiB) | Planned | Gathers a step | Chunks | GFLOP/s |",
    "|---|--:|--:|--:|--:|--:|--:|--:|--:|",
  }
  for _, row in ipairs(rows) do
    local counts = assert(row.counts)
    local plan = counts.plan
    lines[#lines + 1] = ("| %s | %d | %.2f | %.2f | %.2f | %.2f | %.0f | %d | %.0f |"):format(
      row.setup.name,
      counts.wave,
      row.seconds,
      plan.step_seconds,
      counts.moved / 2 ^ 30,
      (plan.read_bytes + plan.written_bytes) / 2 ^ 30,
      counts.gathers,
      counts.chunks,
      row.rate / 1e9
    )
  end
  return table.concat(lines, "\n") .. "\n\n"
end

return waves
