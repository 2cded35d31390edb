-- The contents of files that zlua reads, made by hand.
local ffi = require "ffi"

local files = {}

-- Returns the numbers' bytes as a C type, such as "uint16_t".
function files.pack(ctype, numbers)
  local array = ffi.new(ctype .. "[?]", #numbers, numbers)
  return ffi.string(array, ffi.sizeof(array))
end

function files.safetensors(header, data)
  return files.pack("uint64_t", { #header }) .. header .. (data or "")
end

-- Returns a safetensors file's header and data.
function files.split_safetensors(bytes)
  local length = tonumber(ffi.cast("const uint64_t *", bytes)[0])
  return bytes:sub(9, 8 + length), bytes:sub(9 + length)
end

-- Returns `count` numbers from `first` up.
function files.range(first, count)
  local numbers = {}
  for i = 1, count do
    numbers[i] = first + i - 1
  end
  return numbers
end

return files
