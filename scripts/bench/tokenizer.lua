-- zlua's side of tokenizer.py: zlua tokenizer.lua FOLDER TEXTS.json IDS DECODED THREADS
-- Writes each text's count of ids and then the ids, as uint32, and a line of what they decode to,
-- in hexadecimal. Prints the wall and CPU seconds of encoding, and the CPU seconds and bytes of loading.
local z = require "zlua" -- first, since it makes the library's other modules known

local ffi = require "ffi"
local files = require "zlua.io.files"
local native = require "zlua.native"

local folder, texts_path, ids_path, decoded_path, threads = ...
z.set_threads(tonumber(threads) or 1)
local tokenizer = z.data.Tokenizer(folder)

local function peak_bytes()
  for line in io.lines("/proc/self/status") do
    if line:find("^VmHWM") then return 1024 * line:match("%d+") end
  end
end
local load_started, resident = os.clock(), peak_bytes()
tokenizer:size()
local load_seconds, load_bytes = os.clock() - load_started, peak_bytes() - resident

local texts = files.need(native.json_decode(files.read_text(texts_path, 2 ^ 30)))
local started, started_cpu = native.seconds(), os.clock()
local packed = tokenizer:encode_packed(texts)
print(native.seconds() - started, os.clock() - started_cpu, load_seconds, load_bytes)

local row = 0
files.write_all(ids_path, function()
  row = row + 1
  return packed[row] and ffi.string(ffi.new("uint32_t[1]", #packed[row] / 4), 4) .. packed[row]
end)

local function in_hexadecimal(byte) return ("%02x"):format(byte:byte()) end
row = 0
files.write_all(decoded_path, function()
  row = row + 1
  local ids = packed[row] and native.unpack_words(packed[row])
  return ids and tokenizer:decode(ids):gsub(".", in_hexadecimal) .. "\n"
end)
