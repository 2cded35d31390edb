-- z.lora, and adapters in PEFT's format.
local check = require "zlua.check"
local companions = require "zlua.models.companions"
local config_file = require "zlua.models.config_file"
local config_text = require "zlua.models.config_text"
local families = require "zlua.models.families"
local files = require "zlua.io.files"
local is_module = require("zlua.nn.module").is_module
local iteration = require "zlua.iteration"
local loaded = require "zlua.io.loaded"
local lora = require "zlua.nn.lora"
local native = require "zlua.native"
local origins = require "zlua.models.origin"
local publish = require "zlua.io.publish"
local safetensors = require "zlua.io.safetensors"
local settings = require "zlua.models.settings"
local sources = require "zlua.models.source"

local adapters = {}

local config_name, weights_name = "adapter_config.json", "adapter_model.safetensors"
local pickle_name = "adapter_model.bin"
adapters.file_names = { config_name, weights_name, pickle_name }

local highest_rank = 2 ^ 16

local rules = {
  { "peft_type", settings.one_of("LORA") },
  { "r", settings.count(highest_rank), 8 },
  { "lora_alpha", settings.positive, 8 },
  { "lora_dropout", settings.fraction, 0 },
  { "use_rslora", settings.boolean, false },
  { "bias", settings.one_of("none"), "none" },
  -- The other ways of starting change the base's weights too.
  { "init_lora_weights", settings.one_of(true, false, "gaussian", "eva", "orthogonal") },
}
for key in
  ([[use_dora lora_bias rank_pattern alpha_pattern modules_to_save layer_replication use_qalora
  trainable_token_indices target_parameters alora_invocation_tokens arrow_config use_bdlora
  kasa_config monteclora_config velora_config]]):gmatch("%S+")
