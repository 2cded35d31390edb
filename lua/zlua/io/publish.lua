-- Writing a folder's files so that none takes its name until all are on the disk.
local files = require "zlua.io.files"
local native = require "zlua.native"

local subfolder = "additional_chat_templates" -- the only one that a model has

---Collective. `write` gets a function from a file's name to the path to write it at, which rank 0
---must call for each file. The older files for which `is_replaced` holds are removed.
---@param folder string
---@param write fun(staged: fun(name: string): string)
---@param is_replaced? fun(name: string): boolean
return function(folder, write, is_replaced)
  local names = {}
  local function temporary(name) return ("%s/.%s.partial"):format(folder, (name:gsub("/", "."))) end
  local function staged(name)
    if not names[name] then
      names[#names + 1], names[name] = name, true
    end
    return temporary(name)
  end
  local function commit()
    for _, name in ipairs(names) do
      files.need(native.sync_path(temporary(name)))
    end
    -- The last file makes the folder whole, so its older self goes first.
    os.remove(folder .. "/" .. names[#names])
    local present = files.need(native.list_folder(folder))
    for _, name in ipairs(native.list_folder(folder .. "/" .. subfolder) or {}) do
      present[#present + 1] = subfolder .. "/" .. name
    end
    for _, name in ipairs(present) do
      if is_replaced and is_replaced(name) and not names[name] then
        files.need(os.remove(folder .. "/" .. name))
      end
    end
    for _, name in ipairs(names) do
      if name:find("/") then files.make_folder(folder .. "/" .. subfolder) end
      files.need(native.rename(temporary(name), folder .. "/" .. name))
    end
    files.need(native.sync_path(folder))
  end

  local ok, failure = pcall(function()
    files.on_first_rank(files.make_folder, folder)
    write(staged)
    files.on_first_rank(commit)
  end)
  if ok then return end
  for _, name in ipairs(native.process_group():rank() == 0 and names or {}) do
    os.remove(temporary(name))
  end
  error(failure, 0)
end
