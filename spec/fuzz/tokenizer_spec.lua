local files = require "zlua.io.files"
local fuzz = require "spec.support.fuzz"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local support = require "spec.data.support"
local tokenizers = require "zlua.data.tokenizer"
local z = require "zlua"

local fixtures = "spec/fixtures/tokenizers/"
local texts = files.read_json(fixtures .. "expected.json").texts
local random, spell = math.random, tokenizers.spell

local characters = {}
for character in table.concat(texts):gmatch("[^\128-\191][\128-\191]*") do
  characters[#characters + 1] = character
end

-- Runs of the hard strings' characters.
local function random_text()
  local runs = {}
  for i = 1, random(0, 8) do
    local first = random(#characters)
    runs[i] = table.concat(characters, "", first, math.min(first + random(0, 20), #characters))
  end
  return table.concat(runs)
end

-- Jansson is the judge.
local function is_utf8(text) return native.json_encode(text) ~= nil end

local function check_cut(tokenizer, text)
  local known = text:sub(1, random(0, #text))
  local alone, cut = tokenizer:safe_cut(known), tokenizers.last_cut(tokenizer, known)
  local texts_in_parts =
    { text, text:sub(1, alone), text:sub(alone + 1), text:sub(1, cut), text:sub(cut + 1) }
  local packed = tokenizers.encode_after(tokenizer, texts_in_parts, { [5] = texts_in_parts[4] })
  assert(packed[1] == packed[2] .. packed[3], ("%q may not be parted at %d"):format(text, alone))
  assert(packed[1] == packed[4] .. packed[5], ("%q may not be cut at %d"):format(text, cut))
  return cut > 0
end

for _, style in ipairs(support.styles) do
  describe("in the style " .. style .. ",", function()
    it("a mutated tokenizer.json is refused by its path, or works", function()
      local source, folder = scratch.read(fixtures .. style .. "/tokenizer.json"), scratch.folder()
      local settings_end = source:find('"model"', 1, true) + 300
      fuzz.run(80, function()
        local path = scratch.write(folder .. "/tokenizer.json", fuzz.mutate(source, settings_end))
        local tokenizer = z.data.Tokenizer(folder)
        local accepted, size = fuzz.accepts(path, tokenizer.size, tokenizer)
        if not accepted then return false end
        local text = random_text()
        local ids = tokenizer:encode(text)
        assert(math.max(-1, unpack(ids)) < size)
        tokenizer:decode(ids)
        check_cut(tokenizer, text)
        return true
      end)
    end)

    it("mutated text is refused exactly when it is not UTF-8", function()
      local tokenizer = z.data.Tokenizer(fixtures .. style)
      local lossless = style == "gpt2" or style == "llama3"
      fuzz.run(400, function()
        local text = fuzz.mutate(random_text())
        assert(tokenizer:safe_cut(text) <= #text)
        local accepted, result =
          fuzz.accepts("UTF-8", tokenizer.encode, tokenizer, text, { special = false })
        assert(accepted == is_utf8(text))
        if accepted then
          assert(not lossless or tokenizer:decode(result) == text)
        else
          local offset = tonumber(tostring(result):match("%d+$"))
          assert(is_utf8(text:sub(1, offset)) and not is_utf8(text:sub(1, offset + 1)))
        end
        return accepted
      end)
    end)

    it("a safe cut changes no id", function()
      local tokenizer = z.data.Tokenizer(fixtures .. style)
      fuzz.run(2000, function() return check_cut(tokenizer, random_text()) end)
    end)

    it("any two ids spell the bytes of each, and more ids only add to a decoded text", function()
      local tokenizer = z.data.Tokenizer(fixtures .. style)
      fuzz.run(500, function()
        local a, b = random(0, 700), random(0, 700)
        local first, decoded = spell(tokenizer, { a }), tokenizer:decode { a }
        assert((first ~= "") == (a < tokenizer:size()))
        assert(spell(tokenizer, { a, b }) == first .. spell(tokenizer, { b }))
        assert(tokenizer:decode({ a, b }):sub(1, #decoded) == decoded)
        return first ~= ""
      end)
    end)
  end)
end
