-- A tokenizer's chat templates, at work: from messages to a text, and from its ids to labels.
local files = require "zlua.io.files"
local messages = require "zlua.chat.messages"
local new_finder = require "zlua.chat.answers"
local new_format = require "zlua.chat.format"
local json = require "zlua.io.json"
local tables = require "zlua.base.tables"
local tokenizers = require "zlua.data.tokenizer"
local tokens = require "zlua.chat.tokens"

---@class zlua.Chats
---@field package tokenizer zlua.Tokenizer
---@field package date integer|string|nil
---@field package sources table<string, string> by name
---@field package name string
---@field package finders table<string, zlua.AnswerFinder> by name
local Chats = {}
Chats.__index = Chats

local function finder_for(self, has_tools)
  local key = has_tools and self.sources.tool_use and "tool_use" or "default"
  local source = self.sources[key]
  if not next(self.sources) then
    local message =
      "messages need a chat template, and the tokenizer in %s has none; give one with --chat-template"
    files.refuse(message, self.tokenizer.folder)
  elseif not source then
    local names = json.encode(tables.sorted_keys(self.sources))
    files.refuse('%s has no template named "default", only %.99s', self.tokenizer.folder, names)
  end
  self.finders[key] = self.finders[key]
    or new_finder(new_format(self.tokenizer, source, self.name, self.date))
  self.finders[key].format.steps = 0
  return self.finders[key]
end

local function keep_learnt(answers, is_learnt)
  local kept = {}
  for _, answer in ipairs(answers) do
    kept[#kept + 1] = is_learnt[answer.message] and answer or nil
  end
  return kept
end

local function has_unlearnt(chat, is_learnt)
  for i, message in ipairs(is_learnt and chat.messages or {}) do
    if message.map.role == "assistant" and not is_learnt[i] then return true end
  end
  return false
end

---@class zlua.ChatOptions
---@field tools any
---@field is_learnt boolean[]? by message
---@field generation_prompt boolean?
---@field is_strict boolean? whether to refuse tools that the template does not write

---Gives the texts to tokenize, and a function that turns their packed ids, in place, into pieces of
---which the even ones are labelled.
---@param given any the messages, which are checked here
---@param options zlua.ChatOptions
---@return string[] texts
---@return fun(pieces: string[]) finish
function Chats:lay_out(given, options)
  local tools = options.tools
  if tools == json.null or type(tools) == "table" and next(tools) == nil then tools = nil end
  local finder = finder_for(self, tools)
  local chat = messages.read(finder.format, given, tools)
  chat.generation_prompt = options.generation_prompt
  local is_choosy = has_unlearnt(chat, options.is_learnt)
  local text, answers = finder:find(chat, is_choosy)
  if not text and messages.fill_contents(chat) then
    text, answers = finder:find(chat, is_choosy)
  end
  if not text then files.refuse("%s: %s", finder.format.name, answers) end
  if options.is_strict then messages.check_written(finder.format, chat, text, answers) end
  if is_choosy then answers = keep_learnt(answers, options.is_learnt) end
  return { text }, function(pieces) tokens.cut(self.tokenizer, text, answers, pieces) end
end

---@return integer[] ids of the tokens that end the assistant's turns
---@return boolean is_learnt whether a chat's last answer has one among its labels
function Chats:stop_ids() return finder_for(self, not self.sources.default):stop_ids() end

---@param tokenizer zlua.Tokenizer
---@param template string? a template's text, or the name of one of the tokenizer's
---@param date integer|string|nil as `jinja.compile` takes it
---@return zlua.Chats
return function(tokenizer, template, date)
  local self = { tokenizer = tokenizer, date = date, finders = {} }
  local own = tokenizers.templates(tokenizer)
  self.sources = template and { default = own[template] or template } or own
  self.name = template and not own[template] and "the chat template"
    or "the chat template in " .. tokenizer.folder
  if template and not own[template] and not template:find("{[{%%]") then
    local message = "the template %s has no Jinja in it, and is not the name of one in %s"
    files.refuse(
      message,
      json.encode((template:sub(1, 60):gsub("[\128-\255]", "?"))),
      tokenizer.folder
    )
  end
  return setmetatable(self, Chats)
end
