local files = require "zlua.io.files"
local z = require "zlua"

local fixtures = "spec/fixtures/tokenizers/"
local expected = files.read_json(fixtures .. "expected.json")

for _, style in ipairs { "gpt2", "smollm2", "qwen", "llama3", "options" } do
  describe("a tokenizer in the style " .. style, function()
    it("gives the library's ids", function()
      local tokenizer = z.data.Tokenizer(fixtures .. style)
      assert.equal(expected[style].size, tokenizer:size())
      for i, text in ipairs(expected.texts) do
        assert.same(expected[style].ids[i], tokenizer:encode(text), text)
      end
    end)
  end)
end
