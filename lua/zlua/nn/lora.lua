-- Low-rank adapters: a frozen linear layer computes with W + scale B A, and only A and B train.
local check = require "zlua.check"
local context = require "zlua.context"
local layers = require "zlua.nn.layers"
local loaded = require "zlua.io.loaded"
local native = require "zlua.native"
local z = require "zlua.tensor"

local lora = {}

local Adapted = layers.Linear:extend("LoRALinear")

---@param x zlua.Tensor
---@return zlua.Tensor
function Adapted:forward(x)
  local dropped = self.training and self.lora_dropout > 0 and z.dropout(x, self.lora_dropout) or x
  local hidden = z.linear(dropped, self.lora_A)
  return native.ops.adapted_linear(x, self.weight, self.bias, hidden, self.lora_B, self.lora_scale)
end

---@param module zlua.Module
---@return boolean
function lora.is_adaptable(module) return getmetatable(module) == layers.Linear end

---The layers that have adapters, by name.
---@param model zlua.Module
---@return table<string, zlua.Module>
function lora.layers(model)
  local found = {}
  for name, module in model:named_modules() do
    if getmetatable(module) == Adapted then found[name] = module end
  end
  return found
end

---All the parameters but the adapters'.
---@param model zlua.Module
---@return { name: string, parameter: zlua.Tensor }[]
function lora.base_parameters(model)
  local is_adapter, found = {}, {}
  for _, layer in pairs(lora.layers(model)) do
    is_adapter[layer.lora_A], is_adapter[layer.lora_B] = true, true
  end
  for name, parameter in model:named_parameters() do
    found[#found + 1] = not is_adapter[parameter] and { name = name, parameter = parameter } or nil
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

---@class zlua.Adapter
---@field layer zlua.Module
---@field name string
---@field a zlua.Tensor meta, [rank, inputs]
---@field b zlua.Tensor meta, [outputs, rank]

---Fresh values, with which the layer computes what it did before.
---@param layer zlua.Module
---@param rank integer
---@return zlua.Tensor a
---@return zlua.Tensor b
function lora.initial_values(layer, rank)
  local outputs, inputs = unpack(layer.weight:shape())
  local bound = 1 / math.sqrt(inputs)
  return native.with_meta(
    true,
    function() return z.rand(rank, inputs) * (2 * bound) - bound, z.zeros(outputs, rank) end
  )
end

---Freezes the model and gives it the adapters. A refusal changes nothing.
---@param model zlua.Module
---@param adapters zlua.Adapter[]
---@param scale number
---@param dropout number
function lora.attach(model, adapters, scale, dropout)
  for _, adapter in ipairs(adapters) do
    if adapter.layer.weight:spec():is_shard() or native.is_sharded(adapter.layer.weight) then
      check.fail(
        "z.lora: %s is already split over ranks; add adapters before z.shard and z.dist.distribute",
        adapter.name
      )
    end
  end
  for _, parameter in model:named_parameters() do
    parameter:requires_grad(false)
    -- z.dist.distribute writes those that have values, which would pass for training.
    local may_be_copied = parameter:device() ~= "meta" and native.process_group():size() > 1
    was_unchanged[parameter] = not may_be_copied and loaded.unchanged_as(parameter) or nil
  end
  for _, adapter in ipairs(adapters) do
    local layer = setmetatable(adapter.layer, Adapted)
    layer.lora_A, layer.lora_B = native.with_meta(
      true,
      function() return context.Parameter(adapter.a), context.Parameter(adapter.b) end
    )
    layer.lora_scale, layer.lora_dropout = scale, dropout
    if layer.weight:device() ~= "meta" then
      native.materialize(layer.lora_A)
      native.materialize(layer.lora_B)
    end
  end
end

return lora
