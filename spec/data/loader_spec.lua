-- ranks: 1 3
local lfs = require "lfs"
local make = require "spec.support.files"
local scratch = require "spec.support.scratch"
local z = require "zlua"

local function file(name, contents) return scratch.folder { [name] = contents } .. "/" .. name end

local function counting(count) return file("a.bin", make.pack("uint16_t", make.range(0, count))) end

local function llmc(magic, version, count, body)
  return make.pack("int32_t", { magic, version, count }) .. ("\0"):rep(1012) .. body
end

-- The first token of each sample of these steps.
local function starts(data, first_step, last_step)
  local list = {}
  for step = first_step, last_step or first_step do
    for _, micro_batch in ipairs((data:micro_batches(step))) do
      for _, row in ipairs(micro_batch:read():totable()) do
        list[#list + 1] = row[1]
      end
    end
  end
  return list
end

local function text_of(path, seq)
  local data = z.data.Loader(path, { seq = seq, shuffle = false, epochs = 1 })
  local parts = {}
  for step = 1, data.steps do
    local ids, labels = data:micro_batches(step)[1]:read()
    parts[step] = string.char(unpack(ids[1]:totable()))
    parts[step + 1] = string.char(labels[1][-1]:item())
  end
  return table.concat(parts)
end

describe("a loader", function()
  it("takes samples in order without shuffling, and wraps round", function()
    local data =
      z.data.Loader(counting(17), { seq = 3, batch = 2, micro_batch = 2, shuffle = false })
    assert.same({ 17, 5, false }, { data.tokens, data.samples, data.is_text })
    local micro_batches, labelled = data:micro_batches(2)
    local ids, labels = micro_batches[1]:read()
    assert.equal(6, labelled)
    assert.same({ { 6, 7, 8 }, { 9, 10, 11 } }, ids:totable())
    assert.same({ { 7, 8, 9 }, { 10, 11, 12 } }, labels:totable())
    assert.same({ 12, 0 }, starts(data, 3))
  end)

  it("shuffles each epoch anew, with every sample once", function()
    for _, count in ipairs { 1, 2, 16, 17, 100, 257 } do
      local data = z.data.Loader(counting(count + 1), { seq = 1, batch = count })
      local first, second = starts(data, 1), starts(data, 2)
      if count >= 16 then
        assert.are_not.same(make.range(0, count), first)
        assert.are_not.same(first, second)
      end
      table.sort(first)
      table.sort(second)
      assert.same({ make.range(0, count), make.range(0, count) }, { first, second })
    end
  end)

  it("depends on the seed and the step alone", function()
    local path = counting(1000)
    local function sixth(options)
      options.seq, options.batch = 4, 7
      return starts(z.data.Loader(path, options), 6)
    end
    local expected =
      { unpack(starts(z.data.Loader(path, { seq = 4, batch = 7, seed = 1 }), 1, 6), 36) }
    assert.same(expected, sixth { seed = 1, micro_batch = 2 })
    assert.same(expected, sixth { seed = 1, micro_batch = 100 })
    assert.same(expected, z.dist.broadcast(z.tensor(expected)):totable())
    assert.are_not.same(expected, sixth { seed = 2 })
  end)

  it("cuts the last step short at the end of the epochs", function()
    local data = z.data.Loader(counting(11), { seq = 2, batch = 4, epochs = 2, shuffle = false })
    assert.equal(3, data.steps)
    assert.same({ 0, 2, 4, 6, 8, 0, 2, 4, 6, 8 }, starts(data, 1, 3))
    assert.equal(4, select(2, data:micro_batches(3)))
    assert.fails(function() data:micro_batches(4) end, "from 1 to 3")
  end)

  it("makes a micro-batch a rank's share, up to 4096 tokens", function()
    local path = counting(6000)
    local function first_size(options)
      return z.data.Loader(path, options):micro_batches(1)[1]:read():size(1)
    end
    assert.equal(12 / z.dist.size(), first_size { seq = 64, batch = 12 })
    assert.equal(4, first_size { seq = 1024, batch = 60 })
    assert.equal(1, first_size { seq = 5000, batch = 60 })
  end)

  it("reads text as bytes, without a byte-order mark or the CR of CRLF", function()
    assert.equal("é\n\nb\rc\r", text_of(file("a.txt", "\239\187\191é\r\n\r\nb\rc\r"), 1))
    -- Lines of three bytes put a CR at every place in a block, the last included.
    local clean = ("a\n"):rep(10000) .. ("b\n"):rep(10000) .. "c"
    assert.equal(clean, text_of(file("a.txt", (clean:gsub("\n", "\r\n"))), 2000))
  end)

  it("joins a folder's files in order of name, leaving out hidden ones", function()
    local folder =
      scratch.folder { ["b/1.txt"] = "cd", ["a.md"] = "ab", c = "", d = "efg", [".git/x"] = "!" }
    lfs.link(folder, folder .. "/b/loop", true)
    assert.equal("abcdefg", text_of(folder, 3))
  end)

  it("reads all three kinds of token file, in any letter case", function()
    local short, long =
      make.pack("uint16_t", { 5, 65535, 7 }), make.pack("uint32_t", { 5, 128000, 7 })
    for name, case in pairs {
      ["nano.BIN"] = { short, 65535 },
      ["gpt2.bin"] = { llmc(20240520, 1, 3, short), 65535 },
      ["llama.Bin"] = { llmc(20240801, 7, 3, long), 128000 },
    } do
      local data = z.data.Loader(file(name, case[1]), { seq = 2 })
      assert.same({ { 5, case[2] } }, data:micro_batches(1)[1]:read():totable())
    end
  end)

  it("opens a huge file at once, and finds a bad id when it comes to it", function()
    local path = file("huge.bin", "")
    local huge = assert(io.open(path, "wb"))
    huge:seek("set", 2 ^ 33)
    huge:write(make.pack("uint16_t", { 9 }))
    huge:close()
    local data = z.data.Loader(path, { seq = 4, shuffle = false, vocab_size = 9 })
    assert.same({ 0 }, starts(data, data.samples - 1))
    assert.fails(function() starts(data, data.samples) end, "token 4294967296 (from 0) has id 9")
  end)

  for _, case in ipairs {
    { "a.txt", "", "a.txt is empty" },
    { "a.txt", "\239\187\191", "a.txt is empty" },
    { "a.txt", "abcd", "a.txt is too short: it has 4 tokens, and one sequence of 4 needs 5" },
    { "a.txt", "\255\254a\0b\0c\0", "a.txt is UTF-16 text" },
    { "a.txt", "abcdz", "a.txt: token 4 (from 0) has id 122, but the vocabulary is 0 to 119" },
    { "a.bin", "a\0b\0c", "its size is odd" },
    { "a.bin", make.pack("uint16_t", { 1, 2, 120, 3, 4 }), "token 2 (from 0) has id 120" },
    { "a.bin", llmc(20240520, 1, 9, "ab"), "has 1026 bytes, but its header's 9 tokens make 1042" },
    { "a.bin", llmc(20240520, 2, 1, "ab"), "version 2" },
    { "a.bin", llmc(20240522, 1, 1, "ab"), "evaluation file" },
  } do
    it("refuses with: " .. case[3], function()
      local path = file(case[1], case[2])
      assert.fails(function() z.data.Loader(path, { seq = 4, vocab_size = 120 }) end, case[3])
    end)
  end

  it("refuses a missing file, a device, a token file in a folder and wrong options", function()
    local function refuses(path, options, text)
      assert.fails(function() z.data.Loader(path, options) end, text)
    end
    refuses("missing.txt", { seq = 1 }, "cannot read missing.txt: No such file or directory")
    refuses("/dev/null", { seq = 1 }, "not a regular file")
    refuses(scratch.folder(), { seq = 1 }, "is empty")
    refuses(scratch.folder { ["a.bin"] = "abcd" }, { seq = 1 }, "a.bin is a token file")
    refuses(counting(9), {}, "seq must be a whole number")
    refuses(counting(9), { seq = 1, shufle = false }, "shuffle")
  end)
end)
