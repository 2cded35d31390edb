-- Statistics, plans and simulations as text.
local check = require "zlua.base.check"
local columns = require "zlua.base.columns"
local files = require "zlua.io.files"
local native = require "zlua.native"

local report = {}

local size = native.size_text

---All figures are for one rank, and those of traffic and time for one step.
---@class zlua.Plan
---@field layout zlua.Layout
---@field micro_batches integer
---@field chunks integer
---@field recomputable integer
---@field ranks integer
---@field policy string
---@field budget integer
---@field peak integer resident bytes
---@field peak_without_budget integer
---@field gpu zlua.GpuStats?
---@field gpu_budget integer?
---@field gpu_reserve integer? the part of it that is not for tensors
---@field machine string? the name of the one that it is for, unless that is this one
---@field ram zlua.TierStats
---@field disk zlua.TierStats
---@field disk_space integer
---@field disk_shortage string? if a detailed plan's spill folder lacks that
---@field bytes_read integer
---@field bytes_written integer
---@field bytes_sent integer
---@field bytes_sent_far integer those of them that go to other hosts
---@field hosts integer
---@field least_budget integer? this and the rest only if `detailed`
---@field seconds number?
---@field host_seconds number? that the program's thread needs, apart from waits and the CPU's kernels
---@field launches integer?
---@field stall_seconds number?
---@field rates zlua.Rates?
---@field json fun(self: zlua.Plan): string

