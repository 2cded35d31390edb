-- What a leading space and swallowed white space mean for rows, chats and generated text.
local command = require "spec.support.command"
local harness = require "spec.memory.harness"
local native = require "zlua.native"
local printer = require "zlua.trainer.printer"
local scratch = require "spec.support.scratch"
local support = require "spec.data.support"
local tokenizers = require "zlua.data.tokenizer"
local z = require "zlua"

-- What the ids spell, with the labelled ones in «».
local function shown(tokenizer, ids, labelled)
  local parts = {}
  for i, id in ipairs(ids) do
    parts[i] = (labelled[i] and "«%s»" or "%s"):format(tokenizers.spell(tokenizer, { id }))
  end
  return (table.concat(parts):gsub("»«", ""))
end

local function shown_row(style, row)
  local tokenizer, path = support.tokenizer(style), support.file("a.jsonl", support.jsonl { row })
  local data = z.data.Loader(path, { seq = 64, tokenizer = tokenizer })
  local inputs, labels = data:micro_batches(1)[1]:read()
  inputs, labels = inputs[1]:totable(), labels[1]:totable()
  local ids, labelled = { inputs[1] }, { false }
  for i, label in ipairs(labels) do
    ids[i + 1], labelled[i + 1] = label >= 0 and label or inputs[i + 1], label >= 0
  end
  return (shown(tokenizer, ids, labelled):match(".*»"))
end

describe("a row, in SentencePiece's style,", function()
  for _, case in ipairs {
    { "llama2", "It is", " Lima.", "<s> It is« Lima.</s>»" },
    { "llama2", "It is\n", "Lima.", "<s> It is\n«Lima.</s>»" },
    { "llama2", "", "Lima.", "<s>« Lima.</s>»" },
    { "mistral", "<s>[INST] Where?[/INST]", "Lima.", "<s>[INST] Where?[/INST]«Lima.</s>»" },
    { "phi3", "<|assistant|>\n", "Lima.", "<s><|assistant|>« Lima.<|endoftext|>»" },
    { "gemma", "It is", " Lima.", "<bos>It is« Lima.<eos>»" },
  } do
    local style, prompt, completion, wanted = unpack(case)
    it(
      "has the spaces of the whole text, for " .. style .. " and " .. #prompt .. " bytes",
      function()
        assert.equal(wanted, shown_row(style, { prompt = prompt, completion = completion }))
      end
    )
  end

  it(
    "starts a document as any text",
    function() assert.equal("<s>« Lima.</s>»", shown_row("mistral", { text = "Lima." })) end
  )
end)

describe("a chat, in SentencePiece's style,", function()
  local talk = {}
  for i, content in ipairs { "Is it the▁one?", "Olá 😀", "And now?", "Yes." } do
    talk[i] = { role = i % 2 == 1 and "user" or "assistant", content = content }
  end
  local function template(question, answer, prompt)
    local format = "{%% for m in messages %%}{{ %s if m.role == 'user' else %s }}{%% endfor %%}"
      .. "{{ '%s' if add_generation_prompt }}"
    return format:format(question, answer, prompt or ""):gsub("#", "' ~ m.content ~ '")
  end
  for style, case in pairs {
    llama2 = {
      template("'<s>[INST] # [/INST]'", "' # </s>'"),
      "<s> [INST] Is it the one? [/INST]« Olá 😀 </s>»<s> [INST] And now? [/INST]« Yes. </s>»",
      "</s>",
    },
    mistral = {
      template("'Q:[INST] #[/INST]'", "' #</s>'"),
      " Q:[INST] Is it the one?[/INST]« Olá 😀</s>»Q:[INST] And now?[/INST]« Yes.</s>»",
      "</s>",
    },
    phi3 = {
      template("'<|user|>\n#<|end|>\n'", "'<|assistant|>\n#<|end|>\n'", "<|assistant|>\n"),
      "<|user|> Is it the one?<|end|><|assistant|>« Olá 😀<|end|>»"
        .. "<|user|> And now?<|end|><|assistant|>« Yes.<|end|>»",
      "<|end|>",
    },
    gemma = {
      template("'<start_of_turn>#<end_of_turn>\n'", "'me\n#<end_of_turn>\n'", "me\n"),
      "<start_of_turn>Is it the one?<end_of_turn>\nme\n«Olá 😀<end_of_turn>»\n"
        .. "<start_of_turn>And now?<end_of_turn>\nme\n«Yes.<end_of_turn>»\n",
      "<end_of_turn>",
    },
  } do
    it("has its answers labelled, and the token that ends them, for " .. style, function()
      local tokenizer = support.tokenizer(style, { chat_template = case[1] })
      assert.equal(case[2], shown(tokenizer, z.data.chat(tokenizer, talk)))
      local path = support.file("a.jsonl", support.jsonl { { messages = talk } })
      z.data.Loader(path, { seq = 256, tokenizer = tokenizer })
      assert.same({ tokenizer:id(case[3]) }, tokenizer.tuning.stop_ids)
    end)
  end
end)

describe("a tokenizer in SentencePiece's style", function()
  it("streams a text without spaces, where each block could get a leading one", function()
    local tokenizer, text = support.tokenizer("llama2"), ("你好日本the"):rep(8000)
    assert.is_true(tokenizers.last_cut(tokenizer, text) > #text - 40)
    local ids = support.tokens_of(support.file("a.txt", text), { tokenizer = tokenizer })
    assert.is_true(native.pack_words(tokenizer:encode(text)) == native.pack_words(ids))
  end)

  it("gives a safe cut only where the rest can be encoded alone", function()
    local text = "one 日本 日本語で"
    for style, head in pairs { llama2 = "", mistral = "one 日本", gemma = "one 日本 日本語" } do
      assert.equal(head, text:sub(1, support.tokenizer(style):safe_cut(text)))
    end
  end)

  it("reads settings past 1 MiB, as Gemma 3's are", function()
    local tokenizer = support.tokenizer("gemma", { padding = ("x"):rep(2 ^ 20) })
    assert.equal("<bos>", tokenizer:settings().bos_token)
  end)

  it("lets generate.lua print each space and each byte once", function()
    local source = support.tokenizer("llama2").folder
    local config = { model_type = "llama", vocab_size = z.data.Tokenizer(source):size() }
    config.hidden_size, config.intermediate_size = 16, 16
    config.num_hidden_layers, config.num_attention_heads = 1, 2
    config.eos_token_id = 2
    scratch.write(source .. "/config.json", assert(native.json_encode(config)))
    local folder, model = scratch.folder(), z.models.load(source, { weights = false })
    z.models.export(model, folder)
    local ids, spaces = model.tokenizer:encode("Once"), 0
    for _, id in ipairs(z.models.generate(model, ids, { tokens = 60, temperature = 1, seed = 0 })) do
      table.insert(ids, id)
      if tokenizers.spell(model.tokenizer, { id }):find("^ .") then spaces = spaces + 1 end
    end
    assert.is_true(spaces > 0)
    local result = command.zlua {
      "generate.lua",
      "--model",
      folder,
      "--prompt",
      "Once",
      "--tokens",
      "60",
      "--temperature",
      "1",
      "--device",
      "cpu",
    }
    local text = model.tokenizer:decode(ids, { special = false })
    assert.equal(printer.printable(text) .. "\n", harness.succeeded(result).stdout)
  end)
end)
