-- z.lora, z.without_adapters and z.models.export_adapter.
local check = require "zlua.base.check"
local experts = require "zlua.models.adapters.experts"
local families = require "zlua.models.families"
local files = require "zlua.io.files"
local is_module = require("zlua.nn.module").is_module
local loaded = require "zlua.io.loaded"
local lora = require "zlua.nn.lora"
local native = require "zlua.native"
local origins = require "zlua.models.origin"
local patterns = require "zlua.models.adapters.patterns"
local read = require "zlua.models.adapters.read"
local sites = require "zlua.models.adapters.sites"
local tables = require "zlua.base.tables"
local vocabulary = require "zlua.models.vocabulary"
local write = require "zlua.models.adapters.write"

local adapters = { file_names = { read.config_name, read.weights_name, read.pickle_name } }

---What z.lora is to do, besides what it has noted on the sites.
---@class zlua.LoraPlan
---@field config table by adapter_config.json's names, with `zlua.Patterns` for the two patterns
---@field text string? of saved adapters' config
---@field source zlua.Source? where they are
---@field path string? of their tensors
---@field is_fused boolean? whether those are for transformers 5's fused experts
---@field size integer? their vocabulary
---@field bases table? their embedding and head, for `vocabulary.replace`

local function names_in(list, option, what)
  check.that(type(list) == "table" and list[1], list, "z.lora", option, "a list of names")
  for _, name in ipairs(list) do
    check.that(type(name) == "string", name, "z.lora", what, "a name")
  end
  return list
end

local function require_used(names, used, format, all, is_offered)
  for _, name in ipairs(names) do
    if not used[name] then
      local endings = {}
      for _, site in ipairs(all) do
        endings[sites.last_part(site)] = is_offered(site) and true or endings[sites.last_part(site)]
      end
      local offered = table.concat(tables.sorted_keys(endings), ", ")
      files.refuse(format, name, offered ~= "" and offered or "none")
    end
  end
end

local function is_adaptable(site) return site.kind and not site.extra end

