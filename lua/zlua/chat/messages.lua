-- A user's messages, checked, and made into what transformers would give a template.
local files = require "zlua.io.files"
local jinja = require "zlua.jinja"
local json = require "zlua.io.json"
local values = require "zlua.jinja.values"

local messages = {}

local kind_of, none = values.kind, values.none
local usual_roles = { system = true, developer = true, user = true, assistant = true, tool = true }

local function check_role(format, role, number)
  if type(role) ~= "string" then
    files.refuse('message %d needs a "role": system, user, assistant or tool', number)
  end
  if usual_roles[role] then return end
  -- "model" is what some templates call the assistant, and such turns would get no labels.
  local is_known = role:find("^[%w_]+$")
    and format.source:find("['\"]" .. role:sub(1, 40) .. "['\"]")
  if is_known and role ~= "model" then return end
  local message = "message %d has the role %s, not system, user, assistant or tool"
  files.refuse(message, number, json.encode((role:sub(1, 40):gsub("[\128-\255]", "?"))))
end

local function text_of_parts(parts, number)
  local texts = {}
  for i, part in ipairs(parts) do
    local fields = kind_of(part) == "dict" and part.map or {}
    if type(fields.text) ~= "string" or (fields.type or "text") ~= "text" then
      files.refuse('part %d of message %d is not {"type": "text", "text": ...}', i, number)
    end
    texts[i] = fields.text
  end
  return table.concat(texts)
end

local function set(message, key, value)
  if message.map[key] == nil then message.keys[#message.keys + 1] = key end
  message.map[key] = value
end

local function drop_absent(message)
  local keys, map, count = message.keys, message.map, 0
  for i = 1, #keys do
    local key = keys[i]
    keys[i] = nil
    if map[key] == none or key == "tool_calls" and not values.is_true(map[key]) then
      map[key] = nil
    else
      count = count + 1
      keys[count] = key
    end
  end
end

local function if_text(value) return type(value) == "string" and value or nil end

local function adapt(format, message, number)
  if kind_of(message) ~= "dict" then
    files.refuse("message %d must be an object with a role and a content", number)
  end
  drop_absent(message)
  local fields = message.map
  check_role(format, fields.role, number)
  local reasoning = fields.reasoning_content
    or if_text(fields.thinking)
    or if_text(fields.reasoning)
  if reasoning and type(reasoning) ~= "string" then
    files.refuse("message %d has reasoning that is not a string", number)
  elseif reasoning then
    set(message, "thinking", fields.thinking or reasoning)
    set(message, "reasoning_content", reasoning)
  end
  local content = fields.content
  if content == nil and (fields.tool_calls or reasoning) then return end
  local own = type(content) == "string" and "string"
    or getmetatable(content) == values.List and "parts"
  if fields.role == "tool" and content ~= nil and own ~= "string" then
    -- A result may be any value, and only parts of text are ever joined.
    if not (own and pcall(text_of_parts, content, number)) then return end
  elseif not own then
    files.refuse('message %d needs a "content" that is a string or a list of parts', number)
  end
  local text = own == "parts" and text_of_parts(content, number) or content
  local form = format:form_for(fields.role, own)
  if form ~= own then fields.content = format.content(form, text) end
end

---@param format zlua.ChatFormat
---@param given any
---@param tools any
---@return zlua.Chat
function messages.read(format, given, tools)
  if type(given) ~= "table" or not json.is_list(given) or given[1] == nil then
    files.refuse('"messages" must be a list of one or more messages')
  end
  local chat = files.need(jinja.import { messages = given, tools = tools })
  for number = 1, math.max(#chat.messages, table.maxn(given)) do
    adapt(format, chat.messages[number] or none, number)
  end
  for _, tool in ipairs(tools and (values.is_sequence(chat.tools) and chat.tools or { none }) or {}) do
    if kind_of(tool) ~= "dict" then files.refuse('"tools" must be a list of objects') end
  end
  return chat
end

local function is_data(value)
  local ok, imported = pcall(jinja.import, { value = value })
  return ok and imported ~= nil
end

local usual_keys = { "role", "content", "reasoning_content", "tool_calls" }

---A script's messages may be objects of its own, with fields that no template could be given.
---@param given any
---@return any messages without those fields
function messages.as_data(given)
  if type(given) ~= "table" then return given end
  local list = table.move(given, 1, table.maxn(given), 1, {})
  for number, message in pairs(list) do
    if
      type(message) == "table"
      and not (rawget(message, "role") and #message == 0 and is_data(message))
    then
      local copy = {}
      for key, value in pairs(message) do
        if type(key) == "string" and is_data(value) then copy[key] = value end
      end
      for _, key in ipairs(usual_keys) do
        copy[key] = message[key]
      end
      list[number] = copy
    end
  end
  return list
end

---Gives an empty content to each call of a tool that has none, for a template that needs one.
---@param chat zlua.Chat
---@return boolean has_changed
function messages.fill_contents(chat)
  local has_changed = false
  for _, message in ipairs(chat.messages) do
    if message.map.content == nil then
      set(message, "content", "")
      has_changed = true
    end
  end
  return has_changed
end

-- The name of a tool or of a call, in either of the usual shapes.
local function name_of(item)
  local fields = kind_of(item) == "dict" and item.map or {}
  if kind_of(fields["function"] or none) == "dict" then fields = fields["function"].map end
  return type(fields.name) == "string" and fields.name or ""
end

local advice = "; give a template for tools with --chat-template"

---Refuses a chat whose tools or calls the template has passed over in silence.
---@param format zlua.ChatFormat
---@param chat zlua.Chat
---@param text string
---@param answers zlua.Answer[]
function messages.check_written(format, chat, text, answers)
  if chat.tools and not format.template.names.tools then
    files.refuse('the row has "tools", which %s does not write%s', format.name, advice)
  end
  ---@type any
  local at = answers[1] and answers[1].from + 1 or 1
  for number, message in ipairs(chat.messages) do
    local key = message.map.tool_calls and "tool_calls" or "function_call"
    local calls = message.map[key]
    local name = calls and name_of(values.is_sequence(calls) and calls[1] or calls):sub(1, 64)
    at = name and format.source:find(key, 1, true) and text:find(name, at, true) or not name and at
    if not at then
      files.refuse(
        'message %d has "%s", which %s does not write%s',
        number,
        key,
        format.name,
        advice
      )
    end
  end
end

return messages
