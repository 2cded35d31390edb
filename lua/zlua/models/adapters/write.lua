-- Writing adapters in PEFT's format.
local companions = require "zlua.models.companions"
local config_text = require "zlua.models.config_text"
local execution = require "zlua.execution"
local experts = require "zlua.models.adapters.experts"
local families = require "zlua.models.families"
local files = require "zlua.io.files"
local iteration = require "zlua.execution.iteration"
local loaded = require "zlua.io.loaded"
local native = require "zlua.native"
local origins = require "zlua.models.origin"
local patterns = require "zlua.models.adapters.patterns"
local publish = require "zlua.io.publish"
local read = require "zlua.models.adapters.read"
local safetensors = require "zlua.io.safetensors"
local sites = require "zlua.models.adapters.sites"
local sources = require "zlua.models.source"
local tables = require "zlua.base.tables"
local vocabulary = require "zlua.models.vocabulary"

local function has_adapter(site) return site.kind and site.module.lora_A end

local function adapted_fused(model, all)
  local adapted = {}
  for _, fused in ipairs(model._lora_file.is_fused and experts.fused_parameters(all) or {}) do
    adapted[#adapted + 1] = has_adapter(fused[1][1]) and fused or nil
  end
  return adapted
end

local function write_weights(model, all, path)
  local items, is_fused = {}, model._lora_file.is_fused
  local function add(name, tensor, transposed, dtype)
    items[#items + 1] = {
      path = path,
      name = name,
      tensor = tensor:master(),
      transposed = transposed,
      dtype = dtype,
      must_be_finite = true,
    }
  end
  for _, site in ipairs(all) do
    local module = site.module
    if has_adapter(site) and not (is_fused and site.role == "expert") then
      local a, b, transposed = sites.matrix_names(site, is_fused and site.live or site.stored)
      add(a, module.lora_A, transposed)
      add(b, module.lora_B, transposed)
    end
    for _, field in ipairs(tables.sorted_keys(module.lora_copy or {})) do
      local name = ("%s%s.%s"):format(sites.prefix, site.live, field)
      add(name, module.lora_copy[field], field == "weight" and site.transposed)
    end
  end
  local adapted = adapted_fused(model, all)
  for index, fused in ipairs(adapted) do
    local a_name, b_name = experts.matrix_names(adapted, index)
    local a, b = execution.no_grad(experts.join, fused)
    add(a_name, a)
    add(b_name, b)
  end
  -- The base's files lack these rows, and transformers would draw others.
  local is_written = {}
  for _, site in ipairs(origins.of(model).has_own_vocabulary and { all.embedding, all.head } or {}) do
    local weight = not site.module.lora_copy and site.module.weight
    if weight and not is_written[weight] and (site == all.embedding or model.lm_head) then
      local name = site.live .. (has_adapter(site) and ".base_layer.weight" or ".weight")
      add(sites.prefix .. name, weight, false, loaded.unchanged_as(weight))
      is_written[weight] = true
    end
  end
  safetensors.save(items)
end

-- Names for PEFT that choose just these modules: the last parts, where those reach no others.
local function name_chosen(model, all, is_chosen, is_rival)
  local is_partial, names = {}, {}
  for _, site in ipairs(all) do
    if is_rival(site) and not is_chosen(site) then is_partial[sites.last_part(site)] = true end
  end
  for _, site in ipairs(all) do
    if is_chosen(site) then
      local name = sites.last_part(site)
      -- A vision tower has layers with the same endings.
      if is_partial[name] or tonumber(name) or origins.of(model).wrapper then name = site.live end
      if site.role == "expert" then name = name:gsub("%.%d+(%.[^.]*)$", "%1") end
      names[name] = true
    end
  end
  return tables.sorted_keys(names)
end

local function describe_layers(model, all, members)
  local file, parameters, transposed, is_routed = model._lora_file, {}, false, false
  for _, site in ipairs(all) do
    if has_adapter(site) then
      transposed, is_routed = transposed or site.transposed, is_routed or site.role ~= nil
      parameters[#parameters + 1] = file.is_fused
          and site.role == "router"
          and site.live .. ".weight"
        or nil
    end
  end
  for _, fused in ipairs(adapted_fused(model, all)) do
    parameters[#parameters + 1] = fused.name
  end
  local function is_target(site) return has_adapter(site) and not (file.is_fused and site.role) end
  local function is_extra(site) return file.extras[site.name] end
  local lists = {
    target_modules = name_chosen(
      model,
      all,
      is_target,
      function(site) return site.module.weight end
    ),
    modules_to_save = name_chosen(model, all, is_extra, function() return true end),
    target_parameters = parameters,
  }
  for key, list in pairs(lists) do
    members[key] = members[key] and "null" or nil
    config_text.update(members, { [key] = list[1] and list })
  end
  if members.target_modules == "null" then members.target_modules = "[]" end -- not the family's
  local is_tied = all.head
    and model.lm_head
    and model.lm_head._is_tied
    and not vocabulary.is_untied(model)
  if is_tied or members.ensure_weight_tying then
    members.ensure_weight_tying = tostring(is_tied == true)
  end
  config_text.update(members, {
    fan_in_fan_out = transposed,
    lora_dropout = is_routed and 0 or model.lora_config.lora_dropout, -- or PEFT would refuse them
  })
end

-- Of saved adapters' keys, these would be untrue of the new base or the new lists of modules.
local outdated = { "revision", "layers_to_transform", "layers_pattern", "exclude_modules" }

local function describe(model, all)
  local own, base, revision = model.lora_config, model.source_name, nil
  if origins.of(model).repository and base and base:find("@") then
    base, revision = base:match("^([^@]*)@(.*)$")
  end
  local members = config_text.split(model._lora_file.text or "{}")
  for _, key in ipairs(outdated) do
    members[key] = nil
  end
  for _, key in ipairs(patterns.keys) do -- saved ones keep their text, and so their order
    local values = {}
    for _, entry in ipairs(members[key] and {} or own[key]) do
      values[entry[1]] = entry[2]
    end
    config_text.update(members, { [key] = next(values) and values })
  end
  config_text.update(members, {
    peft_type = "LORA",
    task_type = families.of(model) and "CAUSAL_LM" or nil,
    base_model_name_or_path = base,
    revision = revision,
    r = own.r,
    lora_alpha = own.lora_alpha,
    use_rslora = own.use_rslora,
    bias = "none",
  })
  describe_layers(model, all, members)
  return config_text.join(members) .. "\n"
end

---Collective. A dry run touches no file.
---@param model zlua.Module
---@param folder string
---@param caller string
return function(model, folder, caller)
  local all = sites.list(model)
  if native.is_dry() then
    iteration.run(caller, write_weights, model, all, read.weights_name)
    return
  end
  sources.forget()
  -- A model in the same folder keeps its own tokenizer.
  local is_shared = files.exists(folder .. "/config.json")
  publish(folder, function(staged)
    files.on_first_rank(function()
      if not is_shared then companions.write(model, staged, false) end
    end)
    iteration.run(caller, write_weights, model, all, staged(read.weights_name))
    files.on_first_rank(files.write_text, staged(read.config_name), describe(model, all))
  end, not is_shared and companions.has_name or nil)
end
