-- Draws step time against peak memory as SVG: zlua's curve over its budgets, and PyTorch's points.
local summary = require "scripts.bench.summary"
local svg = require "scripts.bench.svg"

local colours = { zlua = svg.blue, pytorch = svg.orange }
local letter_width, line_height = 7.5, 15

local function log2(x) return math.log(x) / math.log(2) end

-- Memory is on a logarithmic scale, and time starts from zero.
local function axes(lines, rows)
  local low, high, slowest = math.huge, 0, 0
  for _, row in ipairs(rows) do
    low, high = math.min(low, log2(row.peak) - 0.3), math.max(high, log2(row.peak) + 0.5)
    slowest = math.max(slowest, row.seconds)
  end
  local function x(bytes)
    return svg.left + (svg.right - svg.left) * (log2(bytes) - low) / (high - low)
  end
  local y = svg.vertical_axis(lines, slowest, "s")
  for power = math.ceil(low), math.floor(high) do
    local size = power < 30 and 2 ^ (power - 20) .. " MiB" or 2 ^ (power - 30) .. " GiB"
    svg.tick(lines, x(2 ^ power), size)
  end
  return x, y
end

-- A label goes under or over its point, wherever it covers nothing; if there is no such place it
-- is left out.
local function label(lines, taken, point)
  local half = #point.label * letter_width / 2
  -- The curve falls to the right, so there is more room under it on the left.
  local x = math.min(point.x - (point.is_peer and 0 or 10), svg.width - half)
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
      return svg.text(lines, x, y + 4, "middle", point.colour, point.label)
    end
  end
end

---@param work bench.Work
---@return string
return function(work)
  local rows = summary.rows(work)
  local lines = svg.open("Time for a training step: " .. summary.title(work))
  local x, y = axes(lines, rows)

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
    svg.add(
      lines,
      '<path d="M%.1f %.1fl7 7-7 7-7-7z" fill="%s"/>',
      point.x,
      point.y - 7,
      point.colour
    )
    label(lines, taken, point)
  end
  for _, point in ipairs(curve) do
    label(lines, taken, point)
  end

  table.sort(curve, function(a, b) return a.x < b.x end)
  svg.curve(lines, curve, colours.zlua)
  svg.text(
    lines,
    svg.right,
    26,
    "end",
    colours.zlua,
    "● zlua, by --memory",
    ' font-weight="bold"'
  )
  return svg.close(lines, "peak resident memory")
end
