-- Templates and tokenizers, from the data to the export and back.
local cases = require "spec.data.cases"
local command = require "spec.support.command"
local files = require "zlua.io.files"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local succeeded = require("spec.memory.harness").succeeded
local z = require "zlua"

local function read(name) return scratch.read(cases.folder .. name) end

local function names_in(folder)
  local names = {}
  for _, name in ipairs(native.list_folder(cases.folder .. folder)) do
    names[#names + 1] = name:match("^%a.*")
  end
  return names
end

-- A copy of the cases' model, with some other files.
local function model_with(changes)
  local contents = {}
  for _, name in ipairs(names_in("model")) do
    contents[name] = read("model/" .. name)
  end
  for name, text in pairs(changes) do
    contents[name] = text or nil
  end
  return scratch.folder(contents)
end

local function answer(...)
  local words = { "generate.lua", "--chat", "--temperature", "0", "--prompt", "Name a grain.", ... }
  return succeeded(command.zlua(words, { cwd = cases.folder })).stdout
end

local function stop_ids(folder)
  return files.read_json(folder .. "/generation_config.json").eos_token_id
end

local function tuned(folder, template)
  local model = z.models.load(folder)
  cases.open("chats.jsonl", { tokenizer = model.tokenizer, chat_template = template })
  local out = scratch.folder()
  z.models.export(model, out)
  return out
end

describe("a model tuned on chats", function()
  it("stops at the end of its turn", function()
    local out = scratch.folder() .. "/run"
    succeeded(cases.train("--data chats.jsonl --steps 150 --batch 3 --lr 1e-2 --out " .. out))
    assert.same({ 257, 259 }, stop_ids(out .. "/model"))
    assert.equal(
      read("model/tokenizer_config.json"),
      scratch.read(out .. "/model/tokenizer_config.json")
    )
    assert.equal("Rye.\n", answer("--model", out .. "/model"))
  end)

  it("carries its template and stop ids in its adapter, and when merged", function()
    local out, template = scratch.folder() .. "/run", "misread/lookalike/chat_template.jinja"
    local line = "--data chats.jsonl --steps 1 --lora 2 --merge --chat-template %s --out %s"
    succeeded(cases.train(line:format(template, out), { ranks = 2 }))
    local adapted = z.lora(z.models.load(cases.folder .. "model"), { adapter = out .. "/adapter" })
    for _, model in ipairs { adapted, z.models.load(out .. "/model") } do
      assert.same({ 257, 259 }, model.stop_ids)
      assert.equal(read(template), model.tokenizer:settings().chat_template)
    end
  end)

  it("has no other template left in its export", function()
    local config = '{"eos_token": "</s>", "chat_template": "{{ 1 }}", "other": 1.0}'
    local named = "additional_chat_templates/tool_use.jinja"
    local folder = model_with {
      ["tokenizer_config.json"] = config,
      [named] = "{{ 2 }}",
      ["generation_config.json"] = false,
    }
    local out = tuned(folder)
    assert.equal("{{ 2 }}", scratch.read(out .. "/" .. named))
    assert.same(
      { bos_token_id = 256, eos_token_id = { 257, 259 } },
      files.read_json(out .. "/generation_config.json")
    )
    out = tuned(folder, read("layouts/tools.jinja"))
    assert.is_false(files.exists(out .. "/" .. named))
    assert.equal(
      '{\n  "eos_token": "</s>",\n  "other": 1.0\n}\n',
      scratch.read(out .. "/tokenizer_config.json")
    )
  end)

  it("has as its eos_token an end of turn that llama.cpp would not know", function()
    local function renamed(name) return (read("model/" .. name):gsub("im_end", "over")) end
    local out = tuned(model_with {
      ["tokenizer.json"] = renamed("tokenizer.json"),
      ["chat_template.jinja"] = renamed("chat_template.jinja"),
    })
    assert.equal("<|over|>", z.data.Tokenizer(out):settings().eos_token)
    assert.same({ 257, 259 }, stop_ids(out))
  end)

  it("has the text of a template that was chosen by its name", function()
    local out = tuned(cases.folder .. "model", "default")
    assert.equal(read("model/chat_template.jinja"), scratch.read(out .. "/chat_template.jinja"))
  end)

  it("is warned of when no token ends a turn", function()
    local path = scratch.folder { ["t"] = read("model/chat_template.jinja"):gsub("<|im_%a+|>", "#") }
      .. "/t"
    local result = cases.train("--data chats.jsonl --show-data 1 --chat-template " .. path)
    assert.matches("may not learn to stop", result.stderr)
  end)
end)

describe("a model tuned on other data", function()
  it("keeps its stop ids", function()
    local model, out = z.models.load(cases.folder .. "model"), scratch.folder()
    cases.open("pairs.jsonl", { tokenizer = model.tokenizer })
    z.models.export(model, out)
    assert.equal(
      read("model/generation_config.json"),
      scratch.read(out .. "/generation_config.json")
    )
  end)
end)

describe("the tokens of data", function()
  local function adapted(folder)
    return z.lora(z.models.load(cases.folder .. "model"), { adapter = folder }).tokenizer
  end

  it("come from an adapter's template and tokenizer", function()
    local tokenizer = adapted(cases.folder .. "misread/adapter")
    assert.equal(196, cases.open("chats.jsonl", { tokenizer = tokenizer }).tokens)
    assert.equal(25, cases.open("misread/added-token.jsonl", { tokenizer = tokenizer }).tokens)
    local said =
      succeeded(cases.train("--data chats.jsonl --adapter misread/adapter --steps 0")).stdout
    assert.matches("196 tokens", said)
  end)

  it("come from the base's files where the adapter has none", function()
    for left_out, expected in pairs { ["tokenizer"] = { 196, 33 }, ["chat_template"] = { 158, 25 } } do
      local contents = {}
      for _, name in ipairs(names_in("misread/adapter")) do
        contents[name] = not name:find(left_out) and read("misread/adapter/" .. name) or nil
      end
      local options = { tokenizer = adapted(scratch.folder(contents)) }
      assert.same(expected, {
        cases.open("chats.jsonl", options).tokens,
        cases.open("misread/added-token.jsonl", options).tokens,
      })
    end
  end)

  it("include those that only the files beside tokenizer.json list", function()
    for name, text in pairs {
      ["tokenizer_config.json"] = read("misread/added-token/tokenizer_config.json"),
      ["added_tokens.json"] = '{"<sep>": 260}',
      ["special_tokens_map.json"] = '{"additional_special_tokens": ["<|im_end|>", "<sep>"]}',
    } do
      local tokenizer = z.data.Tokenizer(model_with { [name] = text })
      assert.same({ 256, 97, 260, 259 }, tokenizer:encode("a<sep><|im_end|>"))
      assert.equal(25, cases.open("misread/added-token.jsonl", { tokenizer = tokenizer }).tokens)
    end
  end)

  it("follow a template that only looks like ChatML", function()
    local shown = cases.shown(
      cases.open("chats.jsonl", { chat_template = read("misread/lookalike/chat_template.jinja") })
    )
    assert.equal(
      '<|im_start|>user\\nDouble it.\\n\\n2 eggs, "large"<|im_end|>\\n<|im_start|>assistant\\n«4 eggs<|im_end|>»',
      (shown[2]:gsub("\n", "\\n"))
    )
  end)

  it("follow a template for tools", function()
    local options = { chat_template = read("layouts/tools.jinja") }
    assert.equal(
      "[USER] Name a grain.\n[ASSISTANT] «Rye.</s>»",
      cases.shown(cases.open("chats.jsonl", options))[1]
    )
    assert.equal(
      "[TOOL] weigh\n[USER] 2 cups of flour?\n[ASSISTANT] "
        .. '«{"name": "weigh", "arguments": {"what": "flour", "cups": 2}}</s>»[TOOL] 250\n'
        .. "[ASSISTANT] «250 grams.</s>»",
      cases.shown(cases.open("layouts/tools.jsonl", options))[1]
    )
  end)

  it(
    "are the same for contents in parts",
    function()
      assert.same(
        cases.shown(cases.open("chats.jsonl")),
        cases.shown(cases.open("layouts/content-parts.jsonl"))
      )
    end
  )
end)

describe("generate.lua", function()
  it("takes a template from a file, however it was saved", function()
    local path = scratch.folder { t = "\239\187\191{{ raise_exception(messages[0].content) }}\r\n" }
      .. "/t"
    local words =
      { "generate.lua", "--model", "model", "--chat", "--prompt", "Hi", "--chat-template", path }
    assert.matches(
      "line 1: the template says: Hi",
      command.zlua(words, { cwd = cases.folder }).stderr
    )
  end)
end)
