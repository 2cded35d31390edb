-- Where the assistant's answers are in a chat's text.
--
-- A template may mark them with {% generation %}. Otherwise an answer is what the model would have
-- to write: it starts where the prompt for it ends, and stops after the token that ends its turn.
-- `by_prefixes` finds just that, but renders the chat again for each answer. `by_loop` reads it
-- from one rendering, and is used if it agrees with `by_prefixes` on made-up chats.
local files = require "zlua.io.files"
local jinja = require "zlua.jinja"
local tokens = require "zlua.chat.tokens"
local wording = require "zlua.base.wording"

local most_by_prefixes = 256

---@class zlua.Answer
---@field message integer? its number
---@field from integer the bytes before it
---@field to integer the bytes up to its end

---@class zlua.AnswerFinder
---@field format zlua.ChatFormat
---@field package frame zlua.Frame?
---@field package edges table<string, zlua.Edges|false> for chats with tools, and for those without
local Finder = {}
Finder.__index = Finder

local function is_answer(message) return message.map.role == "assistant" end

local function starts(text, prefix) return prefix and text:sub(1, #prefix) == prefix end

local function without_suffix(text, suffix)
  return text and text:sub(#text - #suffix + 1) == suffix and text:sub(1, #text - #suffix) or nil
end

local function refuse(self, reason, ...)
  local message = "the labels cannot be worked out from %s: %s; mark them with {%% generation %%}"
  files.refuse(message, self.format.name, reason:format(...))
end

local function render_first(format, chat, count, generation_prompt, extra)
  local part = { tools = chat.tools, generation_prompt = generation_prompt }
  part.messages = table.move(chat.messages, 1, count, 1, {})
  part.messages[count + 1] = extra
  return (format:render(part))
end

---What a template writes around an answer.
---@class zlua.Frame
---@field after_last string follows the end of an answer that ends the chat
---@field endings string[] the tokens that end a plain answer, as the last or as an earlier one
---@field after_earlier string? goes from the end of any other to the next question's content
---@field question table? such a question
---@field question_text string?
---@field answer table a made-up one
---@field answer_text string
---@field borrows boolean? whether a turn ends only with the token that opens the next
---@field unused string[] ends of the generation prompt that an answer may lack, such as "<think>"

local function text_after(text, said, next_said)
  local _, last = text:find(said, 1, true)
  local stop = last and next_said and text:find(next_said, last, true)
  return last and (stop or not next_said) and text:sub(last + 1, (stop or 0) - 1) or nil
end

local function learn_ends(self, frame)
  local format, tokenizer = self.format, self.format.tokenizer
  local short, text = format:probe("ua")
  if not short then return refuse(self, "it fails on a plain chat, at %s", text) end
  local last = text_after(text, short.texts[#short.texts])
  if not last then return refuse(self, "it does not write an answer as it is given") end
  local long, long_text = format:probe("uau")
  local texts = long and long.texts
  local earlier = long and text_after(long_text, texts[#texts - 1], texts[#texts])
  local prompt = text:sub(1, #text - #last)
  local shared = wording.common_start(last, earlier or last)
  local plain = #(shared:match("^.*%S") or shared)
  local ending = tokens.end_of_turn(tokenizer, shared, prompt)
  local own = ending or tokens.end_of_turn(tokenizer, last, prompt)
  frame.answer, frame.answer_text = short.messages[#short.texts], short.texts[#short.texts]
  frame.after_last = last:sub((own or plain) + 1)
  frame.endings = { own and last:sub(1, own) }
  if not earlier then return end
  ending = ending or own and tokens.end_of_turn(tokenizer, earlier, prompt)
  frame.after_earlier, frame.borrows = earlier:sub((ending or plain) + 1), not own
  if own and ending then table.insert(frame.endings, earlier:sub(1, ending)) end
  frame.question, frame.question_text = long.messages[#texts], texts[#texts]
end

local function each_answer(self, shapes, visit)
  for _, shape in ipairs(shapes) do
    local probe, text = self.format:probe(shape)
    for i, message in ipairs(probe and probe.messages or {}) do
      if is_answer(message) then visit(probe, text, i) end
    end
  end
end

local plain_shapes = { "ua", "uaua" }
local edge_shapes =
  { plain = { "ua", "uaua", "sua" }, tools = { "ua", "uaua", "sua", "uc", "ucta" } }

local function learn_starts(self, frame)
  each_answer(self, plain_shapes, function(probe, text, i)
    local prompt = render_first(self.format, probe, i - 1, true) or ""
    -- Markers that only begin alike have nothing in common.
    local used = wording.common_start(prompt, text):gsub("<[^<>%s]*$", "")
    if not starts(text, prompt) and used:find(probe.texts[i - 1], 1, true) then
      table.insert(frame.unused, prompt:sub(#used + 1))
    end
  end)
  table.sort(frame.unused, function(a, b) return #a < #b end)
end

local function start_by_prefix(self, chat, text, i)
  local prompt = render_first(self.format, chat, i - 1, true)
  for _, unused in ipairs(self.frame.unused) do
    local used = without_suffix(prompt, unused)
    if starts(text, used) then return #used end
  end
  -- With no message before it there may be no prompt, so it starts where any answer's content would.
  prompt = i == 1 and render_first(self.format, chat, 0, false, self.frame.answer)
  prompt = prompt and prompt:match("^(.*)" .. self.frame.answer_text)
  return starts(text, prompt) and #prompt or nil
end

-- A template that rewrites earlier turns shows this one either as the last or as an earlier one.
local function end_by_prefix(self, chat, text, i)
  local frame, upto = self.frame, render_first(self.format, chat, i, false)
  upto = without_suffix(upto, frame.after_last) or upto
  if starts(text, upto) then return #upto end
  upto = frame.question and render_first(self.format, chat, i, false, frame.question)
  upto = upto and without_suffix(upto:match("^(.*)" .. frame.question_text), frame.after_earlier)
  return starts(text, upto) and #upto or nil
end

local function by_prefixes(self, chat, text, i)
  local from, to = start_by_prefix(self, chat, text, i), end_by_prefix(self, chat, text, i)
  return from and to and from <= to and { message = i, from = from, to = to } or nil
end

-- The text, and what the template's loop wrote for each message; false if that is not in one piece.
local function trace_turns(format, chat)
  local watched, turns = {}, {}
  for i, message in ipairs(chat.messages) do
    watched[message] = i
  end
  local text, stretches = format:trace(chat, watched)
  if not text then return nil, stretches end
  for _, stretch in ipairs(stretches or {}) do
    if text:sub(stretch.from + 1, stretch.to):find("%S") then
      turns[stretch.tag] = turns[stretch.tag] == nil and stretch
    end
  end
  return text, turns
end

---What has been seen in a turn before its answer and after it, longest first.
---@class zlua.Edges
---@field leads string[]
---@field trails string[]

local function by_loop(edges, text, turn)
  for _, lead in ipairs(turn and edges.leads or {}) do
    local from = turn.from + #lead
    for _, trail in ipairs(text:sub(turn.from + 1, from) == lead and edges.trails or {}) do
      local to = turn.to - #trail
      if from <= to and text:sub(to + 1, turn.to) == trail then
        return { message = turn.tag, from = from, to = to }
      end
    end
  end
end

-- Whether an answer holds its own message's text, and no other's.
local function is_plausible(probe, text, answer)
  for i, said in ipairs(probe.texts) do
    local is_in = text:sub(answer.from + 1, answer.to):find(said, 1, true) ~= nil
    local names_call = i < answer.message and probe.messages[i].map.tool_calls
    if is_in ~= (i == answer.message) and not names_call then return false end
  end
  return true
end

local function holds_any(text, parts)
  for _, part in ipairs(parts) do
    if text:find(part, 1, true) then return true end
  end
  return false
end

local function learn_edges(self, shapes)
  local edges, cases = { leads = {}, trails = {} }, {}
  each_answer(self, shapes, function(probe, text, i)
    local turn = select(2, trace_turns(self.format, probe))[i]
    local answer = by_prefixes(self, probe, text, i)
    cases[#cases + 1] = { probe = probe, text = text, turn = turn, answer = answer }
    if turn and answer and turn.from <= answer.from and answer.to <= turn.to then
      table.insert(edges.leads, text:sub(turn.from + 1, answer.from))
      table.insert(edges.leads, render_first(self.format, probe, i - 1, true):sub(turn.from + 1))
      table.insert(edges.trails, text:sub(answer.to + 1, turn.to))
    end
  end)
  for _, list in ipairs { edges.leads, edges.trails } do
    table.sort(list, function(a, b) return #a > #b end)
  end
  local all = table.concat(edges.leads) .. table.concat(edges.trails)
  for _, case in ipairs(cases) do
    local found, right = by_loop(edges, case.text, case.turn), case.answer
    if not found or holds_any(all, case.probe.texts) then return false end
    if not is_plausible(case.probe, case.text, found) then return false end
    if right and (right.from ~= found.from or right.to ~= found.to) then return false end
  end
  return edges
end

local function learn_frame(self)
  local frame = { unused = { "" } }
  learn_ends(self, frame)
  learn_starts(self, frame)
  local trial = setmetatable({ frame = frame }, { __index = self })
  each_answer(self, plain_shapes, function(probe, text, i)
    local answer = by_prefixes(trial, probe, text, i)
    if answer and not is_plausible(probe, text, answer) then
      refuse(self, "an answer is not what it writes after the prompt for one")
    end
  end)
  return frame
end

local function edges_for(self, chat)
  local kind = "plain"
  for _, message in ipairs(chat.messages) do
    if message.map.tool_calls or message.map.role == "tool" then kind = "tools" end
  end
  self.frame = self.frame or learn_frame(self)
  if self.edges[kind] == nil then self.edges[kind] = learn_edges(self, edge_shapes[kind]) end
  return self.edges[kind]
end

-- Made-up chats cannot show all that a template may write after the end of a turn.
local function overruns(frame, chat, text, answer)
  if chat.messages[answer.message].map.tool_calls then return false end
  local said = text:sub(answer.from + 1, answer.to)
  for _, ending in ipairs(frame.endings) do
    if said:sub(-#ending) == ending then return false end
  end
  return holds_any(said, frame.endings)
end

local function derive(self, chat)
  local text, turns = trace_turns(self.format, chat)
  if not text then return nil, turns end
  local answers, slow, edges = {}, {}, nil
  for i, message in ipairs(chat.messages) do
    if is_answer(message) then
      if edges == nil then edges = edges_for(self, chat) end
      local answer = edges and by_loop(edges, text, turns[i])
      answers[#answers + 1] = answer and not overruns(self.frame, chat, text, answer) and answer
        or { message = i }
      slow[#slow + 1] = not answers[#answers].from and #answers or nil
    end
  end
  if #slow > most_by_prefixes then
    refuse(
      self,
      "it must be run again for each answer, and the limit for that is %d",
      most_by_prefixes
    )
  end
  for _, at in ipairs(slow) do
    local i = answers[at].message
    answers[at] = by_prefixes(self, chat, text, i)
      or refuse(self, "later messages change what it writes up to the end of message %d", i)
    if overruns(self.frame, chat, text, answers[at]) then
      refuse(self, "it writes more after the token that ends message %d", i)
    end
  end
  for at, answer in ipairs(answers) do
    local following = answers[at + 1]
    if following and following.from < answer.to then
      refuse(
        self,
        "it does not write message %d before message %d",
        answer.message,
        following.message
      )
    elseif self.frame.borrows then
      local room = math.min(answer.to + 256, following and following.from or #text)
      answer.to = answer.to + tokens.opening(self.format.tokenizer, text:sub(answer.to + 1, room))
    end
  end
  return text, answers
end

local generation = { [jinja.generation] = 0 }

local function number_marked(self, chat, answers)
  local turns, at, numbers = select(2, trace_turns(self.format, chat)), 1, {}
  for i, message in ipairs(chat.messages) do
    numbers[#numbers + 1] = is_answer(message) and i or nil
    while
      turns[i]
      and answers[at]
      and answers[at].from >= turns[i].from
      and answers[at].to <= turns[i].to
    do
      answers[at].message, at = i, at + 1
    end
  end
  if not answers[at] then return end
  if #numbers ~= #answers then
    files.refuse(
      "some answers are not to be learnt, and %s does not show which mark is whose",
      self.format.name
    )
  end
  for i, answer in ipairs(answers) do
    answer.message = numbers[i]
  end
end

---@param chat zlua.Chat
---@param needs_numbers boolean? whether each answer must say which message it is
---@return string? text
---@return any answers in order, or the template's problem
function Finder:find(chat, needs_numbers)
  if not self.format.template.has_generation then return derive(self, chat) end
  local text, answers = self.format:trace(chat, generation)
  if text and not answers then
    files.refuse(
      "the labels cannot be worked out: %s changes the text that it has marked",
      self.format.name
    )
  end
  if text and needs_numbers then number_marked(self, chat, answers) end
  return text, answers
end

---The tokens that end an answer or a call of a tool, after which generation should stop.
---@return integer[] ids
---@return boolean is_learnt whether a chat's last answer has one among its labels
function Finder:stop_ids()
  local ids, seen = {}, {}
  local function add(shape, must_be_special)
    local ok, text, answers = pcall(
      function() return self:find((assert(self.format:probe(shape)))) end
    )
    local answer = ok and text and answers[#answers]
    local said = answer and text:sub(answer.from + 1, answer.to)
    local id = said and tokens.closing(self.format.tokenizer, said, must_be_special)
    if id and not seen[id] then
      ids[#ids + 1], seen[id] = id, true
    end
    return id ~= nil and id ~= false
  end
  local is_learnt = add("ua", false)
  if not is_learnt then add("uau", true) end
  add(is_learnt and "uc" or "uct", true)
  return ids, is_learnt
end

---@param format zlua.ChatFormat
---@return zlua.AnswerFinder
return function(format) return setmetatable({ format = format, edges = {} }, Finder) end
