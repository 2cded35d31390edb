-- What a run tells its user: progress on standard output, and its output folder. Only rank 0 writes.
local check = require "zlua.base.check"
local dist = require "zlua.dist"
local files = require "zlua.io.files"
local native = require "zlua.native"
local Profile = require "zlua.execution.profile"
local output = require "zlua.trainer.output"
local perfetto = require "zlua.pictures.perfetto"
local pictures = require "zlua.pictures"
local printer = require "zlua.trainer.printer"
local records = require "zlua.pictures.records"

local most_lines, longest_silence, redraw_seconds = 20, 10, 0.1
local warming_steps = 3 -- under a budget, a step repeats the one before only after these
local erase_line = "\r\27[K"

---@class zlua.Report
---@field package steps integer
---@field package own string[] the job's own metrics
---@field package keys string[] all the metrics
---@field package width number? of the terminal
---@field package resumed integer the steps that were done before
---@field package output zlua.Output? on rank 0
---@field package pictures zlua.Pictures? likewise, until they cannot be written
---@field package profile zlua.Profile
---@field package trace zlua.PerfettoTrace? if every step is profiled
---@field package recording zlua.Recording? a step whose records have not been read
---@field package has_begun boolean
---@field package started number
---@field package shown number when progress was last shown
---@field package has_diverged boolean?
---@field package has_bar boolean
---@field package has_perplexity boolean
local Report = {}
Report.__index = Report

local function check_self(self, method)
  check.that(getmetatable(self) == Report, self, "report:" .. method, "self", "a report")
end

local function show(report, text, is_bar)
  if dist.rank() ~= 0 then return end
  text = printer.printable(text)
  io.stdout:write((report.has_bar and erase_line or "") .. text .. (is_bar and "" or "\n"))
  io.stdout:flush()
  report.has_bar = is_bar
end

---Prints a line.
---@param format string
---@param ... any
function Report:say(format, ...)
  check_self(self, "say")
  local text, lines = check.format("report:say", format, ...), self.pictures and self.pictures.lines
  if lines and not self.has_begun and #lines < most_lines then lines[#lines + 1] = text end
  show(self, text, false)
end

-- A picture is not worth a run, whose checkpoint may be about to be saved.
local function draw(report, method, ...)
  if not report.pictures then return end
  local ok, failure = pcall(report.pictures[method], report.pictures, ...)
  if ok then return end
  report.pictures = nil
  report:say("the run goes on without its pictures: %s", tostring(failure))
end

-- This comes after the step's own time has been taken.
local function read_records(report)
  local recording = report.recording
  if not recording then return end
  report.recording = nil
  if report.profile.runs == 1 then draw(report, "add_step", recording) end
  if report.trace and report.trace.steps < perfetto.most_steps then report.trace:add(recording) end
  records.release()
end

local function duration(seconds)
  seconds = math.floor(seconds + 0.5)
  local minutes = math.floor(seconds / 60)
  if minutes < 60 then return ("%d:%02d"):format(minutes, seconds % 60) end
  return ("%d:%02d:%02d"):format(math.floor(minutes / 60), minutes % 60, seconds % 60)
end

local function progress(report, metrics, now)
  local left = (now - report.started)
    / math.max(1, metrics.step - report.resumed)
    * (report.steps - metrics.step)
  local own = ""
  for _, key in ipairs(report.own) do
    if metrics[key] then own = ("%s  %s %.4g"):format(own, key, metrics[key]) end
  end
  return ("step %" .. #tostring(report.steps) .. "d/%d  loss %.4f%s  %.0f tokens/s  %s  %s left"):format(
    metrics.step,
    report.steps,
    metrics.loss,
    own,
    metrics.tokens_per_second,
    native.size_text(native.memory_stats().resident),
    duration(left)
  )
end

