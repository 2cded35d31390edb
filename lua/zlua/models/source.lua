-- Where a model's or an adapter's files are: a folder, or a repository on the Hub.
local files = require "zlua.io.files"
local hub = require "zlua.io.hub"
local native = require "zlua.native"

---@class zlua.Source
---@field name string as the user gave it
---@field folder string
---@field fetch fun(self: zlua.Source, name: string): string?, string? a file's path; or nil, and perhaps why the Hub could not be asked
---@field has fun(self: zlua.Source, name: string): boolean downloads nothing
---@field need fun(self: zlua.Source, name: string): string a path whose reading will say what is wrong

local function fetch_local(self, name)
  local path = self.folder .. "/" .. name
  return files.exists(path) and path or nil
end

local function has_local(self, name) return fetch_local(self, name) ~= nil end

local function need(self, name)
  local path, doubt = self:fetch(name)
  if doubt then files.refuse("%s", doubt) end
  -- The folder of a run is easily given in place of the one inside it.
  for _, inner in ipairs(path and {} or { "model", "adapter" }) do
    if has_local(self, inner .. "/" .. name) then
      files.refuse("%s has no %s; did you mean %s/%s?", self.name, name, self.folder, inner)
    end
  end
  return path or self.folder .. "/" .. name
end

---@param name string
---@return zlua.Source? source nil if the name is neither
return function(name)
  if native.path_kind(name) == "folder" then
    local folder = name:gsub("(.)/+$", "%1")
    return { name = name, folder = folder, fetch = fetch_local, has = has_local, need = need }
  end
  -- A path into a folder that is here is a mistyped one, and no reason to ask the network.
  if not hub.is_name(name) or files.exists(name:match("^[^/]*")) then return nil end
  local repository = hub.open(name)
  return {
    name = name,
    folder = repository.folder,
    fetch = function(_, file) return repository:fetch(file) end,
    has = function(_, file) return repository:has(file) end,
    need = need,
  }
end
