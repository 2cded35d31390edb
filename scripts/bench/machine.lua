-- Names the machine and the programs, and measures the two rates that bound a step.
local native = require "zlua.native"
local shell = require "scripts.bench.shell"
local z = require "zlua"

local machine = {}

local versions = [[
from importlib.metadata import version
print(f"PyTorch {version('torch')}, transformers {version('transformers')}")]]

---@param paths bench.Paths
---@return string
function machine.describe(paths)
  local cpu = native.machine()
  local is_clone, commit = shell.try { "git", "-C", paths.root, "describe", "--always", "--dirty" }
  return ("%s, %d threads (%s), %.0f GiB of memory. zlua%s, %s."):format(
    shell.run { "lscpu" }:match("Model name:%s*([^\n]*)"),
    cpu.threads,
    cpu.instruction_set,
    shell.run { "cat", "/proc/meminfo" }:match("MemTotal:%s*(%d+)") / 2 ^ 20,
    is_clone and " " .. commit or "",
    shell.run { paths.python, "-c", versions }
  )
end

-- The first product of GPT-2's MLP at 4 x 256 tokens.
local function product_rate()
  local rows, inner, columns, count = 1024, 768, 3072, 20
  local a, b = z.randn(rows, inner), z.randn(inner, columns)
  local function multiply(times)
    for _ = 1, times do
      a:matmul(b)
      collectgarbage() -- so that the next product reuses this one's memory, as in a step
    end
    z.zeros(1):item() -- waits for the stream
  end
  multiply(2)
  local started = z.seconds()
  multiply(count)
  return 2 * rows * inner * columns * count / (z.seconds() - started)
end

local function copy_rate(from, to, flag)
  local output = shell.run { "dd", "if=" .. from, "of=" .. to, "bs=4M", "count=128", flag }
  local bytes, seconds = output:match("(%d+) bytes.* copied, (%S+) s")
  return bytes / seconds
end

---@class bench.Rates each a second
---@field flops number
---@field read number
---@field written number

---@param paths bench.Paths
---@return bench.Rates
function machine.rates(paths)
  -- A virtual disk may skip zeros, and /dev/urandom is slower than a disk, so noise is kept in a
  -- file, which the page cache holds.
  local noise, probe = paths.scratch .. "/noise", paths.scratch .. "/probe"
  copy_rate("/dev/urandom", noise, "conv=fsync")
  local written = copy_rate(noise, probe, "oflag=direct")
  local read = copy_rate(probe, "/dev/null", "iflag=direct")
  shell.run { "rm", noise, probe }
  return { flops = product_rate(), read = read, written = written }
end

return machine
