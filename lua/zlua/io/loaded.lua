-- Parameters that were loaded from a file. While one is frozen and unchanged, ranks need not agree
-- on it, a half-precision one stays so in its chunk, and a checkpoint can leave it out.
local files = require "zlua.io.files"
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

-- Meta tensors, which hold no bytes but may keep a file open.
local originals = setmetatable({}, { __mode = "k" })

---Remembers how to make a meta parameter's values again, in case it is quantized.
---@param parameter zlua.Tensor
function loaded.note_original(parameter)
  if parameter:device() == "meta" and parameter:dim() == 2 and not parameter:spec():is_shard() then
    originals[parameter] = native.parameter(parameter)
  end
end

---A quantized parameter's values from before, as a meta tensor, if its file has them. Random ones
---do not count, since a checkpoint may bring the codes of others.
---@param parameter zlua.Tensor
---@return zlua.Tensor?
function loaded.original(parameter)
  return native.encoding(parameter) and loaded.unchanged_as(parameter) and originals[parameter]
    or nil
end

---For a parameter that can no longer be quantized.
---@param parameter zlua.Tensor
function loaded.settle(parameter) originals[parameter] = loaded.original(parameter) end

---The files that one load found.
---@class zlua.Edition
---@field name string
---@field commit string? on the Hub
---@field fingerprint string? of the weights
---@field is_read boolean? into chunks

local editions = setmetatable({}, { __mode = "k" })

---@param parameters zlua.Tensor[]
---@param edition zlua.Edition?
function loaded.note_edition(parameters, edition)
  for _, parameter in ipairs(parameters) do
    editions[parameter] = edition
  end
end

local function has_same_text(group, text)
  local own = { native.digest_text(text):byte(1, -1) }
  for i, byte in ipairs(native.gather_numbers(group, own, "compare the files that they loaded")) do
    if byte ~= own[(i - 1) % #own + 1] then return false end
  end
  return true
end

---Collective, before ranks fill their shards. Refuses if they would do so from different files.
---@param parameters zlua.Tensor[]
---@param groups zlua.ProcessGroup[]
function loaded.require_same_files(parameters, groups)
  if native.is_dry() then return end
  local seen, texts, names = {}, {}, {}
  for _, parameter in ipairs(parameters) do
    local edition = editions[parameter]
    -- The other parameters take the first rank's values.
    if
      edition
      and not seen[edition]
      and (parameter:device() == "meta" or loaded.frozen_as(parameter))
    then
      seen[edition], edition.is_read = true, true
      texts[#texts + 1] = (edition.commit or "") .. edition.fingerprint
      names[#names + 1] = edition.name .. (edition.commit and " at " .. edition.commit or "")
    end
  end
  for _, group in ipairs(groups) do
    if not has_same_text(group, table.concat(texts, " ")) then
      files.refuse(
        "the ranks have loaded different weights, and rank %d has %s; give all the same files, "
          .. "or name a commit as ORG/NAME@COMMIT",
        native.process_group():rank(),
        names[1] and table.concat(names, " and ") or "none from a file"
      )
    end
  end
end

return loaded
