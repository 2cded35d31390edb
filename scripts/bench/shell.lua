-- Runs commands, given as lists of words.
local files = require "zlua.io.files"
local process = require "zlua.io.process"

local shell = {}

---@param ... (string|number)[]
---@return boolean succeeded
---@return string output with the errors in it
function shell.try(...)
  -- Unlike os.execute, a pipe lets Ctrl-C reach us too. LuaJIT does not give its status.
  local command = "LC_ALL=C " .. process.quote { ... } .. ' 2>&1 </dev/null; echo " $?"'
  local pipe = files.need(io.popen(command))
  local output, status = pipe:read("*a"):match("^(.*) (%d+)\n$")
  pipe:close()
  return status == "0", ((output or ""):gsub("%s+$", ""))
end

---@param words (string|number)[]
---@return string output
function shell.run(words)
  local succeeded, output = shell.try(words)
  if not succeeded then files.refuse("%s failed:\n%s", words[1], output) end
  return output
end

---Makes a Python environment, unless it already has the folder's requirements. Without the
---optional ones, the peers that need them are reported as not run.
---@param venv string
---@param folder string
---@return string venv
function shell.make_venv(venv, folder)
  local requirements = folder .. "/requirements.txt"
  if not shell.try { "cmp", requirements, venv .. "/requirements.txt" } then
    io.stderr:write("Installing PyTorch and transformers in ", venv, ", which takes several GB\n")
    shell.run { "python3", "-m", "venv", "--clear", venv }
    shell.run { venv .. "/bin/pip", "install", "--quiet", "-r", requirements }
    files.copy(requirements, venv .. "/requirements.txt")
  end
  local optional = folder .. "/requirements-optional.txt"
  if not files.exists(optional) then return venv end
  local installed, output = shell.try { venv .. "/bin/pip", "install", "--quiet", "-r", optional }
  if not installed then io.stderr:write("Cannot install ", optional, ":\n", output, "\n") end
  return venv
end

return shell
