-- What the benchmark's pictures share. A picture is a list of lines of SVG.
local svg = {}

-- Middle tones on no background, which read on a light page and on a dark one.
svg.ink, svg.blue, svg.orange = "#768390", "#2f81f7", "#db6d28"
svg.width, svg.height = 760, 400
svg.left, svg.right, svg.top, svg.bottom = 64, 740, 56, 344

local function escape(text)
  return (text:gsub("[&<>]", { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;" }))
end

---@param lines string[]
---@param format string
---@param ... any
function svg.add(lines, format, ...) lines[#lines + 1] = format:format(...) end

---@param lines string[]
---@param x number
---@param y number
---@param anchor "start"|"middle"|"end"
---@param colour string
---@param content string
---@param style string? more attributes
function svg.text(lines, x, y, anchor, colour, content, style)
  local format = '<text x="%.1f" y="%.1f" text-anchor="%s" fill="%s"%s>%s</text>'
  svg.add(lines, format, x, y, anchor, colour, style or "", escape(content))
end

---@param title string
---@return string[] lines
function svg.open(title)
  local lines, width, height = {}, svg.width, svg.height
  svg.add(lines, '<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d"', width, height)
  svg.add(lines, '  viewBox="0 0 %d %d" font-family="sans-serif" font-size="13">', width, height)
  svg.add(lines, "<title>%s</title>", escape(title))
  svg.text(lines, 12, 26, "start", svg.ink, title, ' font-size="15" font-weight="bold"')
  return lines
end

local grid = '<path d="M%.1f %.1f%s%d" stroke="' .. svg.ink .. '" stroke-opacity="%g"/>'

-- 1, 2 or 5 times a power of ten, which makes at most eight intervals.
local function tick_interval(most)
  local power = 10 ^ math.floor(math.log10(most / 8))
  for _, factor in ipairs { 1, 2, 5 } do
    if most / (factor * power) <= 8 then return factor * power end
  end
  return 10 * power
end

---Draws a vertical axis from zero to a little over `most`.
---@param lines string[]
---@param most number
---@param unit string
---@return fun(value: number): number y
function svg.vertical_axis(lines, most, unit)
  local interval = tick_interval(1.1 * most)
  local intervals = math.ceil(1.1 * most / interval)
  local function y(value)
    return svg.bottom - (svg.bottom - svg.top) * value / (intervals * interval)
  end
  for i = 0, intervals do
    local at = y(i * interval)
    svg.add(lines, grid, svg.left, at, "H", svg.right, i == 0 and 1 or 0.2)
    svg.text(lines, svg.left - 8, at + 4, "end", svg.ink, ("%g %s"):format(i * interval, unit))
  end
  return y
end

---A tick of the horizontal axis.
---@param lines string[]
---@param x number
---@param content string
function svg.tick(lines, x, content)
  svg.add(lines, grid, x, svg.top, "V", svg.bottom, 0.2)
  svg.text(lines, x, svg.bottom + 20, "middle", svg.ink, content)
end

---Joins the points, and puts a dot on each.
---@param lines string[]
---@param points { x: number, y: number }[]
---@param colour string
function svg.curve(lines, points, colour)
  local corners = {}
  for i, point in ipairs(points) do
    corners[i] = ("%.1f,%.1f"):format(point.x, point.y)
    svg.add(lines, '<circle cx="%.1f" cy="%.1f" r="4.5" fill="%s"/>', point.x, point.y, colour)
  end
  local format = '<polyline points="%s" fill="none" stroke="%s" stroke-width="2"/>'
  svg.add(lines, format, table.concat(corners, " "), colour)
end

---@param lines string[]
---@param caption string of the horizontal axis
---@return string
function svg.close(lines, caption)
  svg.text(lines, (svg.left + svg.right) / 2, svg.height - 12, "middle", svg.ink, caption)
  return table.concat(lines, "\n") .. "\n</svg>\n"
end

return svg
