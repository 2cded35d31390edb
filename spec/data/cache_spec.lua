local cache = require "zlua.data.cache"
local command = require "spec.support.command"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local support = require "spec.data.support"
local z = require "zlua"

local function path_of(summary)
  return ("%s/zlua/%s.tokens"):format(os.getenv("XDG_CACHE_HOME"), summary.key)
end

local function damaged(bytes)
  local at, way = math.random(#bytes), math.random(4)
  if way == 1 then return bytes:sub(1, at - 1) end
  if way == 2 then return bytes:sub(1, at) .. bytes:sub(math.random(at)) end
  local specials = '{}[]",:\\\n\r\0\255 0nu'
  local special = math.random(#specials)
  local byte = way == 3 and specials:sub(special, special) or string.char(math.random(0, 255))
  return bytes:sub(1, at - 1) .. byte .. bytes:sub(at + 1)
end

describe("the cache", function()
  local made
  local function open(path, setting)
    return cache.open({ path }, { setting }, function(write, write_index)
      made = made + 1
      write_index(native.pack_words { 9 })
      write(native.pack_words { 1, 2 ^ 32 - 1 })
      return { rows = 2 }
    end)
  end
  before_each(function() made = 0 end)

  it("makes data once for the same content and settings", function()
    open(support.file("a", "one"), "x")
    local words, summary = open(support.file("b", "one"), "x")
    os.remove(path_of(summary))
    assert.same(
      { 1, { 1, 2 ^ 32 - 1, 9 }, { rows = 2 } },
      { made, words:list(0, 3), summary.counts }
    )
    open(support.file("a", "one"), "x")
    open(support.file("a", "two"), "x")
    open(support.file("a", "one"), "y")
    assert.equal(4, made)
  end)

  it("reads version 1", function()
    local summary = cache.verify("spec/fixtures/examples-v1.tokens")
    local words = native.tokens(2 ^ 32)
    words:add_words("spec/fixtures/examples-v1.tokens", summary.words)
    assert.same({ 97, 98, 2 ^ 31 + 99, 0, 0, 3, 1 }, words:list(0, summary.words))
    local path = support.file("a.jsonl", '{"prompt": "ab", "completion": "c"}')
    assert.equal(summary.body, z.data.Loader(path, { seq = 4 }):state().data)
  end)

  it("makes a damaged file again", function()
    math.randomseed(1)
    local source = support.file("a", "damage")
    local path = path_of(select(2, open(source, "x")))
    local whole = scratch.read(path)
    for _ = 1, 150 do
      scratch.write(path, damaged(whole))
      assert.same({ 1, 2 ^ 32 - 1, 9 }, open(source, "x"):list(0, 3))
      assert.equal(whole, scratch.read(path))
    end
  end)

  it("keeps nothing from a source that changes meanwhile", function()
    local path = support.file("a", "before")
    local function change() return scratch.write(path, "after") and {} end
    assert.fails(function() cache.open({ path }, {}, change) end, "changed while it was being read")
  end)

  it("has one maker among the ranks, in ~/.cache by default", function()
    local home = scratch.folder { data = "text" }
    local script = [[
      require "zlua"
      require("zlua.data.cache").open({ os.getenv("HOME") .. "/data" }, {}, function()
        print("making")
        os.execute("sleep 0.3")
        return {}
      end)
    ]]
    local result = command.lua(script, { ranks = 3, env = { HOME = home, XDG_CACHE_HOME = false } })
    assert.same({ 0, "making\n" }, { result.status, result.stdout })
    assert.equal("folder", (native.path_kind(home .. "/.cache/zlua")))
    result = command.lua(script, { env = { HOME = home, XDG_CACHE_HOME = home .. "/data" } })
    assert.matches("set XDG_CACHE_HOME", result.stderr)
  end)
end)

describe("damaged JSON Lines", function()
  it("gives sound batches, or a refusal that names the file", function()
    math.randomseed(2)
    local tokenizer, chats = support.chat_tokenizer("qwen3"), support.chats.chats
    local clean = support.jsonl {
      { messages = chats[2] },
      { prompt = "Who?", completion = " Me" },
      { messages = chats[4] },
      { text = "Some text, long enough to be split." },
    }
    local path, loaded = support.file("fuzz.jsonl", ""), 0
    for _ = 1, 300 do
      scratch.write(path, damaged(clean))
      local options = { seq = math.random(40), batch = 8, micro_batch = 1, tokenizer = tokenizer }
      local ok, data = pcall(z.data.Loader, path, options)
      if ok then
        local micro_batches, labelled = data:micro_batches()
        for _, micro_batch in ipairs(micro_batches) do
          local count = select(2, micro_batch:read()):ne(-100):sum():item()
          assert.is_true(count > 0)
          labelled = labelled - count
        end
        assert.equal(0, labelled)
        loaded = loaded + 1
      else
        assert.equal(path, data.message:sub(1, #path))
        assert.is_nil(data.message:find("zlua/data"), data.message)
      end
    end
    assert.is_true(loaded > 10 and loaded < 290)
  end)
end)
