-- z.optim: the optimizers, and the options of each.
local check = require "zlua.base.check"
local fused = require "zlua.optim.fused"
local is_module = require("zlua.nn.module").is_module
local muon = require "zlua.optim.muon"
local native = require "zlua.native"
local new_optimizer = require "zlua.optim.optimizer"
local open = require "zlua.optim.open"
local tables = require "zlua.base.tables"

local optim = { schedule = require "zlua.optim.schedule" }

---What float16's backward passes start from.
---@return number
function optim.loss_scale() return (native.loss_scale()) end

---@alias zlua.OptimizerTarget zlua.Module|zlua.ParameterGroup[]|zlua.Tensor[]

local function checked_options(options, name, ...)
  return check.options(options, name, "lr", "weight_decay", "clip", ...)
end

local function check_beta(value, name, what)
  local ok = type(value) == "number" and value >= 0 and value < 1
  return check.that(ok, value, name, what, "a number from 0 up to, but not, 1")
end

local function adam_settings(options, name)
  local betas = options.betas or { 0.9, 0.999 }
  check.that(type(betas) == "table" and #betas == 2, betas, name, "betas", "a list of two numbers")
  return {
    adam = true,
    beta1 = check_beta(betas[1], name, "the first beta"),
    beta2 = check_beta(betas[2], name, "the second beta"),
    eps = check.number(options.eps or 1e-8, name, "eps", 0),
  }
end

---@param target zlua.OptimizerTarget
---@param options { lr: number?, betas: number[]?, eps: number?, weight_decay: number?, clip: number? }?
---@return zlua.Optimizer
function optim.AdamW(target, options)
  options = checked_options(options, "AdamW", "betas", "eps")
  local kind = fused("AdamW", adam_settings(options, "AdamW"), { "exp_avg", "exp_avg_sq" }, 0.01)
  return new_optimizer(kind, target, options)
end

---@param target zlua.OptimizerTarget
---@param options { lr: number?, momentum: number?, nesterov: boolean?, weight_decay: number?, clip: number? }?
---@return zlua.Optimizer
function optim.SGD(target, options)
  options = checked_options(options, "SGD", "momentum", "nesterov")
  local momentum = check.number(options.momentum or 0, "SGD", "momentum", 0)
  local nesterov = check.boolean(options.nesterov, "SGD", "nesterov", false)
  if nesterov and momentum == 0 then check.fail("SGD: nesterov needs a momentum above 0") end
  local moments = { momentum > 0 and "momentum_buffer" or nil }
  local kind = fused("SGD", { beta1 = momentum, nesterov = nesterov }, moments, 0)
  return new_optimizer(kind, target, options)
end

---Muon for the matrices inside a model, and AdamW for its embeddings, its head and all else. Given
---lists instead of a model, Muon takes every matrix but those of a group with `adamw = true`.
---@param target zlua.OptimizerTarget
---@param options { lr: number?, momentum: number?, nesterov: boolean?, ns_steps: integer?, betas: number[]?, eps: number?, weight_decay: number?, clip: number? }?
---@return zlua.Optimizer
function optim.Muon(target, options)
  options = checked_options(options, "Muon", "momentum", "nesterov", "ns_steps", "betas", "eps")
  local settings = adam_settings(options, "Muon")
  settings.momentum = check_beta(options.momentum or 0.95, "Muon", "momentum")
  settings.nesterov = check.boolean(options.nesterov, "Muon", "nesterov", true)
  settings.ns_steps = check.integer(options.ns_steps or 5, "Muon", "ns_steps", 0, 99)
  local choose = muon.chooser(is_module(target) and target --[[@as zlua.Module]] or nil)
  local kind = open("Muon", muon.moments, settings, choose)
  kind.weight_decay, kind.group_key = 0.1, "adamw"
  return new_optimizer(kind, target, options)
end

local function checked_names(given, caller)
  check.that(type(given) == "table", given, caller, "state", "a list of names")
  local names, seen = {}, {}
  for _, key in ipairs(tables.sorted_keys(given)) do
    local name = given[key]
    check.that(key == #names + 1, given, caller, "state", "a list of names")
    local is_name = type(name) == "string" and name:find("^[%a_][%w_]*$") and not seen[name]
    check.that(is_name, name, caller, "each of state", "a name of its own, such as momentum")
    names[key], seen[name] = name, true
  end
  return names
end

---@class zlua.RuleDefinition
---@field name string
---@field state string[]? the names of the tensors that it keeps for each parameter
---@field whole boolean? whether `update` needs whole parameters, and not just any of their elements
---@field options table<string, any>? its own, with their defaults
---@field update zlua.UpdateFunction

---Makes an optimizer of a rule. It is sharded, offloaded, clipped and checkpointed as AdamW is.
---@param definition zlua.RuleDefinition
---@return fun(target: zlua.OptimizerTarget, options: table?): zlua.Optimizer
function optim.define(definition)
  local caller = "z.optim.define"
  definition = check.options(definition, caller, "name", "state", "whole", "options", "update")
  local name, defaults = definition.name, definition.options or {}
  check.that(type(name) == "string" and name:find("^%S+$"), name, caller, "name", "a word")
  check.that(type(defaults) == "table", defaults, caller, "options", "a table of defaults")
  local keys = tables.sorted_keys(defaults)
  for _, key in ipairs(keys) do
    local is_free = type(key) == "string" and key ~= "step" and key ~= "precision"
    check.that(is_free, key, caller, "each option's name", "a string other than step and precision")
  end
  local rule = {
    state = checked_names(definition.state or {}, caller),
    whole = check.boolean(definition.whole, caller, "whole", false),
    update = check.callable(definition.update, caller, "update"),
  }
  return function(target, options)
    options = tables.merged(defaults, checked_options(options, name, unpack(keys)))
    return new_optimizer(
      open(name, rule.state, options, function() return rule end),
      target,
      options
    )
  end
end

return optim