local function choose(all, targets)
  local chosen, used = {}, {}
  for _, site in ipairs(all) do
    for _, target in ipairs(is_adaptable(site) and targets or {}) do
      local is_linear = site.kind == "linear" and site ~= all.head
      if target == "all-linear" and is_linear or sites.is_called(site, target) then
        used[target], chosen[#chosen + 1] = true, chosen[#chosen] ~= site and site or nil
      end
    end
  end
  local format = "the LoRA target '%s' matches no layer that can be adapted; those are %s"
  require_used(targets, used, format, all, is_adaptable)
  return chosen
end

local function fresh_config(options)
  local rank = check.integer(options.rank or 8, "z.lora", "rank", 1, patterns.highest_rank)
  local alpha = check.number(options.alpha or rank, "z.lora", "alpha", 1e-30)
  ---@type table<string, any>
  local config = { r = rank, lora_alpha = alpha, lora_dropout = 0, use_rslora = false }
  for _, key in ipairs(patterns.keys) do
    local values = options[key] or {}
    check.that(type(values) == "table", values, "z.lora", key, "a table of numbers by pattern")
    config[key] = patterns.read(key, values, tables.sorted_keys(values), "z.lora")
  end
  return config
end

local function require_matched(config, names)
  for _, key in ipairs(patterns.keys) do
    for _, entry in ipairs(config[key]) do
      if not next(patterns.match({ [key] = { entry } }, key, names)) then
        local format = "%s has '%.60s', which matches no adapted layer; the first is %s"
        files.refuse(format, key, entry[1], names[1])
      end
    end
  end
end

local function fresh(model, all, options)
  local config, family, names = fresh_config(options), families.of(model), {}
  if options.extra then
    local used = sites.mark_extras(all, names_in(options.extra, "extra", "each extra module"))
    local format = "the extra module '%s' matches none that has parameters; those are %s"
    require_used(
      options.extra,
      used,
      format,
      all,
      function(site) return site.role ~= "expert" and site.module.weight end
    )
  end
  local targets = options.targets or family and family.lora_targets or { "all-linear" }
  local chosen = choose(all, names_in(targets, "targets", "each target"))
  for i, site in ipairs(chosen) do
    names[i] = site.live
  end
  require_matched(config, names)
  local size_of = patterns.sizer(config, names)
  for _, site in ipairs(chosen) do
    local rank, scale = size_of(site.live)
    site.scale, site.a, site.b = scale, lora.initial_values(site.module, rank)
  end
  if sites.could_share(all.embedding, all.head) then
    all.head.a, all.head.b = all.embedding.a, all.embedding.b
  end
  return { config = config }
end

local function list_changes(all)
  local changes = {}
  for _, site in ipairs(all) do
    if site.a or site.copies then
      if site.module.lora_switch then check.fail("z.lora: %s already has adapters", site.name) end
      for _, parameter in ipairs(site.module:parameters()) do
        if parameter:spec():is_shard() or native.is_sharded(parameter) then
          local format = "z.lora: %s is already split over ranks; add adapters before z.shard and "
          check.fail(format .. "z.dist.distribute", site.name)
        end
      end
      changes[#changes + 1] = site
    end
  end
  return changes
end

-- A built-in model takes what came with saved adapters.
local function take_over(model, plan, edition)
  local origin = origins.of(model)
  origins.take_over(model, plan.source)
  vocabulary.replace(model, plan.size, plan.bases)
  if next(plan.bases) and model.weight_files then -- a checkpoint leaves those out, as frozen
    origin.fingerprint = origin.fingerprint .. " " .. edition.fingerprint
  end
end

-- A tied head becomes a layer of the model once it could differ from the embedding.
local function add_tied_head(model, embedding, head)
  if head.module._is_tied and (head.a or head.copies or embedding.a or embedding.copies) then
    head.module.weight, model.lm_head = embedding.module.weight, head.module
  end
end

---@class zlua.LoraOptions
---@field rank integer? 8 by default
---@field alpha number? the change is scaled by alpha / rank; the rank by default
---@field targets string[]? how the layers' names end, or "all-linear"
---@field extra string[]? how the names end of modules to train whole, as copies
---@field rank_pattern table<string, integer>? other ranks, by regular expression
---@field alpha_pattern table<string, number>? other alphas, likewise
---@field dropout number? on each linear adapter's input
---@field adapter string? a folder or a name on the Hub, with adapters to start from

---Freezes a model's parameters, and gives some of its layers low-rank adapters to train.
---@param model zlua.Module
---@param options zlua.LoraOptions?
---@return zlua.Module model
function adapters.add(model, options)
  check.that(is_module(model), model, "z.lora", "the model", "a module")
  options = check.options(
    options,
    "z.lora",
    "rank",
    "alpha",
    "targets",
    "extra",
    "rank_pattern",
    "alpha_pattern",
    "dropout",
    "adapter"
  )
  if model.lora_switch then check.fail("z.lora: the model already has adapters") end
  local all = sites.list(model)
  for _, site in ipairs(all) do -- a part that was adapted by itself stays as it is
    if site.module.lora_switch then site.kind = nil end
  end
  local plan = (options.adapter and read.plan or fresh)(model, all, options)
  local config, changes, edition = plan.config, list_changes(all), nil
  if not changes[1] then files.refuse("%s holds no adapters", options.adapter) end
  if not plan.is_fused then experts.check_convertible(all, config) end
  config.lora_dropout =
    check.number(options.dropout or config.lora_dropout, "z.lora", "dropout", 0, 1)
  if plan.source then
    local is_meta = changes[1].module:parameters()[1]:device() == "meta"
    edition = plan.source:seal("adapter", { plan.path }, is_meta)
    if all.head then take_over(model, plan, edition) end
  end
  if all.head then add_tied_head(model, all.embedding, all.head) end
  local switch, added = lora.attach(model, changes, config.lora_dropout)
  loaded.note_edition(added, edition)
  local extras = {}
  for _, site in ipairs(all) do
    extras[site.name] = site.extra == site or nil
  end
  model.lora_config, model.lora_switch = config, switch
  model._lora_file = { text = plan.text, is_fused = plan.is_fused, extras = extras }
  return model
end

local function check_adapted(model, caller)
  local is_adapted = is_module(model) and model.lora_config
  check.that(is_adapted, model, caller, "the model", "one that z.lora has adapted")
end

---Calls `fn(...)`, within which the model computes what its base does. Other coroutines are not
---affected, and what is recomputed later runs as it first did.
---@param model zlua.Module one that `z.lora` has adapted
---@param fn function|zlua.Module
---@param ... any
---@return any ...
function adapters.without(model, fn, ...)
  check_adapted(model, "z.without_adapters")
  return lora.without(model.lora_switch, check.callable(fn, "z.without_adapters", "the body"), ...)
end

---Collective. Writes a model's adapters as a folder that PEFT loads.
---@param model zlua.Module
---@param folder string
function adapters.export(model, folder)
  local caller = "z.models.export_adapter"
  check_adapted(model, caller)
  check.path(folder, caller, "the folder")
  local trained = lora.trained_base(model)
  if trained[1] then
    files.refuse(
      "%s: the adapters would leave out %s%s, which trained too; z.lora's extra trains a module "
        .. "with them, and z.models.export and z.checkpoint.save keep everything",
      caller,
      trained[1],
      trained[2] and (" and %d more"):format(#trained - 1) or ""
    )
  end
  write(model, folder, caller)
end

return adapters
