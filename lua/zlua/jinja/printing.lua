-- Values as text, as Python's str, repr and json.dumps write them.
local limits = require "zlua.jinja.limits"
local strings = require "zlua.jinja.strings"
local values = require "zlua.jinja.values"

local printing = {}

-- The fewest digits that give the number back.
local function float_text(number)
  if number ~= number then return "nan" end
  if math.abs(number) == math.huge then return number > 0 and "inf" or "-inf" end
  limits.spend(32)
  for precision = 0, 16 do
    local text = ("%." .. precision .. "e"):format(number)
    if tonumber(text) == number then
      local sign, first, rest, power = text:match("^(%-?)(%d)%.?(%d*)e(.*)")
      local digits, exponent = first .. rest, tonumber(power)
      if exponent < -4 or exponent >= 16 then return text end
      if exponent < 0 then return sign .. "0." .. ("0"):rep(-exponent - 1) .. digits end
      digits = digits .. ("0"):rep(exponent + 2 - #digits)
      return sign .. digits:sub(1, exponent + 1) .. "." .. digits:sub(exponent + 2)
    end
  end
end

local function integer_text(number) return ("%.0f"):format(values.integer(number)) end

local escapes = { ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t", ["\\"] = "\\\\" }
local special = "[%c\"'\\\192-\255][\128-\191]*"

local function quote_for_python(text)
  local quote = text:find("'", 1, true) and not text:find('"', 1, true) and '"' or "'"
  local function escape(one)
    if escapes[one] or one == quote then return escapes[one] or ("\\" .. one) end
    if not strings.describe(one):find("^[CZ]") then return nil end
    local code = strings.code(one)
    return (code < 256 and "\\x%02x" or code < 65536 and "\\u%04x" or "\\U%08x"):format(code)
  end
  return quote .. strings.map(text, escape, special) .. quote
end

local function escape_for_json(one)
  local short = escapes[one]
    or one == '"' and '\\"'
    or one == "\b" and "\\b"
    or one == "\f" and "\\f"
  local code = strings.code(one)
  if short or code < 65536 then return short or ("\\u%04x"):format(code) end
  return ("\\u%04x\\u%04x"):format(0xD7C0 + math.floor(code / 1024), 0xDC00 + code % 1024)
end

local function new_writer()
  local parts, count, bytes = {}, 0, 0
  local function write(text)
    count, bytes = count + 1, bytes + #text
    limits.spend(4)
    if bytes > limits.text then limits.spend_text(bytes) end
    parts[count] = text
  end
  return write, parts
end

local words =
  { [true] = "True", [false] = "False", [values.none] = "None", [values.undefined] = "Undefined" }

local function write_repr(write, value, depth)
  local kind = values.kind(value)
  if kind == "string" then return write(quote_for_python(value)) end
  if kind == "integer" then return write(integer_text(value)) end
  if kind == "float" then return write(float_text(value[1])) end
  if words[value] then return write(words[value]) end
  local brackets = ({ list = "[]", tuple = "()", dict = "{}" })[kind]
  if not brackets then limits.fail("%s cannot be written out", values.named(value)) end
  local items = values.items(value)
  write(brackets:sub(1, 1))
  for i = 1, #items do
    if i > 1 then write(", ") end
    write_repr(write, items[i], limits.deeper(depth))
    if kind == "dict" then
      write(": ")
      write_repr(write, value.map[items[i]], depth + 1)
    end
  end
  write(kind == "tuple" and #items == 1 and ",)" or brackets:sub(2))
end

---@param value any
---@return string
function printing.repr(value)
  local write, parts = new_writer()
  write_repr(write, value, 0)
  return strings.join(parts, "")
end

---@param value any
---@return string
function printing.text(value)
  if type(value) == "string" then return value end
  if value == values.undefined then return "" end
  if type(value) == "number" then return integer_text(value) end
  return values.kind(value) == "markup" and value[1] or printing.repr(value)
end

local entities =
  { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ["'"] = "&#39;", ['"'] = "&#34;" }

---@param value any
---@return string html
function printing.escaped(value)
  if values.kind(value) == "markup" then return value[1] end
  return strings.map(printing.text(value), function(one) return entities[one] end, "[&<>'\"]")
end

local json_words = { [true] = "true", [false] = "false", [values.none] = "null" }
local json_floats = { nan = "NaN", inf = "Infinity", ["-inf"] = "-Infinity" }

local function json_scalar(value)
  if json_words[value] then return json_words[value] end
  if not values.number(value) then limits.fail("%s cannot be JSON", values.named(value)) end
  local text = printing.text(value)
  return json_floats[text] or text
end

---@class zlua.JsonStyle
---@field is_ascii boolean
---@field is_sorted boolean
---@field indent string?
---@field comma string
---@field colon string

---@param whole any
---@param style zlua.JsonStyle
---@return string
function printing.json(whole, style)
  local write, parts = new_writer()
  local escaped = style.is_ascii and '[%c"\\\192-\255][\128-\191]*' or '[%z\1-\31"\\]'
  local function write_string(text) write('"' .. strings.map(text, escape_for_json, escaped) .. '"') end
  local function break_line(depth)
    if style.indent then write("\n" .. strings.rep(style.indent, depth)) end
  end
  local function write_value(value, depth)
    value = values.unmarked(value)
    local kind = values.kind(value)
    if kind == "string" then return write_string(value) end
    if kind ~= "dict" and kind ~= "list" and kind ~= "tuple" then
      return write(json_scalar(value))
    end
    local items = values.items(value)
    if kind == "dict" and style.is_sorted then items = values.sorted(items, values.unmarked) end
    write(kind == "dict" and "{" or "[")
    for i = 1, #items do
      local item = items[i]
      if i > 1 then write(style.comma) end
      break_line(depth + 1)
      if kind == "dict" then
        write_string(type(item) == "string" and item or json_scalar(item))
        write(style.colon)
        item = value.map[item]
      end
      write_value(item, limits.deeper(depth))
    end
    if #items > 0 then break_line(depth) end
    write(kind == "dict" and "}" or "]")
  end
  write_value(whole, 0)
  return strings.join(parts, "")
end

---@param text string
---@param width integer
---@param side string where the text goes: "<", ">" or "^"
---@param fill string
---@return string
function printing.pad(text, width, side, fill)
  local room = math.max(0, width - strings.length(text))
  local before = side == ">" and room or side == "^" and math.floor(room / 2) or 0
  return strings.join({ strings.rep(fill, before), text, strings.rep(fill, room - before) }, "")
end

---Python's round, which takes a tie to the even digit; Lua's formats take it away from zero.
---@param number number
---@param places integer from -99 to 99
---@return number
function printing.rounded(number, places)
  local unit = 10 ^ math.max(-places, 0)
  number, places = number / unit, math.max(places, 0)
  local is_tie = number * 2 ^ places % 1 == 0.5
  if is_tie and math.floor(math.abs(number) * 10 ^ places) % 2 == 0 then
    number = number * (1 - 2 ^ -52)
  end
  return (tonumber(("%." .. places .. "f"):format(number)) or number) * unit
end

-- One field of either kind of format.
local function field(value, flags, width, precision, letter, side, fill)
  if #width > 2 and flags:find("0") or precision ~= "" and not precision:find("^%.%d?%d?$") then
    limits.fail("a format's width or precision is past the limit of 99")
  end
  local text
  if letter == "s" or letter == "r" then
    text = letter == "s" and printing.text(value) or printing.repr(value)
    if precision ~= "" then
      text = text:sub(1, strings.offset(text, tonumber(precision:sub(2)) or 0))
    end
  else
    local number = values.need_number(value)
    if letter:find("[dixXo]") and precision ~= "" then
      limits.fail("a format's precision is not supported for an integer")
    elseif letter:find("[di]") then
      number, letter, precision = values.integer((math.modf(number))), "f", ".0"
    elseif
      not (letter:find("[eEfgG]") or letter:find("[xXo]") and values.need_integer(value) >= 0)
    then
      limits.fail("the format '%s' is not supported", letter)
    end
    if letter == "f" then number = printing.rounded(number, tonumber(precision:sub(2)) or 6) end
    local sign = flags:match("%+") or flags:match(" ") or ""
    local zeros = flags:find("0") and not flags:find("-", 1, true) and "0" .. width or ""
    text = ("%" .. sign .. zeros .. precision .. letter):format(number)
  end
  return printing.pad(text, tonumber(width) or 0, side, fill)
end

local function substitute(format, opener, read_field)
  local write, parts = new_writer()
  local at = 1
  limits.spend(#format)
  while true do
    local first = format:find(opener, at)
    write(format:sub(at, (first or 0) - 1))
    if not first then return strings.join(parts, "") end
    local mark = format:sub(first, first)
    local text, after = mark, first + 2
    if format:sub(first + 1, first + 1) ~= mark then
      text, after = read_field(first)
    end
    write(text)
    at = after
  end
end

local function given(value)
  if value == nil then limits.fail("a format's argument is missing") end
  return value
end

---Python's `format % operand`.
---@param format string
---@param operand any
---@return string
function printing.percent(format, operand)
  local kind = values.kind(operand)
  local arguments, used = kind == "tuple" and operand or { operand }, 0
  local text = substitute(format, "%%", function(at)
    local key, after_key = format:match("^%(([^)]*)%)()", at + 1)
    local flags, width, precision, after =
      format:match("^([-+ 0]*)(%d*)(%.?%d*)()", after_key or at + 1)
    used = used + 1
    local value = arguments[used]
    if key then value = (kind == "dict" and operand.map or {})[key] end
    local side = flags:find("-", 1, true) and "<" or ">"
    return field(given(value), flags, width, precision, format:sub(after, after), side, " "),
      after + 1
  end)
  if used < #arguments and kind ~= "dict" then limits.fail("a format has too many arguments") end
  return text
end

---Python's `format.format(...)`.
---@param format string
---@param arguments any[]
---@param named table? a dict
---@return string
function printing.braces(format, arguments, named)
  local used = 0
  return substitute(format, "[{}]", function(at)
    local inside, after = format:match("^{([^{}]*)}()", at)
    local key, conversion, rest = (inside or "?"):sub(1, 200):match("^([%w_]*)(!?[rs]?):?(.*)")
    local fill, side, spec = rest:match("^(.?[\128-\191]*)([<>^])(.*)")
    local flags, width, precision, letter = (spec or rest):match("^([+ ]?0?)(%d*)(%.?%d*)(%a?)$")
    if not letter or #inside > 200 or side and flags:find("0") then
      limits.fail("the format {%.40s} is not supported", inside or "")
    end
    used = used + (key == "" and 1 or 0)
    local value = arguments[key == "" and used or key:find("^%d+$") and tonumber(key) + 1 or 0]
    if value == nil and named then value = named.map[key] end
    value = given(value)
    if conversion ~= "" then
      value = (conversion == "!r" and printing.repr or printing.text)(value)
    end
    if type(value) == "boolean" and rest ~= "" then value = values.number(value) end
    local is_number = values.number(value)
    if letter == "" then
      local is_plain = flags == "" and (precision == "" or not is_number)
      letter = is_plain and "s" or type(value) == "number" and "d" or "?"
    end
    side, fill = side or is_number and ">" or "<", fill ~= "" and fill or " "
    return field(value, flags, width, precision, letter, side, fill), after
  end)
end

return printing
