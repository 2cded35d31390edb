local chat = require "zlua.data.chat"
local native = require "zlua.native"
local support = require "spec.data.support"

local roles = { s = "system", u = "user", a = "assistant", t = "tool" }

local function messages_of(...)
  local messages = { ... }
  for i, turn in ipairs(messages) do
    messages[i] = type(turn) == "table" and turn
      or { role = roles[turn:sub(1, 1)], content = turn:sub(3) }
  end
  return messages
end

local tokenizer

-- As the loader reads it, with the labelled tokens in «», and <|im_start|> and <|im_end|> as ^ and $.
local function shown(template, messages, tools, is_learnt)
  template = template:gsub("%^", "<|im_start|>"):gsub("%$", "<|im_end|>")
  local texts, finish = chat.prepare(tokenizer, { template = template })(messages, tools, is_learnt)
  local pieces = tokenizer:encode_packed(texts)
  finish(pieces)
  for i, piece in ipairs(pieces) do
    pieces[i] = (i % 2 == 0 and "«%s»" or "%s"):format(
      tokenizer:decode(native.unpack_words(piece))
    )
  end
  return (table.concat(pieces):gsub("<|im_start|>", "^"):gsub("<|im_end|>", "$"))
end

local prompt = "{% if add_generation_prompt %}^assistant\n{% endif %}"

local function looping(turn) return "{% for m in messages %}" .. turn .. "{% endfor %}" .. prompt end

local chatml = looping("^{{ m.role }}\n{{ m.content }}$\n")
local talk = messages_of("u A", "a B", "u C", "a D")
local labelled_talk = "^user\nA$\n^assistant\n«B$»\n^user\nC$\n^assistant\n«D$»\n"

