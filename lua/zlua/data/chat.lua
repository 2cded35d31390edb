-- Chats as tokens: the ids that transformers' apply_chat_template gives, and which are answers.
-- The code that runs templates is loaded only when it is needed.
local check = require "zlua.base.check"
local files = require "zlua.io.files"
local native = require "zlua.native"
local tokenizers = require "zlua.data.tokenizer"

local chat = {}

local fixed_date = 1721952000 -- 26 Jul 2024, so that a data set is the same every day

local function without_bom(template) return template and (template:gsub("^\239\187\191", "")) end

local function open(tokenizer, template, date)
  return require("zlua.chat")(tokenizer, without_bom(template), date)
end

---Returns a function from a chat to the texts to tokenize, and a function that turns their packed
---ids, in place, into pieces of which the even ones are labelled.
---@param tokenizer zlua.Tokenizer
---@param options { template: string? }?
---@return fun(messages: any, tools: any, is_learnt: boolean[]?, generation_prompt: boolean?): string[], fun(pieces: string[])
function chat.prepare(tokenizer, options)
  local chats = open(tokenizer, options and options.template, fixed_date)
  return function(messages, tools, is_learnt, generation_prompt)
    return chats:lay_out(messages, {
      tools = tools,
      is_learnt = is_learnt,
      generation_prompt = generation_prompt,
      is_strict = true,
    })
  end
end

---@class zlua.Tuning
---@field template string? its text, if one was given or named
---@field stop_ids integer[] that end the assistant's turns

---Notes on a tokenizer that its model is trained on chats, which an export then says.
---@param tokenizer zlua.Tokenizer
---@param template string?
function chat.note_tuning(tokenizer, template)
  local text = template and tokenizers.templates(tokenizer)[template] or without_bom(template)
  if tokenizer.tuning and tokenizer.tuning.template == text then return end
  local ids, is_learnt = open(tokenizer, template, fixed_date):stop_ids()
  tokenizer.tuning = { template = text, stop_ids = ids }
  if not is_learnt and native.process_group():rank() == 0 then
    native.notify(
      "the chat template does not end a chat's last answer with a special token of the tokenizer's, "
        .. "so the model may not learn to stop"
    )
  end
end

---@param tokenizer zlua.Tokenizer
---@param messages table[]
---@param options { tools: table[]?, template: string?, generation_prompt: boolean?, date: string? }?
---@return integer[] ids
---@return boolean[] labelled for each id, whether it is part of an answer
function chat.encode(tokenizer, messages, options)
  local caller = "z.data.chat"
  local is_tokenizer = type(tokenizer) == "table" and tokenizer.encode_packed
  check.that(is_tokenizer, tokenizer, caller, "the first argument", "a tokenizer")
  options = check.options(options, caller, "tools", "template", "generation_prompt", "date")
  local prompts = check.boolean(options.generation_prompt, caller, "generation_prompt", false)
  local template, date = options.template, options.date
  check.that(
    template == nil or type(template) == "string",
    template,
    caller,
    "template",
    "a string"
  )
  check.that(date == nil or type(date) == "string", date, caller, "date", "a string")
  local last = tokenizer.last_chats or {} -- opening a template costs more than running it
  if not last.chats or last.template ~= template or last.date ~= date then
    last = { chats = open(tokenizer, template, date), template = template, date = date }
    tokenizer.last_chats = last
  end
  messages = require("zlua.chat.messages").as_data(messages)
  local texts, finish =
    last.chats:lay_out(messages, { tools = options.tools, generation_prompt = prompts })
  local pieces, labelled = tokenizer:encode_packed(texts), {}
  finish(pieces)
  for i, piece in ipairs(pieces) do
    for _ = 1, #piece / 4 do
      labelled[#labelled + 1] = i % 2 == 0
    end
  end
  return native.unpack_words(table.concat(pieces)), labelled
end

local compiled = {} -- the last template of `render`

---Runs a Jinja template, with transformers' settings.
---@param source string
---@param variables table<string, any>? values as `z.json` has them
---@return string
function chat.render(source, variables)
  local caller, jinja = "z.data.render", require "zlua.jinja"
  check.that(type(source) == "string", source, caller, "the template", "a string")
  local is_object = variables == nil or type(variables) == "table" and variables[1] == nil
  check.that(is_object, variables, caller, "the variables", "a table of names")
  local function need(result, problem) return result or files.refuse("%s: %s", caller, problem) end
  if compiled.source ~= source then
    compiled = { source = source, template = need(jinja.compile(source)) }
  end
  return need(compiled.template:render(need(jinja.import(variables or {}))))
end

return chat
