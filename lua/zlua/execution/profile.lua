-- Where this rank's time goes: by op, and stalled on collectives and on each tier.
local check = require "zlua.base.check"
local columns = require "zlua.base.columns"
local native = require "zlua.native"
local records = require "zlua.pictures.records"

---@class zlua.Profile
---@field seconds number in all
---@field runs integer that were added up
---@field ops table<string, { forward: number, backward: number, kernels: integer }> seconds in kernels
---@field products number the seconds of those that were matrix products, attention's apart
---@field serial number the seconds in which one of the CPU's threads worked alone, or none did
---@field stalls table<string, number> seconds, by what was waited for
---@field passes { waves: integer, forward: number, backward: number } of `z.accumulate`, and their seconds
---@field background table<string, { seconds: number, bytes: integer }> work beside the program's, by lane
---@field dropped integer records past the limit, whose time counts as the runtime's
local Profile = {}
Profile.__index = Profile

local is_background = {}
for _, entry in ipairs(records.background) do
  is_background[entry.lane] = true
end

local function add_interval(self, lane, name, detail, seconds, bytes)
  if lane == "stall" then
    self.stalls[detail] = (self.stalls[detail] or 0) + seconds
  elseif lane == "compute" then
    local op_name, backward = name:gsub(" backward$", "")
    local op, side = self.ops[op_name] or { forward = 0, backward = 0, kernels = 0 }, "forward"
    if backward > 0 then side = "backward" end
    op[side], op.kernels, self.ops[op_name] = op[side] + seconds, op.kernels + 1, op
    if detail == "product" then self.products = self.products + seconds end
  elseif lane == "waves" then
    self.passes[detail] = self.passes[detail] + seconds
    if detail == "forward" then self.passes.waves = self.passes.waves + 1 end
  elseif is_background[lane] then
    local work = self.background[lane] or { seconds = 0, bytes = 0 }
    self.background[lane], work.seconds = work, work.seconds + seconds
    if detail ~= "check" then work.bytes = work.bytes + bytes end
  end
end

local function finish(self, began, shared, ok, ...)
  local seconds = native.seconds() - began
  self.seconds, self.runs = self.seconds + seconds, self.runs + 1
  self.serial = self.serial + seconds - (native.shared_seconds() - shared)
  self.dropped = self.dropped + native.stop_profile()
  for number = 1, math.huge do
    local lane, name, detail, begin, stop, bytes = native.profile_interval(number)
    if not lane then break end
    add_interval(self, lane, name, detail, stop - begin, bytes)
  end
  if not ok then error(..., 0) end
  return ...
end

---Calls `fn(...)`, and adds its time to the profile. On a GPU each kernel is waited for meanwhile.
---@param fn function
---@param ... any
---@return any ...
function Profile:run(fn, ...)
  check.that(getmetatable(self) == Profile, self, "profile:run", "self", "a profile")
  check.callable(fn, "profile:run", "the body")
  native.start_profile()
  return finish(self, native.seconds(), native.shared_seconds(), pcall(fn, ...))
end

local function by_time(map, seconds_of)
  local names, total = {}, 0
  for name, value in pairs(map) do
    names[#names + 1], total = name, total + seconds_of(value)
  end
  table.sort(names, function(a, b)
    local left, right = seconds_of(map[a]), seconds_of(map[b])
    return left > right or left == right and a < b
  end)
  return names, total
end

local causes = { "gathers", "reduces", "other collectives", "ram", "disk", "kernels", "updates" }

---@return string
function Profile:__tostring()
  check.that(getmetatable(self) == Profile, self, "tostring", "self", "a profile")
  local runs = math.max(self.runs, 1)
  local function ms(seconds) return seconds and ("%.2f"):format(1e3 * seconds / runs) or "" end
  local rows = {
    { ("mean of %d, in ms"):format(self.runs), "all", "share", "forward", "backward", "kernels" },
  }
  local function row(name, seconds, op)
    local share = ("%.1f%%"):format(100 * seconds / math.max(self.seconds, 1e-9))
    local kernels = op and ("%.0f"):format(op.kernels / runs) or ""
    rows[#rows + 1] =
      { name, ms(seconds), share, ms(op and op.forward), ms(op and op.backward), kernels }
  end
  local names, computing = by_time(self.ops, function(op) return op.forward + op.backward end)
  row("computing", computing)
  for _, name in ipairs(names) do
    row("  " .. name, self.ops[name].forward + self.ops[name].backward, self.ops[name])
  end
  row("  (matrix products among them)", self.products)
  local _, stalled = by_time(self.stalls, tonumber)
  row("stalled on", stalled)
  for _, cause in ipairs(causes) do
    local is_for_gpu = cause == "ram" or cause == "kernels" or cause == "updates"
    if self.stalls[cause] or not is_for_gpu then row("  " .. cause, self.stalls[cause] or 0) end
  end
  row("Lua and the runtime", self.seconds - computing - stalled)
  row("total", self.seconds)
  if self.passes.waves > 0 then
    local waves = ("%g"):format(self.passes.waves / runs)
    row(("  forward in %s wave%s"):format(waves, waves == "1" and "" or "s"), self.passes.forward)
    row("  backward", self.passes.backward)
  end
  local machine = native.machine()
  if machine.threads > 1 and not machine.gpu then row("  on one thread only", self.serial) end
  if next(self.background) then rows[#rows + 1] = { "in the background" } end
  for _, entry in ipairs(records.background) do
    local work = self.background[entry.lane]
    local bytes = work and math.floor(work.bytes / runs) or 0
    local amount = bytes > 0 and ", " .. native.size_text(bytes) or ""
    if work then row("  " .. entry.title .. amount, work.seconds) end
  end
  local note = self.dropped > 0
      and "\nthe recording ran out of room, and the rest counts as the runtime's"
    or ""
  return columns(rows, 1) .. note
end

---An empty profile.
---@return zlua.Profile
return function()
  return setmetatable({
    seconds = 0,
    runs = 0,
    ops = {},
    products = 0,
    serial = 0,
    stalls = {},
    passes = { waves = 0, forward = 0, backward = 0 },
    background = {},
    dropped = 0,
  }, Profile)
end
