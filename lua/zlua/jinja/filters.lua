-- What may follow `|`. Each takes its subject, a list of arguments, and a dict of named ones.
local limits = require "zlua.jinja.limits"
local methods = require "zlua.jinja.methods"
local operators = require "zlua.jinja.operators"
local printing = require "zlua.jinja.printing"
local strings = require "zlua.jinja.strings"
local tests = require "zlua.jinja.tests"
local values = require "zlua.jinja.values"

---@type table<string, function>
local filters = {}

local define, text_of, undefined = values.definer(filters), printing.text, values.undefined
local need_integer, need_string = values.need_integer, values.need_string

local function is_set(flag) return values.is_true(flag or false) end
local function is_absent(value) return value == nil or value == values.none end
local function or_else(value, default)
  if value == nil then return default end
  return value
end

---@param functions table<string, function>
---@param what string
---@param name any
---@return any
local function find(functions, what, name)
  return functions[name] or limits.fail("there is no %s named '%s'", what, text_of(name or ""))
end

values.definer(tests)("filter", "", function(name) return filters[name] ~= nil end)
values.definer(tests)("test", "", function(name) return tests[name] ~= nil end)

-- Text

for _, name in ipairs { "lower", "upper", "capitalize" } do
  define(name, "", function(value) return strings[name](text_of(value)) end)
end

define("title", "", function(value)
  return strings.title(
    text_of(value),
    function(previous) return strings.spaces[previous] or previous:find("^[-({%[<]") ~= nil end
  )
end)

define(
  "trim",
  "chars",
  function(value, unwanted)
    return strings.strip(text_of(value), need_string(unwanted, false), true, true)
  end
)

define("string", "", text_of)
define("safe", "", function(value) return values.markup(text_of(value)) end)
define("escape e", "", function(value) return values.markup(printing.escaped(value)) end)
define(
  "forceescape",
  "",
  function(value) return values.markup(printing.escaped(text_of(value))) end
)

define(
  "center",
  "width",
  function(value, width) return methods.string.center(text_of(value), { or_else(width, 80) }) end
)

define("replace", "old new count", function(value, old, new, most)
  if new == nil or old == nil then limits.fail("replace needs the old text and the new") end
  return strings.replace(text_of(value), text_of(old), text_of(new), need_integer(most, -1))
end)

