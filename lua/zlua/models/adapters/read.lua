-- Reading adapters in PEFT's format. The tensors say which layers have one, whatever chose them.
local check = require "zlua.base.check"
local config_file = require "zlua.models.config_file"
local experts = require "zlua.models.adapters.experts"
local files = require "zlua.io.files"
local json = require "zlua.io.json"
local native = require "zlua.native"
local origins = require "zlua.models.origin"
local patterns = require "zlua.models.adapters.patterns"
local safetensors = require "zlua.io.safetensors"
local settings = require "zlua.models.settings"
local sites = require "zlua.models.adapters.sites"
local sources = require "zlua.models.source"
local tables = require "zlua.base.tables"
local vocabulary = require "zlua.models.vocabulary"

local read = {
  config_name = "adapter_config.json",
  weights_name = "adapter_model.safetensors",
  pickle_name = "adapter_model.bin",
}

local function is_name(value)
  if type(value) ~= "string" then return "a name" end
end

local function is_fused_name(value)
  for _, ending in ipairs { "gate_up_proj", "down_proj", "gate.weight" } do
    if type(value) == "string" and sites.has_ending(value, ending) then return end
  end
  return "a router's or experts' parameter"
end

local rules = {
  { "peft_type", settings.one_of("LORA") },
  { "r", settings.count(patterns.highest_rank), 8 },
  { "lora_alpha", settings.positive, 8 },
  { "lora_dropout", settings.fraction, 0 },
  { "use_rslora", settings.boolean, false },
  { "bias", settings.one_of("none"), "none" },
  -- The other ways of starting change the base's weights too.
  { "init_lora_weights", settings.one_of(true, false, "gaussian", "eva", "orthogonal") },
  { "rank_pattern", settings.object },
  { "alpha_pattern", settings.object },
  { "modules_to_save", settings.list_of(is_name), {} },
  { "target_parameters", settings.list_of(is_fused_name), {} },
  { "ensure_weight_tying", settings.boolean, false },
}
for key in
  ([[use_dora lora_bias layer_replication use_qalora trainable_token_indices alora_invocation_tokens
  arrow_config use_bdlora kasa_config monteclora_config velora_config]]):gmatch("%S+")
