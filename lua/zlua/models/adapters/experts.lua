-- Adapters on mixtures of experts. transformers 5 fuses a block's experts into two parameters. PEFT
-- saves an adapter for each of those, and converts ones that were saved for each expert.
local files = require "zlua.io.files"
local native = require "zlua.native"
local patterns = require "zlua.models.adapters.patterns"
local sites = require "zlua.models.adapters.sites"
local z = require "zlua.tensor"

local experts = {}

---One of those parameters.
---@class zlua.FusedParameter
---@field name string
---@field holder string the name of its module
---@field [integer] zlua.Site[] for each expert, the layers whose rows it has

---Each mixture's gate_up_proj and then its down_proj.
---@param all zlua.Sites
---@return zlua.FusedParameter[]
function experts.fused_parameters(all)
  local site_of, found = {}, {}
  for _, site in ipairs(all) do
    site_of[site.module] = site
  end
  for _, site in ipairs(all) do
    if site.mixture == site then
      local holder = site.live .. ".experts"
      local gate_up = { name = holder .. ".gate_up_proj", holder = holder }
      local down = { name = holder .. ".down_proj", holder = holder }
      for number, expert in ipairs(site.module.experts) do
        local names = expert.names
        gate_up[number] =
          { site_of[expert.gate_up_proj or expert[names.gate]], site_of[expert[names.up]] }
        down[number] = { site_of[expert[names.down]] }
      end
      found[#found + 1], found[#found + 2] = gate_up, down
    end
  end
  return found
end

local function require_beside(site, other)
  if not site.a or other.a then return end
  local format = "PEFT could not load an adapter on %s with none on %s, since transformers fuses "
  files.refuse(format .. "the experts; adapt that too", site.stored, other.stored)
end

---Refuses adapters for each expert that PEFT could not convert, or would scale otherwise.
---@param all zlua.Sites
---@param config table
function experts.check_convertible(all, config)
  local names, parameters = {}, experts.fused_parameters(all)
  for index, fused in ipairs(parameters) do
    local first = fused[1][1]
    for _, layers in ipairs(fused) do
      for _, site in ipairs(layers) do
        require_beside(first, site)
        require_beside(site, first)
      end
    end
    -- It converts those of gate and up to names that are right only inside down's.
    if index % 2 == 1 then require_beside(first, parameters[index + 1][1][1]) end
    if first.a and fused[1][2] and config.use_rslora then
      files.refuse("use_rslora scales %s otherwise once transformers has fused it", first.stored)
    end
    names[#names + 1] = first.a and fused.name
  end
  for _, site in ipairs(all) do
    if site.a and site.role then
      names[#names + 1], names[#names + 2] = site.stored, site.live
      names[#names + 1] = site.role == "router" and site.live .. ".weight" or nil
    end
  end
  for _, key in ipairs(patterns.keys) do
    local entries = patterns.match(config, key, names)
    for _, name in ipairs(names) do
      if entries[name] then
        local format = "%s has '%.60s', which matches %s; PEFT would not keep to that in a mixture"
        files.refuse(format .. " of experts", key, entries[name][1], name)
      end
    end
  end
end

---Where the adapters of these parameters are in PEFT's file. A holder's second wraps its first.
---@param adapted zlua.FusedParameter[]
---@param index integer
---@return string a
---@return string b
function experts.matrix_names(adapted, index)
  local holder, following = adapted[index].holder, adapted[index + 1]
  local inner = following and following.holder == holder and ".base_layer" or ""
  local a, b = sites.matrix_names(adapted[index][1][1], holder .. inner)
  return a, b
end

---Deals a fused adapter out to the experts' layers. An expert's gate and up then share their A.
---@param fused zlua.FusedParameter
---@param a zlua.Tensor meta, [experts * rank, inputs]
---@param b zlua.Tensor meta, [outputs, rank * experts]
---@param scale number
function experts.split(fused, a, b, scale)
  local rank = a:size(1) / #fused
  for number, layers in ipairs(fused) do
    local own_a = native.part_of(a, (number - 1) * rank + 1, rank, 1, 1)
    local rows = b:size(1) / #layers
    for i, site in ipairs(layers) do
      site.a, site.scale = own_a, scale
      site.b = native.part_of(b, (i - 1) * rows + 1, rows, number, #fused)
    end
  end
end

---Collective. The reverse of `experts.split`, from the parameters.
---@param fused zlua.FusedParameter
---@return zlua.Tensor a
---@return zlua.Tensor b
function experts.join(fused)
  local as, bs = {}, {}
  for number, layers in ipairs(fused) do
    local parts = {}
    as[number] = layers[1].module.lora_A:master():clone()
    for i, site in ipairs(layers) do
      parts[i] = site.module.lora_B:master():clone()
    end
    bs[number] = z.cat(parts, 1)
  end
  return z.cat(as, 1), z.stack(bs, 3):flatten(2)
end

return experts
