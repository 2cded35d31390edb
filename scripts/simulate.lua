-- Replays a saved trace against policies and budgets, without training.
local z = require "zlua"

local parser = z.trainer.parser("simulate.lua", "Compares placement policies on a run's trace.")
parser:argument("trace", "A file from `train.lua --save-trace` or z.memory.save_trace.")
parser:size("--memory", "The budgets to try."):args("+"):count(1)
parser
  :option("--policy", "Built-in names or .lua files. (default: all the built-in ones)")
  :args("+")
parser:size("--disk-rate", "Bytes a second, reads and writes together.", "750MB")
local args = parser:parse()

local options = { budgets = args.memory, policies = args.policy, disk_rate = args.disk_rate }
local results = z.memory.simulate(z.memory.load_trace(args.trace), options)
if z.dist.rank() == 0 then print(results) end
