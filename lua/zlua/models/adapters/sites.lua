-- A model's modules as PEFT sees them in transformers.
local families = require "zlua.models.families"
local files = require "zlua.io.files"
local layers = require "zlua.nn.layers"
local lora = require "zlua.nn.lora"
local Mixture = require("zlua.models.mixture").Mixture
local native = require "zlua.native"
local origins = require "zlua.models.origin"
local own_parameters = require("zlua.nn.module").own_parameters
local tables = require "zlua.base.tables"
local vocabulary = require "zlua.models.vocabulary"

local sites = {}

sites.prefix = "base_model.model." -- of each tensor's name

---A module, and then what is to be done to it.
---@class zlua.Site: zlua.Adaptation
---@field name string in zlua
---@field stored string in a model's files
---@field live string in transformers 5, where every mixture is called mlp
---@field transposed boolean its weight, in files
---@field kind "linear"|"embedding"|nil
---@field mixture zlua.Site? the one that it is, or is in
---@field role "router"|"expert"|nil in that
---@field extra zlua.Site? the module that it is or is in, if that trains whole

---@class zlua.Sites
---@field [integer] zlua.Site in the model's order
---@field embedding zlua.Site? of a built-in model
---@field head zlua.Site? likewise; if it is tied, its module may not be in the model yet

local function stored_as(model, name)
  local family = families.of(model)
  if not family or name == "lm_head" then return name, false end
  local weight_name, transposed = family.stored_as(name .. ".weight")
  return (origins.of(model).wrapper or family).prefix .. weight_name:gsub("%.weight$", ""),
    transposed
end

---@param site zlua.Site
---@param outer zlua.Site?
---@return boolean
function sites.is_inside(site, outer)
  return outer ~= nil and site.name:sub(1, #outer.name + 1) == outer.name .. "."
end

---@param model zlua.Module
---@return zlua.Sites
function sites.list(model)
  local all = {}
  local mixture ---@type zlua.Site the latest
  local embedding = families.of(model) and vocabulary.embedding(model)
  local function add(name, module)
    local site = { module = module, name = name, kind = lora.kind(module) }
    site.stored, site.transposed = stored_as(model, name)
    site.live, all[#all + 1] = site.stored, site
    if sites.is_inside(site, mixture) then
      site.mixture, site.live = mixture, mixture.live .. site.stored:sub(#mixture.stored + 1)
      site.role = module == mixture.module.gate and "router" or "expert"
    elseif getmetatable(module) == Mixture then
      mixture, site.mixture, site.live = site, site, site.stored:gsub("[^.]*$", "mlp", 1)
    end
    if module == embedding then all.embedding = site end
    if embedding and name == "lm_head" then all.head = site end
  end
  for name, module in model:named_modules() do
    add(name, module)
  end
  if embedding and not all.head then
    local head = { weight = embedding.weight, training = model.training, _is_tied = true }
    add("lm_head", setmetatable(head, layers.Linear))
  end
  return all
end

---@param name string
---@param ending string whole parts of a name
---@return boolean
function sites.has_ending(name, ending) return ("." .. name):sub(-#ending - 1) == "." .. ending end

---@param site zlua.Site
---@param ending string
---@return boolean
function sites.is_called(site, ending)
  return sites.has_ending(site.stored, ending) or sites.has_ending(site.live, ending)
end

---@param site zlua.Site
---@return string
function sites.last_part(site) return site.stored:match("[^.]*$") end

---The names of an adapter's A and B in PEFT's file, and whether they are transposed there.
---@param site zlua.Site
---@param name string the layer's
---@return string a
---@return string b
---@return boolean transposed
function sites.matrix_names(site, name)
  name = sites.prefix .. name
  if site.kind == "embedding" then
    return name .. ".lora_embedding_B", name .. ".lora_embedding_A", true
  end
  return name .. ".lora_A.weight", name .. ".lora_B.weight", false
end

---Whether a head is tied to the embedding, and their adapters have one rank and scale.
---@param embedding zlua.Site?
---@param head zlua.Site?
---@return boolean
function sites.could_share(embedding, head)
  if not (head and embedding and head.module._is_tied and head.a and embedding.a) then
    return false
  end
  return head.scale == embedding.scale and head.a:size(1) == embedding.a:size(1)
end

local function own_fields(site)
  local fields, module = {}, site.module
  for key, value in pairs(module) do
    if native.role(value) == "buffer" then
      files.refuse("%s cannot be trained beside adapters, since it has buffers", site.live)
    end
    if native.role(value) == "parameter" then fields[key] = value end
  end
  if #own_parameters(module) > #tables.sorted_keys(fields) then
    files.refuse(
      "%s cannot be trained beside adapters, since it has parameters in a table",
      site.live
    )
  elseif site.role == "expert" then
    local format = "%s cannot be trained beside adapters: PEFT has no such module, as transformers"
    files.refuse(format .. " fuses the experts; give them adapters instead", site.live)
  end
  return next(fields) and fields or nil
end

---Gives `extra` and `copies` to the modules with these endings, and to those inside them.
---@param all zlua.Sites
---@param endings string[]
---@return table<string, boolean> used the endings that reach a parameter
function sites.mark_extras(all, endings)
  local used, outer = {}, nil
  for _, site in ipairs(all) do
    site.extra = sites.is_inside(site, outer) and outer or nil
    for _, ending in ipairs(endings) do
      if site.name ~= "" and sites.is_called(site, ending) and site.module:parameters()[1] then
        site.extra, used[ending] = site.extra or site, true
      end
    end
    outer = site.extra
    site.copies = outer and own_fields(site)
  end
  return used
end

return sites
