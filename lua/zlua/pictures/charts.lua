-- The report's charts, as SVG. Each gives its pieces to `put`, which formats like string.format.
local native = require "zlua.native"
local records = require "zlua.pictures.records"
local tables = require "zlua.base.tables"
local timeline = require "zlua.pictures.timeline"

local charts = {}

local size = native.size_text

---@alias zlua.Put fun(format: string, ...: any)

-- The charts of a step share their horizontal axis.
local left, column_width = 180, 3
local right = left + timeline.columns * column_width
local full_width, axis_height = right + 10, 24

---@param text any
---@return string
function charts.escape(text)
  return (
    tostring(text):gsub(
      "[%c&<>\"']",
      function(character) return ("&#%d;"):format(character:byte()) end
    )
  )
end

---@param seconds number
---@return string
function charts.duration(seconds)
  if seconds >= 3600 then return ("%.1f h"):format(seconds / 3600) end
  if seconds >= 120 then return ("%.1f min"):format(seconds / 60) end
  if seconds >= 0.9995 then return ("%.3g s"):format(seconds) end
  return (seconds < 0.01 and "%.2f ms" or "%.3g ms"):format(seconds * 1e3)
end

---@param number number
---@return string
function charts.number(number)
  if math.abs(number) < 1e4 or math.abs(number) >= 1e15 then return ("%.5g"):format(number) end
  return (("%.0f"):format(number):reverse():gsub("%d%d%d", "%0,"):reverse():gsub("^(%-?),", "%1"))
end

