---@meta
-- What runtime/embed/host.c adds to zlua.native.

---@class zlua.native
local native = {}

---Hands a line to the host program, which may show it. The library itself never prints.
---@param text string
---@param is_progress boolean? it replaces the last such line, and "" ends the series
function native.notify(text, is_progress) end

---@param name string a file or folder that comes with zlua, such as "scripts/train.lua" or "lua"
---@return string? path
function native.shipped(name) end

---@return string name and version, without starting MPI
function native.mpi_version() end

---@return string path where the CUDA back end is, if it was built
function native.cuda_module() end
