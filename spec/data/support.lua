-- What the data specs share.
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local z = require "zlua"

local support = {}

support.chats = assert(native.json_decode(scratch.read("spec/fixtures/chats.json")))

-- The folders of spec/fixtures/tokenizers. Those from llama2 on are in SentencePiece's style.
support.styles = {
  "gpt2",
  "smollm2",
  "qwen",
  "llama3",
  "options",
  "tekken",
  "o200k",
  "llama2",
  "phi3",
  "mistral",
  "gemma",
  "metaspace",
  "unprefixed",
}

function support.file(name, contents) return scratch.folder { [name] = contents } .. "/" .. name end

-- A fixture's tokenizer, with some of its settings changed; false removes one.
function support.tokenizer(name, changes)
  local folder = "spec/fixtures/tokenizers/" .. name
  local config = assert(native.json_decode(scratch.read(folder .. "/tokenizer_config.json")))
  for key, value in pairs(changes or {}) do
    config[key] = value or nil
  end
  return z.data.Tokenizer(scratch.folder {
    ["tokenizer.json"] = scratch.read(folder .. "/tokenizer.json"),
    ["tokenizer_config.json"] = assert(native.json_encode(config)),
  })
end

function support.chat_tokenizer(name)
  local layout = support.chats.layouts[name]
  return support.tokenizer(layout.tokenizer, { chat_template = layout.template })
end

function support.jsonl(rows)
  local lines = {}
  for i, row in ipairs(rows) do
    lines[i] = assert(native.json_encode(row)) .. "\n"
  end
  return table.concat(lines)
end

-- All the tokens of packed data, read as one sample.
function support.tokens_of(path, options)
  options.seq = 1
  options.seq = z.data.Loader(path, options).tokens - 1
  local ids, labels = z.data.Loader(path, options):micro_batches(1)[1]:read()
  local tokens = ids[1]:totable()
  tokens[#tokens + 1] = labels[1][-1]:item()
  return tokens
end

return support
