-- A row of any layout as one of four forms, so that the same examples give the same tokens.
local files = require "zlua.io.files"
local ignored = require("zlua.data.batch").ignored
local json = require "zlua.io.json"
local native = require "zlua.native"
local wording = require "zlua.base.wording"

local rows = {}

---@class zlua.Example
---@field form "chat"|"pair"|"document"|"ids"|"rejected"
---@field messages table[]? of a chat
---@field tools table?
---@field is_learnt boolean[]? by message
---@field texts string[]? a pair's or a document's context, and what is learnt
---@field ids integer[]?
---@field is_label boolean[]? by id; nil if the row does not say
---@field has_label_0 boolean? which may be a class, or may have been meant as false

---@alias zlua.Field fun(name: string): any a row's value, or nil for null

---Each has one or two columns that a row must have, and a function that reads such a row.
---@alias zlua.RowLayouts { needs: string, [integer]: { [integer]: string, read: fun(field: zlua.Field): any } }

local function is_object(value) return type(value) == "table" and not json.is_list(value) end

local function present(value)
  if value ~= json.null then return value end
end

local function text_of(field, name)
  if type(field(name)) ~= "string" then files.refuse('"%s" must be a string', name) end
  return field(name)
end

-- A table's cell has no null, so an empty one is absent.
local function optional_text(field, name)
  return field(name) ~= nil and field(name) ~= "" and text_of(field, name) or nil
end

-- nil unless the text is JSON.
local function decoded(text)
  local ok, value = pcall(json.decode, text)
  if files.is_refusal(value) then error(value, 0) end
  return ok and value or nil
end

-- A table's cell holds a list as JSON, and so do many data sets' "tools".
local function list_of(field, name)
  local value = field(name)
  if value == nil or value == "" then return nil end
  if type(value) == "string" then value = decoded(value) end
  if type(value) ~= "table" or not json.is_list(value) then
    files.refuse('"%s" must be a list, or the JSON of one', name)
  end
  return value
end

local function turn(role, content)
  local message = json.object()
  message.role = role
  message.content = content
  return message
end

local speakers = {
  system = "system",
  human = "user",
  user = "user",
  gpt = "assistant",
  chatgpt = "assistant",
  assistant = "assistant",
  model = "assistant",
  function_call = "assistant",
  observation = "tool",
  function_response = "tool",
  tool = "tool",
}

local function calls_of(text, number)
  local given, calls = decoded(text) or false, json.list()
  for i, call in ipairs(type(given) == "table" and json.is_list(given) and given or { given }) do
    if not is_object(call) then
      files.refuse("message %d is a function_call, so its value must be a JSON object", number)
    end
    calls[i] = json.object()
    calls[i].type = "function"
    calls[i]["function"] = call
  end
  return calls
end

local function from_sharegpt(given, number)
  local speaker = tostring(given.from):lower()
  if not speakers[speaker] then
    local format = "message %d is from %s, not human, gpt, system, function_call or observation"
    files.refuse(format, number, wording.quoted(given.from))
  end
  if speaker ~= "function_call" then return turn(speakers[speaker], given.value) end
  local message = turn("assistant", "")
  message.tool_calls = calls_of(given.value, number)
  return message
end

-- Parquet gives every message all the keys that any has, and a template would see those nulls.
local function without_nulls(given)
  local has_null = false
  for key, value in pairs(given) do
    has_null = has_null or value == json.null and key ~= "content"
  end
  if not has_null then return given end
  local message = json.object()
  for _, key in ipairs(json.keys(given)) do
    if given[key] ~= json.null or key == "content" then message[key] = given[key] end
  end
  return message
end

local weights = { [0] = false, [false] = false, [1] = true, [true] = true }

local function add_turn(chat, message, is_learnt)
  local count = #chat.messages + 1
  chat.messages[count], chat.is_learnt[count] = message, is_learnt
end

local function add_turns(chat, list, is_learnt)
  for number, given in ipairs(list) do
    if not is_object(given) then
      files.refuse("message %d must be an object with a role and a content", number)
    end
    local weight = present(given.weight)
    if weight ~= nil and weights[weight] == nil then
      files.refuse("message %d has the weight %s, not 0 or 1", number, wording.quoted(weight))
    end
    local is_sharegpt = present(given.role) == nil and present(given.from) ~= nil
    local message = is_sharegpt and from_sharegpt(given, number) or without_nulls(given)
    add_turn(chat, message, is_learnt and weights[weight] ~= false)
  end
end

