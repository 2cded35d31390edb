-- Safetensors files: reading them as meta tensors, and writing sharded tensors whole, a few rows at
-- a time.
local execution = require "zlua.execution"
local files = require "zlua.io.files"
local native = require "zlua.native"

local safetensors = {}

local piece_elements = 2 ^ 18

---@class zlua.StoredTensor
---@field archive zlua.Safetensors
---@field number integer
---@field path string
---@field name string
---@field shape integer[]
---@field dtype string?

---@param path string
---@return zlua.StoredTensor[]
function safetensors.list(path)
  local archive, entries = files.need(native.open_safetensors(path))
  for number, entry in ipairs(entries) do
    entry.archive, entry.number, entry.path = archive, number, path
  end
  return entries
end

---A meta tensor, if the stored one has this shape.
---@param stored zlua.StoredTensor
---@param shape integer[]
---@param reason string what gives it that shape
---@param options { transposed: boolean?, dtype: string? }
---@return zlua.Tensor
function safetensors.read(stored, shape, reason, options)
  local found = table.concat(stored.shape, ", ")
  local needed = table.concat(options.transposed and { shape[2], shape[1] } or shape, ", ")
  if found ~= needed then
    files.refuse(
      "%s: %s is [%s], but %s makes it [%s]",
      stored.path,
      stored.name,
      found,
      reason,
      needed
    )
  end
  local archive, transposed, dtype = stored.archive, options.transposed, options.dtype
  local function load() return files.need(archive:load(stored.number, transposed, dtype)) end
  return (native.with_meta(true, load))
end

---@class zlua.SavedTensor
---@field path string
---@field name string
---@field tensor zlua.Tensor which may be gathered as it is read
---@field is_remade boolean? it is a meta matrix, whose rows are made as they are written
---@field dtype string? in the file; the tensor's by default
---@field transposed boolean? the file holds its transpose
---@field adjust (fun(rows: zlua.Tensor, first: integer): zlua.Tensor)? changes rows on their way
---@field must_be_finite boolean? in the file's dtype

-- Each file's entries, and each item's number among them.
local function arrange(items)
  local entries, numbers = {}, {}
  for _, item in ipairs(items) do
    local shape = item.tensor:shape()
    local list = entries[item.path] or {}
    list[#list + 1] = {
      name = item.name,
      dtype = item.dtype or item.tensor:dtype(),
      shape = item.transposed and { shape[2], shape[1] } or shape,
    }
    entries[item.path], numbers[item] = list, #list
  end
  return entries, numbers
end

---Copies a tensor a few rows at a time. No piece lies across slabs, so each needs only one gathered.
---@param item zlua.SavedTensor|{ tensor: zlua.Tensor }
---@param visit fun(rows: zlua.Tensor, first: integer)
function safetensors.each_piece(item, visit)
  local tensor = item.tensor:dim() == 0 and item.tensor:reshape(1) or item.tensor
  if tensor:numel() == 0 then return end
  local width = tensor:numel() / tensor:size(1)
  local slab_rows = select(2, native.slabs(tensor)) / width
  local piece_rows = math.max(1, math.floor(piece_elements / width))
  for slab_start = 1, tensor:size(1), slab_rows do
    local last = math.min(slab_start + slab_rows - 1, tensor:size(1))
    -- To a dry run, a slab's other pieces are like its first.
    for first = slab_start, native.is_dry() and slab_start or last, piece_rows do
      local count = math.min(piece_rows, last - first + 1)
      local rows = item.is_remade and native.make_rows(tensor, first, count)
        or tensor:narrow(1, first, count)
      visit(item.adjust and item.adjust(rows, first) or rows:clone(), first)
    end
  end
end

-- The least numbers that round to infinity.
local overflows = { float16 = 65520, bfloat16 = 2 ^ 128 - 2 ^ 119 }

local function check_finite(item, rows)
  local lowest, highest = rows:min():item(), rows:max():item()
  if lowest - lowest ~= 0 or highest - highest ~= 0 then
    return nil, ("cannot export %s: it holds values that are not finite"):format(item.name)
  end
  local largest = -lowest > highest and lowest or highest
  if math.abs(largest) < (overflows[item.dtype] or math.huge) then return true end
  local format = "cannot export %s as %s, which cannot hold its value %g; export it as float32"
  return nil, format:format(item.name, item.dtype, largest)
end

-- The temporaries of `archive:write`, for a dry run to count.
local function rehearse_write(item, rows)
  local stored = item.transposed and rows:t() or rows
  stored:to(item.dtype or rows:dtype()):contiguous()
end

local function save(items)
  local entries, numbers = arrange(items)
  local writes, archives, failure = native.process_group():rank() == 0, {}, nil
  local function attempt(result, message)
    failure = failure or not result and message or nil
    return result
  end
  -- A rank that does not write, or has failed to, still reads, so that all stay in step.
  for _, item in ipairs(items) do
    local path, number = item.path, numbers[item]
    if number == 1 and writes and not failure and not native.is_dry() then
      archives[path] = attempt(native.create_safetensors(path, entries[path]))
    end
    local archive = archives[path]
    safetensors.each_piece(item, function(rows, first)
      if not writes or failure then return end
      if item.must_be_finite and not attempt(check_finite(item, rows)) then return end
      if native.is_dry() then
        rehearse_write(item, rows)
      else
        attempt(archive:write(number, item.transposed, rows, first))
      end
    end)
    if archive and number == #entries[path] then attempt(archive:close()) end
  end
  files.share_failure(failure)
end

---Collective. Rank 0 writes. A failure to write is raised on every rank. A dry run touches no file.
---@param items zlua.SavedTensor[]
function safetensors.save(items) execution.no_grad(save, items) end

return safetensors
