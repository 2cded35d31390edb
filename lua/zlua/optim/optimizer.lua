-- The frame of every optimizer: its groups, the parts of a step, and seeing that no parameter is
-- left out. Its updater has the rule and the state.
local check = require "zlua.base.check"
local iteration = require "zlua.execution.iteration"
local modules = require "zlua.nn.module"
local most_skips = require "zlua.optim.most_skips"
local native = require "zlua.native"
local shard = require "zlua.chunk.shard"

local trained = setmetatable({}, { __mode = "k" }) -- by any optimizer

---@class zlua.ParameterGroup
---@field params zlua.Tensor[]
---@field lr_scale number? multiplies the rate
---@field weight_decay number? replaces the optimizer's
---@field adamw boolean? for Muon: whether AdamW takes the group's matrices too

---Parameters are numbered as the optimizer lists them.
---@class zlua.Updater
---@field moments string[] the names of all that it may keep for a parameter
---@field add fun(self: zlua.Updater, parameter: zlua.Tensor, group: zlua.ParameterGroup, number: integer)
---@field update fun(self: zlua.Updater, rates: zlua.Rate[], gradient_scale: number)
---@field keeps fun(self: zlua.Updater, index: integer, moment: string): boolean
---@field moment fun(self: zlua.Updater, index: integer, moment: string): zlua.Tensor[], integer? this rank's pieces, and any keeper that has them all
---@field restore fun(self: zlua.Updater, index: integer, moment: string, values: zlua.Tensor)

---@class zlua.Optimizer
---@field lr number the rate of a step that is given none
---@field name string
---@field stepper zlua.Stepper
---@field updater zlua.Updater
---@field package clip number
---@field package groups zlua.ParameterGroup[]
---@field parameters zlua.Tensor[]
---@field package has table<zlua.Tensor, boolean>
---@field package model zlua.Module?
---@field skips integer
---@field calls integer of `step`, in this process
local Optimizer = {}
Optimizer.__index = Optimizer

local function add(self, parameter, group)
  check.tensor(parameter, self.name, "each parameter")
  if self.has[parameter] then
    check.fail("%s: %s is listed twice", self.name, native.label(parameter))
  end
  self.stepper:add(parameter, group)
  self.updater:add(parameter, self.groups[group], group)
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
  local norm, culprit = self.stepper:measure()
  if not culprit then
    self.updater:update(rates, self.clip > 0 and math.min(1, self.clip / (norm + 1e-6)) or 1)
  end
  self.stepper:finish()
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

local function add_group(self, group, weight_decay, own_key)
  check.that(type(group) == "table", group, self.name, "each group", "a table")
  check.options(group, self.name, "params", "lr_scale", "weight_decay", unpack { own_key })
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
    adamw = check.boolean(group.adamw, self.name, "adamw", false),
  }
  for _, parameter in ipairs(group.params) do
    add(self, parameter, #self.groups)
  end
end

---@class zlua.OptimizerKind
---@field name string
---@field stepper zlua.Stepper
---@field updater zlua.Updater
---@field weight_decay number the default
---@field group_key string? that its groups may have beside the usual ones

---@param kind zlua.OptimizerKind
---@param target zlua.Module|zlua.ParameterGroup[]|zlua.Tensor[]
---@param options { lr: number?, weight_decay: number?, clip: number? }
---@return zlua.Optimizer
return function(kind, target, options)
  local name = kind.name
  check.that(
    type(target) == "table",
    target,
    name,
    "the first argument",
    "a model, or a list of groups or of parameters"
  )
  local self = setmetatable({
    lr = check.number(options.lr or 1e-3, name, "lr", 0),
    name = name,
    clip = check.number(options.clip or 0, name, "clip", 0),
    stepper = kind.stepper,
    updater = kind.updater,
    groups = {},
    parameters = {},
    has = {},
    model = modules.is_module(target) and target or nil,
    skips = 0,
    calls = 0,
  }, Optimizer)
  local groups = self.model and { { params = {} } }
    or native.role(target[1]) and { { params = target } }
    or target
  for _, group in ipairs(groups) do
    add_group(self, group, options.weight_decay or kind.weight_decay, kind.group_key)
  end
  self:follow_model()
  if not self.parameters[1] then check.fail("%s: there are no parameters to train", name) end
  return self
end
