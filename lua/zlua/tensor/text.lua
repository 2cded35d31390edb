-- A tensor as text, with the middle of a large one left out.
local arguments = require "zlua.tensor.arguments"
local native = require "zlua.native"

local most_shown_whole = 200

local function element_text(x)
  local value = x:item()
  if value ~= value then return "nan" end
  if x:dtype() == "bool" then return tostring(value) end
  return (x:dtype() == "int64" and "%.0f" or "%.5g"):format(value)
end

-- Nested lists of texts, with `edge` positions from both ends of each longer dim.
local function cells(x, edge, widest)
  if x:dim() == 0 then
    local cell = element_text(x)
    return cell, math.max(widest, #cell)
  end
  local list, size = {}, x:size(1)
  for i = 1, math.min(size, 2 * edge) do
    list[i], widest = cells(x[i > edge and size > 2 * edge and i - 2 * edge - 1 or i], edge, widest)
  end
  if size > 2 * edge then table.insert(list, edge + 1, false) end
  return list, widest
end

local function render(cell, width, depth, rank)
  if not cell then return "..." end
  if depth == rank then return (" "):rep(width - #cell) .. cell end
  local parts = {}
  for i = 1, #cell do
    parts[i] = render(cell[i], width, depth + 1, rank)
  end
  local separator = depth + 1 == rank and ", " or ",\n" .. (" "):rep(depth + 1)
  return "{" .. table.concat(parts, separator) .. "}"
end

---@param x zlua.Tensor
---@return string
local function text(x)
  local title = ("%s %s %s"):format(native.role(x), x:dtype(), arguments.shape_text(x))
  if x:device() == "meta" then return title .. " (meta)" end
  -- Reading its values is a collective, which a print on one rank must not start.
  if x:spec():is_shard() then return ("%s (%s)"):format(title, x:spec()) end
  if native.is_sharded(x) then return title .. " (sharded)" end
  if x:numel() == 0 then return title end
  local rank = x:dim()
  local edge = x:numel() <= most_shown_whole and most_shown_whole or rank <= 3 and 3 or 1
  local list, widest = cells(x:detach(), edge, 0)
  if rank <= 1 then return title .. ": " .. render(list, 0, 0, rank) end
  return title .. "\n" .. render(list, widest, 0, rank)
end

return text
