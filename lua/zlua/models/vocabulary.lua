-- A built-in model's embedding and head, which have a row for each token, and may be tied.
local check = require "zlua.base.check"
local context = require "zlua.nn.context"
local families = require "zlua.models.families"
local loaded = require "zlua.io.loaded"
local lora = require "zlua.nn.lora"
local native = require "zlua.native"
local origins = require "zlua.models.origin"

local vocabulary = {}

vocabulary.largest = 2 ^ 24 -- that loading takes

---@param model zlua.Module a built-in one
---@return zlua.Module
---@return string name
function vocabulary.embedding(model)
  local name = assert(families.of(model)).tied.embedding:match("^[^.]*")
  return model[name], name
end

---Refuses what cannot be given that many rows.
---@param model zlua.Module
---@param size integer
---@param caller string
function vocabulary.check(model, size, caller)
  local weight, padding = vocabulary.embedding(model).weight, model.config.pad_token_id
  if weight:spec():is_shard() or native.is_sharded(weight) then
    local format = "%s: the embedding is already split over ranks; do this before z.shard and "
    check.fail(format .. "z.dist.distribute", caller)
  elseif
    size < model.vocab_size
    and type(padding) == "number"
    and math.abs(padding + 0.5) > size
  then
    check.fail("%s: pad_token_id (%d) would be outside a vocabulary of %d", caller, padding, size)
  end
end

---Gives the embedding and the head `size` rows. Each keeps its own, unless it is given others.
---@param model zlua.Module
---@param size integer
---@param given table<zlua.Tensor, { values: zlua.Tensor, dtype: string }> by old weight: meta values, and their dtype in a file
function vocabulary.replace(model, size, given)
  local made = {}
  for _, layer in ipairs { vocabulary.embedding(model), model.lm_head } do
    local old = layer.weight
    if not made[old] and (given[old] or size ~= old:size(1)) then
      -- New rows fit the file's dtype too, so a frozen weight can stay in it.
      local dtype = given[old] and given[old].dtype or loaded.unchanged_as(old)
      local values = given[old] and given[old].values
        or native.resized(old, size, dtype or "float32")
      made[old] = native.with_meta(true, context.Parameter, values)
      made[old]:requires_grad(old:requires_grad())
      if old:device() ~= "meta" then native.materialize(made[old]) end
      loaded.note(made[old], dtype)
      origins.of(model).has_own_vocabulary = true
    end
    layer.weight = made[old] or old
  end
  model.vocab_size, model.config.vocab_size = size, size
end

---Gives a model this many token ids. New rows of its embedding and head start at the mean of the old.
---@param model zlua.Module from `z.models.load`, meta or not, before `z.lora` and `z.shard`
---@param size integer
---@return zlua.Module model
function vocabulary.resize(model, size)
  local caller = "z.models.resize_vocabulary"
  families.of_model(model, caller)
  check.integer(size, caller, "the size", 1, vocabulary.largest)
  if model.lora_config then check.fail("%s: the model has adapters; resize it first", caller) end
  vocabulary.check(model, size, caller)
  vocabulary.replace(model, size, {})
  return model
end

local function trained_weight(layer) return (layer.lora_copy or layer).weight end

---Whether adapters or copies have made a tied head differ from the embedding.
---@param model zlua.Module
---@return boolean
function vocabulary.is_untied(model)
  local embedding, head = vocabulary.embedding(model), model.lm_head
  if not (head and head._is_tied) then return false end
  return trained_weight(embedding) ~= trained_weight(head) or embedding.lora_B ~= head.lora_B
end

---The parameters of the model that its adapters and copies make of it.
---@param model zlua.Module a built-in one
---@return { name: string, parameter: zlua.Tensor, adjust: function? }[] parameters with any `lora.merger`
function vocabulary.merged_parameters(model)
  local embedding, embedding_name = vocabulary.embedding(model)
  local head, adapted, merged = model.lm_head, lora.layers(model), {}
  local function add(name, parameter)
    local layer = adapted[name:match("^(.*)%.weight$")]
    merged[#merged + 1] =
      { name = name, parameter = parameter, adjust = layer and lora.merger(layer) }
  end
  local is_listed = {} -- a weight that the two share has only one of their names
  if head and head._is_tied then
    add(embedding_name .. ".weight", trained_weight(embedding))
    if vocabulary.is_untied(model) then add("lm_head.weight", trained_weight(head)) end
    is_listed[trained_weight(embedding)], is_listed[trained_weight(head)] = true, true
  end
  for _, base in ipairs(lora.base_parameters(model, true)) do
    if not is_listed[base.parameter] then add(base.name, base.parameter) end
  end
  return merged
end

return vocabulary
