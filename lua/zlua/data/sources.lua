-- The files that a path of data stands for: itself, or those of one split in a folder or on the Hub.
local containers = require "zlua.data.containers"
local files = require "zlua.io.files"
local hub = require "zlua.io.hub"
local wording = require "zlua.base.wording"

local sources = {}

---@class zlua.DataSource
---@field name string as the user gave it
---@field kind "rows"|"text"|"tokens"
---@field paths string[]
---@field left_out string[] the names of a folder's other files

local function kind_of(name)
  local kind = containers.kind(name)
  return (kind == "text" or kind == "tokens") and kind or "rows"
end

local splits =
  { val = "validation", valid = "validation", validation = "validation", dev = "validation" }
splits.test = "test"

-- By the first word of the file's name, or of a subfolder's.
local function split_of(name)
  for part in name:lower():gmatch("[^/]+") do
    local split = splits[part:match("^[%a\128-\255]*")]
    if split then return split end
  end
  return "train"
end

-- What the datasets library and the Hub keep beside the data.
local function is_about_data(name)
  name = name:lower():match("[^/]*$")
  if kind_of(name) == "text" then return name:find("^readme") or name:find("^licen[sc]e") end
  return name:find("^dataset_infos?%.json$") or name == "dataset_dict.json"
end

local function filter(names, is_wanted)
  local kept = {}
  for _, name in ipairs(names) do
    kept[#kept + 1] = is_wanted(name) and name or nil
  end
  return kept
end

local function is_rows(name) return kind_of(name) == "rows" and not is_about_data(name) end

-- A folder of text is all data, but a repository also has scripts, pictures and the like.
local function data_among(names, is_repository)
  local has_rows = #filter(names, is_rows) > 0
  if is_repository then
    return filter(
      names,
      has_rows and is_rows
        or function(name) return (name:lower() .. "."):find("%.txt%.") and not is_about_data(name) end
    )
  end
  return has_rows and filter(names, function(name) return not is_about_data(name) end) or names
end

local function of_split(path, names, is_validation)
  for _, split in ipairs(is_validation and { "validation", "test", "train" } or { "train" }) do
    local chosen = filter(names, function(name) return split_of(name) == split end)
    if #chosen > 0 then return chosen end
  end
  local format = "%s has only files to validate or test on (%s); name one to train on it"
  if #names > 0 then files.refuse(format, path, wording.some(names)) end
  return names
end

local function kind_of_all(path, names)
  local kind = names[1] and kind_of(names[1]) or "text"
  for _, name in ipairs(names) do
    local own = kind_of(name)
    if own == "tokens" then
      local format = "a folder holds text or rows, but in %s, %s is a token file; name that file"
      files.refuse(format, path, wording.printable(name))
    elseif own ~= kind then
      local format = "a folder's files must be of one kind, but in %s, %s is %s and %s is %s"
      local first = wording.printable(names[1])
      files.refuse(format, path, first, kind, wording.printable(name), own)
    end
  end
  return kind
end

-- `names` are within the folder, and `locate` gives the path of one.
local function from_folder(path, names, locate, is_repository, is_validation)
  local data = data_among(names, is_repository)
  if #data == 0 and #names > 0 then
    files.refuse("%s has no file of rows or .txt file, but only %s", path, wording.some(names))
  end
  local chosen, is_chosen = of_split(path, data, is_validation), {}
  local source = { name = path, kind = kind_of_all(path, chosen), paths = {} }
  for i, name in ipairs(chosen) do
    source.paths[i], is_chosen[name] = locate(name), true
  end
  source.left_out = filter(names, function(name) return not is_chosen[name] end)
  return source
end

local function from_file(name, path)
  return { name = name, kind = kind_of(path), paths = { path }, left_out = {} }
end

local function from_hub(path, is_validation)
  local id, inner = path:match("^hf://datasets/([^/]+/[^/]+)/*(.-)/*$")
  if not id then
    files.refuse("%s is not of the form hf://datasets/ORG/NAME[@REVISION][/FOLDER]", path)
  end
  local repository, names = hub.open(id, "dataset"), {}
  local prefix = inner == "" and "" or inner .. "/"
  local function fetch(name)
    local fetched, doubt = repository:fetch(name)
    return fetched or files.refuse("%s", doubt or ("%s lists %s, but lacks it"):format(id, name))
  end
  for _, name in ipairs(repository:list()) do
    if name == inner then return from_file(path, fetch(name)) end
    local is_hidden = ("/" .. name):find("/%.", #prefix + 1)
    if name:sub(1, #prefix) == prefix and not is_hidden then
      names[#names + 1] = name:sub(#prefix + 1)
    end
  end
  if #names == 0 and inner ~= "" then
    files.refuse("%s has no %s; it has %s", id, inner, wording.some(repository:list()))
  end
  -- As `files.under` goes through a copy of it.
  table.sort(names, function(a, b) return a:gsub("/", "\0") < b:gsub("/", "\0") end)
  return from_folder(
    path,
    names,
    function(name) return fetch(prefix .. name) end,
    true,
    is_validation
  )
end

---Downloads what is needed of a data set on the Hub.
---@param path string
---@param is_validation boolean whether to take a folder's validation files, or else its test files
---@return zlua.DataSource
function sources.find(path, is_validation)
  if path:find("^hf://") then return from_hub(path, is_validation) end
  local names = files.under(path)
  if names[1] == path then return from_file(path, path) end
  local prefix = path:gsub("/$", "") .. "/"
  for i, name in ipairs(names) do
    names[i] = name:sub(#prefix + 1)
  end
  return from_folder(path, names, function(name) return prefix .. name end, false, is_validation)
end

return sources
