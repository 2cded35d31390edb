-- The methods of strings, lists, dicts and loops that Jinja's immutable sandbox allows.
local limits = require "zlua.jinja.limits"
local printing = require "zlua.jinja.printing"
local strings = require "zlua.jinja.strings"
local values = require "zlua.jinja.values"

local need_integer, need_string = values.need_integer, values.need_string

---By kind, then by name. Each takes its subject, a list of arguments, and a dict of named ones.
---@type table<string, table<string, function>>
local methods = { string = {}, markup = {}, list = {}, dict = {}, loop = {} }
methods.tuple = methods.list

local define = values.definer(methods.string)

for name, ends in pairs { strip = { true, true }, lstrip = { true, false }, rstrip = { false, true } } do
  define(
    name,
    "chars",
    function(text, unwanted)
      return strings.strip(text, need_string(unwanted, false), ends[1], ends[2])
    end
  )
end

for name, split in pairs { split = strings.split, rsplit = strings.split_backward } do
  define(
    name,
    "sep maxsplit",
    function(text, separator, most)
      return values.list(split(text, need_string(separator, false), need_integer(most, -1)))
    end
  )
  define(name:gsub("split", "partition"), "sep", function(text, separator)
    local parts = split(text, need_string(separator), 1)
    if parts[2] then return values.tuple { parts[1], separator, parts[2] } end
    return values.tuple(name == "split" and { text, "", "" } or { "", "", text })
  end)
end

-- The part between two of Python's indices, and how many characters come before it.
local function window(text, start, stop)
  if start == nil and stop == nil then return text, 0 end
  local length = strings.length(text)
  local function place(index, default)
    index = need_integer(index, default)
    return index < 0 and math.max(index + length, 0) or index
  end
  start, stop = place(start, 0), math.min(place(stop, length), length)
  if start > stop then return nil, 0 end
  return text:sub(strings.offset(text, start) + 1, strings.offset(text, stop)), start
end

