-- lua-argparse for a job of several ranks, with options that check their numbers.
local check = require "zlua.base.check"
local dist = require "zlua.dist"
local files = require "zlua.io.files"
local native = require "zlua.native"

local flags = {}

local function checked_option(parser, name, description, default, expected, convert)
  local function checked(text)
    local value = convert(text)
    return value or files.refuse("%s must be %s, not '%s'", name, expected, text)
  end
  return parser:option(name, description, default and tostring(default), checked)
end

local function number_option(whole)
  return function(parser, name, description, default, least, most)
    least = least or 0
    local range = most and ("from %.14g to %.14g"):format(least, most)
      or ("of at least %.14g"):format(least)
    local expected = (whole and "a whole number " or "a number ") .. range
    return checked_option(parser, name, description, default, expected, function(text)
      local value = tonumber(text)
      if value and not most and value > 2 ^ 52 then
        files.refuse("%s is too large: %s", name, text)
      end
      local fits = value and value >= least and value <= (most or value)
      return fits and (not whole or value % 1 == 0) and value
    end):argname(whole and "N" or "X")
  end
end

local function size_option(parser, name, description, default)
  return checked_option(parser, name, description, default, "a size, such as 4MiB", function(text)
    local ok, bytes = pcall(native.size, text, name, "the size")
    return ok and bytes > 0 and bytes
  end):argname("SIZE")
end

-- argparse would take the value in `--steps -1` for an option.
local function join_negatives(words)
  local joined = {}
  for _, word in ipairs(words) do
    if word:find("^%-%.?%d") and (joined[#joined] or ""):find("^%-%-[^=]+$") then
      word = table.remove(joined) .. "=" .. word
    end
    joined[#joined + 1] = word
  end
  return joined
end

---A parser whose errors are one line, and which prints help on rank 0 only. It also has
---`:integer(name, description, default, least, most)`, `:number(...)` and `:size(name, description,
---default)`, which add options.
---@param name string
---@param description string?
---@return any
function flags.parser(name, description)
  check.that(type(name) == "string", name, "z.trainer.parser", "the name", "a string")
  local parser = require "argparse"(name, description)
    :add_help(false)
    :usage("Usage: zlua " .. name .. " [options]")
  parser:flag("-h --help", "Show this help."):action(function()
    if dist.rank() == 0 then print(parser:get_help()) end
    os.exit(0)
  end)
  local parse = parser.parse
  function parser:parse(words) return parse(self, join_negatives(words or arg or {})) end
  function parser.error(_, message)
    if message:find("^unknown option '%-n'") then
      files.refuse("-n goes before the script, as in `zlua -n 2 %s`", name)
    end
    files.refuse("%s (see --help)", (message:gsub("%s*\n%s*", "; ")))
  end
  parser.integer, parser.number, parser.size =
    number_option(true), number_option(false), size_option
  return parser
end

return flags
