-- Files for specs. scripts/test gives each run of a spec file its own TMPDIR and removes it after.
local lfs = require "lfs"
local pl_dir = require "pl.dir"
local pl_path = require "pl.path"

local scratch = {}

-- Returns a new empty folder, or one that holds `files`, a table from relative paths to contents.
-- Each rank gets its own.
function scratch.folder(files)
  local mktemp = assert(io.popen("mktemp -d"))
  local folder = assert(mktemp:read("*l"), "mktemp failed")
  mktemp:close()
  for name, contents in pairs(files or {}) do
    scratch.write(folder .. "/" .. name, contents)
  end
  return folder
end

-- Returns the folder called `name` that all ranks of this run see.
function scratch.shared(name)
  local folder = os.getenv("TMPDIR") .. "/shared-" .. name
  lfs.mkdir(folder)
  return folder
end

-- Writes a file, making its folders, and returns its path.
function scratch.write(path, contents)
  pl_dir.makepath(pl_path.dirname(path))
  local file = assert(io.open(path, "wb"))
  assert(file:write(contents))
  assert(file:close())
  return path
end

function scratch.read(path)
  local file = assert(io.open(path, "rb"))
  local contents = assert(file:read("*a"))
  file:close()
  return contents
end

return scratch
