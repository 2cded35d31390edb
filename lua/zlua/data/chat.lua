-- Chats as tokens: the ids that transformers' apply_chat_template gives, and which are answers.
local check = require "zlua.check"
local files = require "zlua.io.files"
local native = require "zlua.native"
local template = require "zlua.data.template"

local chat = {}

---@class zlua.ChatFormat: zlua.ChatLayout
---@field start string the text before the first turn
---@field header string the packed ids that open an assistant's turn

---Refuses a tokenizer whose template is missing or unknown.
---@param tokenizer zlua.Tokenizer
---@return zlua.ChatFormat
function chat.format(tokenizer)
  local settings, folder = tokenizer:settings(), tokenizer.folder
  if not settings.chat_template then
    files.refuse("messages need a chat template, and the tokenizer in %s has none", folder)
  end
  local format, reason = template.recognise(settings.chat_template)
  if not format then
    local message = "the chat template in %s is not one that zlua knows (ChatML and Llama 3): %s"
    files.refuse(message, folder, reason)
  end
  ---@cast format zlua.ChatFormat
  -- Turns are tokenized apart, which needs markers that are tokens and take no space with them.
  local pieces =
    { "a \n", format.open .. "assistant" .. format.divider, "a" .. format.close, "\n a" }
  local whole = tokenizer:encode_packed({ table.concat(pieces) })[1]
  local ids = tokenizer:encode_packed(pieces)
  if
    not (tokenizer:id(format.open) and tokenizer:id(format.close)) or table.concat(ids) ~= whole
  then
    local message = "the chat template in %s needs %s and %s to be plain added tokens"
    files.refuse(message, folder, format.open, format.close)
  end
  format.start, format.header = format.has_bos and settings.bos_token or "", ids[2]
  return format
end

-- The characters that Jinja's trim removes, in UTF-8.
local spaces = {
  "^[\t-\r\28- ]$",
  "^\194[\133\160]$",
  "^\226\128[\128-\138\168\169\175]$",
  "^\225\154\128$",
  "^\226\129\159$",
  "^\227\128\128$",
}

local function is_space(character)
  for _, pattern in ipairs(spaces) do
    if character:find(pattern) then return true end
  end
  return false
end

local function is_newline(character) return character == "\n" end

local function strip_start(text, unwanted)
  local first = 1
  while first <= #text do
    local character = text:match("^.[\128-\191]*", first)
    if not unwanted(character) then break end
    first = first + #character
  end
  return text:sub(first)
end

local function strip(text, unwanted)
  local last = #text
  while last > 0 do
    local character = text:sub(math.max(1, last - 3), last):match("[^\128-\191][\128-\191]*$")
    if not (character and unwanted(character)) then break end
    last = last - #character
  end
  return strip_start(text:sub(1, last), unwanted)
end

local function after_last(text, marker) return text:match("^.*" .. marker .. "(.*)") or text end

-- Qwen3 keeps reasoning only after the last question, and gives the last answer a block even if empty.
local function with_reasoning(message, follows_question, is_last)
  local content, reasoning = message.content, message.reasoning_content
  local stop = not reasoning and content:find("</think>", 1, true)
  if stop then
    reasoning = strip(after_last(content:sub(1, stop - 1), "<think>"), is_newline)
    content = strip_start(after_last(content, "</think>"), is_newline)
  end
  reasoning = reasoning or ""
  if not follows_question or reasoning == "" and not is_last then return content end
  return "<think>\n"
    .. strip(reasoning, is_newline)
    .. "\n</think>\n\n"
    .. strip_start(content, is_newline)
end

local roles = { system = true, user = true, assistant = true }

local function problem_of(message)
  if type(message) ~= "table" then return "must be an object with a role and a content" end
  local calls = message.tool_calls or message.function_call
  if type(calls) == "table" and next(calls) == nil then calls = nil end
  if calls or message.role == "tool" or message.role == "ipython" then
    return "is a tool call or its result, and zlua does not support tools"
  elseif type(message.role) ~= "string" then
    return 'needs a "role": system, user or assistant'
  elseif not roles[message.role] then
    return ("has the role %q, not system, user or assistant"):format(message.role:sub(1, 40))
  elseif type(message.content) ~= "string" then
    return 'needs a "content" that is a string'
  elseif type(message.reasoning_content or "") ~= "string" then
    return 'has a "reasoning_content" that is not a string'
  end
end

local function check_messages(messages)
  local count = type(messages) == "table" and table.maxn(messages) or 0
  if count == 0 then files.refuse('"messages" must be a list of one or more messages') end
  for i = 1, count do
    local problem = problem_of(messages[i])
    if problem then files.refuse("message %d %s", i, problem) end
  end
end

