-- Optimizers. The step itself is in C; this holds the groups and sees that no parameter is left out.
local check = require "zlua.check"
local iteration = require "zlua.iteration"
local modules = require "zlua.nn.module"
local most_skips = require "zlua.optim.most_skips"
local native = require "zlua.native"
local shard = require "zlua.shard"

local optim = { schedule = require "zlua.optim.schedule" }

---What float16's backward passes start from.
---@return number
function optim.loss_scale() return (native.loss_scale()) end

local trained = setmetatable({}, { __mode = "k" }) -- by any optimizer

---@class zlua.ParameterGroup
---@field params zlua.Tensor[]
---@field lr_scale number? multiplies the rate
---@field weight_decay number? replaces the optimizer's

---@class zlua.Optimizer
---@field lr number the rate of a step that is given none
---@field name string
---@field stepper zlua.Stepper
---@field package groups { lr_scale: number, weight_decay: number }[]
---@field parameters zlua.Tensor[]
---@field package has table<zlua.Tensor, boolean>
---@field package model zlua.Module?
---@field skips integer
---@field calls integer of `step`, in this process
---@field moments string[] the names of what it keeps for each parameter
local Optimizer = {}
Optimizer.__index = Optimizer

local function add(self, parameter, group)
  check.tensor(parameter, self.name, "each parameter")
  if self.has[parameter] then
    check.fail("%s: %s is listed twice", self.name, native.label(parameter))
  end
  self.stepper:add(parameter, group)
  self.parameters[#self.parameters + 1] = parameter
  self.has[parameter], trained[parameter] = true, true
end

---Takes in the parameters that its model has gained, if it was made from one.
function Optimizer:follow_model()
  local function is_new(value) return not self.has[value] end
  if not (self.model and modules.has_parameter(self.model, is_new)) then return end
  for name, parameter in self.model:named_parameters() do
    if not self.has[parameter] then
      if not native.is_sharded(parameter) then native.set_name(parameter, name) end
      add(self, parameter, 1)
    end
  end
end

-- A parameter that was added or unfrozen after z.shard is not in the lists that the user made.
local function is_forgotten(value)
  return not trained[value]
    and native.role(value) == "parameter"
    and value:requires_grad()
    and select(2, shard.origin(value)) ~= false
end

local function name_forgotten(self, model)
  for name, parameter in model:named_parameters() do
    if is_forgotten(parameter) then
      check.fail(
        "%s: %s was %s after z.shard, and no optimizer trains it; freeze it, or make a new optimizer",
        self.name,
        name,
        select(2, shard.origin(parameter)) and "unfrozen" or "added"
      )
    end
  end
end

local function refuse_forgotten(self)
  local checked = {}
  for _, own in ipairs(self.parameters) do
    local model = shard.origin(own)
    if model and model ~= self.model and not checked[model] then
      checked[model] = true
      if modules.has_parameter(model, is_forgotten) then name_forgotten(self, model) end
    end
  end
end

---Collective. Updates the parameters that have a gradient, and clears the gradients. If one is not
---finite, all ranks skip the update.
---@param options { lr: number? }?
---@return number norm of the gradient, before clipping
---@return boolean skipped
---@return string? reason
function Optimizer:step(options)
  check.that(getmetatable(self) == Optimizer, self, "step", "self", "an optimizer")
  local lr = check.number(check.options(options, "step", "lr").lr or self.lr, "step", "lr", 0)
  self:follow_model()
  refuse_forgotten(self)
  local rates = {}
  for i, group in ipairs(self.groups) do
    rates[i] = { lr = lr * group.lr_scale, weight_decay = group.weight_decay }
  end
  self.calls = self.calls + 1
  local norm, culprit = self.stepper:step(rates)
  self.skips = culprit and self.skips + 1 or 0
  iteration.stepped()
  if not culprit then return norm, false end
  local reason = ("the gradient of %s is not finite"):format(native.label(self.parameters[culprit]))
  if self.skips >= most_skips then
    check.fail("%s: %d steps in a row were skipped: %s", self.name, self.skips, reason)
  end
  return norm, true, reason
end

---Collective. Discards the gradients; `step` does so by itself.
function Optimizer:zero_grad()
  check.that(getmetatable(self) == Optimizer, self, "zero_grad", "self", "an optimizer")
  self:follow_model()
  self.stepper:zero_grad()
end

local function add_group(self, group, weight_decay)
  check.that(type(group) == "table", group, self.name, "each group", "a table")
  check.options(group, self.name, "params", "lr_scale", "weight_decay")
  check.that(
    type(group.params) == "table" and not getmetatable(group.params),
    group.params,
    self.name,
    "params",
    "a list of parameters"
  )
  self.groups[#self.groups + 1] = {
    lr_scale = check.number(group.lr_scale or 1, self.name, "lr_scale", 0),
    weight_decay = check.number(group.weight_decay or weight_decay, self.name, "weight_decay", 0),
  }
  for _, parameter in ipairs(group.params) do
    add(self, parameter, #self.groups)
  end
end

local function new(name, target, options, rule)
  check.that(
    type(target) == "table",
    target,
    name,
    "the first argument",
    "a model, or a list of groups or of parameters"
  )
  rule.clip = check.number(options.clip or 0, name, "clip", 0)
  local self = setmetatable({
    lr = check.number(options.lr or 1e-3, name, "lr", 0),
    name = name,
    stepper = native.stepper(rule),
    groups = {},
    parameters = {},
    has = {},
    model = modules.is_module(target) and target or nil,
    skips = 0,
    calls = 0,
    moments = rule.adam and { "exp_avg", "exp_avg_sq" }
      or { rule.beta1 > 0 and "momentum_buffer" or nil },
  }, Optimizer)
  local groups = self.model and { { params = {} } }
    or native.role(target[1]) and { { params = target } }
    or target
  for _, group in ipairs(groups) do
    add_group(self, group, options.weight_decay or rule.weight_decay)
  end
  self:follow_model()
  if not self.parameters[1] then check.fail("%s: there are no parameters to train", name) end
  return self
end

local function check_beta(value, what)
  local ok = type(value) == "number" and value >= 0 and value < 1
  return check.that(ok, value, "AdamW", what, "a number from 0 up to, but not, 1")
end

---@param target zlua.Module|zlua.ParameterGroup[]|zlua.Tensor[]
---@param options { lr: number?, betas: number[]?, eps: number?, weight_decay: number?, clip: number? }?
---@return zlua.Optimizer
function optim.AdamW(target, options)
  options = check.options(options, "AdamW", "lr", "betas", "eps", "weight_decay", "clip")
  local betas = options.betas or { 0.9, 0.999 }
  check.that(
    type(betas) == "table" and #betas == 2,
    betas,
    "AdamW",
    "betas",
    "a list of two numbers"
  )
  return new("AdamW", target, options, {
    adam = true,
    beta1 = check_beta(betas[1], "the first beta"),
    beta2 = check_beta(betas[2], "the second beta"),
    eps = check.number(options.eps or 1e-8, "AdamW", "eps", 0),
    weight_decay = 0.01,
  })
end

---@param target zlua.Module|zlua.ParameterGroup[]|zlua.Tensor[]
---@param options { lr: number?, momentum: number?, nesterov: boolean?, weight_decay: number?, clip: number? }?
---@return zlua.Optimizer
function optim.SGD(target, options)
  options = check.options(options, "SGD", "lr", "momentum", "nesterov", "weight_decay", "clip")
  local momentum = check.number(options.momentum or 0, "SGD", "momentum", 0)
  local nesterov = check.boolean(options.nesterov, "SGD", "nesterov", false)
  if nesterov and momentum == 0 then check.fail("SGD: nesterov needs a momentum above 0") end
  return new("SGD", target, options, { beta1 = momentum, nesterov = nesterov, weight_decay = 0 })
end

return optim
