-- report.html: one file with no script, which refers to nothing outside itself.
local charts = require "zlua.pictures.charts"
local files = require "zlua.io.files"
local native = require "zlua.native"
local records = require "zlua.pictures.records"
local wording = require "zlua.base.wording"

local escape, duration, number, size =
  charts.escape, charts.duration, charts.number, native.size_text

local most_ops = 12
local tier_titles = { gpu = "GPU", ram = "RAM", disk = "Disk" }

local head = [[
<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --page: #fff; --text: #1c2128; --muted: #5b6470; --line: #dde1e6;
  --panel: #f3f5f7; --blue: #2f6fc4; --orange: #e08a1e; --green: #2a9d78; --purple: #b58ad6;
  --red: #d1453b; --grey: #8b95a1; --slow: #f0c98f }
@media (prefers-color-scheme: dark) {
  :root { --page: #14171c; --text: #e4e8ed; --muted: #9aa4b0; --line: #30363f; --panel: #1e232a;
    --blue: #5b9bec; --orange: #eda445; --green: #3cb891; --purple: #9670bd; --red: #f0695f;
    --grey: #77828f; --slow: #6b5026 } }
body { margin: 0 auto; padding: 28px 24px 48px; max-width: 1000px; background: var(--page);
  color: var(--text); font: 15px/1.45 system-ui, sans-serif }
h1 { font-size: 24px; margin: 0 0 6px; overflow-wrap: anywhere }
h2 { font-size: 19px; margin: 36px 0 4px; padding-top: 18px; border-top: 1px solid var(--line) }
h3 { font-size: 15px; margin: 22px 0 4px }
p { margin: 2px 0 8px; overflow-wrap: anywhere }
.note, .legend, th, dt { color: var(--muted); font-size: 13px; font-weight: normal }
.tiles { display: flex; flex-wrap: wrap; gap: 10px; margin: 16px 0 0 }
.tiles div { flex: 1 1 120px; padding: 10px 14px; border-radius: 8px; background: var(--panel) }
dd { margin: 0; overflow-wrap: anywhere }
.tiles dd { font-size: 20px; font-weight: 600 }
.tiles small { white-space: nowrap; font-size: 13px; font-weight: normal; color: var(--muted) }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(400px, 100%), 1fr)); gap: 0 16px }
.settings { display: grid; grid-template-columns: repeat(auto-fill, minmax(180px, 1fr)); gap: 8px 16px }
.legend { margin-left: 14px; white-space: nowrap }
.legend::before { content: ""; display: inline-block; width: 10px; height: 10px; margin-right: 5px;
  border-radius: 2px; background: var(--colour) }
.chart, .table { overflow-x: auto }
svg { display: block; width: 100%; min-width: 760px; padding-top: 4px; overflow: visible;
  font-size: 12px }
.pair svg { min-width: 0 }
table { width: 100%; border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: 4px 12px 4px 0; text-align: left; border-bottom: 1px solid var(--line) }
.figure { padding-right: 20px; text-align: right; white-space: nowrap }
.bar { height: 10px; min-width: 1px; border-radius: 2px; background: var(--colour) }
text { fill: var(--muted) } .end { text-anchor: end } .middle { text-anchor: middle }
.strong { fill: var(--text) } .inverse { fill: var(--page); pointer-events: none } .small { font-size: 10px }
.halo { fill: var(--text); stroke: var(--page); stroke-width: 3; paint-order: stroke }
path, circle { fill: var(--colour, none) }
.grid { stroke: var(--line) } .axis { stroke: var(--grey) }
.limit { stroke: var(--text); stroke-dasharray: 5 4 }
.curve { fill: none; stroke: var(--colour); stroke-width: 1.6; stroke-linejoin: round }
.band, .reserve { opacity: .22 }
.training, .parameter, .compute, .ram, .forward { --colour: var(--blue) }
.validation, .gradient, .backward { --colour: var(--orange) }
.speed, .optimizer, .gpu { --colour: var(--green) }
.activation, .runtime { --colour: var(--purple) } .stall { --colour: var(--red) }
.background, .reserve { --colour: var(--grey) } .empty { --colour: var(--panel) }
.disk { --colour: var(--slow) }
.on-gpu { stroke: var(--green) } .on-ram { stroke: var(--blue) } .on-disk { stroke: var(--slow) }
.on-forward { stroke: var(--blue) } .on-backward { stroke: var(--orange) }
.s1 { opacity: .35 } .s2 { opacity: .55 } .s3 { opacity: .75 }
</style>
]]

---@class zlua.PageContents
---@field folder string
---@field steps integer that the run is to take
---@field step integer the last so far
---@field resumed integer
---@field series table<string, zlua.Series> by metric
---@field own string[] the names of the job's own metrics
---@field lines string[] what the run said as it began
---@field settings table<string, any>
---@field timeline zlua.Timeline?
---@field profile zlua.Profile

local function heading(put, title, ...)
  put("<h3>%s", title)
  for _, entry in ipairs { ... } do
    put(' <span class="legend %s">%s</span>', entry[2] or entry[1], entry[1])
  end
  put("</h3>\n")
