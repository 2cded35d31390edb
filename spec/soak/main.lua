-- The long soak test. It goes on after a failure, and ends with what the jobs reached.
local z = require "zlua" -- first, since it makes its own modules known

local soak = require "spec.soak.soak"

local jobs_of_a_task = 10

local parser = z.trainer.parser("soak", "Checks the four promises on random jobs.")
parser:integer("--jobs", "How many to run, in tens.", 1000, 1)
parser:integer("--seed", "Of the first ten; the next ten have the next.", 1, 1)
local args = parser:parse()

local counts, failures = {}, 0
for seed = args.seed, args.seed + math.ceil(args.jobs / jobs_of_a_task) - 1 do
  local ok, failure = pcall(soak.task, seed, jobs_of_a_task, counts)
  failures = failures + (ok and 0 or 1)
  print(("seed %d: %s"):format(seed, ok and "passed" or "FAILED: " .. tostring(failure)))
  io.stdout:flush()
end
local lines = {}
for name, count in pairs(counts) do
  lines[#lines + 1] = ("%s: %d"):format(name, count)
end
table.sort(lines)
print(table.concat(lines, "\n"))
if failures > 0 then z.trainer.refuse("%d seeds failed", failures) end
