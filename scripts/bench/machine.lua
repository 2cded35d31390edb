-- Names the machine and the programs, and measures the rates that bound a step.
local files = require "zlua.io.files"
local native = require "zlua.native"
local shell = require "scripts.bench.shell"
local z = require "zlua"

local machine = {}

local versions = [[
from importlib.metadata import distributions
found = {package.name: package.version for package in distributions()}
names = {"torch": "PyTorch", "transformers": "transformers", "deepspeed": "DeepSpeed"}
names |= {"peft": "PEFT", "bitsandbytes": "bitsandbytes"}
print(", ".join(f"{name} {found[key]}" for key, name in names.items() if key in found))]]

---@param paths bench.Paths
---@return string
function machine.describe(paths)
  local cpu = native.machine()
  local is_clone, commit = shell.try { "git", "-C", paths.root, "describe", "--always", "--dirty" }
  return ("%s, %d threads (%s), %.0f GiB of memory. zlua%s%s."):format(
    shell.run { "lscpu" }:match("Model name:%s*([^\n]*)"),
    cpu.threads,
    cpu.instruction_set,
    shell.run { "cat", "/proc/meminfo" }:match("MemTotal:%s*(%d+)") / 2 ^ 20,
    is_clone and " " .. commit or "",
    paths.python and ", " .. shell.run { paths.python, "-c", versions } or ""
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
---@field fma number the peak, in FLOP
---@field flops number of one large product
---@field memory number bytes read plus bytes written
---@field read number? from the disk
---@field written number?

local function disk_rates(paths)
  -- A virtual disk may skip zeros, and /dev/urandom is slower than a disk, so noise is kept in a
  -- file, which the page cache holds.
  local noise, probe = paths.scratch .. "/noise", paths.scratch .. "/probe"
  copy_rate("/dev/urandom", noise, "conv=fsync")
  local written = copy_rate(noise, probe, "oflag=direct")
  local read = copy_rate(probe, "/dev/null", "iflag=direct")
  shell.run { "rm", noise, probe }
  return read, written
end

---@param paths bench.Paths
---@param with_disk boolean? which takes several seconds
---@return bench.Rates
function machine.rates(paths, with_disk)
  local program = paths.root .. "/build/scripts/bench/bench_limits"
  local rates = files.need(native.json_decode(shell.run { program, native.machine().threads }))
  rates.flops = product_rate()
  if with_disk then
    rates.read, rates.written = disk_rates(paths)
  end
  return rates
end

return machine
