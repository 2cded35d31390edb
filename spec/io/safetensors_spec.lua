local make = require "spec.support.files"
local native = require "zlua.native"
local safetensors = require "zlua.io.safetensors"
local scratch = require "spec.support.scratch"
local z = require "zlua"

local function path_of(bytes)
  return scratch.folder { ["m.safetensors"] = bytes } .. "/m.safetensors"
end

local function entry(name, dtype, shape, first, stop)
  return ('"%s":{"dtype":"%s","shape":[%s],"data_offsets":[%s,%s]}'):format(
    name,
    dtype,
    shape,
    first,
    stop
  )
end

local function file(data, ...)
  return make.safetensors("{" .. table.concat({ ... }, ",") .. "}", data)
end

local function load_all(path, transposed)
  local archive, entries = assert(native.open_safetensors(path))
  local values = {}
  for number, found in ipairs(entries) do
    values[found.name] = assert(archive:load(number, transposed, "float32")):totable()
  end
  return values
end

local two = make.pack("float", { 1.5, -2 })

describe("reading safetensors", function()
  it("takes data at any alignment, and a header with space around it", function()
    for padding = 0, 3 do
      local header = " {" .. entry("a", "F32", "2", 0, 8) .. "}" .. (" "):rep(padding)
      assert.same({ a = { 1.5, -2 } }, load_all(path_of(make.safetensors(header, two))))
    end
  end)

  it("takes null, empty or full metadata", function()
    for _, metadata in ipairs { "null", "{}", '{"format":"pt"}' } do
      local bytes = file(two, '"__metadata__":' .. metadata, entry("a", "F32", "2", 0, 8))
      assert.same({ a = { 1.5, -2 } }, load_all(path_of(bytes)))
    end
  end)

  it("takes scalars and empty tensors, in any order", function()
    local bytes = file(
      two,
      entry("b", "F32", "", 4, 8),
      entry("none", "F32", "0,3", 4, 4),
      entry("a", "F32", "", 0, 4)
    )
    assert.same({ a = 1.5, b = -2, none = {} }, load_all(path_of(bytes)))
  end)

  it("converts float16 and bfloat16", function()
    local data = make.pack("uint16_t", { 0x3E00, 0xC000, 0x0001, 0x3FC0, 0xC000 })
    local bytes = file(data, entry("half", "F16", "3", 0, 6), entry("brain", "BF16", "2", 6, 10))
    assert.same({ half = { 1.5, -2, 2 ^ -24 }, brain = { 1.5, -2 } }, load_all(path_of(bytes)))
  end)

  it("refuses another dtype only when it is loaded", function()
    local archive =
      assert(native.open_safetensors(path_of(file("\1", entry("mask", "U8", "1", 0, 1)))))
    assert.matches("tensor mask is U8", select(2, archive:load(1)), 1, true)
  end)

  it("reads nothing for a meta tensor until it is filled", function()
    local path = path_of(file(two, entry("a", "F32", "2", 0, 8)))
    local archive = assert(native.open_safetensors(path))
    local tensor = z.init({ device = "meta" }, function() return archive:load(1) end)
    scratch.write(path, "")
    assert.fails(function() native.materialize(tensor) end, "m.safetensors: it has shrunk")
  end)

  local a = entry("a", "F32", "1", 0, 4)
  for _, case in ipairs {
    { "too short to have a header", "" },
    { "Git LFS pointer", "version of a file that is kept elsewhere\n" },
    { "the limit is 100000000", make.pack("uint64_t", { 100000001 }) },
    { "cut short inside its header", file("", a):sub(1, 20) },
    { "not a JSON object", make.safetensors("[]") },
    { "not a JSON object", make.safetensors('{"a":') },
    { "not a JSON object", make.safetensors("{}\0\0") },
    { "duplicate object key", file(two, a, a) },
    {
      "tensors a and b overlap",
      file(two, entry("a", "F32", "2", 0, 8), entry("b", "F32", "1", 4, 8)),
    },
    { "a gap before tensor b", file(two, entry("b", "F32", "1", 4, 8)) },
    { "4 bytes follow the last tensor", file(two, a) },
    { "it is cut short, at", file("abc", a) },
    { "wrong size for F32 of shape [3]", file(two, entry("a", "F32", "3", 0, 8)) },
    { "wrong size for F4", file("a", entry("a", "F4", "1", 0, 1)) },
    { "tensor a: ", file("", entry("a", "F32", "4294967296,4294967296", 0, 0)) },
    { "tensor a: ", file(two, entry("a", "F32", "-1,-2", 0, 8)) },
    { "not a whole number", file(two, entry("a", "F32", "2.0", 0, 8)) },
    { "at most 8 sizes", file(two, entry("a", "F32", "1,1,1,1,1,1,1,1,2", 0, 8)) },
    { "8 to 0 is not a range", file(two, entry("a", "F32", "2", 8, 0)) },
    { "F33 is not a dtype", file(two, entry("a", "F33", "2", 0, 8)) },
    { "data_offsets", file(two, '"a":{"dtype":"F32","shape":[2]}') },
    { "strings to strings", file("", '"__metadata__":{"a":1}') },
  } do
    it("refuses a file, by name, with: " .. case[1], function()
      local path = path_of(case[2])
      local archive, message = native.open_safetensors(path)
      assert.is_nil(archive)
      assert.matches(path .. " is not a safetensors file", message, 1, true)
      assert.matches(case[1], message, 1, true)
    end)
  end
end)

describe("writing safetensors", function()
  after_each(function() native.configure { slab_elements = false } end)

  it("writes the format's bytes, aligned and marked for PyTorch", function()
    local path = path_of("")
    safetensors.save {
      {
        path = path,
        name = "m",
        tensor = z.tensor { { 1, 2, 3 }, { 4, 5, 6 } },
        transposed = true,
      },
      { path = path, name = "s", tensor = z.tensor(7) },
    }
    local header, data = make.split_safetensors(scratch.read(path))
    assert.equal(0, #header % 8)
    assert.same({
      __metadata__ = { format = "pt" },
      m = { dtype = "F32", shape = { 3, 2 }, data_offsets = { 0, 24 } },
      s = { dtype = "F32", shape = {}, data_offsets = { 24, 28 } },
    }, native.json_decode(header))
    assert.equal(make.pack("float", { 1, 4, 2, 5, 3, 6, 7 }), data)
  end)

  it("moves a matrix and its transpose in pieces of any size", function()
    for _, elements in ipairs { 1, 4, 11, 16, 35 } do
      native.configure { slab_elements = elements }
      local function round_trip()
        local path, matrix = path_of(""), z.randn(7, 5)
        safetensors.save {
          { path = path, name = "plain", tensor = matrix },
          { path = path, name = "flipped", tensor = matrix, transposed = true },
        }
        local same, other = matrix:totable(), matrix:t():totable()
        assert.same({ plain = same, flipped = other }, load_all(path))
        assert.same({ plain = other, flipped = same }, load_all(path, true))
      end
      round_trip()
    end
  end)

  it("gives the path and the system's error", function()
    local path = scratch.folder() .. "/missing/m.safetensors"
    assert.fails(
      function() safetensors.save { { path = path, name = "a", tensor = z.ones(1) } } end,
      "cannot write " .. path .. ": No such file or directory"
    )
  end)
end)
