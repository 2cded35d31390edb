-- zlua's side of tokenizer.py: zlua tokenizer.lua FOLDER TEXTS.json IDS THREADS
-- Writes each text's count of ids and then the ids, as uint32, and prints the seconds it took.
local z = require "zlua" -- first, since it makes the library's other modules known

local ffi = require "ffi"
local files = require "zlua.io.files"
local native = require "zlua.native"

local folder, texts_path, ids_path, threads = ...
z.set_threads(tonumber(threads) or 1)
local tokenizer = z.data.Tokenizer(folder)
local texts = files.need(native.json_decode(files.read_text(texts_path, 2 ^ 30)))
tokenizer:size()

local started, started_cpu = native.seconds(), os.clock()
local packed = tokenizer:encode_packed(texts)
print(native.seconds() - started, os.clock() - started_cpu)

local row = 0
files.write_all(ids_path, function()
  row = row + 1
  return packed[row] and ffi.string(ffi.new("uint32_t[1]", #packed[row] / 4), 4) .. packed[row]
end)
