-- Files that an export copies, kept from the moment of loading, since by then they may have been
-- moved or replaced. A small one is kept as text, and a large one open.
local files = require "zlua.io.files"
local native = require "zlua.native"

local kept = {}

local longest_text, block = 2 ^ 17, 2 ^ 16

---@class zlua.KeptFile
---@field path string?
---@field text string?
---@field file zlua.File?
---@field digest string? of the open file, which can still be written over

---@param folder string
---@param names string[]
---@return table<string, zlua.KeptFile> by_name
function kept.keep(folder, names)
  local by_name = {}
  for _, name in ipairs(names) do
    local path = folder .. "/" .. name
    local text = files.using(path, "rb", function(file)
      file:read(0) -- a folder opens, but fails here
      local size = file:seek("end") or 0
      file:seek("set")
      return size <= longest_text and (file:read(size) or "")
    end)
    by_name[name] = text and { path = path, text = text }
      or {
        path = path,
        file = files.open(path, "rb"),
        digest = files.need(native.digest_file(path)),
      }
  end
  return by_name
end

---@param original zlua.KeptFile of up to 4 MiB, as files of settings are
---@return string
function kept.read(original)
  if original.text then return original.text end
  original.file:seek("set")
  return original.file:read(2 ^ 22) or ""
end

---@param original zlua.KeptFile
---@param path string
function kept.write(original, path)
  if original.text then
    files.write_text(path, original.text)
    return
  end
  original.file:seek("set")
  files.write_all(path, function() return original.file:read(block) end)
  if files.need(native.digest_file(path)) ~= original.digest then
    local format = "%s was written over after the model was loaded; the export needs it as it was"
    files.refuse(format, original.path)
  end
end

return kept
