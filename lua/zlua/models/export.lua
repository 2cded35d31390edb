-- Writing a model as a Hugging Face folder.
local check = require "zlua.check"
local families = require "zlua.models.families"
local files = require "zlua.io.files"

local iteration = require "zlua.iteration"
local native = require "zlua.native"

local function save_weights(model, family, path)
  local names, tensors, transposed = {}, {}, {}
  for name, parameter in model:named_parameters() do
    local stored_name, flipped = family.stored_as(name)
    local i = #names + 1
    names[i], tensors[i], transposed[i] = family.prefix .. stored_name, parameter:master(), flipped
  end
  local is_writer = native.process_group():rank() == 0
  local _, failure = native.save_safetensors(is_writer and path, names, tensors, transposed)
  files.share_failure(failure)
end

---Collective. Rank 0 writes the files, and none takes its name until all are on the disk.
---@param model zlua.Module from `z.models.load`, sharded or not
---@param folder string
return function(model, folder)
  local caller = "z.models.export"
  local family = families.of_model(model, caller)
  check.that(type(folder) == "string" and folder ~= "", folder, caller, "the folder", "a path")
  local names = {}
  local function temporary(name) return ("%s/.%s.partial"):format(folder, name) end
  local function staged(name)
    names[#names + 1] = name
    return temporary(name)
  end

  local ok, failure = pcall(function()
    files.on_first_rank(function() files.make_folder(folder) end)
    iteration.run(caller, save_weights, model, family, staged("model.safetensors"))
    files.on_first_rank(function()
      for _, name in ipairs(model.tokenizer and model.tokenizer.names or {}) do
        files.copy(model.tokenizer.folder .. "/" .. name, staged(name))
      end
      files.write_json(staged("config.json"), model.config)
      for _, name in ipairs(names) do
        files.need(native.sync_path(temporary(name)))
      end
      for _, name in ipairs(names) do
        local moved, message = os.rename(temporary(name), folder .. "/" .. name)
        if not moved then files.refuse("cannot write %s/%s: %s", folder, name, message) end
      end
      files.need(native.sync_path(folder))
    end)
  end)
  if ok then return end
  for _, name in ipairs(native.process_group():rank() == 0 and names or {}) do
    os.remove(temporary(name))
  end
  error(failure, 0)
end
