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

  it("refuses another template, naming what it does not know", function()
    local known = support.chats.layouts.smollm2.template
    for template, text in pairs {
      ["{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"] = '"[INST]"',
      ["{{ '<start_of_turn>' + messages[0].content }}"] = '"<start_of_turn>"',
      [known:gsub("assistant\\n", "assistant\\n<think>\\n")] = "<think>",
      [known:gsub("{{ m.content }}", "Says: %0")] = "Says: ",
      [known:gsub("m.content", "m.content | upper")] = "the filter upper",
      [known .. "{{ eos_token }}"] = "writes eos_token",
      [support.chats.layouts.qwen3.template:gsub("loop.last", "true")] = "otherwise than Qwen3",
      ["{{ '"] = "not one that zlua knows",
    } do
      local tokenizer = support.tokenizer("smollm2", { chat_template = template })
      assert.fails(function() z.data.chat(tokenizer, hello) end, text)
    end
    local plain = support.tokenizer("gpt2")
    assert.fails(function() z.data.chat(plain, hello) end, "has none")
    plain = support.tokenizer("gpt2", { chat_template = known })
    assert.fails(function() z.data.chat(plain, hello) end, "to be plain added tokens")
  end)

  it("refuses tools and malformed messages", function()
    local tokenizer = support.chat_tokenizer("qwen2.5")
    for message, text in pairs {
      [{ role = "assistant", tool_calls = { {} } }] = "message 2 is a tool call",
      [{ role = "tool", content = "7" }] = "message 2 is a tool call or its result",
      [{ role = "human", content = "" }] = 'the role "human"',
      [{ role = "user", content = { "part" } }] = '"content" that is a string',
      ["text"] = "message 2 must be an object",
    } do
      assert.fails(function() z.data.chat(tokenizer, { hello[1], message }) end, text)
    end
    assert.fails(function() z.data.chat(tokenizer, {}) end, "one or more messages")
    assert.fails(function() z.data.chat(nil, hello) end, "a tokenizer")
  end)
end)
