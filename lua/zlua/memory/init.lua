-- Budgets, policies, statistics and traces.
local check = require "zlua.base.check"
local files = require "zlua.io.files"
local iteration = require "zlua.execution.iteration"
local native = require "zlua.native"
local policies = require "zlua.memory.policies"
local report = require "zlua.memory.report"
local traces = require "zlua.memory.traces"

local memory = {
  format = native.size_text,
  plan = require "zlua.memory.planner",
  save_trace = traces.save,
  load_trace = traces.load,
  simulate = require "zlua.memory.simulator",
}

native.Tensor.tier = native.tier

local Stats = { __tostring = report.stats }

---This rank's bytes by tier and kind, its budgets, and its traffic so far. It prints as a table.
---@return zlua.MemoryStats
function memory.stats() return setmetatable(native.memory_stats(), Stats) end

---@class zlua.MemoryOptions
---@field ram integer|string|nil this rank's budget
---@field reserve integer|string|nil the part of it that is not for tensors; measured by default
---@field gpu integer|string|nil
---@field spill_dir string?
---@field policy zlua.Policy|string|nil a table, a built-in one's name, or a .lua file that returns one

local function set_budgets(options)
  if options.gpu ~= nil then native.set_gpu_budget(options.gpu) end
  if options.ram == nil and options.reserve == nil then return end
  native.set_budget(options.ram == nil and memory.stats().budget or options.ram, options.reserve)
end

---Changes the settings that are given, at any time between ops. Ranks may differ in all of them.
---@param options zlua.MemoryOptions
function memory.configure(options)
  options =
    check.options(options, "z.memory.configure", "ram", "reserve", "gpu", "spill_dir", "policy")
  if options.spill_dir ~= nil then files.need(native.spill_space(options.spill_dir)) end
  -- The new policy chooses what a lower budget evicts, so it comes first and may have to be undone.
  local previous = policies.current
  if options.policy ~= nil then policies.install(options.policy) end
  local ok, problem = pcall(set_budgets, options)
  if ok then return end
  if options.policy ~= nil then policies.install(previous) end
  error(problem, 0)
end

---Runs `fn(...)` as one use of the tensors, which stay in the compute tier until it returns.
---@param tensors zlua.Tensor[]
---@param fn function
---@param ... any
---@return any ...
function memory.use(tensors, fn, ...) return native.use(tensors, {}, fn, ...) end

---The uses of the last whole iteration: of that name, or else between optimizer steps.
---@param name string?
---@return zlua.Trace
function memory.trace(name)
  check.that(name == nil or type(name) == "string", name, "z.memory.trace", "the name", "a string")
  local number = iteration.number(name)
  local trace = number and native.trace(number) or {}
  trace.reserve = memory.stats().reserve
  return trace
end

policies.install("belady")
native.set_budget()

return memory
