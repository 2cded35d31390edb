-- Exports a config's model with random weights in bfloat16, within a budget.
-- Usage: zlua random_folder.lua FOLDER_WITH_CONFIG OUT
local z = require "zlua"

local source, out = arg[1], arg[2]
z.set_device("cpu")
z.memory.configure { ram = "4GiB", spill_dir = source }
local options = { weights = false, dropout = 0 }
local model = z.init({ device = "meta" }, function() return z.models.load(source, options) end)
for _, parameter in model:named_parameters() do
  parameter:requires_grad(false)
end
z.shard(model, { precision = "bf16" })
z.models.export(model, out, { dtype = "bfloat16" })
