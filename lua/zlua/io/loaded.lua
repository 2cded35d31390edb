-- Parameters that were loaded from a file. While one is frozen and unchanged, ranks need not agree
-- on it, a half-precision one stays so in its chunk, and a checkpoint can leave it out.
local native = require "zlua.native"

local loaded = {}

local dtypes = setmetatable({}, { __mode = "k" })

---@param parameter zlua.Tensor
---@param dtype string? the one that it has in its file
function loaded.note(parameter, dtype) dtypes[parameter] = dtype end

---Its dtype in its file, if the parameter still has the file's values.
---@param parameter zlua.Tensor
---@return string?
function loaded.unchanged_as(parameter)
  return native.is_unwritten(parameter) and dtypes[parameter] or nil
end

---Likewise, if it is also frozen.
---@param parameter zlua.Tensor
---@return string?
function loaded.frozen_as(parameter)
  return not parameter:requires_grad() and loaded.unchanged_as(parameter) or nil
end

return loaded
