local files = require "zlua.io.files"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local support = require "spec.data.support"
local tokenizers = require "zlua.data.tokenizer"
local z = require "zlua"

local fixtures = "spec/fixtures/tokenizers/"
local expected = files.read_json(fixtures .. "expected.json")
local plain = { special = false }

local function open(style) return z.data.Tokenizer(fixtures .. style) end
local function source(style) return scratch.read(fixtures .. style .. "/tokenizer.json") end
local function from_text(text) return z.data.Tokenizer(scratch.folder { ["tokenizer.json"] = text }) end

-- A fixture with some plain text replaced.
local function edited(style, old, new)
  local text = source(style)
  local first, last = assert(text:find(old, 1, true))
  return from_text(text:sub(1, first - 1) .. new .. text:sub(last + 1))
end

local function refused(tokenizer, message)
  assert.fails(function() tokenizer:size() end, message)
end

for _, style in ipairs(support.styles) do
  describe("a tokenizer in the style " .. style, function()
    it("gives the library's ids", function()
      local tokenizer = open(style)
      assert.equal(expected[style].size, tokenizer:size())
      for i, text in ipairs(expected.texts) do
        assert.same(expected[style].ids[i], tokenizer:encode(text), text)
      end
    end)

    it("decodes as the library does, where that keeps the bytes", function()
      local tokenizer, compared = open(style), 0
      for i, text in ipairs(expected[style].decoded) do
        if not text:find("\239\191\189") then
          assert.equal(text, tokenizer:decode(expected[style].ids[i], plain))
          compared = compared + 1
        end
      end
      assert.is_true(compared >= #expected.texts - 2)
    end)

    it("gives the library's ids on any threads, for a text that it cuts into parts", function()
      local tokenizer, threads = open(style), native.machine().threads
      finally(function() z.set_threads(threads) end)
      local long = (table.concat(expected.texts, " ") .. expected.texts[3]:rep(9)):rep(60)
      assert.is_true(#long > 3 * 2 ^ 15)
      for _, count in ipairs { 1, 3 } do
        z.set_threads(count)
        local actual, sum = tokenizer:encode_packed { long, "", long }, 0
        local ids = native.unpack_words(actual[1])
        for place, id in ipairs(ids) do
          sum = sum + place * id
        end
        assert.same(expected[style].long, { #ids, sum })
        assert.is_true(actual[2] == "" and actual[3] == actual[1])
      end
    end)
  end)
end

describe("a tokenizer", function()
  it("adds the post-processor's ids unless told not to", function()
    local tokenizer = open("llama3")
    local bos, a = tokenizer:id("<|begin_of_text|>"), tokenizer:id("a")
    assert.same({ { bos }, {} }, { tokenizer:affixes() })
    assert.same({ { 0 }, { 0, 0 } }, { open("options"):affixes() })
    assert.same({ bos, a }, tokenizer:encode("a"))
    assert.same({ a }, tokenizer:encode("a", plain))
    assert.is_nil(tokenizer:id("no such token"))
  end)

  it("decodes to raw bytes, with special tokens, and skips ids past the vocabulary", function()
    local tokenizer = open("qwen")
    local ids = tokenizer:encode("é<|im_end|><think>")
    ids[#ids + 1] = tokenizer:size()
    assert.equal("é<|im_end|><think>", tokenizer:decode(ids))
    assert.equal("é<think>", tokenizer:decode(ids, plain))
    assert.equal("\255", tokenizer:decode { tokenizer:id("ÿ") })
  end)

  it("decodes an added token to its own text", function()
    local tokenizer = edited("qwen", "<think>", "<é>")
    assert.equal("<é>", tokenizer:decode { tokenizer:id("<é>") })
  end)

  it("copes with one enormous word, run of spaces or run of marks", function()
    local count = 2 ^ 19
    local word, spaces, lines = ("the"):rep(count), (" "):rep(count) .. "a", ("\n "):rep(count)
    for style, texts in pairs {
      gpt2 = { word, spaces, lines },
      qwen = { word, spaces, lines },
      tekken = { ("A"):rep(count) },
      llama2 = { spaces },
    } do
      local tokenizer = open(style)
      for _, text in ipairs(texts) do
        assert.is_true(text == tokenizer:decode(tokenizer:encode(text, plain)))
      end
    end
    local qwen, above, below = open("qwen"), "\204\135", "\204\163"
    local ordered = "q" .. below:rep(count) .. above:rep(count)
    assert.is_true(ordered == qwen:decode(qwen:encode("q" .. (above .. below):rep(count))))
  end)

  it("cuts at the last end of a word that nothing reaches across", function()
    local tokenizer = open("qwen")
    for text, head in pairs {
      [""] = "",
      ["unbroken"] = "",
      ["one two  "] = "one two",
      ["你好，世界\228\184"] = "你好",
      ["one two<|im_e"] = "one two",
      ["one cafe\204\129"] = "one",
    } do
      assert.equal(head, text:sub(1, tokenizer:safe_cut(text)))
    end
  end)

  it("refuses invalid UTF-8, with its offset", function()
    local tokenizer = open("gpt2")
    for _, bad in ipairs { "\255", "\195", "\128", "\192\128", "\237\160\128", "\244\144\128\128" } do
      assert.fails(
        function() tokenizer:encode("café" .. bad) end,
        "the text is not valid UTF-8 at byte offset 5"
      )
    end
    assert.fails(function() tokenizer:encode_packed { "a", "b\255" } end, "text 2 is not valid")
  end)

  it("refuses bad arguments", function()
    local tokenizer = open("gpt2")
    assert.fails(function() tokenizer:encode(1) end, "the text must be a string")
    assert.fails(function() tokenizer.encode("a") end, "self must be a tokenizer")
    assert.fails(function() tokenizer:encode("a", { specials = true }) end, "specials")
    assert.fails(function() tokenizer:encode_packed("a") end, "a list of strings")
    assert.fails(function() tokenizer:encode_packed { "a", 1 } end, "each text")
    assert.fails(function() tokenizer:decode { -1 } end, "each id")
    assert.fails(function() z.data.Tokenizer("nowhere") end, "nowhere is not a folder with")
  end)
end)

describe("a tokenizer.json", function()
  it("may have a byte-order mark and CRLF", function()
    local tokenizer = from_text("\239\187\191" .. source("qwen"):gsub('], %["', '],\r\n["'))
    assert.same(expected.qwen.ids[3], tokenizer:encode(expected.texts[3]))
  end)

  it("is refused by name for what would change the ids", function()
    for _, case in ipairs {
      { "qwen", '"NFC"', '"NFKC"', 'the normalizer "NFKC" is not supported' },
      { "qwen", '"BPE"', '"Unigram"', 'the model "Unigram"' },
      { "qwen", '"Split"', '"Whitespace"', 'the pre_tokenizer "Whitespace"' },
      { "qwen", "'ll|", "", "the Split pattern" },
      { "qwen", '"Isolated"', '"Removed"', 'the Split behavior "Removed"' },
      { "qwen", '"dropout": null', '"dropout": 0.5', "dropout 0.5" },
      { "qwen", '_suffix": null', '_suffix": "</w>"', 'end_of_word_suffix "</w>"' },
      { "qwen", '_prefix": null', '_prefix": "##"', 'continuing_subword_prefix "##"' },
      { "qwen", '"decoder": {"type": "ByteLevel"', '"decoder": {"type": "Fuse"', 'decoder "Fuse"' },
      { "gpt2", '"ByteLevel"', '"Digits"', "a pre_tokenizer without ByteLevel" },
      { "smollm2", '"Digits"', '"ByteLevel"', "after ByteLevel" },
      { "smollm2", '"unk_token": null', '"unk_token": "a"', 'unk_token "a"' },
      { "smollm2", '_fallback": false', '_fallback": true', "byte_fallback true" },
      { "qwen", '"NFC"', '"Prepend", "prepend": "▁"', "ByteLevel after Prepend or Replace" },
      { "llama2", '"prepend": "▁"', '"prepend": "_"', '"prepend": "_"} is not supported' },
      { "llama2", '"String": " "', '"Regex": " +"', 'the normalizer {"type": "Replace"' },
      { "llama2", '"Prepend"', '"NFC"', "NFC without ByteLevel" },
      {
        "llama2",
        '"pre_tokenizer": null',
        '"pre_tokenizer": {"type": "Digits"}',
        "Digits or Split without",
      },
      { "llama2", '"start": 1', '"start": 2', 'the decoder {"type": "Strip"' },
      { "llama2", '{"type": "Fuse"}, ', "", 'in this order, the decoder "Strip"' },
      { "llama2", '_merges": false', '_merges": true', "ignore_merges true" },
      { "mistral", '"first"', '"last"', 'the prepend_scheme "last"' },
      { "mistral", '"replacement": "▁"', '"replacement": "_"', 'the Metaspace replacement "_"' },
      { "gemma", '"invert": false', '"invert": true', "the Split pattern" },
      { "unprefixed", '"unk_token": "<unk>"', '"unk_token": "none"', 'unk_token "none"' },
      { "llama3", "TemplateProcessing", "BertProcessing", 'post_processor "BertProcessing"' },
    } do
      refused(edited(unpack(case, 1, 3)), case[4])
    end
  end)

  it("is refused with the cause when it is broken", function()
    refused(from_text(""), "tokenizer.json: line 1: the JSON needs '{'")
    refused(from_text("{\n\n"), "line 3")
    refused(from_text("{}"), "no BPE model")
    refused(from_text("version https://git-lfs.example/spec/v1\n"), "Git LFS pointer")
    refused(from_text(source("gpt2") .. "}"), "text follows the JSON")
    refused(edited("gpt2", '"!": 0', '"!": 1'), "two tokens have the id 1")
    refused(edited("gpt2", '"!": 0', '"#": 0'), 'the token "#" occurs twice')
    for _, merge in ipairs { '"a"', "1", "[]", '["a"]', '["a", 1]', '["t", "h", "e"]' } do
      refused(
        edited("gpt2", '"merges": [', '"merges": [' .. merge .. ","),
        "merge 1 is not two tokens"
      )
    end
    refused(edited("gpt2", '"merges": [', '"merges": ["q q", '), 'merge 1 needs "qq"')
    refused(edited("llama3", '"ids": [501]', '"ids": [600]'), "not in the vocabulary")
  end)

  it("is refused past its limits", function()
    local half = ('"%s"'):format(("x"):rep(2 ^ 21))
    refused(edited("gpt2", '"!": 0', '"!": 2097152'), "from 0 to 2097151")
    refused(edited("qwen", "<think>", ("x"):rep(257)), "the limit of 256 bytes")
    refused(from_text('{"a":' .. ("["):rep(3000)), "depth")
    refused(from_text(('{"a":[%s,%s]}'):format(half, half)), "the limit of 4 MiB")
    refused(from_text(('{"a":%s,"b":%s}'):format(half, half)), "the limit of 4 MiB")
    local tokenizer = from_text("")
    local file = assert(io.open(tokenizer.folder .. "/tokenizer.json", "wb"))
    file:seek("set", 2 ^ 26)
    file:write(" ")
    file:close()
    refused(tokenizer, "the limit of 64 MiB")
  end)
end)

describe("a tokenizer's folder", function()
  local function with(contents) return z.data.Tokenizer(scratch.folder(contents)) end

  it("is listed without being parsed", function()
    local old = with { ["merges.txt"] = "", ["vocab.json"] = "", ["README.md"] = "" }
    assert.same({ "vocab.json", "merges.txt" }, old.names)
    assert.same({}, old:settings())
    refused(old, "has no tokenizer.json")
    refused(with { ["tokenizer.model"] = "" }, "such as its tokenizer.model, are not supported")
    assert.is_nil(tokenizers.find(scratch.folder { ["config.json"] = "{}" }))
  end)

  it("has settings in several files and forms", function()
    local contents = {
      ["tokenizer_config.json"] = [[{"bos_token": {"content": "<s>"}, "eos_token": "a",
        "pad_token": null, "chat_template": [{"name": "tools", "template": "T"},
        {"name": "default", "template": "D"}]}]],
      ["special_tokens_map.json"] = '{"eos_token": "b", "pad_token": {"content": "p"}}',
    }
    local settings = { bos_token = "<s>", eos_token = "b", pad_token = "p", chat_template = "D" }
    assert.same(settings, with(contents):settings())
    contents["tokenizer_config.json"] =
      '{"added_tokens_decoder": {}, "eos_token": "a", "chat_template": "C"}'
    assert.same(
      { eos_token = "a", pad_token = "p", chat_template = "C" },
      with(contents):settings()
    )
    contents["chat_template.jinja"] = "J\r\n"
    assert.equal("J\n", with(contents):settings().chat_template)
  end)

  it("has a fingerprint of the contents that matter", function()
    local function of(json, template, merges)
      return with {
        ["tokenizer.json"] = json,
        ["chat_template.jinja"] = template,
        ["merges.txt"] = merges,
      }:fingerprint()
    end
    assert.equal(of("a", "b"), of("a", "b", "c"))
    for _, other in ipairs { of("a", "c"), of("c", "b"), of("ab", ""), of("a") } do
      assert.are_not.equal(of("a", "b"), other)
    end
    assert.are_not.equal(of("a"), of(nil, "a"))
  end)
end)
