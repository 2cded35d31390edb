-- Python's strings, on UTF-8: they count, cut and change case by characters.
local limits = require "zlua.jinja.limits"
local native = require "zlua.native"

local strings = {}

local byte, find, sub = string.byte, string.find, string.sub
local spend, spend_text = limits.spend, limits.spend_text
local character = "[^\128-\191][\128-\191]*"

---@param code integer
---@return string
function strings.from_code(code)
  if code < 0x80 then return string.char(code) end
  local tail, room = "", 0x40
  while code >= room do
    tail, code, room = string.char(0x80 + code % 64) .. tail, math.floor(code / 64), room / 2
  end
  return string.char(0x100 - 2 * room + code) .. tail
end

---@param one string a character
---@return integer
function strings.code(one)
  local code = #one == 1 and byte(one) or byte(one) % 2 ^ (7 - math.min(#one, 4))
  for i = 2, math.min(#one, 4) do
    code = code * 64 + byte(one, i) % 64
  end
  return code
end

---@param text string
---@return integer
function strings.length(text)
  limits.spend_time(#text / 2)
  return find(text, "[\128-\191]") and #text:gsub("[\128-\191]+", "") or #text
end

---@param text string
---@return string[]
function strings.characters(text)
  limits.spend_items(strings.length(text))
  local list = {}
  for one in text:gmatch(character) do
    list[#list + 1] = one
  end
  return list
end

---The bytes that the first `count` characters take.
---@param text string
---@param count integer
---@return integer
function strings.offset(text, count)
  spend_text(#text)
  if not find(text, "[\128-\191]") then return math.min(count, #text) end
  spend(math.min(count, #text))
  local at = 0
  for _ = 1, math.min(count, #text) do
    at = select(2, find(text, character, at + 1)) or #text
  end
  return at
end

local function set_of(text)
  local set = {}
  spend(#text)
  for one in text:gmatch(character) do
    set[one] = true
  end
  return set
end

strings.spaces = set_of(
  "\t\n\v\f\r\28\29\30\31 \u{85}\u{A0}\u{1680}\u{2000}\u{2001}\u{2002}\u{2003}\u{2004}\u{2005}"
    .. "\u{2006}\u{2007}\u{2008}\u{2009}\u{200A}\u{2028}\u{2029}\u{202F}\u{205F}\u{3000}"
)

-- The first byte from `at` on whose character is in the set, or is not.
local function skip(text, at, set, is_in)
  while at <= #text do
    local one = text:match("^.[\128-\191]*", at)
    if (set[one] or false) ~= is_in then break end
    spend(6)
    at = at + #one
  end
  return at
end

local function skip_back(text, last, set, is_in)
  while last > 0 do
    local first = last
    while first > 1 and byte(text, first) >= 128 and byte(text, first) < 192 do
      first = first - 1
    end
    if (set[sub(text, first, last)] or false) ~= is_in then break end
    spend(6)
    last = first - 1
  end
  return last
end

---@param text string
---@param unwanted string? white space by default
---@param at_start boolean
---@param at_end boolean
---@return string
function strings.strip(text, unwanted, at_start, at_end)
  local set = unwanted and set_of(unwanted) or strings.spaces
  spend_text(#text)
  local last = at_end and skip_back(text, #text, set, true) or #text
  return sub(text, at_start and last > 0 and skip(text, 1, set, true) or 1, last)
end

---Pays for a search, whose worst case is the product of the lengths.
---@param text string
---@param part string
function strings.spend_search(text, part) limits.spend_time(#text / 16 * (1 + #part / 16)) end

local function split_words(text, most)
  local parts, at = {}, skip(text, 1, strings.spaces, true)
  while at <= #text do
    local stop = #parts == most and #text + 1 or skip(text, at, strings.spaces, false)
    parts[#parts + 1], at = sub(text, at, stop - 1), skip(text, stop, strings.spaces, true)
  end
  return parts
end

local function split_words_backward(text, most)
  local parts, last = {}, skip_back(text, #text, strings.spaces, true)
  while last > 0 do
    local stop = #parts == most and 0 or skip_back(text, last, strings.spaces, false)
    parts[#parts + 1], last = sub(text, stop + 1, last), skip_back(text, stop, strings.spaces, true)
  end
  return parts
end

---@param text string
---@param separator string? runs of white space by default
---@param most integer cuts; any number if it is negative
---@return string[]
function strings.split(text, separator, most)
  if separator == "" then limits.fail("the separator is empty") end
  strings.spend_search(text, separator or "")
  spend_text(#text)
  if not separator then return split_words(text, most) end
  local parts, count, at = {}, 0, 1
  while count ~= most do
    local first, last = find(text, separator, at, true)
    if not first then break end
    spend(4)
    count = count + 1
    parts[count], at = sub(text, at, first - 1), last + 1
  end
  parts[count + 1] = sub(text, at)
  return parts
end

---@generic T
---@param list T[]
---@return T[]
function strings.reversed(list)
  spend(#list)
  local result = {}
  for i = #list, 1, -1 do
    result[#result + 1] = list[i]
  end
  return result
end

---Like `split`, from the end.
---@param text string
---@param separator string?
---@param most integer
---@return string[]
function strings.split_backward(text, separator, most)
  spend_text(3 * #text / 16)
  if not separator then return strings.reversed(split_words_backward(text, most)) end
  local parts = strings.split(text:reverse(), separator:reverse(), most)
  for i, part in ipairs(parts) do
    parts[i] = part:reverse()
  end
  return strings.reversed(parts)
end

---@param parts string[]
---@param separator string
---@return string
function strings.join(parts, separator)
  local bytes = #separator * math.max(#parts - 1, 0)
  spend(#parts)
  for i = 1, #parts do
    bytes = bytes + #parts[i]
  end
  spend_text(bytes)
  return table.concat(parts, separator)
end

---@param text string
---@param count integer
---@return string
function strings.rep(text, count)
  if text == "" or count <= 0 then return "" end
  spend_text(#text * count)
  return text:rep(count)
end

---@param text string
---@param old string
---@param new string
---@param most integer
---@return string
function strings.replace(text, old, new, most)
  if old ~= "" then return strings.join(strings.split(text, old, most), new) end
  local parts = strings.characters(text)
  parts[#parts + 1] = ""
  for i = 1, most < 0 and #parts or math.min(most, #parts) do
    spend_text(#new)
    parts[i] = new .. parts[i]
  end
  return strings.join(parts, "")
end

local line_ends = set_of("\n\v\f\r\28\29\30\u{85}\u{2028}\u{2029}")

---@param text string
---@param keeps_ends boolean
---@return string[]
function strings.lines(text, keeps_ends)
  local lines, at = {}, 1
  while at <= #text do
    local stop = skip(text, at, line_ends, false)
    local ending = text:match("^\r\n", stop) or text:match("^.[\128-\191]*", stop) or ""
    spend(4)
    lines[#lines + 1] = sub(text, at, stop - 1 + (keeps_ends and #ending or 0))
    at = stop + #ending
  end
  return lines
end

---Replaces each character by what `change` gives for it and for the place after it.
---@param text string
---@param change fun(one: string, after: integer): string?
---@param pattern string? which characters; all by default
---@return string
function strings.map(text, change, pattern)
  spend(#text / 4)
  local added = 0
  local function paid(one, after)
    local changed = change(one, after)
    added = added + (changed and #changed - #one or 0)
    spend(8)
    if #text + added > limits.text then spend_text(#text + added) end
    return changed
  end
  return (text:gsub("(" .. (pattern or character) .. ")()", paid))
end

---@param one string a character
---@return string category such as "Lu"
---@return string lower
---@return string upper
---@return string title
function strings.describe(one) return native.describe_character(strings.code(one)) end

---@param one string? a character
---@return boolean
function strings.is_cased(one) return one ~= nil and find(strings.describe(one), "L[ult]") ~= nil end

local function lower_at(text, one, after)
  if one ~= "Σ" then return (select(2, strings.describe(one))) end
  local before = sub(text, math.max(1, after - 6), after - 3):match(character .. "$")
  local is_final = strings.is_cased(before) and not strings.is_cased(text:match(character, after))
  return is_final and "ς" or "σ"
end

local function is_ascii(text)
  spend(#text / 8)
  return not find(text, "[\128-\255]")
end

---@param text string
---@return string
function strings.lower(text)
  if is_ascii(text) then return text:lower() end
  return strings.map(text, function(one, after) return lower_at(text, one, after) end)
end

---@param text string
---@return string
function strings.upper(text)
  if is_ascii(text) then return text:upper() end
  return strings.map(text, function(one) return (select(3, strings.describe(one))) end)
end

---Lowers all but the characters that start a word.
---@param text string
---@param starts_word fun(previous: string): boolean
---@return string
function strings.title(text, starts_word)
  local previous
  return strings.map(text, function(one, after)
    local starts = not previous or starts_word(previous)
    previous = one
    return starts and select(4, strings.describe(one)) or lower_at(text, one, after)
  end)
end

---@param text string
---@return string
function strings.capitalize(text)
  return strings.title(text, function() return false end)
end

return strings