local function tiers(plan)
  local names = plan.gpu and { "gpu", "ram", "disk" } or { "ram", "disk" }
  local rows = { { "most held", unpack(names) } }
  for _, kind in ipairs { "parameter", "gradient", "optimizer", "activation", "at one time" } do
    local row = { "  " .. kind }
    for i, name in ipairs(names) do
      row[i + 1] = size(plan[name].peaks[kind] or plan[name].peak)
    end
    rows[#rows + 1] = row
  end
  return columns(rows, 1)
end

local function home_of_state(plan)
  local below = plan.disk.peaks.optimizer > 0 and "disk"
    or plan.gpu and plan.ram.peaks.optimizer > 0 and "ram"
  if not below then return plan.gpu and "on the gpu" or "in ram" end
  return ("%s between updates, up to %s of it%s"):format(
    below == "disk" and "on disk" or "in ram",
    size(plan[below].peaks.optimizer),
    plan.gpu and "; updated by the " .. (plan.layout.update or "gpu") or ""
  )
end

---@param stats zlua.MemoryStats
---@return string
function report.stats(stats)
  local names = stats.gpu and { "gpu", "ram", "disk" } or { "ram", "disk" }
  local rows = { { "held", unpack(names) } }
  for _, key in ipairs { "parameter", "gradient", "optimizer", "activation", "used", "peak" } do
    local row = { "  " .. key }
    for i, name in ipairs(names) do
      row[i + 1] = size(stats[name][key])
    end
    rows[#rows + 1] = row
  end
  local managers = { { "", "budget", "read", "written", "evictions", "stalled" } }
  for i = 1, #names - 1 do
    local manager = names[i] == "gpu" and stats.gpu or stats
    managers[i + 1] = {
      names[i],
      size(manager.budget),
      size(manager.bytes_read),
      size(manager.bytes_written),
      ("%d"):format(manager.evictions),
      ("%.2f s"):format(manager.stall_seconds),
    }
  end
  local text = columns(rows, 1) .. "\n\n" .. columns(managers, 1)
  if not stats.resident then return text end
  return ("%s\n\nresident %s, at most %s"):format(
    text,
    size(stats.resident),
    size(stats.peak_resident)
  )
end

---@param plan zlua.Plan
---@return string
function report.plan(plan)
  local rows = {}
  local function line(label, format, ...) rows[#rows + 1] = { label, format:format(...) } end
  local layout, rates = plan.layout, plan.rates
  if plan.machine then line("machine", "%s; all that follows is an estimate", plan.machine) end
  local hosts = plan.hosts > 1 and (" on %d hosts"):format(plan.hosts) or ""
  line("ranks", "%d%s; what follows is for each", plan.ranks, hosts)
  if plan.hosts > 1 or layout.replicas > 1 then
    line("replicas", "%d, of %d ranks each", layout.replicas, plan.ranks / layout.replicas)
  end
  line("budget", "%s, with the policy %s", size(plan.budget), plan.policy)
  if plan.gpu then
    line(
      "gpu budget",
      "%s; a step uploads %s and downloads %s",
      size(plan.gpu_budget),
      size(plan.gpu.bytes_read),
      size(plan.gpu.bytes_written)
    )
    local format = "%s, with %s for the driver and workspaces"
    line("peak on the gpu", format, size(plan.gpu.peak + plan.gpu_reserve), size(plan.gpu_reserve))
  end
  if plan.least_budget then line("least budget", "%dMiB", plan.least_budget / 2 ^ 20) end
  line("peak resident", "%s (%s with no budget)", size(plan.peak), size(plan.peak_without_budget))
  if layout.chunk_size then
    line(
      "chunks",
      "%d of up to %s, with %d blocks to gather into",
      plan.chunks,
      size(layout.chunk_size),
      layout.blocks
    )
  end
  line("recomputed", "%d of the model's %d blocks", layout.recompute, plan.recomputable)
  if plan.micro_batches > 1 or layout.wave > 1 then
    line("wave", "%d of a rank's %d micro-batches together", layout.wave, plan.micro_batches)
  end
  line("optimizer state", "%s", home_of_state(plan))
  line(
    "disk space",
    "%s%s",
    size(plan.disk_space),
    plan.disk_shortage and ", but " .. plan.disk_shortage or ""
  )
  line(
    "traffic a step",
    "%s read, %s written, %s sent",
    size(plan.bytes_read),
    size(plan.bytes_written),
    size(plan.bytes_sent)
  )
  if rates and plan.hosts > 1 then
    local near, far = plan.bytes_sent - plan.bytes_sent_far, plan.bytes_sent_far
    local format, far_rate =
      "%s, which takes %.3g s at %.3g GB/s", rates.far_network or rates.network
    line("  within a host", format, size(near), near / rates.network, rates.network / 1e9)
    line("  between hosts", format, size(far), far / far_rate, far_rate / 1e9)
  end
  if rates then
    local format = "%.3g s (an estimate), with %.3g s waiting for the disk"
    line("step time", format, plan.seconds, plan.stall_seconds)
    if plan.gpu then
      line("host time", "%.3g s, with %d launches", plan.host_seconds, plan.launches)
    end
    local disk = plan.disk_space > 0 and (", disk %.0f MB/s"):format(rates.disk / 1e6) or ""
    line(
      plan.machine and "rates" or "measured",
      "%.0f GFLOP/s%s, memory %.1f GB/s%s",
      rates.flops / 1e9,
      rates.half_flops and (" (%.0f on halves)"):format(rates.half_flops / 1e9) or "",
      rates.memory / 1e9,
      disk
    )
  end
  return columns(rows, 2) .. "\n\n" .. tiers(plan)
end

---A step on a rank, as one JSON object.
---@param plan zlua.Plan
---@return string
function report.plan_json(plan)
  check.that(type(plan) == "table" and plan.seconds, plan, "json", "the plan", "a detailed one")
  local gpu = plan.gpu or { bytes_read = 0, bytes_written = 0, peak = 0 }
  return (
    files.need(native.json_encode {
      estimate = true,
      machine = plan.machine,
      ranks = plan.ranks,
      recomputed = plan.layout.recompute,
      wave = plan.layout.wave,
      replicas = plan.layout.replicas,
      hosts = plan.hosts,
      update = plan.gpu and (plan.layout.update or "gpu") or "cpu",
      step_seconds = plan.seconds,
      host_seconds = plan.host_seconds,
      launches = plan.launches,
      uploaded_bytes = gpu.bytes_read,
      downloaded_bytes = gpu.bytes_written,
      read_bytes = plan.bytes_read,
      written_bytes = plan.bytes_written,
      sent_bytes = plan.bytes_sent,
      sent_between_hosts_bytes = plan.bytes_sent_far,
      peak_gpu_bytes = gpu.peak,
      gpu_reserve_bytes = plan.gpu_reserve or 0,
      peak_ram_bytes = plan.peak,
    })
  )
end

---@param results zlua.Simulation[]
---@return string
function report.simulations(results)
  local rows, notes = { { "budget", "policy", "read", "written", "stalled", "step" } }, {}
  for _, result in ipairs(results) do
    local row = { size(result.budget), result.policy, "-", "-", "-", "fails" }
    if result.failure then
      notes[#notes + 1] = ("\n%s in %s: %s"):format(result.policy, row[1], result.failure)
    else
      row[3], row[4] = size(result.bytes_read), size(result.bytes_written)
      row[5], row[6] = ("%.2f s"):format(result.stall_seconds), ("%.2f s"):format(result.seconds)
    end
    rows[#rows + 1] = row
  end
  return columns(rows, 2) .. (notes[1] and "\n" or "") .. table.concat(notes)
end

return report