end

local function note(put, format, ...) put('<p class="note">%s</p>\n', format:format(...)) end

local function summary(put, run)
  put("<title>%s: zlua</title>\n<h1>%s</h1>\n", escape(run.folder), escape(run.folder))
  for _, line in ipairs(run.lines) do
    put('<div class="note">%s</div>\n', escape(line))
  end
  local function tile(name, value, after)
    put("<div><dt>%s</dt><dd>%s <small>%s</small></dd></div>\n", name, value, after or "")
  end
  local series, speed = run.series, run.series.tokens_per_second
  put('<dl class="tiles">\n')
  tile("Steps", number(run.step), "of " .. number(run.steps))
  if series.loss.last then tile("Last loss", number(series.loss.last)) end
  if series.val_loss.last then tile("Validation loss", number(series.val_loss.last)) end
  if speed.last then tile("Mean tokens/s", number(speed.total / speed.count)) end
  if series.seconds.last then tile("Time in steps", duration(series.seconds.total)) end
  tile("Rank 0's peak RAM", size(native.memory_stats().peak_resident))
  put("</dl>\n")
end

local function progress(put, run)
  local series = run.series
  local function chart(title, floor)
    return { title = title, steps = run.step, resumed = run.resumed, floor = floor }
  end
  put('<div class="pair"><div>\n')
  heading(put, "Loss", { "training" }, series.val_loss.last and { "validation" } or nil)
  charts.series(put, chart("loss by step"), {
    { series = series.loss, class = "training" },
    { series = series.val_loss, class = "validation" },
  })
  put("</div><div>\n")
  heading(put, "Tokens per second")
  charts.series(
    put,
    chart("speed by step", 0),
    { { series = series.tokens_per_second, class = "speed" } }
  )
  for _, name in ipairs(run.own) do
    put("</div><div>\n")
    heading(put, name)
    charts.series(put, chart(name .. " by step"), { { series = series[name], class = "training" } })
  end
  put("</div></div>\n")
  if series.loss.width > 1 then
    note(
      put,
      "A line is the mean of each %s steps, and its band their range.",
      number(series.loss.width)
    )
  end
  local lost = series.step.count - series.loss.count
  if lost > 0 then
    note(put, "Steps left out, since their loss is not finite: %s.", number(lost))
  end
end

local function tiers(put, line)
  local stats = line.recording.stats
  for _, name in ipairs(records.tiers) do
    local peak, limits = line.tiers[name].peak, name == "ram" and stats or stats[name]
    limits = limits and limits.budget and limits or nil
    if peak > 0 then
      local kinds = { { "parameters", "parameter" }, { "gradients", "gradient" } }
      kinds[3], kinds[4] = { "optimizer state", "optimizer" }, { "activations", "activation" }
      heading(put, tier_titles[name], unpack(kinds))
      if not limits then
        note(
          put,
          "At most %s. A copy stays here while it is unchanged, even if RAM has one too.",
          size(peak)
        )
      elseif limits.budget > 2 ^ 50 then
        note(put, "At most %s, with no budget.", size(peak))
      else
        local format =
          "At most %s. The budget of %s leaves %s for tensors, and keeps %s for the rest of the process."
        note(
          put,
          format,
          size(peak),
          size(limits.budget),
          size(limits.capacity),
          size(limits.reserve)
        )
      end
      charts.tier(put, line, name, limits)
    end
  end
end