do
  rules[#rules + 1] = { key, settings.absent }
end

local function read_config(source, options)
  local origin = source:need(read.config_name)
  local config = settings.read(files.read_json(origin), rules, origin)
  local text = files.read_text(origin, 2 ^ 20)
  local ordered = json.decode(text)
  for _, key in ipairs(patterns.keys) do
    local order = config[key] and json.keys(ordered[key]) or {}
    config[key] = patterns.read(key, config[key], order, origin)
  end
  for option, key in pairs { rank = "r", alpha = "lora_alpha" } do
    if options[option] and options[option] ~= config[key] then
      local format = "the adapters in %s have %s %g, not %s"
      files.refuse(format, options.adapter, option, config[key], tostring(options[option]))
    end
  end
  for _, option in ipairs { "targets", "extra", unpack(patterns.keys) } do
    if options[option] then
      local what = option == "extra" and "extra modules" or option
      files.refuse("the adapters in %s have their own %s", options.adapter, what)
    end
  end
  return config, text
end

---The tensors of a file, each of which must be taken.
---@class zlua.AdapterFile
---@field path string
---@field unused table<string, zlua.StoredTensor>
local File = {}
File.__index = File

-- What adapts a multimodal model's other parts has no effect on text, and is left out.
local function open(path, wrapper)
  local file = setmetatable({ path = path, unused = {} }, File)
  for _, stored in ipairs(safetensors.list(path)) do
    local name = stored.name ---@type string?
    if wrapper then
      local inner = config_file.unwrap_name((stored.name:gsub("^base_model%.model%.", "")), wrapper)
      name = inner and sites.prefix .. inner:gsub("^model%.", wrapper.prefix)
    end
    if name then file.unused[name] = stored end
  end
  return file
end

---@param name string
---@return zlua.StoredTensor?
function File:remove(name)
  local stored = self.unused[name]
  self.unused[name] = nil
  return stored
end

---@param name string
---@param shape integer[]
---@param transposed boolean?
---@param reason string? what gives it that shape
---@return zlua.Tensor meta
function File:take(name, shape, transposed, reason)
  local stored = files.need(self:remove(name), self.path .. " has no tensor " .. name)
  local options = { dtype = "float32", transposed = transposed }
  return safetensors.read(stored, shape, reason or "the model, with r,", options)
end

local function are_equal(first, second)
  return first.archive:equal(first.number, second.archive, second.number)
end

-- PEFT saves the base's embedding and head too, if they are adapted or have been resized. Their
-- rows, or those of their copies, are then the vocabulary.
local function take_vocabulary(plan, model, all, file)
  local found, sized = {}, nil
  for _, site in ipairs { all.embedding, all.head } do
    local name, weight = sites.prefix .. site.live, site.module.weight
    local stored = file:remove(name .. (site.extra and ".original_module.weight" or ".weight"))
      or file:remove(name .. ".base_layer.weight")
    file:remove(name .. ".modules_to_save.weight") -- the copy, a second time
    if stored and found[weight] and not are_equal(stored, found[weight]) then
      local format = "%s: %s differs from %s, but the model ties them"
      files.refuse(format, file.path, stored.name, found[weight].name)
    end
    found[weight] = stored or found[weight]
    sized = sized or stored or file.unused[name .. ".weight"]
  end
  plan.size, plan.bases = sized and sized.shape[1] or model.vocab_size, {}
  if plan.size < 1 or plan.size > vocabulary.largest then
    files.refuse("%s: %s has %d rows", file.path, sized.name, plan.size)
  end
  if sized then vocabulary.check(model, plan.size, "z.lora") end
  for weight, stored in pairs(found) do
    local shape = { plan.size, weight:size(2) }
    local values = safetensors.read(stored, shape, "the model", { dtype = "float32" })
    plan.bases[weight] = { values = values, dtype = stored.dtype }
  end
end

local function shape_of(plan, all, site, parameter)
  local shape = parameter:shape()
  if site == all.embedding or site == all.head then shape[1] = plan.size end
  return shape
end

local function take_copies(plan, all, file)
  for _, site in ipairs(all) do
    for _, field in ipairs(tables.sorted_keys(site.copies or {})) do
      local name = ("%s%s.%s"):format(sites.prefix, site.live, field)
      if not file.unused[name] then name = ("%s%s.%s"):format(sites.prefix, site.stored, field) end
      local shape = shape_of(plan, all, site, site.copies[field])
      site.copies[field] =
        file:take(name, shape, field == "weight" and site.transposed, "the model")
    end
  end
end

local function take_adapters(plan, all, file)
  local found, keys = {}, {}
  for _, site in ipairs(all) do
    local is_adaptable = site.kind
      and not site.extra
      and not (plan.is_fused and site.role == "expert")
    for _, name in ipairs(is_adaptable and { site.stored, site.live } or {}) do
      local a, b = sites.matrix_names(site, name)
      if file.unused[a] or file.unused[b] then
        found[#found + 1] = { site = site, name = name }
        keys[#found] = plan.is_fused and site.role and site.live .. ".weight" or site.live
        break
      end
    end
  end
  local size_of = patterns.sizer(plan.config, keys)
  for i, each in ipairs(found) do
    local site, rank, scale = each.site, size_of(keys[i])
    local rows, columns = unpack(shape_of(plan, all, site, site.module.weight))
    local a, b, transposed = sites.matrix_names(site, each.name)
    site.a, site.b =
      file:take(a, { rank, columns }, transposed), file:take(b, { rows, rank }, transposed)
    site.scale = scale
  end
end

local function take_fused(config, all, file)
  local adapted, names = {}, {}
  for _, fused in ipairs(experts.fused_parameters(all)) do
    for _, target in ipairs(config.target_parameters) do
      if sites.has_ending(fused.name, target) and adapted[#adapted] ~= fused then
        adapted[#adapted + 1], names[#names + 1] = fused, fused.name
      end
    end
  end
  local size_of = patterns.sizer(config, names)
  for index, fused in ipairs(adapted) do
    local rank, scale = size_of(fused.name)
    local rows, columns = unpack(fused[1][1].module.weight:shape())
    local a, b = experts.matrix_names(adapted, index)
    local ranks = rank * #fused
    experts.split(
      fused,
      file:take(a, { ranks, columns }),
      file:take(b, { rows * #fused[1], ranks }),
      scale
    )
  end
end

-- With ensure_weight_tying the head follows the embedding, and the file has their values twice. PEFT
-- ignores the setting if it does not know the embedding by its name, so the values decide.
local function shares_copy(all, file)
  local own = file.unused[sites.prefix .. all.head.live .. ".weight"]
  local other = file.unused[sites.prefix .. all.embedding.live .. ".weight"]
  return all.embedding.extra and own and other and are_equal(own, other)
end

local function values_of(meta)
  local values = native.with_meta(true, native.parameter, meta)
  native.materialize(values)
  return values:detach()
end

local function shares_adapter(embedding, head)
  if not sites.could_share(embedding, head) then return false end
  return native.is_dry() or values_of(embedding.a):ne(values_of(head.a)):sum():item() == 0
end

---Gives the sites their saved values. The model is not changed.
---@param model zlua.Module
---@param all zlua.Sites
---@param options zlua.LoraOptions
---@return zlua.LoraPlan
function read.plan(model, all, options)
  local name = options.adapter
  check.that(type(name) == "string", name, "z.lora", "adapter", "a folder or a name on the Hub")
  ---@cast name string
  local source = files.need(sources.open(name), ("the adapter %s is not a folder"):format(name))
  local config, text = read_config(source, options)
  if not source:fetch(read.weights_name) and source:has(read.pickle_name) then
    files.refuse("%s has its adapters only as a pickle, and zlua reads only safetensors", name)
  end
  local file = open(source:need(read.weights_name), origins.of(model).wrapper)
  local plan = { config = config, text = text, source = source, path = file.path }
  plan.is_fused = config.target_parameters[1] ~= nil
  local is_tied = config.ensure_weight_tying and all.head and all.head.module._is_tied
  sites.mark_extras(all, config.modules_to_save)
  local has_one_copy = is_tied and shares_copy(all, file)
  if has_one_copy then
    all.head.extra, all.head.copies = all.head, { weight = all.head.module.weight }
  end
  if all.head then take_vocabulary(plan, model, all, file) end
  take_copies(plan, all, file)
  if plan.is_fused then take_fused(config, all, file) end
  take_adapters(plan, all, file)
  local left = tables.sorted_keys(file.unused)[1]
  if left then
    files.refuse("%s has a tensor %s, which adapts no layer of this model", file.path, left)
  end
  if has_one_copy then all.head.copies = all.embedding.copies end
  if is_tied and shares_adapter(all.embedding, all.head) then
    all.head.a, all.head.b = all.embedding.a, all.embedding.b
  end
  return plan
end

return read
