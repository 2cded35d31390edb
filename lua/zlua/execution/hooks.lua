-- Lists of hooks. A list is replaced, never changed, so a hook may remove itself as it runs.
local native = require "zlua.native"

local hooks = {}

---Appends to the list at `owner[key]`, which is nil while it is empty.
---@param owner table
---@param key any
---@param entry any
---@param changed fun()? called after the entry is removed
---@return zlua.Hook
function hooks.add(owner, key, entry, changed)
  local list = { unpack(owner[key] or {}) }
  list[#list + 1] = entry
  owner[key] = list
  return native.hook(function()
    local rest = {}
    for _, other in ipairs(owner[key]) do
      if other ~= entry then rest[#rest + 1] = other end
    end
    owner[key] = rest[1] and rest
    if changed then changed() end
  end)
end

return hooks