-- Round numbers from `least` to `most`, no more than about `count`, and no closer than `finest`.
local function ticks(least, most, count, finest)
  local rough = math.max((most - least) / count, finest or 0)
  local power, list = 10 ^ math.floor(math.log10(rough)), {}
  local gap = power
    * (rough > 5 * power and 10 or rough > 2 * power and 5 or rough > power and 2 or 1)
  for multiple = math.ceil(least / gap), math.floor(most / gap) do
    list[#list + 1] = multiple * gap + 0
  end
  return list
end

local function scale(least, most, from, to)
  return function(value) return from + (value - least) / (most - least) * (to - from) end
end

local function open(put, width, height, title)
  local format = '<div class="chart"><svg viewBox="0 0 %d %d" role="img" aria-label="%s">\n'
  put(format, width, height, title)
end

local function close(put) put("</svg></div>\n") end

local function label(put, x, y, anchor, text, class)
  put('<text x="%.1f" y="%.1f" class="%s %s">%s</text>\n', x, y, anchor, class or "", text)
end

local function rule(put, from, to, y, class)
  put('<path class="%s" d="M%d %.1fH%d"/>\n', class, from, y, to)
end

local function trace_points(put, points, key, x, y, start)
  for i, point in ipairs(points) do
    put("%s%.1f %.1f", i == 1 and start or "L", x(point.step), y(point[key]))
  end
end

local function draw_curve(put, curve, x, y)
  local points = curve.points
  if curve.series.width > 1 then
    put('<path class="band %s" d="', curve.class)
    trace_points(put, points, "most", x, y, "M")
    for i = #points, 1, -1 do
      put("L%.1f %.1f", x(points[i].step), y(points[i].least))
    end
    put('"/>\n')
  end
  put('<path class="curve %s" d="', curve.class)
  trace_points(put, points, "mean", x, y, "M")
  put('"/>\n')
  for _, point in ipairs(#points <= 40 and points or {}) do
    local format =
      '<circle class="%s" cx="%.1f" cy="%.1f" r="3"><title>step %.0f: %s</title></circle>\n'
    put(format, curve.class, x(point.step), y(point.mean), point.step, charts.number(point.mean))
  end
end

---Lines over the steps.
---@param put zlua.Put
---@param chart { title: string, steps: integer, resumed: integer, floor: number? }
---@param curves { series: zlua.Series, class: string }[]
function charts.series(put, chart, curves)
  local least, most = chart.floor or math.huge, -math.huge
  for _, curve in ipairs(curves) do
    curve.points = curve.series:points() ---@diagnostic disable-line: inject-field
    for _, point in ipairs(curve.points) do
      least, most = math.min(least, point.least), math.max(most, point.most)
    end
  end
  if least > most then
    put('<p class="note">There is no finite value.</p>\n')
    return
  end
  local margin = math.max(most - least, math.abs(most) * 1e-3, 1e-9) * 0.06
  least, most = chart.floor or least - margin, most + margin
  local from, to, bottom, steps = 62, 470, 226, math.max(chart.steps, 1)
  local x, y = scale(0, steps, from, to), scale(least, most, bottom, 6)
  open(put, 500, bottom + axis_height, chart.title)
  for _, value in ipairs(ticks(least, most, 6)) do
    rule(put, from, to, y(value), "grid")
    label(put, from - 8, y(value) + 4, "end", charts.number(value))
  end
  rule(put, from, to, bottom, "axis")
  for _, step in ipairs(ticks(0, steps, 6, 1)) do
    label(put, x(step), bottom + 17, "middle", step == 0 and "step 0" or charts.number(step))
  end
  if chart.resumed > 0 then
    local at, is_late = x(chart.resumed), chart.resumed > steps / 2
    put('<path class="limit" d="M%.1f 6V%d"/>\n', at, bottom)
    label(put, at + (is_late and -5 or 5), 16, is_late and "end" or "start", "resumed", "halo")
  end
  for _, curve in ipairs(curves) do
    draw_curve(put, curve, x, y)
  end
  close(put)
end

local function time_axis(put, line, bottom)
  rule(put, left, right, bottom, "axis")
  local factor, unit = line.seconds < 2 and 1e3 or 1, line.seconds < 2 and "ms" or "s"
  for _, time in ipairs(ticks(0, line.seconds * factor, 10)) do
    local x = scale(0, line.seconds * factor, left, right)(time)
    put('<path class="axis" d="M%.1f %dv4"/>\n', x, bottom)
    label(put, math.min(x, right - 14), bottom + 17, "middle", ("%g %s"):format(time, unit))
  end
end

-- Fills each column from `bottom` up to the height that `top_of` gives.
local function staircase(put, class, bottom, top_of)
  put('<path class="%s" d="M%d %d', class, left, bottom)
  local last
  for column = 1, timeline.columns do
    local top = ("%.1f"):format(top_of(column))
    if top ~= last then put("H%dV%s", left + (column - 1) * column_width, top) end
    last = top
  end
  put('H%dV%dz"/>\n', right, bottom)
end

-- The rest of the process is a band of fixed height, since it may dwarf the tensors.
local function draw_budget(put, stats, bottom)
  local top = stats.reserve > 0 and bottom - 22 or bottom
  if stats.reserve > 0 then
    put('<path class="reserve" d="M%d %dH%dV%dH%dz"/>\n', left, top, right, bottom, left)
    local text = ("the rest of the process, %s (not to scale)"):format(size(stats.reserve))
    label(put, (left + right) / 2, bottom - 7, "middle", text)
  end
  rule(put, left, right, top, "limit")
  label(put, left - 8, top + 4, "end", "budget, " .. size(stats.budget), "strong")
end

---A tier's bytes, stacked by kind, under its budget if that is near enough to draw.
---@param put zlua.Put
---@param line zlua.Timeline
---@param name string
---@param stats zlua.ManagerStats?
function charts.tier(put, line, name, stats)
  local tier, bottom, top = line.tiers[name], stats and 210 or 130, 10
  local most = tier.peak
  open(put, full_width, bottom + axis_height, name .. " bytes by kind over a step")
  if stats and stats.capacity <= 4 * tier.peak then
    most, top = math.max(most, stats.capacity), 32
    draw_budget(put, stats, top)
  end
  local y = scale(0, most, bottom, top)
  local unit = 1024 ^ math.floor(math.log(math.max(most / 2, 1), 1024))
  for _, count in ipairs(ticks(0, most / unit, stats and 6 or 4)) do
    local at, is_under_budget_label = y(count * unit), top > 10 and stats and stats.reserve == 0
    rule(put, left, right, at, "grid")
    if not is_under_budget_label or at > top + 14 then
      label(put, left - 8, at + 4, "end", size(math.floor(count * unit)))
    end
  end
  for last = #records.kinds, 1, -1 do
    staircase(put, records.kinds[last], bottom, function(column)
      local bytes = 0
      for kind = 1, last do
        bytes = bytes + (tier[column] and tier[column][records.kinds[kind]] or 0)
      end
      return y(bytes)
    end)
  end
  time_axis(put, line, bottom)
  close(put)
end

local role_order = { weights = 1, ["master weights"] = 3, ["optimizer state"] = 4, gradient = 5 }

local function sorted_roles(line)
  local roles = tables.sorted_keys(line.roles)
  local function key(role) return (role_order[role] or role:find("^gradient") and 6 or 2) .. role end
  table.sort(roles, function(a, b) return key(a) < key(b) end)
  return roles
end

-- One path for each kind of cell in the row. Cells count up through the shades of each class.
local function draw_row(put, cells, classes, y)
  local paths, first = {}, 0
  for column = 1, timeline.columns do
    local cell = cells[first]
    if column == timeline.columns or cells[column] ~= cell then
      paths[cell] = paths[cell] or {}
      local x, length = left + first * column_width, (column - first) * column_width
      table.insert(paths[cell], ("M%d %gh%d"):format(x, y, length))
      first = column
    end
  end
  for cell = 1, #classes * timeline.shades do
    local class = classes[math.ceil(cell / timeline.shades)]
    local shade = (cell - 1) % timeline.shades + 1
    if paths[cell] then
      put('<path class="on-%s s%d" d="%s"/>', class, shade, table.concat(paths[cell]))
    end
  end
end

---A row for each chunk, or run of chunks, coloured by its tier; a block of rows for each role.
---@param put zlua.Put
---@param line zlua.Timeline
function charts.places(put, line)
  local roles, rows = sorted_roles(line), math.ceil(line.chunks / line.chunks_in_row)
  local height = math.max(4, math.min(14, math.floor(120 / rows)))
  local block = math.max(rows * height, 14) + 14
  open(put, full_width, #roles * block + axis_height - 8, "the tier of each chunk over a step")
  for i, role in ipairs(roles) do
    local top = (i - 1) * block
    label(put, 0, top + 11, "start", charts.escape(role), "strong")
    put('<path class="empty" d="M%d %dH%dv%dH%dz"/>\n', left, top, right, rows * height - 1, left)
    for index = 1, rows do
      local row, y = line.roles[role][index], top + (index - 1) * height + (height - 1) / 2
      local first = line.first_chunk + (index - 1) * line.chunks_in_row
      if (index - 1) % math.ceil(14 / height + (height < 12 and 1 or 0)) == 0 then
        label(put, left - 8, y + 4, "end", tostring(first), "small")
      end
      if row then
        local last = math.min(first + line.chunks_in_row, line.first_chunk + line.chunks) - 1
        local title = last > first and ("%s of chunks %d to %d"):format(role, first, last)
          or row.name
        put('<g stroke-width="%d"><title>%s</title>', height - 1, charts.escape(title))
        draw_row(put, row.cells, { "disk", "ram", "gpu" }, y)
        put("</g>\n")
      end
    end
  end
  time_axis(put, line, #roles * block - 10)
  close(put)
end

local function draw_pass(put, entry)
  local from, to = left + entry.span.first * column_width, left + entry.span.last * column_width
  local title = charts.escape(("%s: %s"):format(entry.pass, entry.name))
  local format = '<path class="%s" d="M%.1f 0H%.1fv22H%.1fz"><title>%s, %s</title></path>\n'
  put(format, entry.pass, from, to, from, title, charts.duration(entry.span.seconds))
  local numbers = entry.name:match("%d.*")
  for _, text in ipairs { entry.name, numbers } do
    if 6.5 * #text + 4 < to - from then
      return label(put, (from + to) / 2, 15, "middle", charts.escape(text), "inverse")
    end
  end
end

local function cells_of_turns(row)
  local cells = {}
  for column = 0, timeline.columns - 1 do
    local forward, backward = row.forward[column], row.backward[column]
    local share = math.min(1, math.max(forward, backward))
    cells[column] = math.ceil(share * timeline.shades)
      + (backward > forward and timeline.shades or 0)
  end
  return cells
end

---A row of the waves' passes, and under it one of turns for each micro-batch, or run of them.
---@param put zlua.Put
---@param line zlua.Timeline
function charts.waves(put, line)
  local waves, top = line.waves, 30
  local height = math.max(5, math.min(14, math.floor(180 / math.max(#waves.rows, 1))))
  local bottom = top + #waves.rows * height
  open(put, full_width, bottom + axis_height, "waves and their turns over a step")
  label(put, 0, 15, "start", "passes", "strong")
  put('<path class="empty" d="M%d 0H%dv22H%dz"/>\n', left, right, left)
  for _, entry in ipairs(waves.passes) do
    draw_pass(put, entry)
  end
  if waves.rows[1] then label(put, 0, top + 11, "start", "turns, by micro-batch", "strong") end
  for index, row in ipairs(waves.rows) do
    local y = top + (index - 1) * height + (height - 1) / 2
    local first = waves.numbers[(index - 1) * waves.in_row + 1]
    local last = waves.numbers[math.min(index * waves.in_row, #waves.numbers)]
    if (index - 1) % math.ceil(11 / height) == 0 then
      label(put, left - 8, y + 4, "end", tostring(first), "small")
    end
    local name = first == last and "micro-batch " .. first
      or ("micro-batches %d to %d"):format(first, last)
    local format = '<g stroke-width="%d"><title>%s: %d turns, %s</title>'
    put(format, height - 1, name, row.turns, charts.duration(row.seconds))
    draw_row(put, cells_of_turns(row), { "forward", "backward" }, y)
    put("</g>\n")
  end
  time_axis(put, line, bottom + 1)
  close(put)
end

local lane_order = {
  { "compute", "computing", "compute" },
  { "runtime", "Lua and the runtime", "runtime" },
  { "stall disk", "stalled on the disk", "stall" },
  { "stall ram", "stalled on RAM", "stall" },
  { "stall gathers", "stalled on gathers", "stall" },
  { "stall reduces", "stalled on reduces", "stall" },
  { "stall other collectives", "stalled on ranks", "stall" },
  { "stall kernels", "stalled on kernels", "stall" },
  { "stall updates", "stalled on updates", "stall" },
}
for _, entry in ipairs(records.background) do
  lane_order[#lane_order + 1] = { entry.lane, entry.title, "background" }
end

---How busy each lane is, with its share of the whole step.
---@param put zlua.Put
---@param line zlua.Timeline
function charts.lanes(put, line)
  local shown, height = {}, 30
  for _, entry in ipairs(lane_order) do
    shown[#shown + 1] = line.lanes[entry[1]] and entry
  end
  open(
    put,
    full_width,
    #shown * height + axis_height,
    "computing, stalls and transfers over a step"
  )
  for i, entry in ipairs(shown) do
    local lane, bottom = line.lanes[entry[1]], i * height - 4
    label(put, 0, bottom - 8, "start", entry[2], "strong")
    label(put, left - 8, bottom - 8, "end", ("%.0f%%"):format(100 * lane.seconds / line.seconds))
    staircase(put, "empty", bottom, function() return bottom - height + 6 end)
    staircase(
      put,
      entry[3],
      bottom,
      function(column) return bottom - math.min(lane[column] or 0, 1) * (height - 6) end
    )
  end
  time_axis(put, line, #shown * height)
  close(put)
end

return charts
