local files = require "zlua.io.files"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"

local function read(text) return files.read_json(scratch.folder { ["a.json"] = text } .. "/a.json") end

describe("JSON", function()
  it("reads every kind of value, with null as nil", function()
    local value = read('{"a": [1, 2.5, true], "b": null, "c": {"d": "\\u00e9\\n"}}')
    assert.same({ a = { 1, 2.5, true }, c = { d = "é\n" } }, value)
  end)

  it(
    "reads a file with a byte-order mark and CRLF",
    function() assert.same({ a = 1 }, read('\239\187\191{\r\n"a": 1\r\n}\r\n')) end
  )

  it("names the file and the line of a mistake", function()
    assert.fails(function() read('{\n"a": 1,\n}') end, "a.json is not a JSON object: line 3")
    assert.fails(function() read("") end, "a.json is not a JSON object")
  end)

  it("refuses what is too deep or too large", function()
    assert.fails(function() read(("["):rep(101) .. ("]"):rep(101)) end, "more than 100 deep")
    assert.fails(function() read((" "):rep(2 ^ 20) .. "{}") end, "past the limit of 1 MiB")
  end)

  it("writes sorted keys, escaped text, and null for what is not finite", function()
    local text = native.json_encode { b = { 1, 1 / 0 }, a = 'say "hi"\n' }
    assert.equal('{"a": "say \\"hi\\"\\n", "b": [1, null]}', text)
  end)

  it("writes numbers that read back exactly", function()
    local numbers = { 0.1, 1 / 3, 2 ^ -1000, 2 ^ 53, 1e300, -5 }
    assert.same_bits(numbers, native.json_decode(native.json_encode(numbers)))
  end)

  it("refuses to write a cycle, a function or text that is not UTF-8", function()
    local cycle = {}
    cycle.next = cycle
    for _, value in ipairs { cycle, { print }, { a = "\255" }, { [true] = 1 } } do
      assert.is_nil((native.json_encode(value)))
    end
  end)
end)
