-- The small models of spec/fixtures/, alone and with adapters, and what PyTorch computes from them.
local files = require "zlua.io.files"
local lfs = require "lfs"
local make = require "spec.support.files"
local native = require "zlua.native"
local safetensors = require "zlua.io.safetensors"
local scratch = require "spec.support.scratch"
local z = require "zlua"

local root = require("spec.support.command").root .. "/spec/fixtures/"
local fixtures = { root = root, tokens = root .. "gpt2/tokens.bin", all = {} }

for _, name in ipairs { "gpt2", "llama", "qwen2", "qwen3" } do
  for _, adapted in ipairs { false, name ~= "qwen3" or nil } do
    local adapter = adapted and root .. "adapters/" .. name or nil
    local case = { name = adapted and name .. "+lora" or name, folder = root .. name }
    case.adapter = adapter
    case.expected = files.read_json((adapter or case.folder) .. "/expected.json")
    fixtures.all[#fixtures.all + 1], fixtures[case.name] = case, case
  end
end

fixtures.decoders = {}
for name in
  ([[mistral qwen2-yarn gemma2 gemma3_text gemma3 phi3 phi3-longrope smollm3 olmo2 granite mixtral
  qwen3_moe]]):gmatch("%S+")
do
  local case = { name = name, folder = root .. "decoders/" .. name }
  case.expected, case.router_loss =
    files.read_json(case.folder .. "/expected.json"), name == "mixtral" and 0.5 or nil
  fixtures.decoders[#fixtures.decoders + 1], fixtures[name] = case, case
end

fixtures.peft = {}
for name, base in
  ([[patterns:llama capped:gemma2 tied-adapters:qwen3 tied-copies:qwen2 gpt2-copies:gpt2
  mixtral:mixtral qwen3_moe:qwen3_moe gemma3:gemma3]]):gmatch("(%S+):(%S+)")
do
  local case = { name = name, folder = fixtures[base].folder, adapter = root .. "peft/" .. name }
  case.expected = files.read_json(case.adapter .. "/expected.json")
  fixtures.peft[#fixtures.peft + 1], fixtures.peft[name] = case, case
end

-- Every case has the same ones.
function fixtures.ids() return z.tensor(fixtures.gpt2.expected.ids, { dtype = "int64" }) end

-- A sharded model. The options are tp, stage, blocks, precision, vocabulary, lora, dropout and
-- recompute.
function fixtures.build(case, options)
  options = options or {}
  local loading = {
    dropout = options.dropout or 0,
    recompute = options.recompute,
    router_loss = case.router_loss,
  }
  local model = z.init(
    { device = "meta" },
    function() return z.models.load(case.folder, loading) end
  )
  if options.vocabulary then z.models.resize_vocabulary(model, options.vocabulary) end
  if case.adapter or options.lora then
    z.lora(model, options.lora or { adapter = case.adapter, dropout = options.dropout })
  end
  local ranks = z.dist.Group { tp = options.tp or 1 }
  z.dist.distribute(model, z.models.layout(model), ranks.tp)
  z.shard(model, {
    stage = options.stage,
    blocks = options.blocks,
    chunk_size = "7KiB",
    precision = options.precision or "fp32",
  })
  return model, ranks.dp
end

-- A function that takes make_gpt2.py's steps one by one, and returns their figures.
function fixtures.trainer(model, group, micro_batch, optimizer)
  local matrices, vectors = {}, {}
  for _, parameter in model:named_parameters() do
    if parameter:requires_grad() then
      table.insert(parameter:dim() >= 2 and matrices or vectors, parameter)
    end
  end
  optimizer = optimizer
    or z.optim.AdamW(
      { { params = matrices, weight_decay = 0.1 }, { params = vectors, weight_decay = 0 } },
      { clip = 1 }
    )
  local schedule, step = z.optim.schedule.cosine { lr = 1e-2, warmup = 3, steps = 10 }, 0
  local data = z.data.Loader(
    fixtures.tokens,
    { seq = 16, batch = 6, micro_batch = micro_batch, shuffle = false }
  )
  return function()
    step = step + 1
    local micro_batches, labelled = data:micro_batches(step, group)
    local loss = z.accumulate(micro_batches, function(batch)
      local ids, labels = batch:read()
      return model:loss(ids, labels, { reduction = "sum" }) / labelled
    end, { group = group })
    return { loss = loss, grad_norm = optimizer:step { lr = schedule(step) }, lr = schedule(step) }
  end
end

function fixtures.greedy(model, prompt, tokens)
  return z.models.generate(model, prompt, { temperature = 0, tokens = tokens or 12, stop = {} })
end

function fixtures.names_in(folder)
  local names = {}
  for name in lfs.dir(folder) do
    if name ~= "." and name ~= ".." then names[#names + 1] = name end
  end
  table.sort(names)
  return names
end

-- The dtype, shape and bytes of each tensor in a folder's files, by name.
function fixtures.contents(folder)
  local tensors = {}
  for _, name in ipairs(fixtures.names_in(folder)) do
    if name:find("%.safetensors$") then
      local header, data = make.split_safetensors(scratch.read(folder .. "/" .. name))
      for key, tensor in pairs(native.json_decode(header)) do
        if key ~= "__metadata__" then
          tensor.data_offsets = data:sub(tensor.data_offsets[1] + 1, tensor.data_offsets[2])
          tensors[key] = tensor
        end
      end
    end
  end
  return tensors
end

-- A copy of a model or of adapters, after `change` has had its config and its tensors. Their names
-- lack the prefix "transformer." or "model.".
function fixtures.changed(folder, change)
  local kind = files.exists(folder .. "/config.json") and "" or "adapter_"
  local config, tensors = files.read_json(folder .. "/" .. kind .. "config.json"), {}
  for _, name in ipairs(fixtures.names_in(folder)) do
    if name:find("%.safetensors$") then
      local archive, entries = native.open_safetensors(folder .. "/" .. name)
      for number, entry in ipairs(entries) do
        tensors[entry.name:gsub("^transformer%.", ""):gsub("^model%.", "")] = archive:load(number)
      end
    end
  end
  change(config, tensors)
  local copy, items = scratch.folder { [kind .. "config.json"] = native.json_encode(config) }, {}
  for name, tensor in pairs(tensors) do
    local path = copy .. "/" .. kind .. "model.safetensors"
    items[#items + 1] = { name = name, tensor = tensor, path = path }
  end
  safetensors.save(items)
  return copy
end

-- Compiled traces hold on to objects, and each finalizer in a chain needs a collection.
function fixtures.release()
  jit.flush()
  for _ = 1, 5 do
    collectgarbage()
    native.census()
  end
end

return fixtures
