local families = require "zlua.models.families"

local models = {
  load = require "zlua.models.load",
  export = require "zlua.models.export",
  export_adapter = require("zlua.models.adapters").export,
  generate = require "zlua.models.generate",
  register = families.register,
  resize_vocabulary = require("zlua.models.vocabulary").resize,
}

---How `z.dist.distribute` should split one of the built-in models.
---@param model zlua.Module from `z.models.load`
---@return table
function models.layout(model)
  local modes = families.of_model(model, "z.models.layout").layout(model.config)
  modes.lm_head = model.lm_head and { "column", uneven = true } -- a tied one may be adapted
  return modes
end

return models