local function turns_of(format, messages, date)
  local last_question = #messages
  for i, message in ipairs(messages) do
    local is_result = message.content:find("^<tool_response>.*</tool_response>$")
    if message.role == "user" and not is_result then last_question = i end
  end
  local turns = {}
  if messages[1].role ~= "system" and (format.default_system or format.cutoff) then
    turns[1] = { role = "system", content = format.default_system or "" }
  end
  for i, message in ipairs(messages) do
    local content = message.content
    if format.thinks and message.role == "assistant" then
      content = with_reasoning(message, i > last_question, i == #messages)
    end
    turns[#turns + 1] =
      { role = message.role, content = format.trims and strip(content, is_space) or content }
  end
  if format.cutoff then
    turns[1].content = format.cutoff .. "Today Date: " .. date .. "\n\n" .. turns[1].content
  end
  return turns
end

---A chat's text in pieces that can be tokenized apart. The even ones are the assistant's turns.
---@param format zlua.ChatFormat
---@param messages any checked here
---@param generation_prompt boolean?
---@param date string? by default the template's own, which is the same every day
---@return string[]
function chat.render(format, messages, generation_prompt, date)
  check_messages(messages)
  local pieces, between = {}, { format.start }
  for _, turn in ipairs(turns_of(format, messages, date or format.date)) do
    local text = format.open .. turn.role .. format.divider .. turn.content .. format.close
    if turn.role == "assistant" then
      pieces[#pieces + 1] = table.concat(between)
      pieces[#pieces + 1] = text
      between = { format.gap }
    else
      between[#between + 1] = text .. format.gap
    end
  end
  if generation_prompt or format.always_prompts then
    between[#between + 1] = format.open .. "assistant" .. format.divider
  end
  pieces[#pieces + 1] = table.concat(between)
  return pieces
end

---Moves each answer's header to the piece before it, so that the even pieces are what is labelled. A
---token that spans the header and the answer stays in the answer.
---@param format zlua.ChatFormat
---@param pieces string[] the packed ids of what `render` gave
function chat.unlabel_headers(format, pieces)
  for i = 2, #pieces, 2 do
    local size = #format.header
    while pieces[i]:sub(1, size) ~= format.header:sub(1, size) do
      size = size - 4
    end
    pieces[i - 1], pieces[i] = pieces[i - 1] .. pieces[i]:sub(1, size), pieces[i]:sub(size + 1)
  end
end

---Returns a function from a chat to the texts to tokenize, and a function that turns their packed
---ids, in place, into pieces of which the even ones are labelled.
---@param tokenizer zlua.Tokenizer
---@param _ { template: string? }?
---@return fun(messages: any, tools: any, is_learnt: boolean[]?): string[], fun(pieces: string[])
function chat.prepare(tokenizer, _)
  local format = chat.format(tokenizer)
  return function(messages, tools, is_learnt)
    if tools and (type(tools) ~= "table" or next(tools)) then
      files.refuse('the row has "tools", and zlua does not support tools')
    end
    return chat.render(format, messages),
      function(pieces)
        chat.unlabel_headers(format, pieces)
        local at = 0
        for i, message in ipairs(messages) do
          at = message.role == "assistant" and at + 2 or at
          if message.role == "assistant" and is_learnt and not is_learnt[i] then
            pieces[at - 1], pieces[at] = pieces[at - 1] .. pieces[at], ""
          end
        end
      end
  end
end

local formats = setmetatable({}, { __mode = "k" })

---@param tokenizer zlua.Tokenizer
---@param messages { role: string, content: string }[]
---@param options { generation_prompt: boolean?, date: string? }?
---@return integer[] ids
---@return boolean[] labelled for each id, whether it is part of an answer
function chat.encode(tokenizer, messages, options)
  local caller = "z.data.chat"
  local is_tokenizer = type(tokenizer) == "table" and tokenizer.encode_packed
  check.that(is_tokenizer, tokenizer, caller, "the first argument", "a tokenizer")
  options = check.options(options, caller, "generation_prompt", "date")
  local prompts = check.boolean(options.generation_prompt, caller, "generation_prompt", false)
  local format = formats[tokenizer] or chat.format(tokenizer)
  formats[tokenizer] = format
  local date = options.date or format.uses_today and os.date("%d %b %Y") or nil
  check.that(date == nil or type(date) == "string", date, caller, "date", "a string")
  local pieces =
    tokenizer:encode_packed(chat.render(format, messages, prompts, date --[[@as string?]]))
  chat.unlabel_headers(format, pieces)
  local labelled = {}
  for i, piece in ipairs(pieces) do
    for _ = 1, #piece / 4 do
      labelled[#labelled + 1] = i % 2 == 0
    end
  end
  return native.unpack_words(table.concat(pieces)), labelled
end

return chat
