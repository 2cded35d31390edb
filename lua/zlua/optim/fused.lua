-- The updater of a rule that is one kernel. The runtime keeps its state, a chunk at a time.
local native = require "zlua.native"

---@class zlua.FusedUpdater: zlua.Updater
---@field package stepper zlua.Stepper
---@field package parameters zlua.Tensor[]
---@field package numbers table<string, integer> of the moments
local Fused = {}
Fused.__index = Fused

---@param parameter zlua.Tensor
function Fused:add(parameter) table.insert(self.parameters, parameter) end

---@param rates zlua.Rate[]
---@param gradient_scale number
function Fused:update(rates, gradient_scale) self.stepper:update(rates, gradient_scale) end

---@return boolean
function Fused.keeps() return true end

---@param index integer
---@param moment string
---@return zlua.Tensor[]
function Fused:moment(index, moment)
  local pieces = {}
  for slab in ipairs(native.placement(self.parameters[index])) do
    pieces[slab] = self.stepper:moment(index, self.numbers[moment], slab)
  end
  return pieces
end

---@param index integer
---@param moment string
---@param values zlua.Tensor
function Fused:restore(index, moment, values)
  self.stepper:restore(index, self.numbers[moment], values)
end

---@param name string
---@param settings table as `native.stepper` takes them
---@param moments string[]
---@param weight_decay number the default
---@return zlua.OptimizerKind
return function(name, settings, moments, weight_decay)
  local updater =
    { stepper = native.stepper(settings), moments = moments, parameters = {}, numbers = {} }
  for number, moment in ipairs(moments) do
    updater.numbers[moment] = number
  end
  return {
    name = name,
    stepper = updater.stepper,
    updater = setmetatable(updater, Fused),
    weight_decay = weight_decay,
  }
end
