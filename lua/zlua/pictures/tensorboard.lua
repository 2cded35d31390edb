-- Scalars for TensorBoard: checksummed records, each of which is a protobuf Event.
local bit = require "bit"
local ffi = require "ffi"
local files = require "zlua.io.files"
local native = require "zlua.native"

local tensorboard = {}

local crc_table = {}
for byte = 0, 255 do
  local crc = byte
  for _ = 1, 8 do
    crc = bit.bxor(bit.rshift(crc, 1), crc % 2 == 1 and 0x82F63B78 or 0)
  end
  crc_table[byte] = crc
end

local function masked_crc32c(text)
  local crc = -1
  for i = 1, #text do
    crc = bit.bxor(bit.rshift(crc, 8), crc_table[bit.band(bit.bxor(crc, text:byte(i)), 255)])
  end
  return native.pack_words { (bit.ror(bit.bnot(crc), 15) + 0xA282EAD8) % 2 ^ 32 }
end

local float, double = ffi.typeof("float[1]"), ffi.typeof("double[1]")

local function varint(number)
  if number < 128 then return string.char(number) end
  return string.char(number % 128 + 128) .. varint(math.floor(number / 128))
end

local function nested(tag, bytes) return tag .. varint(#bytes) .. bytes end

-- The bytes that begin each field.
local field = {
  wall_time = "\9",
  step = "\16",
  file_version = "\26",
  summary = "\42",
  session_log = "\58",
  value = "\10",
  tag = "\10",
  simple_value = "\21",
}
local session_start = "\8\1"

---@class zlua.Events
---@field path string
---@field package file file*
---@field package epoch number the time of day at which `native.seconds` was 0
local Events = {}
Events.__index = Events

local function write(events, step, fields)
  local time = ffi.string(double(events.epoch + native.seconds()), 8)
  local event = field.wall_time .. time .. field.step .. varint(step) .. fields
  local length = native.pack_words { #event, 0 }
  local _, failure = events.file:write(length, masked_crc32c(length), event, masked_crc32c(event))
  failure = failure or select(2, events.file:flush())
  if failure then files.refuse("cannot write %s: %s", events.path, failure) end
end

---Writes those of the keys that have a number.
---@param metrics zlua.Metrics
---@param keys string[]
function Events:record(metrics, keys)
  local values = ""
  for _, key in ipairs(keys) do
    if key ~= "step" and type(metrics[key]) == "number" then
      local number = field.simple_value .. ffi.string(float(metrics[key]), 4)
      values = values .. nested(field.value, nested(field.tag, key) .. number)
    end
  end
  write(self, metrics.step, nested(field.summary, values))
end

---Starts a file after any that the folder has. A viewer drops their points past `resumed`.
---@param folder string
---@param resumed integer
---@return zlua.Events
function tensorboard.open(folder, resumed)
  files.make_folder(folder)
  -- Files are read in order of name, and the clock may have been set back.
  local stamp = os.time()
  for _, name in ipairs(files.need(native.list_folder(folder))) do
    stamp = math.max(stamp, (tonumber(name:match("^events%.out%.tfevents%.(%d+)")) or 0) + 1)
  end
  local path = ("%s/events.out.tfevents.%010d.zlua"):format(folder, stamp)
  local file, message = io.open(path, "wb")
  local events = setmetatable({
    path = path,
    file = files.need(file, ("cannot write %s"):format(message)),
    epoch = os.time() - native.seconds(),
  }, Events)
  write(events, 0, nested(field.file_version, "brain.Event:2"))
  -- The viewer takes only a second start for a restart, so the first run has one too.
  write(events, resumed + 1, nested(field.session_log, session_start))
  return events
end

return tensorboard
