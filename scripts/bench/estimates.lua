-- Prints the planner's figures for the GPU jobs on an H200, as the tables in docs/gpu.md. It needs no
-- GPU. The host's time is real, so nothing else should be running.
require "zlua" -- first, since it makes its own modules known

local root = arg[0]:match("^(.-)/?scripts/bench/estimates.lua$"):gsub("^$", ".")
package.path = root .. "/?.lua;" .. package.path

local files = require "zlua.io.files"
local jobs = require "scripts.bench.gpu_jobs"
local native = require "zlua.native"
local shell = require "scripts.bench.shell"
local summary = require "scripts.bench.summary"

local rounds = 5
local folder = shell.run { "mktemp", "-d" }
files.write_text(folder .. "/text.txt", ("a"):rep(2 ^ 15))

local function plan(job)
  if job.config then files.write_json(folder .. "/config.json", job.config) end
  local words = { root .. "/build/zlua", root .. "/scripts/train.lua", "--plan", "--json" }
  for _, word in ipairs {
    "--machine",
    "h200",
    "--data",
    folder .. "/text.txt",
    "--model",
    job.preset or folder,
    unpack(job.flags),
  } do
    words[#words + 1] = word
  end
  return native.json_decode(shell.run(words))
end

print(
  "| Job | Launches (counted) | Host time (ms) | Step (ms, estimated) | Tensors on the GPU (GiB) |"
)
print("|---|--:|--:|--:|--:|")
for _, job in ipairs(jobs) do
  local host, step, last = {}, {}, nil
  for round = 1, rounds do
    last = plan(job)
    host[round], step[round] = 1e3 * last.host_seconds, 1e3 * last.step_seconds
  end
  local format, peak = "| %s | %d | %.1f | %.1f | %.2f |", last.peak_gpu_bytes / 2 ^ 30
  print(format:format(job.name, last.launches, summary.median(host), summary.median(step), peak))
end

print(
  "\n| Job | Wave | Blocks recomputed | Update | Launches (counted) | Up, down (GiB) | Step (s, estimated) |"
)
print("|---|--:|--:|---|--:|--:|--:|")
for _, job in ipairs(jobs.offloaded) do
  local result = plan(job)
  print(
    ("| %s | %d | %d | %s | %d | %.0f, %.0f | %.2f |"):format(
      job.name,
      result.wave,
      result.recomputed,
      result.update,
      result.launches,
      result.uploaded_bytes / 2 ^ 30,
      result.downloaded_bytes / 2 ^ 30,
      result.step_seconds
    )
  )
end
shell.run { "rm", "-r", folder }
