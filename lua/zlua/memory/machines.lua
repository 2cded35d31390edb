-- Machines as data, so that a job can be planned for one that is not here.
local check = require "zlua.base.check"
local dry = require "zlua.memory.dry"
local files = require "zlua.io.files"
local measure_rates = require "zlua.memory.rates"
local native = require "zlua.native"
local wording = require "zlua.base.wording"

local machines = {}

local MiB, GiB = 2 ^ 20, 2 ^ 30
local version = 1

---Sizes are bytes, for one rank. It has a GPU if its rates have a `link`.
---@class zlua.MachineModel
---@field version integer of this format
---@field name string
---@field ram integer the default budget
---@field ram_reserve integer what the process takes of that before it has a model
---@field gpu integer? the default GPU budget
---@field gpu_reserve integer? what the driver and the workspaces take of that
---@field rates zlua.Rates

-- docs/gpu.md says where each figure comes from. Of a measured range, this has the slow end.
---@type table<string, zlua.MachineModel>
local built_in = {
  h200 = {
    version = version,
    name = "h200",
    ram = 128 * GiB,
    ram_reserve = 630 * MiB,
    gpu = 137 * GiB,
    gpu_reserve = 837 * MiB,
    rates = {
      flops = 67e12,
      half_flops = 700e12,
      misaligned_flops = 95e12,
      attention_flops = 245e12,
      attention_backward_flops = 195e12,
      memory = 2 * 1944e9,
      launches = 1 / 4.3e-6,
      link = 48e9,
      host_memory = 49e9,
      disk = dry.nominal_rates.disk,
      network = 450e9,
      far_network = 50e9,
      ranks_per_host = 8,
    },
  },
}

local required_rates = { "flops", "memory", "disk", "network", "launches" }
local optional_rates = {
  "link",
  "host_memory",
  "half_flops",
  "misaligned_flops",
  "attention_flops",
  "attention_backward_flops",
  "far_network",
  "ranks_per_host",
}

local function check_rates(rates, source)
  check.that(type(rates) == "table", rates, source, "rates", "a table")
  local keys = { unpack(required_rates) }
  for _, key in ipairs(optional_rates) do
    keys[#keys + 1] = key
  end
  check.options(rates, source, unpack(keys))
  for i, key in ipairs(keys) do
    local rate = rates[key]
    if rate ~= nil or i <= #required_rates or key == "host_memory" and rates.link then
      local is_rate = type(rate) == "number" and rate >= 1 and rate < math.huge
      check.that(is_rate, rate, source, "the rate " .. key, "a number of at least 1")
    end
  end
  return rates
end

local function checked(machine, source)
  if machine.version ~= version then
    local format = "%s: this zlua reads machines of version %d, and its version is %s"
    check.fail(format, source, version, tostring(machine.version))
  end
  check.options(
    machine,
    source,
    "version",
    "name",
    "ram",
    "ram_reserve",
    "gpu",
    "gpu_reserve",
    "rates"
  )
  local name = machine.name or source
  local result = {
    version = version,
    name = check.that(type(name) == "string", name, source, "name", "a string"),
    rates = check_rates(machine.rates, source),
  }
  if not result.rates.link and (machine.gpu or machine.gpu_reserve) then
    check.fail("%s: a machine with a GPU needs the rates link and host_memory", source)
  end
  for _, tier in ipairs { "ram", result.rates.link and "gpu" } do
    local reserve = tier .. "_reserve"
    result[tier] = native.size(machine[tier], source, tier)
    result[reserve] = native.size(machine[reserve] or 0, source, reserve)
  end
  return result
end

---@param machine string|zlua.MachineModel a built-in one's name, a JSON file, or what such a file holds
---@return zlua.MachineModel
function machines.resolve(machine)
  if type(machine) == "table" then return checked(machine, "z.memory.plan: machine") end
  check.that(
    type(machine) == "string",
    machine,
    "z.memory.plan",
    "machine",
    "a name, a file or a table"
  )
  ---@cast machine string
  if built_in[machine] then return built_in[machine] end
  if not files.exists(machine) then
    local format = "there is no machine '%s'; use h200, or a file from 'zlua doctor --save-machine'"
    files.refuse(format, machine)
  end
  local ok, result = pcall(checked, files.read_json(machine), machine)
  if not ok then files.refuse("%s", wording.without_place(result)) end
  return result
end

---Collective. Measures the machine that this is running on.
---@return zlua.MachineModel
function machines.measure()
  local here, stats = native.machine(), native.memory_stats()
  local rates = measure_rates((stats.gpu or stats).capacity / 2, true)
  return {
    version = version,
    name = here.gpu or ("cpu, %s"):format(wording.count(here.threads, "thread")),
    ram = stats.budget,
    ram_reserve = native.least_reserve(),
    gpu = stats.gpu and stats.gpu.budget,
    gpu_reserve = stats.gpu and stats.gpu.reserve,
    rates = rates,
  }
end

return machines
