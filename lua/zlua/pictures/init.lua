-- What an output folder gets besides metrics.jsonl: TensorBoard's scalars, and report.html.
local Series = require "zlua.pictures.series"
local native = require "zlua.native"
local tensorboard = require "zlua.pictures.tensorboard"
local timeline = require "zlua.pictures.timeline"
local write_page = require "zlua.pictures.page"

local pictures = {}

local page_seconds = 60 -- between rewrites while the run goes on

---@class zlua.Pictures: zlua.PageContents
---@field path string of the page
---@field package events zlua.Events
---@field package keys string[] of the metrics
---@field package written number when the page last was
---@field package written_step integer?
local Pictures = {}
Pictures.__index = Pictures

local function plot(self, metrics)
  self.step = math.max(self.step, metrics.step)
  for _, key in ipairs(self.keys) do
    self.series[key]:add(metrics.step, metrics[key])
  end
end

---Brings the page up to date.
function Pictures:write()
  if self.written_step == self.step then return end
  self.written, self.written_step = native.seconds(), self.step
  write_page(self.path, self)
end

---Reads the last profile's records.
---@param recording zlua.Recording
function Pictures:add_step(recording)
  self.timeline, self.written_step = timeline.read(recording), nil
end

---@param metrics zlua.Metrics
function Pictures:record(metrics)
  plot(self, metrics)
  self.events:record(metrics, self.keys)
  local is_pictured = self.timeline and self.timeline.recording.step == metrics.step
  if
    is_pictured
    or metrics.step == self.steps
    or native.seconds() > self.written + page_seconds
  then
    self:write()
  end
end

---Takes up the steps that the folder's metrics already have.
---@param out zlua.Output
---@param run { steps: integer, resumed: integer, settings: table, own: string[], profile: zlua.Profile }
---@return zlua.Pictures
function pictures.open(out, run)
  local self = setmetatable({
    folder = out.folder,
    path = out.folder .. "/report.html",
    events = tensorboard.open(out.folder .. "/tensorboard", run.resumed),
    steps = run.steps,
    resumed = run.resumed,
    settings = run.settings,
    profile = run.profile,
    keys = out.keys,
    own = run.own,
    step = 0,
    series = {},
    lines = {},
    written = native.seconds(),
  }, Pictures)
  for _, key in ipairs(self.keys) do
    self.series[key] = Series()
  end
  for line in io.lines(out.path) do
    local metrics = {}
    for key, text in line:gmatch('"([%w_]+)":([^,}]+)') do -- far quicker than decoding it
      metrics[key] = tonumber(text)
    end
    if metrics.step then plot(self, metrics) end
  end
  return self
end

return pictures
