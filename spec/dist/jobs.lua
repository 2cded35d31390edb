-- Runs job.lua's trainings, with one launch for all that are waiting on the same number of ranks.
local command = require "spec.support.command"
local native = require "zlua.native"

---Returns `plan(ranks, options)`, which returns a function that gives that training's result.
return function(env)
  local launches = {}
  return function(ranks, options)
    if not launches[ranks] or launches[ranks].job then launches[ranks] = { runs = {} } end
    local launch = launches[ranks]
    local index = #launch.runs + 1
    launch.runs[index] = options
    return function()
      local words = { "spec/dist/job.lua", native.json_encode(launch.runs) }
      launch.job = launch.job or command.zlua(words, { ranks = ranks, env = env })
      assert(launch.job.status == 0 and launch.job.stderr == "", launch.job.stderr)
      launch.results = launch.results or native.json_decode(launch.job.stdout)
      return launch.results[index]
    end
  end
end