define("indent", "width first blank", function(value, width, first, blank)
  local margin = type(width) == "string" and width or strings.rep(" ", need_integer(width, 4))
  local lines = strings.lines(need_string(value) .. "\n", false)
  for i, line in ipairs(lines) do
    if i == 1 and is_set(first) or i > 1 and (line ~= "" or is_set(blank)) then
      limits.spend_text(#margin + #line)
      lines[i] = margin .. line
    end
  end
  return strings.join(lines, "\n")
end)

define("truncate", "length killwords end leeway", function(value, length, kills, ending, leeway)
  local text = value == undefined and "" or need_string(value)
  length, ending = need_integer(length, 255), need_string(ending, "...")
  local room = length - strings.length(ending)
  if room < 0 then limits.fail("truncate's length is less than that of its end") end
  if strings.length(text) <= length + need_integer(leeway, 5) then return text end
  text = text:sub(1, strings.offset(text, room))
  return (is_set(kills) and text or strings.split_backward(text, " ", 1)[1]) .. ending
end)

define("wordcount", "", function(value)
  local spaced = strings.map(
    text_of(value),
    function(one) return (one == "_" or strings.describe(one):find("^[LN]")) and one or " " end
  )
  return #strings.split(spaced, nil, -1)
end)

for name in ("lower upper capitalize trim center indent truncate string"):gmatch("%S+") do
  local filter = filters[name]
  filters[name] = function(value, ...) return values.marked_like(value, filter(value, ...)) end
end

function filters.format(value, arguments, named)
  if values.kind(value) == "markup" then
    limits.fail("format is not supported after safe or escape")
  end
  return printing.percent(text_of(value), named or values.tuple(arguments))
end

define(
  "tojson",
  "ensure_ascii indent separators sort_keys",
  function(value, ascii, indent, marks, sorts)
    local style =
      { is_ascii = is_set(ascii), is_sorted = is_set(sorts), comma = ", ", colon = ": " }
    if not is_absent(indent) then
      style.indent = type(indent) == "string" and indent or strings.rep(" ", need_integer(indent))
      style.comma = ","
    end
    if not is_absent(marks) then
      marks = values.items(marks)
      style.comma, style.colon = need_string(marks[1]), need_string(marks[2])
    end
    return printing.json(value, style)
  end
)

-- Numbers

local function digits_of(value)
  if type(value) ~= "string" then return "" end
  limits.spend(#value)
  return (strings.strip(value, nil, true, true):gsub("(%w)_%f[%w]", "%1"):lower())
end

local spelt_numbers = { inf = math.huge, infinity = math.huge, nan = 0 / 0 }

local function to_float(value)
  if value == undefined then limits.fail("an undefined value is not a number") end
  local text = digits_of(value)
  local spelt = spelt_numbers[text:match("^[-+]?(%a+)$")]
  return values.number(value)
    or spelt and (text:find("^-") and -spelt or spelt)
    or not text:find("[^-+.e%d]") and tonumber(text)
end

define("float", "default", function(value, default)
  local number = to_float(values.unmarked(value))
  return number and values.float(number) or or_else(default, values.float(0))
end)

define("int", "default base", function(value, default, base)
  value, base = values.unmarked(value), need_integer(base, 10)
  local sign, digits = digits_of(value):match("^([-+]?)(%w+)$")
  if digits and base ~= 10 and base >= 2 and base <= 36 then
    local prefix = ({ [2] = "^0b", [8] = "^0o", [16] = "^0x" })[base] or "^"
    local whole = tonumber(digits:gsub(prefix, ""), base)
    if whole then return values.integer(sign == "-" and -whole or whole) end
  end
  local number = to_float(value)
  if not number or number - number ~= 0 then return or_else(default, 0) end
  return values.integer((math.modf(number)))
end)

local function like(value, number)
  return type(value) == "table" and values.float(number) or number + 0
end

define("abs", "", function(value) return like(value, math.abs(values.need_number(value))) end)

define("round", "precision method", function(value, precision, method)
  local number = values.need_number(value)
  precision, method =
    math.max(-99, math.min(need_integer(precision, 0), 99)), need_string(method, "common")
  local scale = 10 ^ precision
  if method == "ceil" or method == "floor" then
    return values.float(math[method](number * scale) / scale + 0)
  end
  if method ~= "common" then limits.fail("round's method must be common, ceil or floor") end
  return like(value, printing.rounded(number, precision))
end)

-- Lists

define("default d", "default_value boolean", function(value, default, if_false)
  if value == undefined or is_set(if_false) and not values.is_true(value) then
    return or_else(default, "")
  end
  return value
end)

define("length count", "", values.length)

local function map(value, change)
  local items, changed = values.items(value), {}
  limits.spend(4 * #items)
  for i = 1, #items do
    changed[i] = change(items[i])
  end
  return changed
end

local function same(item) return item end

define("list", "", function(value) return values.list(map(value, same)) end)
define("first", "", function(value) return or_else(values.items(value)[1], undefined) end)
define(
  "last",
  "",
  function(value) return or_else(values.items(value)[values.length(value)], undefined) end
)

define("reverse", "", function(value)
  local items = strings.reversed(values.items(value))
  if type(value) == "string" then return strings.join(items, "") end
  return (values.kind(value) == "generator" and values.list or values.generator)(items)
end)

define("attr", "name", function(value, name)
  local is_item = values.kind(value) == "dict" and not methods.dict[name]
  return is_item and undefined or operators.attribute(value, need_string(name))
end)

-- A function that follows a path such as "function.name" from an item.
local function getter(path, default)
  if is_absent(path) then return same end
  local keys = type(path) == "string" and strings.split(path, ".", -1) or { path }
  return function(item)
    limits.spend(4 * #keys)
    for _, key in ipairs(keys) do
      local is_index = type(key) == "string" and #key < 16 and key:find("^%d+$")
      item = operators.item(item, is_index and tonumber(key) or key)
      if item == undefined and not is_absent(default) then item = default end
    end
    return item
  end
end

local function key_getter(path, minds_case)
  local get = getter(path)
  if is_set(minds_case) then return get end
  return function(item)
    local key = get(item)
    return type(key) == "string" and strings.lower(key) or key
  end
end

define("join", "d attribute", function(value, separator, path)
  local get = getter(path)
  return strings.join(
    map(value, function(item) return text_of(get(item)) end),
    text_of(or_else(separator, ""))
  )
end)

define("sort", "reverse case_sensitive attribute", function(value, reverses, minds_case, paths)
  local getters = type(paths) == "string" and strings.split(paths, ",", -1)
    or { or_else(paths, values.none) }
  getters =
    values.list(map(values.list(getters), function(path) return key_getter(path, minds_case) end))
  local function keys_of(item)
    return values.list(map(getters, function(get) return get(item) end))
  end
  return values.sorted(values.items(value), keys_of, is_set(reverses))
end)

local function pairs_of(value)
  if values.kind(value) ~= "dict" then limits.fail("%s has no pairs", values.named(value)) end
  return methods.dict.items(value, {})
end

define(
  "items",
  "",
  function(value) return values.generator(value == undefined and {} or pairs_of(value)) end
)

define("dictsort", "case_sensitive by reverse", function(value, minds_case, by, reverses)
  local place = ({ key = 0, value = 1 })[by or "key"] or limits.fail("dictsort is by key or value")
  return values.sorted(pairs_of(value), key_getter(place, minds_case), is_set(reverses))
end)

define("unique", "case_sensitive attribute", function(value, minds_case, path)
  local key_of, seen, kept = key_getter(path, minds_case), {}, {}
  map(value, function(item)
    local key = values.key(key_of(item))
    if not seen[key] then
      seen[key], kept[#kept + 1] = true, item
    end
  end)
  return values.generator(kept)
end)

for name, is_reversed in pairs { min = false, max = true } do
  define(
    name,
    "case_sensitive attribute",
    function(value, minds_case, path)
      return or_else(
        values.sorted(values.items(value), key_getter(path, minds_case), is_reversed)[1],
        undefined
      )
    end
  )
end

define("sum", "attribute start", function(value, path, start)
  local get, total = getter(path), or_else(start, 0)
  map(value, function(item) total = operators.binary["+"](total, get(item)) end)
  return total
end)

define("groupby", "attribute default case_sensitive", function(value, path, default, minds_case)
  local get, fold, groups, last = getter(path, default), key_getter(nil, minds_case), {}, nil
  map(values.sorted(values.items(value), function(item) return fold(get(item)) end), function(item)
    if not last or not values.equal(fold(last[1]), fold(get(item))) then
      last = values.tuple { get(item), values.list {} }
      last.fields, groups[#groups + 1] = { grouper = last[1], list = last[2] }, last
    end
    table.insert(last[2], item)
  end)
  return values.list(groups)
end)

define("batch", "linecount fill_with", function(value, size, filler)
  local items, rows = values.items(value), {}
  size = math.max(need_integer(size), 1)
  for first = 1, #items, size do
    local count = is_absent(filler) and math.min(size, #items - first + 1) or size
    local row = {}
    limits.spend_items(count + 4)
    for i = 1, count do
      row[i] = or_else(items[first + i - 1], filler)
    end
    rows[#rows + 1] = values.list(row)
  end
  return values.generator(rows)
end)

define("slice", "slices fill_with", function(value, count, filler)
  local items, columns, last = values.items(value), {}, 0
  count = need_integer(count)
  limits.spend_items(#items + 4 * math.max(count, 0))
  for i = 1, count do
    local is_longer = i <= #items % count
    local first = last + 1
    last = last + math.floor(#items / count) + (is_longer and 1 or 0)
    columns[i] = values.list(table.move(items, first, last, 1, {}))
    if not (is_longer or is_absent(filler)) then table.insert(columns[i], filler) end
  end
  return values.generator(columns)
end)

local function rest(list, first)
  limits.spend(#list)
  return table.move(list, first, #list, 1, {})
end

function filters.map(value, arguments, named)
  if not values.is_true(value) then return values.generator {} end
  if #arguments == 0 and named then
    local bound = values.bind("map", { "attribute", "default" }, arguments, named)
    return values.generator(map(value, getter(bound[1], bound[2])))
  end
  local filter, others = find(filters, "filter", arguments[1] or ""), rest(arguments, 2)
  return values.generator(map(value, function(item) return filter(item, others, named) end))
end

for name, is_kept in pairs { select = true, reject = false, selectattr = true, rejectattr = false } do
  filters[name] = function(value, arguments, named)
    local at = name:find("attr") and 2 or 1
    local get, kept = at == 2 and getter(need_string(arguments[1])) or same, {}
    if not values.is_true(value) then return values.generator {} end
    ---@type function
    local test = arguments[at] ~= nil and find(tests, "test", arguments[at]) or values.is_true
    local others = rest(arguments, at + 1)
    map(value, function(item)
      if test(get(item), others, named) == is_kept then kept[#kept + 1] = item end
    end)
    return values.generator(kept)
  end
end

return filters