do
  rules[#rules + 1] = { key, settings.absent }
end

-- A layer's name in transformers, and whether its weight is stored transposed.
local function stored_as(model, name)
  local family = families.of(model)
  if not family then return name, false end
  local weight_name, transposed = family.stored_as(name .. ".weight")
  local prefix = (origins.of(model).wrapper or family).prefix
  return prefix .. weight_name:gsub("%.weight$", ""), transposed
end

local function tensor_name(model, name, matrix)
  return ("base_model.model.%s.lora_%s.weight"):format(stored_as(model, name), matrix)
end

-- A built-in model's head is fused with the loss, which would pass its adapter by.
local function candidates(model)
  local found = {}
  for name, module in model:named_modules() do
    if lora.is_adaptable(module) and not (module == model.lm_head and families.of(model)) then
      found[#found + 1] = { layer = module, name = name }
    end
  end
  return found
end

local function ending(name) return name:match("[^.]*$") end

local function choose(model, targets)
  local all, chosen, used, endings = candidates(model), {}, {}, {}
  for _, candidate in ipairs(all) do
    local name, matched = "." .. stored_as(model, candidate.name), false
    for _, target in ipairs(targets) do
      check.that(type(target) == "string", target, "z.lora", "each target", "a name")
      if target == "all-linear" or name:sub(-#target - 1) == "." .. target then
        matched, used[target] = true, true
      end
    end
    if matched then chosen[#chosen + 1] = candidate end
    if not endings[ending(name)] then
      endings[#endings + 1], endings[ending(name)] = ending(name), true
    end
  end
  for _, target in ipairs(targets) do
    if not used[target] then
      local format = "the LoRA target '%s' matches no layer that can be adapted; those are %s"
      files.refuse(format, target, endings[1] and table.concat(endings, ", ") or "none")
    end
  end
  return chosen
end

local function fresh(model, options)
  local rank = check.integer(options.rank or 8, "z.lora", "rank", 1, highest_rank)
  local family = families.of(model)
  local targets = options.targets or family and family.lora_targets or { "all-linear" }
  check.that(
    type(targets) == "table" and targets[1],
    targets,
    "z.lora",
    "targets",
    "a list of names"
  )
  local chosen = choose(model, targets)
  for _, adapter in ipairs(chosen) do
    adapter.a, adapter.b = lora.initial_values(adapter.layer, rank)
  end
  local alpha = check.number(options.alpha or rank, "z.lora", "alpha", 1e-30)
  return chosen, { r = rank, lora_alpha = alpha, lora_dropout = 0, use_rslora = false }
end

local function open_saved(name)
  check.that(type(name) == "string", name, "z.lora", "adapter", "a folder or a name on the Hub")
  local source = files.need(sources.open(name), ("the adapter %s is not a folder"):format(name))
  local origin = source:need(config_name)
  local config = settings.read(files.read_json(origin), rules, origin)
  if not source:fetch(weights_name) and source:has(pickle_name) then
    files.refuse("%s has its adapters only as a pickle, and zlua reads only safetensors", name)
  end
  local path, text = source:need(weights_name), files.read_text(origin, 2 ^ 20)
  local listed = safetensors.list(path)
  return config, listed, text, source
end

-- The tensors say which layers are adapted, whatever pattern once chose them.
local function saved(model, options)
  local config, listed, text, source = open_saved(options.adapter)
  for option, key in pairs { rank = "r", alpha = "lora_alpha" } do
    if options[option] and options[option] ~= config[key] then
      local format = "the adapters in %s have %s %g, not %s"
      files.refuse(format, options.adapter, option, config[key], tostring(options[option]))
    end
  end
  if options.targets then
    files.refuse("the adapters in %s have their own targets", options.adapter)
  end
  local unused, chosen = {}, {}
  local wrapper = origins.of(model).wrapper
  for _, stored in ipairs(listed) do
    local inner = wrapper
      and config_file.unwrap_name((stored.name:gsub("^base_model%.model%.", "")), wrapper)
    if inner then stored.name = "base_model.model." .. inner:gsub("^model%.", wrapper.prefix) end
    unused[stored.name] = stored
  end
  local function take(adapter, matrix, shape)
    local name = tensor_name(model, adapter.name, matrix)
    local stored = files.need(unused[name], listed[1].path .. " has no tensor " .. name)
    unused[name] = nil
    return safetensors.read(stored, shape, "the model, with r,", { dtype = "float32" })
  end
  for _, adapter in ipairs(candidates(model)) do
    if
      unused[tensor_name(model, adapter.name, "A")] or unused[tensor_name(model, adapter.name, "B")]
    then
      local outputs, inputs = unpack(adapter.layer.weight:shape())
      adapter.a, adapter.b =
        take(adapter, "A", { config.r, inputs }), take(adapter, "B", { outputs, config.r })
      chosen[#chosen + 1] = adapter
    end
  end
  for _, stored in ipairs(listed) do
    if unused[stored.name] then
      files.refuse(
        "%s has a tensor %s, which adapts no linear layer inside this model's blocks",
        stored.path,
        stored.name
      )
    end
  end
  if not chosen[1] then files.refuse("%s holds no adapters", options.adapter) end
  if families.of(model) then origins.take_over(model, source) end
  local is_meta = chosen[1].layer.weight:device() == "meta"
  return chosen, config, text, source:seal("adapter", { listed[1].path }, is_meta)
end

---@class zlua.LoraOptions
---@field rank integer? 8 by default
---@field alpha number? the change is scaled by alpha / rank; the rank by default
---@field targets string[]? how the layers' names end, or "all-linear"
---@field dropout number? on each adapter's input
---@field adapter string? a folder or a name on the Hub, with adapters to start from

---Freezes a model's parameters, and gives its linear layers low-rank adapters to train.
---@param model zlua.Module
---@param options zlua.LoraOptions?
---@return zlua.Module model
function adapters.add(model, options)
  check.that(is_module(model), model, "z.lora", "the model", "a module")
  options = check.options(options, "z.lora", "rank", "alpha", "targets", "dropout", "adapter")
  if model.lora_config then check.fail("z.lora: the model already has adapters") end
  local chosen, config, text, edition = (options.adapter and saved or fresh)(model, options)
  config.lora_dropout =
    check.number(options.dropout or config.lora_dropout, "z.lora", "dropout", 0, 1)
  local scale = config.lora_alpha / (config.use_rslora and math.sqrt(config.r) or config.r)
  lora.attach(model, chosen, scale, config.lora_dropout)
  for _, adapter in ipairs(chosen) do
    loaded.note_edition({ adapter.layer.lora_A, adapter.layer.lora_B }, edition)
  end
  model.lora_config, model._lora_text = config, text
  return model
end

-- Of saved adapters' keys, these would be untrue of the new base or the new list of targets.
local outdated = { "revision", "layers_to_transform", "layers_pattern", "exclude_modules" }

local function describe(model, names)
  local is_partial, targets, transposed = {}, {}, false
  for _, plain in ipairs(candidates(model)) do
    is_partial[ending(plain.name)] = true
  end
  for _, name in ipairs(names) do
    local target
    target, transposed = stored_as(model, name)
    -- A vision tower has layers with the same endings.
    target = (is_partial[ending(name)] or origins.of(model).wrapper) and target or ending(name)
    if not targets[target] then
      targets[#targets + 1], targets[target] = target, true
    end
  end
  local own, base, revision = model.lora_config, model.source_name, nil
  if origins.of(model).repository and base and base:find("@") then
    base, revision = base:match("^([^@]*)@(.*)$")
  end
  local members = config_text.split(model._lora_text or "{}")
  for _, key in ipairs(outdated) do
    members[key] = nil
  end
  config_text.update(members, {
    peft_type = "LORA",
    task_type = families.of(model) and "CAUSAL_LM" or nil,
    base_model_name_or_path = base,
    revision = revision,
    target_modules = targets,
    fan_in_fan_out = transposed,
    r = own.r,
    lora_alpha = own.lora_alpha,
    lora_dropout = own.lora_dropout,
    use_rslora = own.use_rslora,
    bias = "none",
  })
  return config_text.join(members) .. "\n"
end

---Collective. Writes a model's adapters as a folder that PEFT loads.
---@param model zlua.Module
---@param folder string
function adapters.export(model, folder)
  local caller = "z.models.export_adapter"
  check.that(
    is_module(model) and model.lora_config,
    model,
    caller,
    "the model",
    "one that z.lora has adapted"
  )
  check.path(folder, caller, "the folder")
  local trained = lora.trained_base(model)
  if trained[1] then
    files.refuse(
      "%s: the adapters would leave out %s%s, which trained too; z.models.export and "
        .. "z.checkpoint.save keep everything",
      caller,
      trained[1],
      trained[2] and (" and %d more"):format(#trained - 1) or ""
    )
  end
  local adapted, names = lora.layers(model), {}
  for name in model:named_modules() do
    names[#names + 1] = adapted[name] and name or nil
  end
  local function write_weights(staged)
    local items = {}
    for _, name in ipairs(names) do
      for _, matrix in ipairs { "A", "B" } do
        local values = adapted[name]["lora_" .. matrix]:master()
        items[#items + 1] = {
          path = staged(weights_name),
          name = tensor_name(model, name, matrix),
          tensor = values,
          must_be_finite = true,
        }
      end
    end
    iteration.run(caller, safetensors.save, items)
  end
  if native.is_dry() then
    write_weights(tostring)
    return
  end
  sources.forget()
  -- A model in the same folder keeps its own tokenizer.
  local is_shared = files.exists(folder .. "/config.json")
  publish(folder, function(staged)
    files.on_first_rank(function()
      if not is_shared then companions.write(model, staged, false) end
    end)
    write_weights(staged)
    files.on_first_rank(files.write_text, staged(config_name), describe(model, names))
  end, not is_shared and companions.has_name or nil)
end

return adapters
