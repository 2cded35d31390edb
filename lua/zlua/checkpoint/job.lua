-- The parts of a job that a checkpoint holds, by names that no layout changes.
local check = require "zlua.base.check"
local families = require "zlua.models.families"
local is_module = require("zlua.nn.module").is_module
local native = require "zlua.native"
local origins = require "zlua.models.origin"

local job = {}

---@class zlua.Job
---@field model zlua.Module?
---@field optimizer zlua.Optimizer|zlua.Optimizer[]|nil
---@field data zlua.Loader?
---@field state any the user's own

---@class zlua.JobParts
---@field tensors { name: string, tensor: zlua.Tensor }[] the model's parameters and buffers
---@field names table<zlua.Tensor, string>
---@field optimizers zlua.Optimizer[]

---@param given zlua.Job
---@param caller string
---@return zlua.JobParts
function job.survey(given, caller)
  local model, optimizer = given.model, given.optimizer
  check.that(model == nil or is_module(model), model, caller, "model", "a module")
  check.that(
    given.data == nil or type(given.data) == "table" and given.data.restore,
    given.data,
    caller,
    "data",
    "a loader"
  )
  local parts = { tensors = {}, names = {}, optimizers = { optimizer } }
  if type(optimizer) == "table" and not getmetatable(optimizer) then
    parts.optimizers = optimizer
  end
  for _, following in ipairs(model and { model:named_parameters(), (model:named_buffers()) } or {}) do
    for name, tensor in following do
      if parts.names[name] then
        check.fail("%s: the model has two tensors called %s", caller, name)
      end
      table.insert(parts.tensors, { name = name, tensor = tensor })
      parts.names[tensor], parts.names[name] = name, name
    end
  end
  for _, each in ipairs(parts.optimizers) do
    check.that(
      type(each) == "table" and each.stepper,
      each,
      caller,
      "optimizer",
      "an optimizer or a list of them"
    )
    each:follow_model()
    for _, parameter in ipairs(each.parameters) do
      if not parts.names[parameter] then
        check.fail(
          "%s: the optimizer trains %s, which is not in the model",
          caller,
          native.label(parameter)
        )
      end
    end
  end
  return parts
end

---What decides a built-in model's arithmetic, apart from its weights.
---@param model zlua.Module
---@return table<string, any>
function job.settings(model)
  local family, settings = families.of(model), {}
  for key, value in pairs(family and model.config or {}) do
    settings[key] = value
  end
  for _, key in ipairs(family and family.dropouts or {}) do
    settings[key] = nil
  end
  for _, key in ipairs(model.lora_config and { "lora_alpha", "use_rslora", "alpha_pattern" } or {}) do
    settings[key] = model.lora_config[key]
  end
  return settings
end

---@param parts zlua.JobParts
---@return table<string, string> encodings of those that are quantized, by name
function job.encodings(parts)
  local encodings = {}
  for _, part in ipairs(parts.tensors) do
    encodings[part.name] = native.encoding(part.tensor)
  end
  return encodings
end

---Stands for the files that the model was loaded from, as they were then.
---@param model zlua.Module
---@return string? fingerprint nil unless it is a preset or has weights from files
function job.fingerprint(model) return origins.of(model).fingerprint end

---@param optimizer zlua.Optimizer
---@return string kind its name, and those of its moments
function job.kind_of(optimizer)
  return table.concat({ optimizer.name, unpack(optimizer.updater.moments) }, " ")
end

---@param number integer of the optimizer
---@param moment string
---@param name string the parameter's
---@return string
function job.moment_name(number, moment, name)
  return ("optimizer.%d.%s.%s"):format(number, moment, name)
end

return job
