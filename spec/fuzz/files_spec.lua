local fuzz = require "spec.support.fuzz"
local make = require "spec.support.files"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local z = require "zlua"

describe("a mutated file is refused by its path, or can be read:", function()
  it("safetensors", function()
    local header = '{"__metadata__":{"format":"pt"},'
      .. '"a":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},'
      .. '"b":{"dtype":"BF16","shape":[4],"data_offsets":[24,32]},'
      .. '"c":{"dtype":"I64","shape":[],"data_offsets":[32,40]},'
      .. '"d":{"dtype":"F16","shape":[0,2],"data_offsets":[40,40]}}'
    local data, path = ("\1"):rep(40), scratch.folder() .. "/m.safetensors"
    fuzz.run(1000, function()
      local bytes = math.random() < 0.8 and make.safetensors(fuzz.mutate(header), data)
        or fuzz.mutate(make.safetensors(header, data), 8)
      local archive, entries = native.open_safetensors(scratch.write(path, bytes))
      if not archive then return not assert(entries:find(path, 1, true), entries) end
      for number, entry in ipairs(entries) do
        local tensor, message = archive:load(number, #entry.shape == 2 and math.random() < 0.5)
        assert(tensor and tensor:numel() <= #bytes or message:find(path, 1, true), message)
      end
      return true
    end)
  end)

  it("tokens", function()
    local function llmc(magic, version, ctype)
      local header = make.pack("int32_t", { magic, version, 40 }) .. ("\0"):rep(1012)
      return header .. make.pack(ctype, make.range(0, 40))
    end
    local sources = {
      make.pack("uint16_t", make.range(0, 40)),
      llmc(20240520, 1, "uint16_t"),
      llmc(20240801, 7, "uint32_t"),
    }
    local vocab_size, path = 60000, scratch.folder() .. "/a.bin"
    local function read_all()
      local data =
        z.data.Loader(path, { seq = 13, batch = 64, epochs = 1, vocab_size = vocab_size })
      for _, micro_batch in ipairs((data:micro_batches(1))) do
        for _, row in ipairs(micro_batch:read():totable()) do
          assert(math.min(unpack(row)) >= 0 and math.max(unpack(row)) < vocab_size)
        end
      end
    end
    fuzz.run(500, function()
      scratch.write(path, fuzz.mutate(fuzz.pick(sources), 12))
      return (fuzz.accepts(path, read_all))
    end)
  end)
end)