local function with_bar(text, fraction, width)
  local room = math.min(30, width - #text - 4)
  if room < 5 then return text:sub(1, width - 1) end
  local done = math.floor(room * math.min(fraction, 1))
  return ("[%s%s] %s"):format(("="):rep(done), (" "):rep(room - done), text)
end

---@class zlua.Metrics
---@field step integer from 1
---@field loss number
---@field grad_norm number?
---@field lr number?
---@field seconds number?
---@field tokens_per_second number
---@field val_loss number?

---Records a step that has ended. Collective with `profile`.
---@param metrics zlua.Metrics
function Report:step(metrics)
  check_self(self, "step")
  metrics = check.options(metrics, "report:step", unpack(self.keys))
  check.integer(metrics.step, "report:step", "step", 1)
  for _, key in ipairs { "loss", "tokens_per_second" } do
    check.that(type(metrics[key]) == "number", metrics[key], "report:step", key, "a number")
  end
  for _, key in ipairs(self.own) do
    local value = metrics[key]
    check.that(value == nil or type(value) == "number", value, "report:step", key, "a number")
  end
  self.has_begun = true
  read_records(self)
  if self.output and metrics.step > self.output.kept then
    self.output:record(metrics)
    draw(self, "record", metrics)
  end
  if metrics.loss * 0 ~= 0 and not self.has_diverged then
    self.has_diverged = true
    self:say("the loss is not finite; a lower learning rate may help")
  end
  local step, now = metrics.step, native.seconds()
  local is_due = step == self.resumed + 1 or step % math.ceil(self.steps / most_lines) == 0
  if metrics.val_loss then
    local format = "%s  validation loss %.4f" .. (self.has_perplexity and "  perplexity %.2f" or "")
    self:say(format, progress(self, metrics, now), metrics.val_loss, math.exp(metrics.val_loss))
  elseif
    step == self.resumed + 1
    or step == self.steps
    or not self.width and (is_due or now - self.shown >= longest_silence)
  then
    self:say("%s", progress(self, metrics, now))
  elseif self.width and now - self.shown >= redraw_seconds then
    show(self, with_bar(progress(self, metrics, now), step / self.steps, self.width), true)
  else
    return
  end
  self.shown = now
end

local function record_step(report, step, train)
  local dropped = report.profile.dropped
  local recording = {
    step = step,
    stats = native.memory_stats(),
    is_steady = step > report.resumed + warming_steps,
  }
  local function note_end(...)
    recording.ended = native.seconds()
    return ...
  end
  local function keep(...)
    report.recording, recording.is_cut = recording, report.profile.dropped > dropped
    return ...
  end
  return keep(report.profile:run(function()
    recording.began = native.seconds()
    return note_end(train(step))
  end))
end

---Calls `train(step)`. The first steps warm up, if the run has more. The next is profiled for the
---page, and with `profile` so are all the rest.
---@param step integer
---@param train fun(step: integer): ...
---@return any ...
function Report:run(step, train)
  check_self(self, "run")
  check.integer(step, "report:run", "the step", 1)
  check.callable(train, "report:run", "the body")
  self.has_begun = true
  read_records(self)
  local is_warm = step > math.min(self.resumed + warming_steps, self.steps - 1)
  local is_wanted = self.trace or self.pictures and self.profile.runs == 0
  if is_warm and is_wanted then return record_step(self, step, train) end
  return train(step)
end

local function plural(count, noun) return ("%d %s%s"):format(count, noun, count == 1 and "" or "s") end

---Call it after the run's last step. Collective with `profile`.
function Report:finish()
  check_self(self, "finish")
  read_records(self)
  local trace = self.trace
  if trace and self.profile.runs > 0 then
    self:say("\nrank 0's steps:\n%s\n", tostring(self.profile))
    if self.profile.dropped > 0 then self:say("there was room to record only part of a step") end
    if trace.failure then
      self:say("cannot write %s: %s", trace.path, trace.failure)
    else
      local steps = plural(trace.steps, "step") .. (trace.is_cut and ", cut short to fit," or "")
      self:say("a Perfetto trace of %s is in %s", steps, trace.path)
    end
  end
  draw(self, "write")
  if self.pictures then self:say("the report is in %s", self.pictures.path) end
end

---Collective. Returns once the steps so far are on the disk, as they must be before a checkpoint is.
function Report:sync()
  check_self(self, "sync")
  files.on_first_rank(function() return self.output and self.output:sync() end)
end

---Collective. Claims `out`, if it is given, for this run, and says what the run computes on.
---With `resumed`, the steps done so far, it takes over an earlier run's folder and drops later metrics.
---@param options { steps: integer, out: string?, resumed: integer?, profile: boolean?, settings: table?, metrics: string[]?, perplexity: boolean? }
---@return zlua.Report
return function(options)
  local caller = "z.trainer.Report"
  options = check.options(
    options,
    caller,
    "steps",
    "out",
    "resumed",
    "profile",
    "settings",
    "metrics",
    "perplexity"
  )
  local out, settings = options.out, options.settings or {}
  local profiles = check.boolean(options.profile, caller, "profile", false)
  check.that(type(settings) == "table", settings, caller, "settings", "a table")
  check.that(out == nil or type(out) == "string" and out ~= "", out, caller, "out", "a path")
  local report = setmetatable({
    steps = check.integer(options.steps, caller, "steps", 0),
    width = tonumber(os.getenv("ZLUA_TERMINAL") or ""),
    resumed = check.integer(options.resumed or 0, caller, "resumed", 0),
    own = options.metrics or {},
    keys = output.keys(options.metrics or {}, caller),
    profile = Profile(),
    has_begun = false,
    has_bar = false,
    has_perplexity = check.boolean(options.perplexity, caller, "perplexity", true),
    shown = 0,
  }, Report)
  if out then
    files.on_first_rank(function()
      report.output = output.claim(out, options.resumed, report.keys)
      report.pictures = pictures.open(report.output, {
        steps = report.steps,
        resumed = report.resumed,
        settings = settings,
        own = report.own,
        profile = report.profile,
      })
    end)
  end
  report.trace = profiles and perfetto.open(out) or nil
  local machine = native.machine()
  local ranks, threads = plural(dist.size(), "rank"), plural(machine.threads, "thread")
  report:say(
    "%s of %s on the %s (%s)",
    ranks,
    threads,
    machine.gpu and "GPU" or "cpu",
    machine.gpu or machine.instruction_set
  )
  if machine.idle_cores > 0 then
    local format =
      "the ranks are bound so as to leave %s idle; `zlua -n` or `mpirun --bind-to none` uses all"
    report:say(format, plural(machine.idle_cores, "core"))
  end
  report.started = native.seconds()
  return report
end