local function places(put, line)
  if line.chunks == 0 then return end
  local legend = {}
  for _, name in ipairs(records.tiers) do
    legend[#legend + 1] = line.tiers[name].peak > 0 and { tier_titles[name], name } or nil
  end
  heading(put, "Where each chunk is", unpack(legend))
  local row = line.chunks_in_row == 1 and "A row is a chunk; point at it for its first parameter."
    or ("A row is %d of the %s chunks."):format(line.chunks_in_row, number(line.chunks))
  note(put, "%s It is paler when only part is in that tier, and blank when it has no bytes.", row)
  charts.places(put, line)
end

local function waves(put, line)
  local count, rows = line.waves.count, line.waves.rows
  if count == 0 and not rows[1] then return end
  heading(put, "Waves", { "forward" }, { "backward" })
  local turns = rows[1]
      and "A wave's micro-batches take turns at each stretch of the model. A row is paler where it has only part of that moment."
    or "Each has one micro-batch."
  note(
    put,
    "%s recorded; point at a pass for its micro-batches. %s",
    wording.count(count, "wave"),
    turns
  )
  charts.waves(put, line)
end

-- A title that starts with # is that of a column of figures.
local function tabulate(put, titles, rows)
  put('<div class="table"><table>\n')
  for i = 0, #rows do
    local tag = i == 0 and "th" or "td"
    put("<tr>")
    for column, title in ipairs(titles) do
      local class = title:find("^#") and ' class="figure"' or ""
      put("<%s%s>%s</%s>", tag, class, i == 0 and title:gsub("^#", "") or rows[i][column], tag)
    end
    put("</tr>\n")
  end
  put("</table></div>\n")
end

local function stalls(put, line)
  heading(
    put,
    "Where the step stalled",
    { "computing", "compute" },
    { "stalled", "stall" },
    { "in the background", "background" }
  )
  local moved = {}
  for _, entry in ipairs(records.background) do
    local bytes = line.lanes[entry.lane] and line.lanes[entry.lane].bytes or 0
    moved[#moved + 1] = bytes > 0 and entry.moved:format(size(bytes)) or nil
  end
  note(
    put,
    "Height is the share of that moment.%s%s",
    moved[1] and " The step " .. table.concat(moved, ", ") .. "." or "",
    line.waits[1] and "" or " It never stalled."
  )
  charts.lanes(put, line)
  local rows = {}
  for i, wait in ipairs(line.waits) do
    local op = escape(wait.op or "the step's end")
    rows[i] = { duration(wait.seconds), duration(wait.at), wait.cause, escape(wait.name), op }
  end
  if not rows[1] then return end
  heading(put, "The longest stalls")
  tabulate(put, { "#length", "#at", "on", "for", "before" }, rows)
end

local function time_by_op(put, profile)
  local entries, rest = {}, profile.seconds
  for name, op in pairs(profile.ops) do
    entries[#entries + 1] = { name = name, seconds = op.forward + op.backward, op = op }
  end
  table.sort(entries, function(a, b) return a.seconds > b.seconds end)
  local others = { name = "other ops", seconds = 0 }
  while #entries > most_ops or entries[2] and entries[#entries].seconds < profile.seconds / 1000 do
    others.seconds = others.seconds + table.remove(entries).seconds
  end
  entries[#entries + 1] = others.seconds > 0 and others or nil
  local stalled = { name = "stalled", seconds = 0, class = "stall" }
  for _, seconds in pairs(profile.stalls) do
    stalled.seconds = stalled.seconds + seconds
  end
  entries[#entries + 1] = stalled.seconds > 0 and stalled or nil
  for _, entry in ipairs(entries) do
    rest = rest - entry.seconds
  end
  local last = profile.dropped > 0 and "Lua, the runtime, and what was not recorded"
    or "Lua and the runtime"
  entries[#entries + 1] = { name = last, seconds = math.max(rest, 0), class = "runtime" }

  local rows, longest = {}, 1e-9
  local function mean(seconds) return seconds and duration(seconds / profile.runs) or "" end
  for _, entry in ipairs(entries) do
    longest = math.max(longest, entry.seconds)
  end
  for i, entry in ipairs(entries) do
    local op, bar = entry.op or {}, '<div class="bar %s" style="width:%.0fpx"></div>'
    rows[i] = {
      escape(entry.name),
      bar:format(entry.class or "compute", 320 * entry.seconds / longest),
      ("%.1f%%"):format(100 * entry.seconds / math.max(profile.seconds, 1e-9)),
      mean(entry.seconds),
      mean(op.forward),
      mean(op.backward),
    }
  end
  put("<h2>Time by op</h2>\n")
  note(
    put,
    profile.runs == 1 and "In that step." or "The mean of %s steps on rank 0.",
    number(profile.runs)
  )
  tabulate(put, { "op", "", "#share", "#time", "#forward", "#backward" }, rows)
end

local function one_step(put, run)
  local line = run.timeline
  if not line then
    put("<h2>One step</h2>\n")
    return note(put, "No step has been recorded: that happens once the first few have warmed up.")
  end
  local recording = line.recording
  put("<h2>Step %s on rank 0</h2>\n", number(recording.step))
  note(
    put,
    "It took %s.%s%s",
    duration(recording.ended - recording.began),
    recording.is_steady and "" or " The run is so short that this step was still warming up.",
    recording.is_cut
        and (" There was room to record only its first %s."):format(duration(line.seconds))
      or ""
  )
  waves(put, line)
  tiers(put, line)
  places(put, line)
  stalls(put, line)
  time_by_op(put, run.profile)
end

local function settings(put, values)
  local names = {}
  for name in pairs(values) do
    names[#names + 1] = type(name) == "string" and name or nil
  end
  if not names[1] then return end
  table.sort(names)
  put('<h2>Settings</h2>\n<dl class="settings">\n')
  for _, name in ipairs(names) do
    local value = values[name]
    local is_bytes = name:find("memory$") or name == "chunk_size"
    if is_bytes and type(value) == "number" and value >= 0 then value = size(value) end
    if type(value) == "table" then value = native.json_encode(value) or value end
    put("<div><dt>%s</dt><dd>%s</dd></div>\n", escape(name), escape(value))
  end
  put("</dl>\n")
end

---Replaces the page at once, so that a reader never sees half of it.
---@param path string
---@param run zlua.PageContents
return function(path, run)
  local function put(format, ...) coroutine.yield(format:format(...)) end
  files.write_all(
    path .. ".partial",
    coroutine.wrap(function()
      put("%s", head)
      summary(put, run)
      progress(put, run)
      one_step(put, run)
      settings(put, run.settings)
      put("</html>\n")
    end)
  )
  files.need(native.rename(path .. ".partial", path))
end
