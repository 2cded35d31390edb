-- Ranks must find the same data under one path.
local files = require "zlua.io.files"
local native = require "zlua.native"

local function number_of(hash) return tonumber(hash:sub(1, 13), 16) end

---Collective, though only the first call for a loader compares anything.
---@param loader zlua.Loader
---@param group zlua.ProcessGroup? all ranks by default
return function(loader, group)
  group = group or native.process_group()
  local source = loader.source
  if source.is_agreed or group:size() == 1 or native.is_dry() then return end
  local own = { number_of(native.digest_text(loader.path)), number_of(source.contents()) }
  local all, first_with = native.gather_numbers(group, own, "compare their data"), {}
  for rank = 0, group:size() - 1 do
    local path, contents = all[2 * rank + 1], all[2 * rank + 2]
    local first = first_with[path] or rank
    first_with[path] = first
    if contents ~= all[2 * first + 2] then
      local format = "ranks %d and %d find different data in %s; give each host the same files"
      files.refuse(format, first, rank, path == own[1] and loader.path or "one path")
    end
  end
  source.is_agreed = true
end
