-- Turning what a user gives as a policy into the one in force.
local check = require "zlua.base.check"
local files = require "zlua.io.files"
local builtin = require "zlua.memory.builtin_policies"
local native = require "zlua.native"
local scores = require "zlua.memory.scores"

local policies = {}

policies.names = { "belady", "auto", "offload", "resident", "static", "lru" }

local function checked(policy, name)
  check.options(policy, name, "name", "victim", "prefetch", "room", "home", "after_use")
  return policy, name
end

---A name or a file gives a new policy each time, so that a dry run cannot disturb its state.
---@param policy zlua.Policy|string
---@return zlua.Policy policy
---@return string name
function policies.resolve(policy)
  if type(policy) == "table" then return checked(policy, tostring(policy.name or "custom")) end
  check.that(
    type(policy) == "string",
    policy,
    "z.memory",
    "the policy",
    "a table, a name or a .lua file"
  )
  ---@cast policy string
  local found = builtin[policy]
  if type(found) == "table" then return getmetatable(found) and found() or found, policy end
  if not policy:lower():find("%.lua$") then
    files.refuse(
      "there is no policy '%s'; use %s, or a .lua file",
      policy,
      table.concat(policies.names, ", ")
    )
  end
  return checked(files.run_lua(policy, "policy", "table"), policy)
end

local farthest = scores[builtin.belady.victim]

---As belady, but a weight leaves only when nothing else can.
---@type zlua.Policy
policies.keeping_weights = {
  name = "belady",
  prefetch = builtin.belady.prefetch,
  victim = builtin.highest(function(candidate, request)
    local distance = farthest(candidate, request)
    return candidate.kind == "parameter" and -1 / (1 + distance) or distance
  end),
}

---What was last given to `install` outside a dry run.
---@type zlua.Policy|string
policies.current = "belady"

---@param policy zlua.Policy|string
function policies.install(policy)
  local resolved, name = policies.resolve(policy)
  native.set_policy(resolved, name, scores[resolved.victim])
  if not native.is_dry() then policies.current = policy end
end

return policies