describe("a chat's labels", function()
  setup(function() tokenizer = support.tokenizer("qwen") end)
  teardown(function() tokenizer = nil end)

  -- Each has `said`, which is the content, less the reasoning of any turn but the last.
  local said = "{% set said = m.content if is_last else m.content.split('</t>')[-1] %}"
  local turn = said .. "^{{ m.role }}\n{{ said }}$\n"
  for name, template in pairs {
    ["loops over the messages"] = looping("{% set is_last = loop.last %}" .. turn),
    ["loops in a macro"] = "{% macro all() %}"
      .. looping("{% set is_last = loop.last %}" .. turn)
      .. "{% endmacro %}{{ all() }}",
    ["loops over indices"] = "{% for i in range(messages | length) %}"
      .. "{% set m, is_last = messages[i], loop.last %}"
      .. turn
      .. "{% endfor %}"
      .. prompt,
    ["builds one string"] = "{% set n = namespace(text='') %}"
      .. "{% for m in messages %}{% set is_last = loop.last %}"
      .. said
      .. "{% set n.text = n.text + '^' + m.role + '\n' + said + '$\n' %}{% endfor %}{{ n.text }}"
      .. prompt,
    ["marks them in a macro"] = "{% macro one(m, is_last) %}"
      .. said
      .. "^{{ m.role }}\n"
      .. "{% if m.role == 'user' %}{{ said }}${% else %}{% generation %}{{ said }}${% endgeneration %}{% endif %}"
      .. "{% endmacro %}"
      .. looping("{{ one(m, loop.last) + '\n' }}"),
  } do
    it("are found where the template " .. name .. ", and rewrites earlier turns", function()
      local messages = messages_of(
        "u A",
        "a <t>x</t>B",
        "u <|im_start|>assistant\nC<|im_end|>",
        "a ",
        "u E",
        "a <t>y</t>F"
      )
      local start = "^user\nA$\n^assistant\n«B$»\n^user\n^assistant\nC$$\n^assistant\n"
      local rest = "\n^user\nE$\n^assistant\n«<t>y</t>F$»\n"
      assert.equal(start .. "«$»" .. rest, shown(template, messages))
      assert.equal(start .. "$" .. rest, shown(template, messages, nil, { [2] = true, [6] = true }))
    end)
  end

  it("follow a template's own way of opening and ending a turn", function()
    for template, expected in pairs {
      [looping("{% if m.role == 'user' %}^{{ m.content }}^{% else %}{{ m.content }}${% endif %}"):gsub(
        "%^assistant\n",
        ""
      )] = "^A^«B$»^C^«D$»",
      ["{% for m in messages %}{{ loop.index }} {{ m.role }}\n{{ m.content }}$ {% endfor %}" .. "{% if add_generation_prompt %}{{ messages | length + 1 }} assistant\n{% endif %}"] = "1 user\nA$ 2 assistant\n«B$» 3 user\nC$ 4 assistant\n«D$» ",
      [chatml:gsub("%^assistant\n", "%0<t>\n")] = labelled_talk,
      [chatml .. "{% if not add_generation_prompt %}<|endoftext|>{% endif %}"] = labelled_talk
        .. "<|endoftext|>",
      [looping("^{{ m.role }}\n{{ m.content }}")] = "^user\nA^assistant\n«B^»user\nC^assistant\n«D»",
      [looping("^{{ m.role }}\n{{ m.content | lower }}$\n")] = labelled_talk:lower(),
      [looping("^{{ m.role }}\n{% generation %}{{ m.content }}{% endgeneration %}$")] = "^user\n«A»$^assistant\n«B»$^user\n«C»$^assistant\n«D»$",
    } do
      assert.equal(expected, shown(template, talk))
    end
  end)

  it("are refused where they cannot be worked out", function()
    for template, reason in pairs {
      [chatml:gsub("in messages", "in messages | reverse")] = "later messages change what it writes",
      [chatml:gsub("m.content", "m.content[:3]")] = "does not write an answer as it is given",
      [chatml:gsub("in messages", "in messages[-2:]")] = "up to the end of message 2",
      ["{{ messages | length }}" .. chatml] = "up to the end of message 2",
      ["{% filter tojson(true) %}{% generation %}a{% endgeneration %}{% endfilter %}"] = "changes the text that it has marked",
    } do
      assert.fails(function() shown(template, talk) end, "the labels cannot be worked out")
      assert.fails(function() shown(template, talk) end, reason)
    end
  end)

  it("leave out what a template writes beside an answer in some chats only", function()
    local reminder = "{% if messages[0].role == 'system' %}!{% endif %}"
    local template = looping("^{{ m.role }}\n" .. reminder .. "{{ m.content }}$")
    assert.equal(
      "^system\n!S$^user\n!A$^assistant\n!«B$»",
      shown(
        template:gsub("%^assistant\n", function(opening) return opening .. reminder end),
        messages_of("s S", "u A", "a B")
      )
    )
    template = looping("^{{ m.role }}\n{{ m.content }}${{ 'Sure?' if m.content == 'D' }}")
    assert.fails(function() shown(template, talk) end, "more after the token that ends message 4")
  end)

  it(
    "are the same for a template with CRLF and a byte-order mark",
    function()
      assert.equal(labelled_talk, shown("\u{FEFF}" .. chatml:gsub("\n", "\r\n") .. "\r\n", talk))
    end
  )

  it("leave out a generation prompt that is written in the last turn of the loop", function()
    local template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
      .. "{% if loop.last and add_generation_prompt %}<|im_start|>assistant\n{% endif %}{% endfor %}"
    local ids, labelled =
      chat.encode(tokenizer, talk, { template = template, generation_prompt = true })
    local learnt = {}
    for i, id in ipairs(ids) do
      learnt[#learnt + 1] = labelled[i] and id or nil
    end
    assert.equal("B<|im_end|>D<|im_end|>", tokenizer:decode(learnt))
  end)

  it("have one allowance of steps for all the runs of a chat", function()
    local search = "{% set a = 'a' * 99999 %}{{ 1 if a ~ 'b' in a }}" -- dear to charge, cheap to do
    local reason = "past the limit of 268435456 steps for one chat"
    assert.fails(function() shown(search .. chatml, talk) end, reason)
  end)

  it("pass over many blank turns", function()
    local blanks = "{% for _ in range(2000) %}{% for m in messages[:1] %} {% endfor %}{% endfor %}"
    assert.equal(labelled_talk .. (" "):rep(2000), shown(chatml .. blanks, talk))
  end)

  it("are found for a script's messages that have fields of their own", function()
    local options = { template = chatml }
    local question = setmetatable({ content = "A" }, { __index = { role = "user" } })
    local answer = { "first", role = "assistant", content = "B", score = print, thinking = true }
    answer.thread = { answer }
    assert.same(
      { chat.encode(tokenizer, messages_of("u A", "a B"), options) },
      { chat.encode(tokenizer, { question, answer }, options) }
    )
  end)

  it("are found for an answer that opens the chat, after a default system message", function()
    local template =
      looping("{% if loop.first %}^system\nS$\n{% endif %}^{{ m.role }}\n{{ m.content }}$\n")
    assert.equal("^system\nS$\n^assistant\n«B$»\n", shown(template, messages_of("a B")))
  end)

  it("take one run of a template, however many turns there are", function()
    local messages = {}
    for i = 1, 4000 do
      messages[i] = talk[(i - 1) % 4 + 1]
    end
    assert.equal(labelled_talk:rep(1000), shown(chatml, messages))
    local copying =
      chatml:gsub("in messages %%}", "in messages | map('items') %%}{%% set m = dict(m) %%}")
    assert.equal(labelled_talk, shown(copying, talk))
    assert.fails(function() shown(copying, messages) end, "the limit for that is 256")
  end)

  it("keep their places when the tokenizer normalizes", function()
    local messages = messages_of("u " .. ("e\u{301}"):rep(20), "a cafe\u{301}", "u C", "a D")
    assert.equal(
      labelled_talk:gsub("A", ("é"):rep(20)):gsub("B", "café"),
      shown(chatml, messages)
    )
  end)

  it("cover calls of tools and not their results, even inside the same turn", function()
    local call = { role = "assistant", tool_calls = { { ["function"] = { name = "weigh" } } } }
    local messages, tools = messages_of("u A", call, "t 250", "a B"), { { name = "weigh" } }
    local template = "{{ tools | length if tools }}"
      .. looping(
        "{% if m.role != 'tool' %}^{{ m.role }}\n{{ '' + m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}$"
          .. "{% if loop.nextitem and loop.nextitem.role == 'tool' %}={{ loop.nextitem.content }}${% endif %}{% endif %}"
      )
    assert.equal(
      "1^user\nA$^assistant\n«weigh$»=250$^assistant\n«B$»",
      shown(template, messages, tools)
    )
    assert.fails(
      function() shown(chatml, messages, tools) end,
      'has "tools", which the chat template does not write'
    )
    assert.fails(function() shown(chatml, messages) end, 'message 2 has "tool_calls"')
  end)

  it("are the same for contents in parts, whichever form the template takes", function()
    local in_parts = {}
    for i, message in ipairs(talk) do
      in_parts[i] = { role = message.role, content = { { type = "text", text = message.content } } }
    end
    local of_parts =
      chatml:gsub("{{ m.content }}", "{%% for p in m.content %%}{{ p.text }}{%% endfor %%}")
    for _, template in ipairs { chatml, of_parts, (chatml:gsub("m.content", "'' + m.content")) } do
      assert.equal(labelled_talk, shown(template, talk))
      assert.equal(labelled_talk, shown(template, in_parts))
    end
  end)

  it(
    "come with the same date every day",
    function()
      assert.equal(
        "2024-07-26 00:00" .. labelled_talk,
        shown("{{ strftime_now('%Y-%m-%d %H:%M') }}" .. chatml, talk)
      )
    end
  )
end)
