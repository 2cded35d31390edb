-- Between places in a chat's text and its tokens.
local native = require "zlua.native"
local tokenizers = require "zlua.data.tokenizer"

local tokens = {}

local is_special, spell = tokenizers.is_special, tokenizers.spell

local most_ending = 8 -- tokens

local function encode(tokenizer, text)
  return native.unpack_words(tokenizer:encode_packed({ text })[1])
end

-- Not every tokenizer flags its markers as special.
local function is_marker(tokenizer, id)
  return is_special(tokenizer, id) or spell(tokenizer, { id }):find("^[<%[].*%a.*[>%]]$") ~= nil
end

local function end_of(tokenizer, text, ids, count)
  local stop = 0
  for i = 1, count do
    if is_marker(tokenizer, ids[i]) then
      stop = select(2, text:find(spell(tokenizer, { ids[i] }), stop + 1, true)) or stop
    end
  end
  return stop
end

---Where the tokens that end a turn stop, in what follows an answer. They are the first marker,
---and any straight after it but those that open a turn, which the prompt has too.
---@param tokenizer zlua.Tokenizer
---@param text string
---@param prompt string
---@return integer?
function tokens.end_of_turn(tokenizer, text, prompt)
  local ids, eos = encode(tokenizer, text), tokenizer:settings().eos_token
  local function ends_too(id)
    local spelling = id and is_marker(tokenizer, id) and spell(tokenizer, { id })
    return spelling and (spelling == eos or not prompt:find(spelling, 1, true))
  end
  for _, qualifies in ipairs { is_special, is_marker } do
    for first, id in ipairs(ids) do
      if qualifies(tokenizer, id) then
        local last = first
        while
          last - first + 1 < most_ending
          and spell(tokenizer, { ids[last] }) ~= eos
          and ends_too(ids[last + 1])
        do
          last = last + 1
        end
        return end_of(tokenizer, text, ids, last)
      end
    end
  end
end

---@param tokenizer zlua.Tokenizer
---@param text string which may end inside a character
---@return integer bytes up to the end of the special token that it opens with, or 0
function tokens.opening(tokenizer, text)
  local first = text:find("%S")
  local id = first and encode(tokenizer, text:sub(first):gsub("[\192-\255][\128-\191]*$", ""))[1]
  local spelling = id and is_special(tokenizer, id) and spell(tokenizer, { id })
  return spelling and first - 1 + #spelling or 0
end

---@param tokenizer zlua.Tokenizer
---@param text string
---@param must_be_special boolean
---@return integer? id of the marker that it ends with, before any white space
function tokens.closing(tokenizer, text, must_be_special)
  local ids = encode(tokenizer, text:match("^.*%S") or "")
  return ids[1]
      and (must_be_special and is_special or is_marker)(tokenizer, ids[#ids])
      and ids[#ids]
    or nil
end

local function spelled_size(tokenizer, text, before)
  local packed = tokenizers.encode_after(tokenizer, { text }, { before })[1]
  return #spell(tokenizer, native.unpack_words(packed))
end

-- A tokenizer may normalize text, or add or swallow spaces. This moves places to where they are in
-- what the tokens spell.
local function move_places(tokenizer, text, places)
  local start, size = 0, 0 -- the last place where the text can be cut, and the spelling up to it
  local before = "" -- the part that ends there
  for i, place in ipairs(places) do
    local cut = start + tokenizers.last_cut(tokenizer, text:sub(start + 1, place))
    if cut > start then
      local part = text:sub(start + 1, cut)
      start, size, before = cut, size + spelled_size(tokenizer, part, before), part
    end
    places[i] = size + spelled_size(tokenizer, text:sub(start + 1, place), before)
  end
end

---Turns a text's packed ids, in place, into pieces of which the even ones are the answers. A token
---that is partly in an answer is part of it.
---@param tokenizer zlua.Tokenizer
---@param text string
---@param answers zlua.Answer[]
---@param pieces string[] with the ids as its one item
function tokens.cut(tokenizer, text, answers, pieces)
  local places = {}
  for i, answer in ipairs(answers) do
    places[2 * i - 1], places[2 * i] = answer.from, answer.to
  end
  local parts, spelling = tokenizers.cut(tokenizer, pieces[1], places)
  if spelling ~= text then
    move_places(tokenizer, text, places)
    parts = tokenizers.cut(tokenizer, pieces[1], places)
  end
  table.move(parts, 1, #parts, 1, pieces)
end

return tokens
