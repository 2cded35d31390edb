-- Fails the Nth call at a gate on one rank of two. The job must end, on both, with the cause.
local command = require "spec.support.command"
local job = require "spec.faults.job"
local scratch = require "spec.support.scratch"

-- Each try is a job of its own, so there are few. Only rank 0 renames.
local ranks = { allocate = { 0, 1 }, read = { 1 }, write = { 0, 1 }, fsync = { 1 }, rename = { 0 } }

local script = scratch.write(
  scratch.folder() .. "/run.lua",
  [[
  local z = require "zlua"
  local job, native = require "spec.faults.job", require "zlua.native"
  local inputs, out, last, rank, gate, nth = ...
  if z.dist.rank() == tonumber(rank) then native.arm_fault(gate, tonumber(nth)) end
  job.run(inputs, out, tonumber(last), function(step)
    print("saved " .. step)
    io.stdout:flush()
  end)
  local calls = native.arm_fault()
  if z.dist.rank() == tonumber(rank) then print("calls " .. calls) end
]]
)

describe("a fault on one of two ranks", function()
  local inputs, out, reference = job.make_inputs(), scratch.folder() .. "/out", nil

  local function run(...) return command.zlua({ script, inputs, ... }, { ranks = 2, seconds = 60 }) end

  setup(function()
    reference = job.reference(function(...)
      local result = run(...)
      assert.equal(0, result.status, result.stderr)
    end)
  end)

  -- The run resumes, and so loads, steps, saves and exports.
  local function try(rank, gate, nth)
    job.reset(out, reference, true)
    local result = run(out, job.steps, rank, gate, nth)
    if result.status ~= 0 then
      assert.equal(1, result.status, result.stderr)
      assert.is_true(job.names_cause(gate, result.stderr), result.stderr)
    end
    local saved = result.stdout:find("saved 2") and 2 or 1
    job.check(assert, inputs, out, reference, saved, result.status == 0)
    return tonumber(result.stdout:match("calls (%d+)")), result.status ~= 0
  end

  for _, gate in ipairs(job.gates) do
    for _, rank in ipairs(ranks[gate]) do
      it(("at rank %d's %s gate ends the job"):format(rank, gate), function()
        job.sweep(gate, 1, function(nth) return try(rank, gate, nth) end)
      end)
    end
  end
end)