-- `fill` adds the turns.
local function new_chat(field, fill)
  local chat = { form = "chat", messages = json.list(), is_learnt = {} }
  local tools, system = list_of(field, "tools"), optional_text(field, "system")
  chat.tools = tools and #tools > 0 and tools or nil
  fill(chat)
  local first = chat.messages[1]
  if system and not (first and first.role == "system" and first.content == system) then
    table.insert(chat.messages, 1, turn("system", system))
    table.insert(chat.is_learnt, 1, false)
  end
  return chat
end

local function chat_under(name)
  return function(field)
    return new_chat(field, function(chat) add_turns(chat, list_of(field, name) or {}, true) end)
  end
end

local function read_alpaca(field)
  return new_chat(field, function(chat)
    for _, earlier in ipairs(list_of(field, "history") or {}) do
      if type(earlier) ~= "table" or #earlier ~= 2 then
        files.refuse('"history" must be a list of pairs of an instruction and its output')
      end
      add_turn(chat, turn("user", earlier[1]), false)
      add_turn(chat, turn("assistant", earlier[2]), true)
    end
    local request, input = text_of(field, "instruction"), optional_text(field, "input")
    add_turn(chat, turn("user", input and request .. "\n\n" .. input or request), false)
    add_turn(chat, turn("assistant", text_of(field, "output")), true)
  end)
end

-- A list of messages, or the JSON of one, as a table's cell has it.
local function messages_in(field, name)
  local value = field(name)
  if type(value) == "table" then return list_of(field, name) end
  local list = type(value) == "string" and value:find('^%s*%[%s*{%s*"') and decoded(value)
  return list and list[1].role and list[1].content and list or nil
end

---A row's prompt and its answers, which are all strings or else all chats. The prompt's chat has
---any system message and tools, and each answer's has those and the prompt too.
---@param field zlua.Field
---@param ... string the answers' columns
---@return string|zlua.Example prompt
---@return string|zlua.Example ...
function rows.read_prompted(field, ...)
  local names, lists = { "prompt", ... }, { messages_in(field, "prompt") }
  local is_chat, results = lists[1] or optional_text(field, "system"), {}
  for i = 2, #names do -- a plain prompt may well ask for such JSON
    lists[i] = (lists[1] or type(field(names[i])) == "table") and messages_in(field, names[i])
    is_chat = is_chat or lists[i]
  end
  for i, name in ipairs(names) do
    results[i] = not is_chat and text_of(field, name)
      or new_chat(field, function(chat)
        add_turns(chat, lists[1] or { turn("user", text_of(field, "prompt")) }, false)
        if i > 1 then
          add_turns(chat, lists[i] or { turn("assistant", text_of(field, name)) }, true)
        end
      end)
  end
  return unpack(results)
end

---@param field zlua.Field
---@param name string
---@return zlua.Example? chat nil unless the column has a list of messages
function rows.read_chat(field, name)
  return messages_in(field, name) and chat_under(name)(field) or nil
end

local function read_pair(field)
  local prompt, completion = rows.read_prompted(field, "completion")
  return type(prompt) == "string" and { form = "pair", texts = { prompt, completion } }
    or completion
end

local function read_text(field) return { form = "document", texts = { "", text_of(field, "text") } } end

