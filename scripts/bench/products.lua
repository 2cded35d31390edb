-- Lists a model's matrix products for products.c.

-- zlua multiplies by the head in slabs of the CPU's grain. A block's weights are left whole.
local slab_elements = 2621440

local function gpt2(config)
  local width, heads = config.n_embd, config.n_head
  local inner = 4 * width
  local weights = { { width, 3 * width }, { width, width }, { width, inner }, { inner, width } }
  return width, weights, { config.n_layer, heads, heads, width / heads }
end

local function llama(config)
  local width, inner, head = config.hidden_size, config.intermediate_size, config.head_dim
  local heads, groups = config.num_attention_heads, config.num_key_value_heads
  local weights = {
    { width, heads * head },
    { width, groups * head, 2 },
    { heads * head, width },
    { width, inner, 2 },
    { inner, width },
  }
  return width, weights, { config.num_hidden_layers, heads, groups, head }
end

---@param config table a model's config.json
---@return integer[] arguments from LAYERS on
return function(config)
  local width, weights, words = (config.model_type == "gpt2" and gpt2 or llama)(config)
  local function add(inputs, outputs, count)
    if outputs == 0 or count == 0 then return end
    words[#words + 1], words[#words + 2], words[#words + 3] = inputs, outputs, count
  end
  for _, weight in ipairs(weights) do
    add(weight[1], weight[2], words[1] * (weight[3] or 1))
  end
  local classes = config.vocab_size
  local slabs = math.ceil(classes / (math.floor(slab_elements / width / 64) * 64))
  local rows = math.ceil(classes / slabs / 64) * 64
  add(width, rows, math.floor(classes / rows))
  add(width, classes % rows, 1)
  return words
end
