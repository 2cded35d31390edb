-- Trace files: JSON Lines, with a header and then a line for each use.
local check = require "zlua.base.check"
local files = require "zlua.io.files"
local native = require "zlua.native"

local traces = {}

local format, version = "zlua-trace", 1
local largest_file = 2 ^ 28

---One buffer in a use. A buffer that is made anew in each iteration has the same id in all of them.
---@class zlua.Touch
---@field id integer
---@field name string
---@field kind string
---@field bytes integer
---@field write boolean
---@field new boolean this is its first use

---One use, and the period from it to the next.
---@class zlua.Use
---@field [integer] zlua.Touch
---@field seconds number not counting stalls
---@field model_bytes integer parameters, gradients and optimizer state, in all tiers
---@field other_bytes integer the peak of everything else

---@class zlua.Trace
---@field [integer] zlua.Use
---@field reserve integer? the part of the budget that was not for tensors

local function is_amount(value) return type(value) == "number" and value >= 0 and value <= 2 ^ 52 end

local kinds = { parameter = true, gradient = true, optimizer = true, activation = true }

local function is_touch(touch)
  return type(touch) == "table"
    and is_amount(touch.id)
    and is_amount(touch.bytes)
    and touch.bytes % 1 == 0
    and kinds[touch.kind]
    and type(touch.name) == "string"
end

local function is_use(use)
  if type(use) ~= "table" or not is_amount(use.seconds) then return false end
  for _, touch in ipairs(use) do
    if not is_touch(touch) then return false end
  end
  return true
end

---@param trace any
---@param caller string
---@return zlua.Trace
function traces.check(trace, caller)
  check.that(type(trace) == "table", trace, caller, "the trace", "a table from z.memory.trace")
  if not trace[1] then
    files.refuse("%s: the trace is empty, since no iteration has ended", caller)
  end
  for number, use in ipairs(trace) do
    if not is_use(use) then check.fail("%s: use %d of the trace is malformed", caller, number) end
  end
  return trace
end

---@param path string
---@param trace zlua.Trace
function traces.save(path, trace)
  check.that(type(path) == "string", path, "z.memory.save_trace", "the path", "a string")
  traces.check(trace, "z.memory.save_trace")
  local number = -1
  files.write_all(path, function()
    number = number + 1
    local use, line = trace[number], nil
    if number == 0 then
      line = { format = format, version = version, uses = #trace, reserve = trace.reserve }
    elseif use then
      line = {
        seconds = use.seconds,
        model_bytes = use.model_bytes,
        other_bytes = use.other_bytes,
        buffers = use[1] and { unpack(use) },
      }
    end
    return line and files.need(native.json_encode(line)) .. "\n"
  end)
end

local function check_header(header, path)
  if not header or header.format ~= format or not is_amount(header.reserve or 0) then
    files.refuse("%s is not a zlua trace", path)
  end
  if header.version ~= version then
    files.refuse(
      "%s is a trace of version %s, and this zlua reads version %d",
      path,
      tostring(header.version),
      version
    )
  end
  return header
end

---@param path string
---@return zlua.Trace
function traces.load(path)
  check.that(type(path) == "string", path, "z.memory.load_trace", "the path", "a string")
  local trace, header, number = {}, nil, 0
  for line in files.read_text(path, largest_file):gmatch("([^\n]*)\n?") do
    number = number + 1
    local value = line:find("%S") and (native.json_decode(line) or {})
    if value and header then
      local use = value.buffers or {}
      if type(use) == "table" then
        use.seconds, use.model_bytes, use.other_bytes =
          value.seconds, value.model_bytes, value.other_bytes
      end
      if not is_use(use) then files.refuse("%s:%d is not a use of a trace", path, number) end
      trace[#trace + 1] = use
    elseif value then
      header = check_header(value, path)
    end
  end
  header = check_header(header, path)
  if #trace ~= header.uses then
    files.refuse("%s has %d uses, but its header says %s", path, #trace, tostring(header.uses))
  end
  trace.reserve = header.reserve
  return trace
end

return traces
