-- The built-in placement policies. They use nothing that a user's policy could not.
local check = require "zlua.base.check"
local scores = require "zlua.memory.scores"

---@class zlua.Candidate
---@field id integer
---@field name string
---@field kind "parameter"|"gradient"|"optimizer"|"activation"
---@field tier "gpu"|"ram"|"disk"
---@field bytes integer
---@field dirty boolean evicting it takes a write
---@field last_use number
---@field next_use number math.huge if unknown

---@class zlua.Request
---@field tier "gpu"|"ram"
---@field bytes integer
---@field free integer
---@field capacity integer
---@field other_growth integer of all but model data, over the coming period
---@field now number
---@field iteration_end number
---@field warmup boolean

---@class zlua.Policy
---@field name string?
---@field victim fun(candidates: zlua.Candidate[], request: zlua.Request): zlua.Candidate?
---@field prefetch? fun(upcoming: zlua.Candidate[], request: zlua.Request): zlua.Candidate[]?
---@field room? fun(request: zlua.Request): number?
---@field home? fun(candidate: zlua.Candidate): string?
---@field after_use? fun(candidate: zlua.Candidate): boolean?

local policy = {}

---A `victim` function that chooses the candidate with the highest score; of equal ones, the oldest.
---The manager then asks for many victims at once, which costs far less.
---@param score fun(candidate: zlua.Candidate, request: zlua.Request): number? nil to keep it
---@return fun(candidates: zlua.Candidate[], request: zlua.Request): zlua.Candidate?
local function highest(score)
  check.callable(score, "z.policy.highest", "the score")
  local function victim(candidates, request)
    local choice, best = nil, -math.huge
    for i = 1, #candidates do
      local value = score(candidates[i], request)
      if value and value > best then
        choice, best = candidates[i], value
      end
    end
    return choice
  end
  scores[victim] = score
  return victim
end

policy.highest = highest

local function everything(upcoming) return upcoming end

-- A policy that can also be called with options, to make another like it.
local function configurable(make)
  return setmetatable(make(), { __call = function(_, options) return make(options) end })
end

local farthest = highest(function(candidate, request)
  local distance = candidate.next_use - request.now
  -- With no known use, what was touched a moment ago is about to be needed or about to be freed.
  if distance == math.huge then distance = 16 * (request.now - candidate.last_use) end
  -- Coming back costs a clean buffer one transfer and a dirty one two.
  return candidate.dirty and distance / 2 or distance
end)

---@type zlua.Policy
policy.belady = { name = "belady", victim = farthest, prefetch = everything }

---@type zlua.Policy
policy.lru = { name = "lru", victim = highest(function(candidate) return -candidate.last_use end) }

---@type zlua.Policy
policy.resident = { name = "resident", victim = function() end }

---@type zlua.Policy
policy.offload = {
  name = "offload",
  victim = farthest,
  after_use = function(candidate) return candidate.kind ~= "activation" end,
}

---@type zlua.Policy|fun(options: { reserve: number? }): zlua.Policy
policy.auto = configurable(function(options)
  local reserve = check.options(options, "z.policy.auto", "reserve").reserve or 0.2
  check.number(reserve, "z.policy.auto", "reserve", 0, 1)
  return {
    name = "auto",
    victim = highest(
      function(candidate, request)
        return candidate.next_use <= request.iteration_end and candidate.next_use or math.huge
      end
    ),
    room = function(request)
      return request.warmup and reserve * request.capacity or request.other_growth
    end,
  }
end)

local tiers = { "gpu", "ram", "disk" }

-- Deals buffers out so that each tier's bytes stay within one buffer of its fraction.
local function dealer(fractions, kind)
  fractions = check.options(fractions, "z.policy.static", unpack(tiers))
  local owed, total = {}, 0
  for _, tier in ipairs(tiers) do
    total = total + check.number(fractions[tier] or 0, "z.policy.static", kind .. "." .. tier, 0, 1)
    owed[tier] = 0
  end
  if math.abs(total - 1) > 1e-6 then
    check.fail("z.policy.static: the fractions for %s add up to %g, not 1", kind, total)
  end
  return function(bytes)
    local choice
    for _, tier in ipairs(tiers) do
      owed[tier] = owed[tier] + (fractions[tier] or 0) * bytes
      if (fractions[tier] or 0) > 0 and (not choice or owed[tier] > owed[choice]) then
        choice = tier
      end
    end
    owed[choice] = owed[choice] - bytes
    return choice
  end
end

---@alias zlua.Fractions { gpu: number?, ram: number?, disk: number? }

---@type zlua.Policy|fun(options: { parameter: zlua.Fractions?, optimizer: zlua.Fractions? }): zlua.Policy
policy.static = configurable(function(options)
  options = options and check.options(options, "z.policy.static", "parameter", "optimizer")
    or { optimizer = { disk = 1 } }
  local dealers = {}
  for kind, fractions in pairs(options) do
    dealers[kind] = dealer(fractions, kind)
  end
  return {
    name = "static",
    victim = farthest,
    prefetch = everything,
    home = function(candidate)
      return dealers[candidate.kind] and dealers[candidate.kind](candidate.bytes)
    end,
  }
end)

return policy
