-- z.quantize: storing the frozen weights of linear layers in fewer bits.
local check = require "zlua.base.check"
local files = require "zlua.io.files"
local layers = require "zlua.nn.layers"
local loaded = require "zlua.io.loaded"
local modules = require "zlua.nn.module"
local native = require "zlua.native"

local caller = "z.quantize"

local function is_linear(module)
  local class = getmetatable(module)
  while class and class ~= layers.Linear do
    class = getmetatable(class).__index
  end
  return class ~= nil
end

-- The weights that only linear layers hold, but the head's, each with its name.
local function candidates(model)
  local is_shared, weights = {}, {}
  for _, module in model:named_modules() do
    local own = is_linear(module)
      and module ~= model.lm_head
      and module ~= model.head
      and rawget(module, "weight") -- and not a copy that trains beside adapters
    for _, parameter in ipairs(modules.own_parameters(module)) do
      is_shared[parameter] = is_shared[parameter] or parameter ~= own
    end
  end
  for name, parameter in model:named_parameters() do
    weights[#weights + 1] = not is_shared[parameter] and { name = name, parameter = parameter }
      or nil
  end
  return weights
end

local function only_frozen(weights)
  local frozen = {}
  for _, weight in ipairs(weights) do
    frozen[#frozen + 1] = not weight.parameter:requires_grad() and weight or nil
  end
  return frozen[1] and frozen or weights
end

local function check_weight(weight, format)
  local parameter = weight.parameter
  local encoding = native.encoding(parameter)
  if encoding == format then return end
  if encoding then -- as a folder from bitsandbytes is
    files.refuse("%s is already quantized to %s, and cannot be %s", weight.name, encoding, format)
  elseif native.is_sharded(parameter) or parameter:spec():is_shard() then
    local advice = "quantize before z.dist.distribute and z.shard"
    check.fail("%s: %s is already split over ranks; %s", caller, weight.name, advice)
  elseif parameter:grad() then
    check.fail("%s: %s has a gradient, which would be lost", caller, weight.name)
  end
end

---Quantizes the frozen weights of a model's linear layers, but for its head. If none is frozen, it
---freezes them all. A meta model is quantized as `z.shard` fills it. A refusal changes nothing.
---@param model zlua.Module
---@param options { format: "nf4"|"int8"|nil }? NF4 by default
---@return zlua.Module model
return function(model, options)
  check.that(modules.is_module(model), model, caller, "the model", "a module")
  local format = check.options(options, caller, "format").format or "nf4"
  check.choice(format, caller, "format", "nf4", "int8")
  local weights = only_frozen(candidates(model))
  if not weights[1] then check.fail("%s: the model has no linear layer but its head", caller) end
  for _, weight in ipairs(weights) do
    check_weight(weight, format)
  end
  for _, weight in ipairs(weights) do
    if not native.encoding(weight.parameter) then
      native.set_name(weight.parameter, weight.name)
      loaded.note_original(weight.parameter)
      native.quantize(weight.parameter, format)
    end
  end
  return model
end