local function list_by_id(field, name, count)
  local list = list_of(field, name)
  if list and #list ~= count then
    files.refuse('"%s" has %d items, and "input_ids" has %d', name, #list, count)
  end
  return list
end

local function is_kept(mask, at) return not mask or weights[mask[at]] ~= false end

local function read_ids(field)
  local given = list_of(field, "input_ids") or {}
  local labels = list_by_id(field, "labels", #given)
  local attended = list_by_id(field, "attention_mask", #given)
  local completion = list_by_id(field, "completion_mask", #given)
  local assistant = list_by_id(field, "assistant_masks", #given)
  local ids, is_label = {}, {}
  for at, id in ipairs(given) do
    if type(id) ~= "number" or id % 1 ~= 0 or id < 0 or id >= 2 ^ 31 then
      files.refuse('"input_ids" has %s, which is not a token id', wording.quoted(id))
    end
    local label = labels and labels[at] or id
    if label ~= id and label ~= ignored then
      local format = '"labels" must line up with "input_ids", unshifted, but item %d is %s, '
        .. "not %d or -100"
      files.refuse(format, at, wording.quoted(label), id)
    end
    if is_kept(attended, at) then
      ids[#ids + 1] = id
      is_label[#ids] = label == id and is_kept(completion, at) and is_kept(assistant, at)
    end
  end
  return { form = "ids", ids = ids, is_label = (labels or completion or assistant) and is_label }
end

-- A row has the first layout whose columns it has. The first three are in the order of 0.1.0.
---@type zlua.RowLayouts
rows.examples = {
  needs = '"text", "prompt" and "completion", "messages", "conversations", "instruction" and '
    .. '"output", or "input_ids"',
  { "messages", read = chat_under("messages") },
  { "prompt", "completion", read = read_pair },
  { "text", read = read_text },
  { "conversations", read = chat_under("conversations") },
  { "instruction", "output", read = read_alpaca },
  { "input_ids", read = read_ids },
}

---The names that `columns` may give to a row's own. The cache numbers them, so add only at the end.
rows.names = {
  "messages",
  "conversations",
  "prompt",
  "completion",
  "instruction",
  "input",
  "output",
  "history",
  "text",
  "input_ids",
  "labels",
  "attention_mask",
  "completion_mask",
  "assistant_masks",
  "system",
  "tools",
  "label",
  "chosen",
  "rejected",
}

---@param columns table<string, string>
---@return table<string, true> wanted all the columns that a reader may look at
function rows.wanted(columns)
  local wanted = {}
  for _, name in ipairs(rows.names) do
    wanted[name], wanted[columns[name] or name] = true, true
  end
  return wanted
end

local function refuse_layout(row, layouts)
  local keys = {}
  for _, key in ipairs(json.keys(row)) do
    keys[#keys + 1] = row[key] ~= json.null and key or nil
  end
  files.refuse(
    "a row needs %s; this has %s, which --columns can rename%s",
    layouts.needs,
    #keys == 0 and "no value but null" or wording.some(keys, wording.quoted),
    present(row.chosen) and present(row.rejected) and "; dpo.lua trains on preferences" or ""
  )
end

-- A layout that `columns` names comes first, and an empty cell of a table does not choose one while
-- another is filled. Also returns a layout that was passed over for "text".
local function layout_of(layouts, field, is_renamed)
  local best, best_rank, other = nil, -1, nil
  for _, layout in ipairs(layouts) do
    local first, second = layout[1], layout[2] or layout[1]
    if field(first) ~= nil and field(second) ~= nil then
      local rank = (is_renamed(first) or is_renamed(second)) and 2
        or (field(first) ~= "" or field(second) ~= "") and 1
        or 0
      if rank > best_rank then
        best, best_rank, other = layout, rank, nil
      elseif rank == 1 and best_rank == 1 and best and best[1] == "text" then
        other = other or layout
      end
    end
  end
  return best, other
end

local falsehoods = { [false] = true, ["false"] = true, False = true, FALSE = true }

---@param layouts zlua.RowLayouts
---@param columns table<string, string> by our name, the row's; "" hides ours
---@param seen table<string, true> gets those of `columns` that a row had
---@return fun(row: table): any, string? the second is a column that "text" was preferred to
function rows.reader(layouts, columns, seen)
  local row, layout
  local is_taken = {} -- so that with instruction=input, "input" is not the input as well
  for _, theirs in pairs(columns) do
    is_taken[theirs] = true
  end
  local function is_renamed(name)
    if not columns[name] or row[columns[name]] == nil then return false end
    seen[name] = true
    return true
  end
  local function field(name)
    if columns[name] == "" then return nil end
    if is_renamed(name) then return present(row[columns[name]]) end
    if layout and is_taken[name] and name ~= layout[1] and name ~= layout[2] then return nil end
    return present(row[name])
  end
  return function(given)
    row, layout = given, nil
    for name in pairs(columns) do
      is_renamed(name)
    end
    local other
    layout, other = layout_of(layouts, field, is_renamed)
    if not layout then refuse_layout(row, layouts) end
    ---@cast layout table
    if layouts ~= rows.examples then return layout.read(field) end
    if falsehoods[field("label")] then return { form = "rejected" } end
    local example = layout.read(field)
    example.has_label_0 = example.form ~= "document" and tonumber(field("label") or "") == 0
    return example, other and other[1]
  end
end

---Pieces of packed ids, of which the even ones are labelled.
---@param example zlua.Example of ids
---@return string[]
function rows.pieces(example)
  if not example.is_label then return { "", native.pack_words(example.ids) } end
  local runs = { {} }
  for at, id in ipairs(example.ids) do
    if example.is_label[at] ~= (#runs % 2 == 0) then runs[#runs + 1] = {} end
    table.insert(runs[#runs], id)
  end
  local pieces = {}
  for i, run in ipairs(runs) do
    pieces[i] = native.pack_words(run)
  end
  return pieces
end

return rows
