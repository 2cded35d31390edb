local make = require "spec.support.files"
local native = require "zlua.native"
local support = require "spec.data.support"
local z = require "zlua"

local text = "the quick brown fox jumps over the lazy dog\n"

local function open(options, contents, name)
  options.seq, options.batch = options.seq or 2, options.batch or 4
  return z.data.Loader(support.file(name or "a.txt", contents or text), options)
end

describe("a loader's state", function()
  it("goes on from the last step, through JSON, and from another path", function()
    local data = open { micro_batch = 3 }
    assert.equal(0, data.step)
    data:micro_batches(4)
    data:micro_batches()
    local state = native.json_decode(native.json_encode(data:state()))
    local resumed = open({}, (text:gsub("\n", "\r\n")), "b.txt")
    resumed:restore(state)
    assert.same({ 5, 3 }, { resumed.step, resumed:state().micro_batch })
    assert.same(
      data:micro_batches(6)[1]:read():totable(),
      resumed:micro_batches()[1]:read():totable()
    )
    local given = open { micro_batch = 1 }
    given:restore(state)
    assert.equal(1, given:state().micro_batch)
  end)

  it("has the default micro-batch once it is resolved", function()
    local data = open {}
    assert.is_nil(data:state().micro_batch)
    data:micro_batches()
    assert.equal(4, data:state().micro_batch)
  end)

  it("is refused with both values when the batches would differ", function()
    local state = open({}):state()
    for message, data in pairs {
      ["seq was 2, and is now 3"] = open { seq = 3 },
      ["batch was 4, and is now 5"] = open { batch = 5 },
      ["seed was 0, and is now 1"] = open { seed = 1 },
      ["shuffle was true, and is now false"] = open { shuffle = false },
      ["changed, from 21 samples with hash " .. state.data] = open({}, (text:gsub("fox", "cat"))),
    } do
      assert.fails(function() data:restore(state) end, message)
    end
    assert.fails(function() open({}):restore {} end, "the state's step")
  end)

  it("hashes examples by their tokens and labels", function()
    local function hash(line) return open({}, line, "a.jsonl"):state().data end
    local first = hash('{"prompt": "a", "completion": "bc"}')
    assert.equal(first, hash('\n{"completion":"bc","prompt":"a","id":1}'))
    assert.are_not.equal(first, hash('{"prompt": "ab", "completion": "c"}'))
  end)

  it("hashes a huge file at once, with its end", function()
    local function hash(last)
      local path = support.file("huge.bin", "")
      local huge = assert(io.open(path, "wb"))
      huge:seek("set", 2 ^ 36)
      huge:write(make.pack("uint16_t", { last }))
      huge:close()
      return z.data.Loader(path, { seq = 4 }):state().data
    end
    assert.are_not.equal(hash(1), hash(2))
  end)
end)
