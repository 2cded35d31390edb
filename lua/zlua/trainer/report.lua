-- What a run tells its user: progress on standard output, and its output folder. Only rank 0 writes.
local check = require "zlua.check"
local dist = require "zlua.dist"
local files = require "zlua.io.files"
local native = require "zlua.native"
local Profile = require "zlua.profile"
local output = require "zlua.trainer.output"

local most_lines, longest_silence, redraw_seconds = 20, 10, 0.1
local warming_steps = 3 -- under a budget, a step repeats the one before only after these
local erase_line = "\r\27[K"

---@class zlua.Report
---@field package steps integer
---@field package width number? of the terminal
---@field package resumed integer the steps that were done before
---@field package output zlua.Output? on rank 0
---@field package profile zlua.Profile?
---@field package started number
---@field package shown number when progress was last shown
---@field package has_bar boolean
local Report = {}
Report.__index = Report

local function show(report, text, is_bar)
  if dist.rank() ~= 0 then return end
  io.stdout:write((report.has_bar and erase_line or "") .. text .. (is_bar and "" or "\n"))
  io.stdout:flush()
  report.has_bar = is_bar
end

---Prints a line.
---@param format string
---@param ... any
function Report:say(format, ...) show(self, format:format(...), false) end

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
  return ("step %" .. #tostring(report.steps) .. "d/%d  loss %.4f  %.0f tokens/s  %s  %s left"):format(
    metrics.step,
    report.steps,
    metrics.loss,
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

---Records a step that has ended.
---@param metrics zlua.Metrics
function Report:step(metrics)
  metrics = check.options(metrics, "report:step", unpack(output.keys))
  if self.output then self.output:record(metrics) end
  local step, now = metrics.step, native.seconds()
  local is_due = step == self.resumed + 1 or step % math.ceil(self.steps / most_lines) == 0
  if metrics.val_loss then
    local format = "%s  validation loss %.4f  perplexity %.2f"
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

---Calls `train(step)`. A profile leaves out the first steps, which warm up, if the run has more.
---@param step integer
---@param train fun(step: integer): ...
---@return any ...
function Report:run(step, train)
  local is_warm = step > math.min(self.resumed + warming_steps, self.steps - 1)
  if self.profile and is_warm then return self.profile:run(train, step) end
  return train(step)
end

---Call it after the run's last step.
function Report:finish()
  if self.profile and self.profile.runs > 0 then
    self:say("\nrank 0's steps:\n%s\n", tostring(self.profile))
  end
end

---Collective. Returns once the steps so far are on the disk, as they must be before a checkpoint is.
function Report:sync()
  files.on_first_rank(function() return self.output and self.output:sync() end)
end

local function plural(count, noun) return ("%d %s%s"):format(count, noun, count == 1 and "" or "s") end

---Collective. Claims `out`, if it is given, for this run, and says what the run computes on.
---With `resumed`, the steps done so far, it takes over an earlier run's folder and drops later metrics.
---@param options { steps: integer, out: string?, resumed: integer?, profile: boolean? }
---@return zlua.Report
return function(options)
  local caller = "z.trainer.Report"
  options = check.options(options, caller, "steps", "out", "resumed", "profile")
  local out = options.out
  check.that(out == nil or type(out) == "string" and out ~= "", out, caller, "out", "a path")
  local report = setmetatable({
    steps = check.integer(options.steps, caller, "steps", 0),
    width = tonumber(os.getenv("ZLUA_TERMINAL") or ""),
    resumed = check.integer(options.resumed or 0, caller, "resumed", 0),
    profile = check.boolean(options.profile, caller, "profile", false) and Profile() or nil,
    has_bar = false,
    shown = 0,
  }, Report)
  if out then
    files.on_first_rank(function() report.output = output.claim(out, options.resumed) end)
  end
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
