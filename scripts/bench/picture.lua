-- Draws step time against peak memory as SVG: zlua's curve over its budgets, and PyTorch's points.
local summary = require "scripts.bench.summary"

local width, height = 760, 400
local left, right, top, bottom = 56, 740, 56, 344
-- Middle tones on no background, which read on a light page and on a dark one.
local ink, colours = "#768390", { zlua = "#2f81f7", pytorch = "#db6d28" }
local letter_width, line_height = 7.5, 15

local function escape(text)
  return (text:gsub("[&<>]", { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;" }))
end

local function log2(x) return math.log(x) / math.log(2) end

-- 1, 2 or 5 times a power of ten, which makes at most eight intervals.
local function tick_interval(most)
  local power = 10 ^ math.floor(math.log10(most / 8))
  for _, factor in ipairs { 1, 2, 5 } do
    if most / (factor * power) <= 8 then return factor * power end
  end
  return 10 * power
end

local function add(svg, format, ...) svg[#svg + 1] = format:format(...) end

local function text(svg, x, y, anchor, colour, content, style)
  local format = '<text x="%.1f" y="%.1f" text-anchor="%s" fill="%s"%s>%s</text>'
  add(svg, format, x, y, anchor, colour, style or "", escape(content))
end

-- Memory is on a logarithmic scale, and time starts from zero.
local function axes(svg, rows)
  local low, high, slowest = math.huge, 0, 0
  for _, row in ipairs(rows) do
    low, high = math.min(low, log2(row.peak) - 0.3), math.max(high, log2(row.peak) + 0.5)
    slowest = math.max(slowest, row.seconds)
  end
  local interval = tick_interval(1.1 * slowest)
  local intervals = math.ceil(1.1 * slowest / interval)
  local function x(bytes) return left + (right - left) * (log2(bytes) - low) / (high - low) end
  local function y(seconds) return bottom - (bottom - top) * seconds / (intervals * interval) end

  local grid = '<path d="M%.1f %.1f%s%d" stroke="' .. ink .. '" stroke-opacity="%g"/>'
  for i = 0, intervals do
    add(svg, grid, left, y(i * interval), "H", right, i == 0 and 1 or 0.2)
    text(svg, left - 8, y(i * interval) + 4, "end", ink, ("%g s"):format(i * interval))
  end
  for power = math.ceil(low), math.floor(high) do
    add(svg, grid, x(2 ^ power), top, "V", bottom, 0.2)
    local size = power < 30 and 2 ^ (power - 20) .. " MiB" or 2 ^ (power - 30) .. " GiB"
    text(svg, x(2 ^ power), bottom + 20, "middle", ink, size)
  end
  text(svg, (left + right) / 2, height - 12, "middle", ink, "peak resident memory")
  return x, y
end

-- A label goes under or over its point, wherever it covers nothing; if there is no such place it
-- is left out.
local function label(svg, taken, point)
  local half = #point.label * letter_width / 2
  -- The curve falls to the right, so there is more room under it on the left.
  local x = math.min(point.x - (point.is_peer and 0 or 10), width - half)
  for _, y in
    ipairs(point.is_peer and { point.y - 17, point.y + 19 } or { point.y + 19, point.y - 17 })
  do
    local is_free = true
    for _, box in ipairs(taken) do
      if math.abs(box.x - x) < box.half + half and math.abs(box.y - y) < line_height then
        is_free = false
      end
    end
    if is_free then
      taken[#taken + 1] = { x = x, y = y, half = half }
      return text(svg, x, y + 4, "middle", point.colour, point.label)
    end
  end
end

---@param work bench.Work
---@return string
return function(work)
  local rows, svg = summary.rows(work), {}
  local title = "Time for a training step: " .. summary.title(work)
  add(svg, '<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d"', width, height)
  add(svg, '  viewBox="0 0 %d %d" font-family="sans-serif" font-size="13">', width, height)
  add(svg, "<title>%s</title>", escape(title))
  text(svg, 12, 26, "start", ink, title, ' font-size="15" font-weight="bold"')
  local x, y = axes(svg, rows)

  local peers, curve, taken = {}, {}, {}
  for _, row in ipairs(rows) do
    local point = {
      x = x(row.peak),
      y = y(row.seconds),
      half = 5,
      label = row.setup.name:gsub("^zlua in ", ""):gsub("^zlua, ", ""),
      colour = colours[row.setup.program],
      is_peer = row.setup.program ~= "zlua",
    }
    table.insert(point.is_peer and peers or curve, point)
    taken[#taken + 1] = point
  end
  for _, point in ipairs(peers) do
    add(svg, '<path d="M%.1f %.1fl7 7-7 7-7-7z" fill="%s"/>', point.x, point.y - 7, point.colour)
    label(svg, taken, point)
  end
  local circle = '<circle cx="%.1f" cy="%.1f" r="4.5" fill="%s"/>'
  for _, point in ipairs(curve) do
    add(svg, circle, point.x, point.y, point.colour)
    label(svg, taken, point)
  end

  table.sort(curve, function(a, b) return a.x < b.x end)
  local corners = {}
  for i, point in ipairs(curve) do
    corners[i] = ("%.1f,%.1f"):format(point.x, point.y)
  end
  local line = '<polyline points="%s" fill="none" stroke="%s" stroke-width="2"/>'
  add(svg, line, table.concat(corners, " "), colours.zlua)
  text(svg, right, 26, "end", colours.zlua, "● zlua, by --memory", ' font-weight="bold"')
  add(svg, "</svg>\n")
  return table.concat(svg, "\n")
end
