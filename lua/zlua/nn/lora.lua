-- Low-rank adapters: a frozen layer computes with W + scale B A, and only A and B train. Beside
-- them, a module may train copies of its parameters.
local context = require "zlua.nn.context"
local execution = require "zlua.execution"
local layers = require "zlua.nn.layers"
local loaded = require "zlua.io.loaded"
local native = require "zlua.native"
local tables = require "zlua.base.tables"
local z = require "zlua.tensor"

local lora = {}

-- Each adapted model has a number, its switch. A context's mode stands for the set of those that are
-- off, so coroutines inherit that and recomputation restores it, with no state in the model.
local modes = { [0] = { off = {}, next = {} } }
local switches = 0

local function is_on(module) return not modes[native.mode()].off[module.lora_switch] end

---Calls `fn(...)` with a model's adapters off and its copies put aside.
---@param switch integer from `lora.attach`
---@param fn function
---@param ... any
---@return any ...
function lora.without(switch, fn, ...)
  local mode = modes[native.mode()]
  if not mode.next[switch] then
    modes[#modes + 1] = { off = tables.merged(mode.off, { [switch] = true }), next = {} }
    mode.next[switch] = #modes
  end
  return execution.within(native.enter_mode(mode.next[switch]), fn, ...)
end

local AdaptedLinear = layers.Linear:extend("LoRALinear")

---What B multiplies, or nil if the layer has no adapter that is on.
---@param layer zlua.Module? a linear one
---@param x zlua.Tensor
---@return zlua.Tensor?
function lora.hidden(layer, x)
  if not (layer and layer.lora_A and is_on(layer)) then return nil end
  local drops = layer.training and layer.lora_dropout > 0
  return z.linear(drops and z.dropout(x, layer.lora_dropout) or x, layer.lora_A)
end

---@param x zlua.Tensor
---@return zlua.Tensor
function AdaptedLinear:forward(x)
  local hidden = lora.hidden(self, x)
  if not hidden then return z.linear(x, self.weight, self.bias) end
  return native.ops.adapted_linear(x, self.weight, self.bias, hidden, self.lora_B, self.lora_scale)
end

-- B has a row for each id, as W has. So a tied head can share both matrices.
local AdaptedEmbedding = layers.Embedding:extend("LoRAEmbedding")

---@param ids zlua.Tensor
---@return zlua.Tensor
function AdaptedEmbedding:forward(ids)
  local x = z.embedding(ids, self.weight)
  if not is_on(self) then return x end
  return x + (z.embedding(ids, self.lora_B) * self.lora_scale):matmul(self.lora_A)
end

local adapted_classes = { [layers.Linear] = AdaptedLinear, [layers.Embedding] = AdaptedEmbedding }

---@param module zlua.Module
---@return "linear"|"embedding"|nil kind nil unless it can have an adapter, or has one
function lora.kind(module)
  local class = getmetatable(module)
  return (class == layers.Linear or class == AdaptedLinear) and "linear"
    or (class == layers.Embedding or class == AdaptedEmbedding) and "embedding"
    or nil
end

-- The field is looked up at each use, so code that borrows the parameter gets the right one too.
local function with_copies(parent)
  local class = parent:extend(parent._class_name)
  function class.__index(module, key)
    local copy = rawget(module, "lora_copy")[key]
    if not copy then return class[key] end
    return is_on(module) and copy or module.lora_base[key]
  end
  return class
end

---The layers that have adapters, by name.
---@param model zlua.Module
---@return table<string, zlua.Module>
function lora.layers(model)
  local found = {}
  for name, module in model:named_modules() do
    if lora.kind(module) and module.lora_A then found[name] = module end
  end
  return found
end

---All the parameters but the adapters', with one of each copied pair, under the name that it had.
---@param model zlua.Module
---@param takes_copies boolean? in place of the originals
---@return { name: string, parameter: zlua.Tensor }[]
function lora.base_parameters(model, takes_copies)
  local is_left_out, found = {}, {}
  for _, module in model:named_modules() do
    local pair = lora.kind(module) and module.lora_A and { module.lora_A, module.lora_B }
    for _, parameter in pairs(pair or module[takes_copies and "lora_base" or "lora_copy"] or {}) do
      is_left_out[parameter] = true
    end
  end
  for name, parameter in model:named_parameters() do
    name = name:gsub("%.lora_base%.", "."):gsub("%.lora_copy%.", ".")
    found[#found + 1] = not is_left_out[parameter] and { name = name, parameter = parameter } or nil
  end
  return found
end

-- Those that still had their files' values when the adapters were added.
local was_unchanged = setmetatable({}, { __mode = "k" })

---The base's parameters that train, or have left their files' values since the adapters came.
---@param model zlua.Module
---@return string[] names
function lora.trained_base(model)
  local names = {}
  for _, base in ipairs(lora.base_parameters(model)) do
    local has_changed = was_unchanged[base.parameter] and not loaded.unchanged_as(base.parameter)
    if base.parameter:requires_grad() or has_changed then names[#names + 1] = base.name end
  end
  return names
end

---A function that adds the layer's change to some rows of its weight. Using it is collective.
---@param layer zlua.Module
---@return fun(rows: zlua.Tensor, first: integer): zlua.Tensor
function lora.merger(layer)
  local a
  return function(rows, first)
    local last = first + rows:size(1) - 1
    a = a or layer.lora_A:master():clone()
    local b = layer.lora_B:master():narrow(1, first, rows:size(1)) * layer.lora_scale
    local merged = b:matmul(a) + rows
    if last == layer.weight:size(1) then a = nil end
    return merged
  end
end

---Fresh values, as PEFT draws them, with which the layer computes what it did before.
---@param layer zlua.Module
---@param rank integer
---@return zlua.Tensor a
---@return zlua.Tensor b
function lora.initial_values(layer, rank)
  local rows, columns = unpack(layer.weight:shape())
  local bound = 1 / math.sqrt(columns)
  return native.with_meta(true, function()
    if lora.kind(layer) == "embedding" then return z.randn(rank, columns), z.zeros(rows, rank) end
    return z.rand(rank, columns) * (2 * bound) - bound, z.zeros(rows, rank)
  end)
end

---An adapter for a layer, or copies for any module. Values that are one tensor become one parameter.
---@class zlua.Adaptation
---@field module zlua.Module
---@field a zlua.Tensor? meta, [rank, the weight's columns]
---@field b zlua.Tensor? meta, [its rows, rank]
---@field scale number?
---@field copies table<string, zlua.Tensor>? their first values, by field

---Freezes the model, and makes the changes.
---@param model zlua.Module
---@param changes zlua.Adaptation[] to modules that are not yet split over ranks
---@param dropout number
---@return integer switch
---@return zlua.Tensor[] parameters the new ones
function lora.attach(model, changes, dropout)
  for _, parameter in model:named_parameters() do
    parameter:requires_grad(false)
    -- z.dist.distribute writes those that have values, which would pass for training.
    local may_be_copied = parameter:device() ~= "meta" and native.process_group():size() > 1
    was_unchanged[parameter] = not may_be_copied and loaded.unchanged_as(parameter) or nil
  end
  local made, added = {}, {}
  local function parameter_beside(base, values)
    if not made[values] then
      made[values] = native.with_meta(true, context.Parameter, values)
      if base:device() ~= "meta" then native.materialize(made[values]) end
      added[#added + 1] = made[values]
    end
    return made[values]
  end
  switches = switches + 1
  for _, change in ipairs(changes) do
    local module = change.module
    module.lora_switch = switches
    if change.copies then
      module.lora_base, module.lora_copy = {}, {}
      for _, field in ipairs(tables.sorted_keys(change.copies)) do
        module.lora_copy[field] = parameter_beside(module[field], change.copies[field])
        module.lora_base[field], module[field] = module[field], nil
      end
      setmetatable(module, with_copies(getmetatable(module)))
    else
      module.lora_A = parameter_beside(module.weight, change.a)
      module.lora_B = parameter_beside(module.weight, change.b)
      module.lora_scale, module.lora_dropout = change.scale, dropout
      setmetatable(module, adapted_classes[getmetatable(module)])
    end
  end
  return switches, added
end

return lora
