-- A template as tokens, with transformers' trim_blocks and lstrip_blocks applied to its text.
local limits = require "zlua.jinja.limits"
local lpeg = require "lpeg"
local strings = require "zlua.jinja.strings"

local C, Cc, Cp, Cs, P, R, S = lpeg.C, lpeg.Cc, lpeg.Cp, lpeg.Cs, lpeg.P, lpeg.R, lpeg.S

---@class zlua.JinjaToken
---@field kind "text"|"name"|"string"|"integer"|"float"|"mark"|"end" a mark is an operator or a tag's edge
---@field value any
---@field line integer

local one_space = P(false)
for spelling in pairs(strings.spaces) do
  one_space = one_space + spelling
end
local space = one_space ^ 0
local digit, hex = R("09"), R("09", "af", "AF")
local letter = R("az", "AZ", "\128\255") + "_" - one_space
local digits = digit * (P("_") ^ -1 * digit) ^ 0
local exponent = S("eE") * S("+-") ^ -1 * digits

local function to_number(text)
  text = text:gsub("_", ""):lower()
  local base = ({ ["0b"] = 2, ["0o"] = 8 })[text:sub(1, 2)]
  return base and tonumber(text:sub(3), base) or tonumber(text) or limits.fail("a bad number")
end

local function from_digits(base)
  return function(text)
    local code = tonumber(text, base)
    if code > 0x10FFFF or code >= 0xD800 and code < 0xE000 then
      limits.fail("a string has an escape that is no character")
    end
    return strings.from_code(code)
  end
end

local escapes =
  { a = "\a", b = "\b", f = "\f", n = "\n", r = "\r", t = "\t", v = "\v", ["\n"] = "" }
local hex4 = hex * hex * hex * hex
local escape = "\\"
    * (("x" * C(hex * hex) + "u" * C(hex4) + "U" * C(hex4 * hex4)) / from_digits(16))
    / 1
  + "\\" * (R("07") * R("07") ^ -2 / from_digits(8)) / 1
  + "\\" * C(S("abfnrtv\n\\'\"")) / function(one) return escapes[one] or one end
  + "\\" * S("xuUN") / function(text) limits.fail("a string has a bad %s escape", text) end

local function quoted(quote) return quote * Cs((escape + (1 - P(quote))) ^ 0) * quote end

local operator = P("//") + "**" + S("=!<>") * "=" + S("+-*/%~[](){}<>=.:|,;")
local float = -lpeg.B(".") * digits * ("." * digits * exponent ^ -1 + exponent)
local integer = "0" * S("xXoObB") * (P("_") ^ -1 * hex) ^ 1 + digits
local code_token = (
  Cc("float") * (float / to_number)
  + Cc("integer") * (integer / to_number)
  + Cc("name") * C(letter * (letter + digit) ^ 0)
  + Cc("string") * (quoted("'") + quoted('"'))
  + Cc("mark") * C(operator)
) * Cp()

local opener = "{" * S("{%#")
local up_to_tag = C((1 - opener) ^ 0) * Cp() * (C(opener) * C(S("-+") ^ -1) * Cp()) ^ -1
local after_space = space * Cp()

-- These give the sign that says what becomes of the white space after the tag, and where it ends.
local block_end, comment_end = C(S("-+") ^ -1) * "%}" * Cp(), C(S("-+") ^ -1) * "#}" * Cp()
local closers = { ["{%"] = block_end, ["{{"] = (C("-") + Cc("+")) * "}}" * Cp() }
local comment = (1 - comment_end / 0) ^ 0 * comment_end
local raw_start = space * "raw" * space * (C("-") + Cc("+")) * "%}" * Cp()
local raw_end = "{%" * C(S("-+") ^ -1) * space * "endraw" * space * block_end
local raw_text = C((1 - raw_end / 0) ^ 0) * raw_end

local nesting = { ["("] = 1, ["["] = 1, ["{"] = 1, [")"] = -1, ["]"] = -1, ["}"] = -1 }

---@param source string
---@return zlua.JinjaToken[]
return function(source)
  source = source:gsub("\r\n?", "\n"):gsub("\n$", "")
  local tokens, at, line, next_newline = {}, 1, 1, source:find("\n", 1, true)

  local function move(to)
    at = to
    while next_newline and next_newline < at do
      line, next_newline = line + 1, source:find("\n", next_newline + 1, true)
    end
    limits.line = line
  end

  local function add(kind, value)
    limits.spend(16)
    tokens[#tokens + 1] = { kind = kind, value = value, line = line }
  end

  local function add_text(text, sign, is_block)
    if sign == "-" then
      text = strings.strip(text, nil, false, true)
    elseif sign == "" and is_block then
      local line_start = text:match("^.*\n()") or (at == 1 or source:byte(at - 1) == 10) and 1
      if line_start and strings.strip(text:sub(line_start), nil, true, false) == "" then
        text = text:sub(1, line_start - 1)
      end
    end
    if text ~= "" then add("text", text) end
  end

  local function close(sign, stop)
    if sign == "-" then stop = after_space:match(source, stop) end
    move(sign == "" and source:byte(stop) == 10 and stop + 1 or stop)
  end

  local function read_code(open)
    add("mark", open)
    local depth = 0
    while true do
      move(after_space:match(source, at))
      local sign, stop = closers[open]:match(source, at)
      if sign and depth <= 0 then
        add("mark", open == "{{" and "}}" or "%}")
        return close(sign, stop)
      end
      local kind, value, after = code_token:match(source, at)
      if at > #source then limits.fail("%s is never closed", open) end
      if not kind then
        local one = source:sub(at, at)
        limits.fail(
          one:find("['\"]") and "a string that starts with %s has no end" or "%s is unexpected",
          one
        )
      end
      add(kind, value)
      depth = depth + (kind == "mark" and nesting[value] or 0)
      move(after)
    end
  end

  local function read_raw()
    close(raw_start:match(source, at))
    local text, sign, end_sign, stop = raw_text:match(source, at)
    if not text then limits.fail("raw has no endraw") end
    add_text(text, sign, true)
    close(end_sign, stop)
  end

  while at <= #source do
    local text, stop, open, sign, inside = up_to_tag:match(source, at)
    add_text(text, sign, open ~= "{{")
    move(inside or stop)
    if open == "{#" then
      local end_sign, after = comment:match(source, at)
      if not after then limits.fail("a comment is never closed") end
      close(end_sign, after)
    elseif open == "{%" and raw_start:match(source, at) then
      read_raw()
    elseif open then
      read_code(open)
    end
  end
  add("end", "the end")
  return tokens
end
