-- The init context: what parameters become as they are made, or afterwards.
local check = require "zlua.base.check"
local modules = require "zlua.nn.module"
local native = require "zlua.native"

local context = {}

---@class zlua.Tensor
local Tensor = native.Tensor

---@class zlua.InitOptions
---@field device "meta"|"cpu"|"cuda"|nil meta keeps only shapes and initializers, until `z.shard`
---@field dtype zlua.Dtype? for floating parameters
---@field group zlua.ProcessGroup?
---@field spec zlua.Spec? for each parameter that it fits

---A parameter that the spec did not fit, and so stayed replicated.
---@class zlua.Fallback
---@field name string
---@field reason string

local current = {}
local misfits = setmetatable({}, { __mode = "k" })
local models, model_count = setmetatable({}, { __mode = "k" }), 0 -- numbered as they are first seen

local function read_options(options, caller, outer)
  options = check.options(options, caller, "device", "dtype", "group", "spec")
  local settings = {
    dtype = options.dtype or outer.dtype,
    group = options.group or outer.group,
    spec = options.spec or outer.spec,
    fills = options.device ~= "meta" and (options.device ~= nil or outer.fills),
  }
  if options.device ~= nil then
    check.choice(options.device, caller, "device", "cpu", "cuda", "meta")
  end
  if settings.dtype then
    check.choice(settings.dtype, caller, "dtype", "float32", "bfloat16", "float16")
  end
  local is_group = not settings.group or pcall(native.ProcessGroup.size, settings.group)
  check.that(is_group, settings.group, caller, "group", "a process group")
  local is_spec = not settings.spec or pcall(native.Spec.group, settings.spec)
  check.that(is_spec, settings.spec, caller, "spec", "a z.dist.Shard or z.dist.Replicate")
  local group = settings.spec and settings.spec:group()
  if group and settings.group and group ~= settings.group then
    check.fail(
      "%s: the spec is in another process group than `group`; make it with that group",
      caller
    )
  end
  if options.device and options.device ~= "meta" then native.set_device(options.device) end
  return settings, options.device
end

-- The dtype and the spec that the settings give a parameter, and why their spec does not fit it.
local function target(settings, parameter)
  local spec = not parameter:spec():is_shard() and settings.spec or nil
  local misfit = spec and native.misfit(parameter, spec)
  local dtype = parameter:dtype():find("float") and settings.dtype or parameter:dtype()
  return dtype, not misfit and spec or nil, misfit
end

local function apply(settings, parameter)
  local dtype, spec, misfit = target(settings, parameter)
  native.convert(parameter, dtype, spec)
  if settings.spec then misfits[parameter] = misfit end
  local group = settings.group or spec and spec:group()
  if group then native.set_group(parameter, group) end
  return parameter
end

---A trainable copy of the tensor, as the context in force would have it.
---@param tensor zlua.Tensor
---@return zlua.Tensor
function context.Parameter(tensor)
  local parameter = apply(current, native.parameter(tensor))
  if current.fills and not native.is_meta_mode() then native.materialize(parameter) end
  return parameter
end

local function refuse_mixture(caller, kind, following)
  local first = {}
  for name, tensor in following do
    if not native.is_sharded(tensor) then
      first[tensor:device() == "meta"] = first[tensor:device() == "meta"] or name
    end
  end
  if not (first[true] and first[false]) then return end
  check.fail(
    "%s: the %s %s is meta, but %s has values; make them all under one device",
    caller,
    kind,
    first[true],
    first[false]
  )
end

---Checks that a model is all meta or all valued, and lets its parameters find their modules.
---@param model zlua.Module
---@param caller string
---@return zlua.Fallback[]
function context.review(model, caller)
  refuse_mixture(caller, "parameter", model:named_parameters())
  refuse_mixture(caller, "buffer", model:named_buffers())
  model_count = model_count + 1
  models[model] = models[model] or model_count
  local fallbacks = {}
  for name, parameter in model:named_parameters() do
    if misfits[parameter] and not parameter:spec():is_shard() then
      fallbacks[#fallbacks + 1] = { name = name, reason = misfits[parameter] }
    end
  end
  return fallbacks
end

---The modules that hold this parameter now, in the models that z.init, z.convert or z.shard has seen.
---@return zlua.Module[]
function Tensor:modules()
  check.tensor(self, "modules", "self")
  local roots, holders, seen = {}, {}, {}
  for model in pairs(models) do
    roots[#roots + 1] = model
  end
  table.sort(roots, function(a, b) return models[a] < models[b] end) -- alike on every rank
  for _, root in ipairs(roots) do
    for _, module in root:named_modules() do
      for _, parameter in ipairs(modules.own_parameters(module)) do
        if parameter == self and not seen[module] then
          holders[#holders + 1], seen[module] = module, true
        end
      end
    end
  end
  return holders
end

local function leave(outer, ok, ...)
  current = outer
  if not ok then error((...), 0) end
  local results, count, fallbacks = { ... }, select("#", ...), {}
  for i = 1, count do
    for _, fallback in
      ipairs(modules.is_module(results[i]) and context.review(results[i], "z.init") or {})
    do
      fallbacks[#fallbacks + 1] = fallback
    end
  end
  results[count + 1] = fallbacks
  return unpack(results, 1, fallbacks[1] and count + 1 or count)
end

---Runs `fn`, converting each parameter that it makes. If `fn` returns a model in which the spec did
---not fit some, a list of those follows its results.
---@generic T
---@param options zlua.InitOptions
---@param fn fun(): T
---@return T
---@return zlua.Fallback[]|any ... the fallbacks come after any other results
function context.init(options, fn)
  check.callable(fn, "z.init", "the body")
  local outer = current
  local settings, device = read_options(options, "z.init", outer)
  current = settings
  local meta = device == "meta" or device == nil and native.is_meta_mode()
  return leave(outer, pcall(native.with_meta, meta, fn))
end

local function obstacle(settings, device, parameter)
  if device == "meta" and parameter:device() ~= "meta" then
    return "has values, which making it meta would lose; make it inside z.init"
  end
  local dtype, spec = target(settings, parameter)
  if dtype == parameter:dtype() and not (spec and spec:is_shard()) then return end
  return native.is_sharded(parameter) and "is already in a chunk; convert a model before z.shard"
    or parameter:grad() and "has a gradient, which would be lost; convert before backward"
end

---Does to a model's parameters what `z.init` would have, in place, so that ties hold. A device gives
---values to whatever is meta. A refusal changes nothing.
---@param model zlua.Module
---@param options zlua.InitOptions
---@return zlua.Module model
---@return zlua.Fallback[]
function context.convert(model, options)
  check.that(modules.is_module(model), model, "z.convert", "the model", "a module")
  local settings, device = read_options(options, "z.convert", {})
  for name, parameter in model:named_parameters() do
    local problem = obstacle(settings, device, parameter)
    if problem then check.fail("z.convert: %s %s", name, problem) end
  end
  if not settings.fills then context.review(model, "z.convert") end
  for name, parameter in model:named_parameters() do
    if not native.is_sharded(parameter) then native.set_name(parameter, name) end
    apply(settings, parameter)
    if settings.fills then native.materialize(parameter) end
  end
  for _, buffer in model:named_buffers() do
    if settings.fills then native.materialize(buffer) end
  end
  return model, context.review(model, "z.convert")
end

return context
