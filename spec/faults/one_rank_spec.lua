-- Fails the Nth call at a gate, in one process, which must also be fit for the next run.
local census = require "spec.support.census"
local ffi = require "ffi"
local job = require "spec.faults.job"
local lfs = require "lfs"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local z = require "zlua"

local most = { allocate = 30, read = 8, write = 8, fsync = 6, rename = 7 }

-- The runs remove the token cache, so they get their own.
ffi.cdef "int setenv(const char *, const char *, int);"
ffi.C.setenv("XDG_CACHE_HOME", scratch.folder() .. "/cache", 1)

local function holdings()
  local counts = census.take()
  counts.descriptors = 0
  for _ in lfs.dir("/proc/self/fd") do
    counts.descriptors = counts.descriptors + 1
  end
  return counts
end

describe("a fault", function()
  local inputs, out, reference = job.make_inputs(), scratch.folder() .. "/out", nil

  setup(function()
    reference = job.reference(function(folder, last) job.run(inputs, folder, last, type) end)
    assert.is_true(z.memory.stats().loads > 0, "the budget spills")
  end)

  -- Returns how many calls the gate had, and whether the run failed.
  local function try(gate, nth, resumes)
    job.reset(out, reference, resumes)
    local before, saved = holdings(), resumes and 1 or 0
    native.arm_fault(gate, nth)
    local ok, failure = pcall(job.run, inputs, out, job.steps, function(step) saved = step end)
    local calls = native.arm_fault()
    if not ok then assert.is_true(job.names_cause(gate, tostring(failure)), tostring(failure)) end
    assert.is_nil(census.growth(before, holdings()))
    job.check(assert, inputs, out, reference, saved, ok)
    return calls, not ok
  end

  it("at any allocation of a module's backward hooks lets go of the module", function()
    local layer, x = z.nn.Linear(2, 2), z.ones(2)
    layer:hook { pre_backward = function() end }
    local nth = 0
    repeat
      nth = nth + 1
      native.arm_fault("allocate", nth)
      pcall(layer, x)
    until native.arm_fault() < nth
    assert.is_true(nth > 3) -- the runner looks for the leak
  end)

  it("at an allocation while garbage is collected loses none of it", function()
    local before = holdings()
    local function make_garbage() z.ones(1):expand(20000):unbind() end
    make_garbage()
    native.arm_fault("allocate", 1)
    collectgarbage()
    native.arm_fault()
    assert.is_nil(census.growth(before, holdings()))
  end)

  for _, resumes in ipairs { false, true } do
    for _, gate in ipairs(job.gates) do
      it(
        ("at the %s gate ends %s run cleanly"):format(gate, resumes and "a resumed" or "a new"),
        function()
          job.sweep(gate, most[gate], function(nth) return try(gate, nth, resumes) end)
        end
      )
    end
  end
end)
