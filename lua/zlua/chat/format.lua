-- A chat template with its tokenizer: runs it as transformers' apply_chat_template does.
local files = require "zlua.io.files"
local jinja = require "zlua.jinja"
local limits = require "zlua.jinja.limits"
local tokenizers = require "zlua.data.tokenizer"
local values = require "zlua.jinja.values"

---@class zlua.ChatFormat
---@field tokenizer zlua.Tokenizer
---@field source string
---@field template zlua.Template
---@field name string for messages
---@field steps number that its runs have taken for the current chat
---@field package variables table<string, any>
---@field package takes table<string, boolean> by role and form of content
local Format = {}
Format.__index = Format

---@class zlua.Chat as a template sees it
---@field messages table[]
---@field tools table?
---@field generation_prompt boolean?
---@field texts string[]? of a probe: what each message says, which is found nowhere else

local function variables_of(self, chat)
  local variables = self.variables
  variables.messages, variables.tools = values.list(chat.messages), chat.tools or values.none
  variables.add_generation_prompt = chat.generation_prompt or false
  return variables
end

local function charged(self, text, other)
  self.steps = self.steps + limits.spent()
  if self.steps > limits.chat_steps then
    files.refuse("%s: it is past the limit of %d steps for one chat", self.name, limits.chat_steps)
  end
  return text, other
end

---@param chat zlua.Chat
---@return string? text
---@return string? problem
function Format:render(chat) return charged(self, self.template:render(variables_of(self, chat))) end

---@param chat zlua.Chat
---@param watched table<any, integer>
---@return string? text
---@return any stretches as `Template:trace` gives them
function Format:trace(chat, watched)
  return charged(self, self.template:trace(variables_of(self, chat), watched))
end

local function imported(variables) return (files.need(jinja.import(variables))) end

---@param form "string"|"parts"
---@param text string
---@return any content
function Format.content(form, text)
  return form == "string" and text or imported({ parts = { { type = "text", text = text } } }).parts
end

local roles = { s = "system", u = "user", a = "assistant", c = "assistant", t = "tool" }
local parameters = { type = "object", properties = { x = { type = "string", description = "X." } } }

local function new_probe(shape, form_of)
  local messages, texts, tools = {}, {}, nil
  for i = 1, #shape do
    local letter = shape:sub(i, i)
    texts[i] = ("73%d61528%d9"):format(i, i) -- digits, which no filter of case or quotes changes
    messages[i] = { role = roles[letter], content = letter == "c" and "" or texts[i] }
    if letter == "c" then
      local call = { name = "f" .. texts[i], arguments = { x = "y" } }
      messages[i].tool_calls = { { id = "call12345", type = "function", ["function"] = call } }
      local tool = { name = "f", description = "F.", parameters = parameters }
      tools = { { type = "function", ["function"] = tool } }
    elseif letter == "t" then
      messages[i].tool_call_id, messages[i].name = "call12345", "f"
    end
  end
  local probe = imported { messages = messages, tools = tools }
  for _, message in ipairs(probe.messages) do
    message.map.content = Format.content(form_of(message.map.role), message.map.content)
  end
  probe.texts = texts
  return probe
end

-- Some templates insist on a system message.
---@param self zlua.ChatFormat
---@param shape string
---@param form_of function
---@return any probe
---@return any text or the problem
local function try_probe(self, shape, form_of)
  local probe = new_probe(shape, form_of)
  local text, problem = self:render(probe)
  if text then return probe, text end
  if shape:find("^s") then return nil, problem end
  probe, text = try_probe(self, "s" .. shape, form_of)
  return probe, probe and text or problem
end

local shapes = { system = "sua", tool = "ucta" }

-- Whether the template writes a role's content that has this form, and not Python's spelling of it.
local function takes(self, role, form)
  local key = role .. " " .. form
  for _, others in ipairs(self.takes[key] == nil and { "string", "parts" } or {}) do
    local probe, text = try_probe(
      self,
      shapes[role] or "ua",
      function(said_by) return said_by == role and form or others end
    )
    for i, message in ipairs(probe and probe.messages or {}) do
      local at = message.map.role == role and text:find(probe.texts[i], 1, true)
      if at and not text:sub(1, at - 1):find("text['\"]: ?['\"]$") then self.takes[key] = true end
    end
  end
  self.takes[key] = self.takes[key] or false
  return self.takes[key]
end

local probed_roles =
  { system = "system", developer = "system", assistant = "assistant", tool = "tool" }

---The form in which to give a role's content: its own, unless the template takes only the other.
---@param role string
---@param own "string"|"parts"
---@return "string"|"parts"
function Format:form_for(role, own)
  role = probed_roles[role] or "user"
  if takes(self, role, own) then return own end
  return takes(self, role, "parts") and "parts" or "string"
end

---A made-up chat, from which to learn the template's ways.
---@param shape string a letter for each message: user, assistant, a call of a tool, or the tool
---@return zlua.Chat? probe
---@return string text or the problem
function Format:probe(shape)
  return try_probe(self, shape, function(role) return self:form_for(role, "string") end)
end

---@param tokenizer zlua.Tokenizer
---@param source string
---@param name string
---@param date integer|string|nil as `jinja.compile` takes it
---@return zlua.ChatFormat
return function(tokenizer, source, name, date)
  local template, problem = jinja.compile(source, date)
  if not template then files.refuse("%s: %s", name, problem) end
  local variables = imported(tokenizers.special_tokens(tokenizer))
  variables.documents, variables.date_string = values.none, type(date) == "string" and date or nil
  local format = { tokenizer = tokenizer, source = source, template = template, name = name }
  format.variables, format.takes, format.steps = variables, {}, 0
  return setmetatable(format, Format)
end
