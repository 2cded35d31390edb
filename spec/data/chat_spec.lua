local support = require "spec.data.support"
local z = require "zlua"

local function answers(tokenizer, messages)
  local ids, labelled = z.data.chat(tokenizer, messages)
  local kept = {}
  for i, id in ipairs(ids) do
    if labelled[i] then kept[#kept + 1] = id end
  end
  assert.equal(#ids, #labelled)
  return tokenizer:decode(kept)
end

local hello = support.chats.chats[1]

describe("a chat", function()
  for name, layout in pairs(support.chats.layouts) do
    it("has transformers' ids in the layout of " .. name, function()
      local tokenizer = support.chat_tokenizer(name)
      for i, messages in ipairs(support.chats.chats) do
        for j, prompts in ipairs { false, true } do
          local options = { generation_prompt = prompts, date = "26 Jul 2024" }
          assert.same(layout.ids[2 * i - 2 + j], (z.data.chat(tokenizer, messages, options)))
        end
      end
    end)
  end

  it("labels the assistant's turns, with the token that ends each", function()
    local messages =
      { hello[1], hello[2], hello[1], { role = "assistant", content = "Bye" }, hello[1] }
    local function labelled(name, said) return answers(support.chat_tokenizer(name), said) end
    assert.equal("Good day.<|im_end|>Bye<|im_end|>", labelled("smollm2", messages))
    assert.equal("Good day.<|eot_id|>Bye<|eot_id|>", labelled("llama3.1", messages))
    assert.equal("<think>\n\n</think>\n\nGood day.<|im_end|>", labelled("qwen3", hello))
  end)

  it("has today's date only where the template does", function()
    local function date_of(name)
      local tokenizer = support.chat_tokenizer(name)
      return tokenizer:decode((z.data.chat(tokenizer, hello))):match("Today Date: ([^\n]*)")
    end
    assert.equal("26 Jul 2024", date_of("llama3.1"))
    local before, date = os.date("%d %b %Y"), date_of("llama3.2")
    assert.is_true(date == before or date == os.date("%d %b %Y"))
  end)

  it("refuses malformed messages, and a tokenizer with no template", function()
    local tokenizer = support.chat_tokenizer("qwen2.5")
    for message, text in pairs {
      [{ role = "human", content = "" }] = 'the role "human"',
      [{ role = "user" }] = 'message 2 needs a "content"',
      [{ role = "user", content = { { type = "image" } } }] = "part 1 of message 2 is not",
      ["text"] = "message 2 must be an object",
    } do
      assert.fails(function() z.data.chat(tokenizer, { hello[1], message }) end, text)
    end
    assert.fails(function() z.data.chat(tokenizer, {}) end, "one or more messages")
    assert.fails(function() z.data.chat(tokenizer, hello, { tools = { 1 } }) end, "list of objects")
    assert.fails(function() z.data.chat(nil, hello) end, "a tokenizer")
    assert.fails(function() z.data.chat(support.tokenizer("gpt2"), hello) end, "has none")
  end)

  it("takes the template for tools if there are tools, or the one that is named", function()
    local tokenizer = support.tokenizer("gpt2", {
      chat_template = {
        { name = "default", template = "D{{ tools }}" },
        { name = "tool_use", template = "T{{ tools[0].name }}" },
        { name = "rag", template = "R{{ eos_token }}" },
      },
    })
    local function text_of(options)
      return tokenizer:decode((z.data.chat(tokenizer, { hello[1] }, options)))
    end
    assert.equal("DNone", text_of { tools = {} })
    assert.equal("Tf", text_of { tools = { { name = "f" } } })
    assert.equal("R<|endoftext|>", text_of { template = "rag" })
    assert.equal("2", text_of { template = "{{ 1 + 1 }}" })
    assert.fails(function() text_of { template = "rga" } end, 'the template "rga" has no Jinja')
  end)
end)
