local files = require "zlua.io.files"
local json = require "zlua.io.json"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local z = require "zlua"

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

describe("z.json", function()
  local decode, encode, null = z.json.decode, z.json.encode, z.json.null

  it("writes back what Python's json.dumps wrote", function()
    for _, text in ipairs {
      '{"z": 1, "a": [], "m": {}, "b": [null, false, 2.0, 2, -0.0], "f": 3.0, "e": 0.1}',
      '{"é": "a\\"\\\\\\n\\t\\u0000\\u001f😀", "": [[{"y": null, "x": 1e-07}]]}',
      "null",
      "false",
      '"text"',
      "-12.5",
    } do
      assert.equal(text, encode(decode(text)))
    end
  end)

  it("gives ordinary tables", function()
    local value = decode('{"a": [1, null, "\\ud83d\\ude00\\/"], "b": 1E3, "a b": false}')
    assert.same({ a = { 1, null, "😀/" }, b = 1000, ["a b"] = false }, value)
    assert.equal("null", tostring(null))
    local long = ("a\n"):rep(5000)
    assert.equal(long, decode(encode(long)))
  end)

  it("reads Python's NaN, infinities and long integers", function()
    local value = decode("[NaN, Infinity, -Infinity, 123456789012345678901234567890, 1e999]")
    assert.is_true(value[1] ~= value[1])
    assert.same({ 1 / 0, -1 / 0, 1.2345678901234568e29, 1 / 0 }, { unpack(value, 2) })
    assert.is_nil((native.json_decode("[NaN]")))
    assert.is_nil((native.json_decode("[1e999]")))
  end)

  it("keeps the order of keys as a Python dict does", function()
    local object = decode('{"c": 1, "b": 2.0, "a": 3, "c": 4}')
    assert.equal('{"c": 4, "b": 2.0, "a": 3}', encode(object))
    object.c, object.b, object.d = nil, 5, 6
    object.c = 7
    assert.equal('{"b": 5, "a": 3, "d": 6, "c": 7}', encode(object))
    assert.same({ "a", "ab", "b" }, json.keys { b = 1, ab = 1, a = 1 })
  end)

  it("tells lists from objects, and floats from integers", function()
    local value = decode("[[], {}, 2.0, 2, [2]]")
    assert.same({ true, false }, { json.is_list(value[1]), json.is_list(value[2]) })
    assert.same({ true, false, false }, { json.is_list { 1 }, json.is_list {}, json.is_list "a" })
    assert.same({ true, false }, { json.is_float(value, 3), json.is_float(value, 4) })
    assert.is_false(json.is_float(decode("[1, 1, 2]"), 3))
    assert.equal("[[], {}, {}]", encode { json.list(), json.object(), {} })
  end)

  it("says what is wrong with a text", function()
    for text, problem in pairs {
      [""] = "line 1: the text ends too soon",
      ['{"a": "b\\'] = "the text ends too soon",
      ["{'a': 1}"] = "a key in double quotes is needed, at ''a': 1}'",
      ["[1,\n]"] = "line 2: a value is needed",
      ["[01]"] = "',' or ']' is needed",
      ["[1.]"] = "a digit is needed",
      ['{"a" 1}'] = "':' is needed",
      ["{} {}"] = "text follows the JSON",
      ["{}\0"] = "text follows the JSON",
      ['"\\x"'] = "an unknown escape",
      ['"\\u12"'] = "an unknown escape",
      ['"\\ud83d"'] = "half a surrogate pair",
      ['"a\tb"'] = "a bare control character",
      ['"\233"'] = "not valid UTF-8",
      [("["):rep(1e5)] = "nested more than 100 deep",
    } do
      assert.fails(function() decode(text) end, problem)
    end
    assert.fails(function() decode(nil) end, "the text must be a string, not nil")
  end)

  it("says what is wrong with a value", function()
    assert.fails(function() encode { 1, a = 2 } end, "keys are all strings, or 1 to n")
    assert.fails(function() encode { [1e9] = 1 } end, "keys are all strings, or 1 to n")
    assert.fails(function() encode { z.zeros { 1 } } end, "cannot hold a userdata")
    assert.fails(function() encode("\255") end, "not UTF-8")
  end)
end)
