---Rows of cells as aligned text.
---@param rows string[][]
---@param left integer? how many columns, from the first, are aligned left; all by default
---@return string
local function columns(rows, left)
  local widths, lines = {}, {}
  for _, row in ipairs(rows) do
    for i, cell in ipairs(row) do
      widths[i] = math.max(widths[i] or 0, #cell)
    end
  end
  for number, row in ipairs(rows) do
    local cells = {}
    for i, cell in ipairs(row) do
      local padding = (" "):rep(widths[i] - #cell)
      cells[i] = i <= (left or #row) and cell .. padding or padding .. cell
    end
    lines[number] = table.concat(cells, "  "):match("^.*%S") or ""
  end
  return table.concat(lines, "\n")
end

return columns