local function has_affix(text, affix, is_prefix)
  limits.spend_text(#affix)
  return affix == (is_prefix and text:sub(1, #affix) or text:sub(math.max(#text - #affix + 1, 1)))
end

for name, is_prefix in pairs { startswith = true, endswith = false } do
  define(name, "affix start end", function(text, affixes, start, stop)
    text = window(text, start, stop)
    for _, affix in
      ipairs(affixes and values.kind(affixes) == "tuple" and affixes or { affixes or false })
    do
      limits.spend(1)
      if text and has_affix(text, need_string(affix), is_prefix) then return true end
    end
    return false
  end)
  define(is_prefix and "removeprefix" or "removesuffix", "affix", function(text, affix)
    affix = need_string(affix)
    if not has_affix(text, affix, is_prefix) then return text end
    limits.spend_text(#text)
    return is_prefix and text:sub(#affix + 1) or text:sub(1, #text - #affix)
  end)
end

for _, name in ipairs { "find", "rfind", "index", "rindex" } do
  define(name, "sub start end", function(whole, part, start, stop)
    local text, before = window(whole, start, stop)
    local is_backward = name:find("^r")
    if text and need_string(part) == "" then
      return before + (is_backward and strings.length(text) or 0)
    end
    local parts = (is_backward and strings.split_backward or strings.split)(
      text or "",
      text and need_string(part) or " ",
      1
    )
    if parts[2] then return before + strings.length(parts[1]) end
    return name:find("find") and -1 or limits.fail("the string has no such part")
  end)
end

define("count", "sub start end", function(text, part, start, stop)
  text, part = window(text, start, stop), need_string(part)
  if not text then return 0 end
  return part == "" and strings.length(text) + 1 or #strings.split(text, part, -1) - 1
end)

define(
  "replace",
  "old new count",
  function(text, old, new, most)
    return strings.replace(text, need_string(old), need_string(new), need_integer(most, -1))
  end
)

define("join", "iterable", function(separator, iterable)
  local parts, items = {}, values.items(iterable or false)
  for i = 1, #items do
    parts[i] = need_string(items[i])
  end
  return strings.join(parts, separator)
end)

define(
  "splitlines",
  "keepends",
  function(text, keeps_ends)
    return values.list(strings.lines(text, values.is_true(keeps_ends or false)))
  end
)

define("lower", "", strings.lower)
define("upper", "", strings.upper)
define(
  "casefold",
  "",
  function(text) return (strings.lower(strings.upper(text)):gsub("ς", "σ")) end
)
define("capitalize", "", strings.capitalize)
define("title", "", function(text)
  return strings.title(text, function(previous) return not strings.is_cased(previous) end)
end)

for name, side in pairs { ljust = "<", rjust = ">", center = "^" } do
  define(name, "width fillchar", function(text, width, fill)
    width, fill = need_integer(width), need_string(fill, " ")
    -- Python puts the odd one first if the width is odd.
    if side == "^" and width % 2 == 1 and strings.length(text) % 2 == 0 then
      text = printing.pad(text, math.min(width, strings.length(text) + 1), ">", fill)
    end
    return printing.pad(text, width, side, fill)
  end)
end

define("zfill", "width", function(text, width)
  local sign = text:match("^[-+]?")
  return sign .. printing.pad(text:sub(#sign + 1), need_integer(width) - #sign, ">", "0")
end)

local function count_of(text, categories)
  local count = 0
  strings.map(text, function(one)
    if strings.describe(one):find(categories) then count = count + 1 end
  end)
  return count
end

for names, categories in pairs {
  isalpha = "^L",
  isalnum = "^[LN]",
  ["isdigit isdecimal"] = "Nd",
  isnumeric = "^N",
} do
  define(
    names,
    "",
    function(text) return text ~= "" and count_of(text, categories) == strings.length(text) end
  )
end
define(
  "isspace",
  "",
  function(text) return text ~= "" and strings.strip(text, nil, true, false) == "" end
)
define("isascii", "", function(text) return strings.length(text) == #text end)
define(
  "islower",
  "",
  function(text) return count_of(text, "Ll") > 0 and count_of(text, "L[ut]") == 0 end
)
define(
  "isupper",
  "",
  function(text) return count_of(text, "Lu") > 0 and count_of(text, "L[lt]") == 0 end
)
methods.string.format = printing.braces

-- On safe text, these would escape their arguments, or give lists of safe texts.
local escaping =
  " format join replace center ljust rjust split rsplit splitlines partition rpartition "

for name, method in pairs(methods.string) do
  methods.markup[name] = function(safe, ...)
    if escaping:find(" " .. name .. " ", 1, true) then
      limits.fail("the method %s is not supported after safe or escape", name)
    end
    local result = method(safe[1], ...)
    return type(result) == "string" and values.markup(result) or result
  end
end

define = values.definer(methods.list)

local function places_of(list, item)
  if item == nil then limits.fail("an argument is missing") end
  limits.spend(2 * #list)
  local places = {}
  for i = 1, #list do
    if values.equal(list[i], item) then places[#places + 1] = i - 1 end
  end
  return places
end

define("count", "value", function(list, item) return #places_of(list, item) end)
define(
  "index",
  "value",
  function(list, item) return places_of(list, item)[1] or limits.fail("the list has no such item") end
)
define("copy", "", function(list) return list end) -- nothing can change it

define = values.definer(methods.dict)

define("get", "key default", function(dict, key, default)
  if key == nil then limits.fail("an argument is missing") end
  local value = dict.map[values.key(key)]
  if value == nil then value = default end
  return value == nil and values.none or value
end)

for name, item_of in pairs {
  keys = function(key) return key end,
  values = function(_, value) return value end,
  items = function(key, value) return values.tuple { key, value } end,
} do
  define(name, "", function(dict)
    local items = {}
    limits.spend(6 * #dict.keys)
    for i, key in ipairs(dict.keys) do
      items[i] = item_of(key, dict.map[key])
    end
    return values.view(items)
  end)
end
define("copy", "", function(dict) return dict end)

function methods.loop.cycle(loop, arguments)
  if #arguments == 0 then limits.fail("loop.cycle needs items") end
  return arguments[(loop.index - 1) % #arguments + 1]
end

function methods.loop.changed(loop, arguments)
  local before = loop.seen
  loop.seen = values.tuple(arguments)
  return not (before and values.equal(before, loop.seen))
end

return methods
