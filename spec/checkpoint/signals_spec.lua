local files = require "zlua.io.files"
local runs = require "spec.checkpoint.runs"
local scratch = require "spec.support.scratch"
local system = require "system"

local flags = "--micro-batch 4 --schedule constant --steps "

local function running(cwd, options, more)
  local job = runs.start(cwd, flags .. "1000000" .. (more or ""), options)
  while not job:stdout():find("loss") and not job:finished() do
    system.sleep(0.01)
  end
  return job
end

describe("a live run of train.lua", function()
  for _, case in ipairs {
    { "TERM", "alone" },
    { "USR1", "alone" },
    { "INT", "alone" },
    { "TERM", "under zlua -n", { ranks = 2 } },
    { "USR1", "under zlua -n", { ranks = 2 } },
    { "INT", "under zlua -n", { ranks = 2 } },
    { "USR1", "under bare mpirun", { ranks = 2, mpirun = true } },
    { "INT", "with a save under way", { ranks = 2 }, " --save-every 1 --save-async" },
  } do
    it(("finishes its step, saves and exits on %s, %s"):format(case[1], case[2]), function()
      local cwd = scratch.folder()
      local job = running(cwd, case[3], case[4])
      job:signal(case[1])
      local result = job:wait()
      assert.equal(0, result.status, result.stderr)
      local step = tonumber(result.stdout:match("stopped after step (%d+)"))
      assert.equal(step, #runs.metrics(cwd))
      assert.is_false(files.exists(cwd .. "/run/model"))
      assert.matches(
        ("resuming after step %d,"):format(step),
        runs.train(cwd, flags .. step + 2 .. " --resume")
      )
      assert.same(runs.unbroken(flags .. step + 2), runs.outcome(cwd))
    end)
  end

  it("has its folder to itself", function()
    local cwd = scratch.folder()
    local job = running(cwd)
    local others =
      { runs.start(cwd, flags .. "1"):wait(), runs.start(cwd, flags .. "1 --resume"):wait() }
    job:signal("TERM")
    assert.equal(0, job:wait().status)
    for _, result in ipairs(others) do
      assert.same(
        { 1, "zlua: another run is using run; choose another folder\n" },
        { result.status, result.stderr }
      )
    end
    for i, step in ipairs(runs.metrics(cwd)) do
      assert.equal(i, step[1])
    end
  end)

  it("hands its last checkpoint to a run that was requeued before it stopped", function()
    local cwd = scratch.folder()
    local first = running(cwd)
    local second = runs.start(cwd, flags .. "1000000 --resume")
    system.sleep(0.5)
    first:signal("TERM")
    local step = first:wait().stdout:match("stopped after step (%d+)")
    while not second:stdout():find("loss") and not second:finished() do
      system.sleep(0.01)
    end
    second:signal("TERM")
    assert.matches("resuming after step " .. step .. ",", second:wait().stdout)
  end)
end)
