-- Calls the whole API wrongly, in confined child processes. Any error will do; a crash, a hang or
-- runaway memory will not. spec/fuzz/api/session.lua says how the calls are made.
local command = require "spec.support.command"
local job = require "spec.faults.job"
local scratch = require "spec.support.scratch"

local scale = tonumber(os.getenv("ZLUA_FUZZ")) or 1

local function confined(folder, ...)
  local script = command.root .. "/spec/support/confine.lua"
  return command.zlua({ script, folder, command.executable, ... }, {
    cwd = folder,
    env = {
      HOME = folder,
      TMPDIR = folder,
      XDG_CACHE_HOME = folder,
      HF_HOME = folder,
      HF_HUB_OFFLINE = 1,
    },
    seconds = 500,
  })
end

describe("the API", function()
  if confined(scratch.folder(), "-e", "").status == 77 then
    return pending("is fuzzed only where Landlock can confine it to a folder")
  end

  it("is fuzzed where it can change nothing outside its folder", function()
    local inside, outside = scratch.folder(), scratch.folder { kept = "text" }
    local source = [[
      local outside = %q
      assert(io.open("mine", "w"))
      assert(not os.remove(outside .. "/kept") and not io.open(outside .. "/kept", "w"))
      assert(not os.rename("mine", outside .. "/new"))
      assert(not pcall(require("zlua").checkpoint.save, outside, {}))]]
    local result = confined(inside, "-e", source:format(outside))
    assert.equal(0, result.status, result.stderr)
    assert.equal("text", scratch.read(outside .. "/kept"))
  end)

  for seed = 1000 * scale + 1, 1001 * scale do
    it(("survives wrong calls with the seed %d"):format(seed), function()
      local folder = job.make_inputs()
      local result = confined(folder, command.root .. "/spec/fuzz/api/session.lua", seed, 1)
      local last_calls = scratch.read(folder .. "/calls"):sub(-600)
      assert.equal(0, result.status, result.stderr:sub(1, 5000) .. "\nafter ..." .. last_calls)
      local summary, count, reached =
        result.stdout:match("\n([^\n]-(%d+) targets, (%d+) reached)\n$")
      assert.is_true(reached / count > 0.6, summary)
      if scale > 1 then print(summary) end
      job.remove(folder)
    end)
  end
end)
