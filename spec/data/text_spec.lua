local cases = require "spec.data.cases"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local support = require "spec.data.support"
local z = require "zlua"

describe("text through a tokenizer", function()
  for _, name in ipairs { "gpt2", "smollm2", "qwen", "llama3", "llama2", "mistral", "gemma" } do
    it("streams to the ids of the whole text, for " .. name, function()
      local tokenizer = support.tokenizer(name)
      local text = scratch.read("scripts/sample.txt"):sub(1, 500) .. " é日本 12345  \n\n x\n"
      text = text:rep(400)
      local path = support.file("a.txt", "\239\187\191" .. text:gsub("\n", "\r\n"))
      local ids = support.tokens_of(path, { tokenizer = tokenizer })
      assert.is_true(native.pack_words(tokenizer:encode(text)) == native.pack_words(ids))
      assert.is_false(z.data.Loader(path, { seq = 4, tokenizer = tokenizer }).is_text)
    end)
  end

  it("has the end-of-text token between a folder's files", function()
    local tokenizer = support.tokenizer("gpt2", { eos_token = false })
    local folder = scratch.folder { a = "one", b = "", c = "two" }
    local ids =
      support.tokens_of(folder, { tokenizer = tokenizer, eos = tokenizer:id("<|endoftext|>") })
    assert.equal("one<|endoftext|>two", tokenizer:decode(ids))
  end)

  it("gives a bad byte's offset in the file", function()
    assert.fails(function() cases.open("misread/latin-1.txt") end, "at byte offset 47;")
    local options = { seq = 1, tokenizer = support.tokenizer("gpt2") }
    for _, ending in ipairs { "\233\n", "\230\151" } do
      local path = support.file("long.txt", ("Whisk well.\n"):rep(1e4) .. ending)
      assert.fails(function() z.data.Loader(path, options) end, "at byte offset 120000;")
    end
  end)

  it("names the file that is not UTF-8", function()
    local options = { seq = 1, tokenizer = support.tokenizer("smollm2") }
    for text, message in pairs {
      ["caf\233 au lait"] = "b.txt: ",
      ["\255\254a\0"] = "b.txt is UTF-16",
    } do
      local folder = scratch.folder { ["a.txt"] = "fine", ["b.txt"] = text }
      assert.fails(function() z.data.Loader(folder, options) end, message)
    end
  end)
end)
