-- Checkpoints that resume on any layout.
local checkpoint = { save = require "zlua.checkpoint.save", open = require "zlua.checkpoint.open" }

---Collective. Restores a job from the newest intact checkpoint in a folder.
---@param folder string
---@param job zlua.Job
---@return any state what was saved as `state`, or an empty table if nothing was; nil with no checkpoint
function checkpoint.load(folder, job)
  local found = checkpoint.open(folder)
  if not found then return nil end
  found:restore(job)
  if found.state == nil then return {} end
  return found.state
end

return checkpoint
