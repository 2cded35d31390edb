-- Making a model from a preset or a Hugging Face folder. It is always built as meta, so that no
-- weight is drawn only to be replaced, and no more of a file is read than a rank keeps.
local bitsandbytes = require "zlua.models.bitsandbytes"
local check = require "zlua.base.check"
local config_file = require "zlua.models.config_file"
local families = require "zlua.models.families"
local files = require "zlua.io.files"
local loaded = require "zlua.io.loaded"
local native = require "zlua.native"
local origins = require "zlua.models.origin"
local sources = require "zlua.models.source"
local weights = require "zlua.models.weights"

local function describe(name)
  local types, presets = families.names()
  local family = families.of_preset(name)
  if family then return family, family.presets[name], name end
  local source = sources.open(name)
  if not source then
    files.refuse("the model %s is not a folder, a name on the Hub, or a preset (%s)", name, presets)
  end
  ---@cast source -nil
  if not source:fetch("config.json") and source:has("adapter_config.json") then
    files.refuse(
      "%s holds adapters, not a model; name their base model, and give them beside it",
      name
    )
  end
  local path = source:need("config.json")
  local values, text, wrapper = config_file.read(path)
  family = families.of_type(values.model_type)
  if not family then
    local shown = native.json_encode(values.model_type)
    files.refuse(
      "%s: model_type is %.60s, and zlua has only %s; z.models.register adds others",
      path,
      shown,
      types
    )
  end
  return family, --[[@as zlua.Family]]
    values,
    path,
    source,
    text,
    wrapper
end

-- A bare stack of blocks will do, since transformers too would give it a tied head.
local function check_architecture(given, config, origin)
  local own, name = config.architectures[1], type(given) == "table" and given[1] or nil
  local folded = tostring(name):lower()
  if name and folded ~= own:lower() and folded ~= config.model_type:gsub("_", "") .. "model" then
    files.refuse("%s: architectures has %.60s, and zlua has only %s", origin, tostring(name), own)
  end
end

-- For plans, which read no weights.
local function assume_stored_dtype(model, dtype, has_files)
  if dtype ~= "bfloat16" and dtype ~= "float16" then dtype = has_files and "float32" or nil end
  for _, parameter in model:named_parameters() do
    loaded.note(parameter, dtype)
  end
end

---A preset with random weights, or a model from a Hugging Face folder or the Hub. Inside
---`z.init { device = "meta" }` it has no values until `z.shard` gives each rank its own.
---@param name string
---@param options { dropout: number?, recompute: boolean|integer|nil, weights: boolean?, router_loss: number? }?
---@return zlua.Module
return function(name, options)
  local caller = "z.models.load"
  check.that(
    type(name) == "string",
    name,
    caller,
    "the model",
    "a preset, a folder or a name on the Hub"
  )
  options = check.options(options, caller, "dropout", "recompute", "weights", "router_loss")
  local recompute = options.recompute == true and 2 ^ 52 or options.recompute or 0
  check.that(
    type(recompute) == "number" and recompute >= 0,
    recompute,
    caller,
    "recompute",
    "true, false or a number of blocks"
  )
  local family, values, origin, source, text, wrapper = describe(name)
  local is_quantized = bitsandbytes.check(values, origin)
  local config = family.configure(values, origin)
  check_architecture(values.architectures, config, origin)
  for _, key in ipairs(options.dropout and family.dropouts or {}) do
    config[key] = check.number(options.dropout, caller, "dropout", 0, 1)
  end
  local model = native.with_meta(true, family.Model, config)
  if check.number(options.router_loss or 0, caller, "router_loss", 0) > 0 then
    if not model.router_loss then
      files.refuse("%s has no experts for a router loss to balance", name)
    end
    model.router_loss = options.router_loss
  end
  if source and check.boolean(options.weights, caller, "weights", true) then
    native.with_meta(true, weights.attach, model, family, source, wrapper)
  else
    if native.is_dry() then
      assume_stored_dtype(model, values.dtype or values.torch_dtype, source)
    end
    if is_quantized then bitsandbytes.assume(model, family, values) end
  end
  model._origin = origins.read(source, family.configure(values, origin))
  model._origin.config_text, model._origin.wrapper = text, wrapper
  model._origin.dropout = options.dropout
  local generation = model._origin.generation or {}
  model._origin.stop_ids = origins.stop_ids_in(generation.eos_token_id or config.eos_token_id)
  model.stop_ids = origins.join_ids(model._origin.stop_ids, {})
  if source then
    local edition = source:seal("model", model.weight_files, native.is_meta_mode())
    model.source_name, model.folder, model.tokenizer = name, source.folder, model._origin.tokenizer
    model._origin.fingerprint = edition.fingerprint
    loaded.note_edition(model.weight_files and model:parameters() or {}, edition)
  end
  model.recomputable = 0
  for _, module in model:named_modules() do
    if module.recompute ~= nil then
      model.recomputable = model.recomputable + 1
      module.recompute = model.recomputable <= recompute
    end
  end
  if not native.is_meta_mode() then
    for _, parameter in model:named_parameters() do
      native.materialize(parameter)
    end
  end
  return model
end
