-- help(x), from the LuaCATS comments in zlua's sources and in the user's own files.
local columns = require "zlua.base.columns"
local members = require "zlua.repl.members"
local modules = require "zlua.nn.module"
local native = require "zlua.native"

local overview = [[
Type an expression to see its value, or a statement to run it. `z` is zlua.
  help(x)   describes a function, class, package or object: try help(z) or help(z.shard)
  Tab       completes names and methods
  Ctrl-C    cancels a line, or stops it
  Ctrl-D    leaves]]

local function lines_of(text)
  local lines = {}
  for line in text:gmatch("([^\r\n]*)\r?\n?") do
    lines[#lines + 1] = line
  end
  return lines
end

local function comment_above(lines, number)
  local comment = {}
  for i = number - 1, 1, -1 do
    local text = (lines[i] or ""):match("^%s*%-%-%-?%s?(.*)")
    if not text then break end
    table.insert(comment, 1, text)
  end
  return comment
end

-- The fields of each class, in order and by name, and the aliases.
local function index_types(sources)
  local classes, aliases = {}, {}
  for _, text in pairs(sources) do
    local class
    for tag, name, rest in text:gmatch("\n%-%-%-@(%a+) ([%w_.]+)([^\n]*)") do
      if tag == "class" then
        class = classes[name] or {}
        classes[name] = class
      elseif tag == "field" and class and name ~= "package" then
        class[#class + 1], class[name] = { "  " .. name, rest:sub(2) }, rest:sub(2)
      elseif tag == "alias" then
        aliases[name] = rest:sub(2)
      end
    end
  end
  return classes, aliases
end

local function sorted_names(fields)
  local names = {}
  for name in pairs(fields) do
    if members.is_name(name) and name:sub(1, 1) ~= "_" then names[#names + 1] = name end
  end
  table.sort(names)
  return names
end

local function key_of(owner, value)
  for _, name in ipairs(sorted_names(owner)) do
    if rawequal(owner[name], value) then return name end
  end
end

-- As the user would write it: "z.memory.stats" or "Tensor:sum".
local function public_name(value)
  local z = require "zlua"
  if value == z then return "z" end
  if key_of(z, value) then return "z." .. key_of(z, value) end
  for _, name in ipairs(sorted_names(z)) do
    local key = type(z[name]) == "table" and key_of(z[name], value)
    if key then return ("z.%s.%s"):format(name, key) end
  end
  for _, name in ipairs(sorted_names(native.metatables)) do
    local key = key_of(native[name] or {}, value)
    if key then return name .. ":" .. key end
  end
end

-- A function of C is typed as a field of a class.
local function native_signature(library, fn)
  local places =
    { { native.ops, "SharedOps" }, { native.ops, "FunctionOps" }, { native.ops, "Ops" } }
  for _, name in ipairs(sorted_names(native.metatables)) do
    places[#places + 1] = { native[name] or {}, name }
  end
  places[#places + 1] = { native, "native" }
  for _, place in ipairs(places) do
    local signature = (library.classes["zlua." .. place[2]] or {})[key_of(place[1], fn) or false]
    if signature then return (library.aliases[signature] or signature):match("^fun(.*)") end
  end
end

local function source_lines(library, source)
  local path = source:sub(2)
  if source:sub(1, 1) == "=" then
    library.lines[path] = library.lines[path] or lines_of(library.sources[path] or "")
    return library.lines[path]
  end
  local file = source:sub(1, 1) == "@" and io.open(path)
  if not file then return {} end
  local text = file:read("*a")
  file:close()
  return lines_of(text or "")
end

-- Tensor functions that are written in Lua are wrapped, to name themselves in errors.
local function unwrap(fn)
  if debug.getinfo(fn, "S").source ~= "=zlua/tensor/init.lua" then return fn end
  for i = 1, debug.getinfo(fn, "u").nups do
    local name, value = debug.getupvalue(fn, i)
    if name == "fn" then return value end
  end
  return fn
end

-- Returns a function's own name if it has one, its parameters, its prose, and rows for its tags.
local function read_function(library, fn)
  fn = unwrap(fn)
  local info = debug.getinfo(fn, "Su")
  if info.what == "C" then return nil, native_signature(library, fn) or "(...)", {}, {} end
  local names, prose, tags = {}, {}, {}
  for i = 1, info.nparams do
    names[#names + 1] = debug.getlocal(fn --[[@as any]], i)
  end
  if names[1] == "self" then table.remove(names, 1) end
  names[#names + 1] = info.isvararg and "..." or nil
  local lines = source_lines(library, info.source)
  for _, text in ipairs(comment_above(lines, info.linedefined)) do
    local name, rest = text:match("^@param (%S+) (.*)")
    if text:find("^@return ") then
      name, rest = "returns", text:sub(9)
    end
    if name then tags[#tags + 1] = { "  " .. name, rest } end
    if text:sub(1, 1) ~= "@" then prose[#prose + 1] = text end
  end
  local name = (lines[info.linedefined] or ""):match("function%s+([%w_.:]+)")
  return name, "(" .. table.concat(names, ", ") .. ")", prose, tags
end

local function describe_function(library, fn, title)
  local name, parameters, prose, tags = read_function(library, fn)
  local parts = { (title or public_name(fn) or name or "function") .. parameters, unpack(prose) }
  parts[#parts + 1] = tags[1] and columns(tags)
  local seen = {}
  for class in table.concat(parts, " "):gmatch("zlua%.%a+Options") do
    if library.classes[class] and not seen[class] then
      seen[class], parts[#parts + 1] =
        true, ("\n%s\n%s"):format(class, columns(library.classes[class]))
    end
  end
  return table.concat(parts, "\n")
end

local function is_class(value) return type(value) == "table" and rawget(value, "_class_name") end

local function summary(library, value)
  if type(value) ~= "function" then return is_class(value) and "a class" or type(value) end
  local _, parameters, prose = read_function(library, value)
  local text = table.concat(prose, " "):gsub("^Collective%. ", "") .. " "
  return text:match("^(.-%.) ") or parameters:gsub("zlua%.", "")
end

local function list_members(library, value)
  local fields, rows = members.of(value), {}
  for i, name in ipairs(sorted_names(fields)) do
    rows[i] = { "  " .. name, summary(library, fields[name]) }
  end
  local lines = lines_of(columns(rows))
  for i, line in ipairs(lines) do
    if #line > members.width() then lines[i] = line:sub(1, members.width() - 3) .. "..." end
  end
  return (table.concat(lines, "\n"):gsub("\n$", ""))
end

local function describe_class(library, class)
  local name = public_name(class) or class._class_name
  return describe_function(library, class.init, name)
    .. "\n\n"
    .. describe_function(library, class.forward, class._class_name .. ":forward")
end

local function describe(library, value)
  if type(value) == "function" then return describe_function(library, value) end
  if modules.is_module(value) then
    return describe_class(library, getmetatable(value)) .. "\n\n" .. list_members(library, value)
  end
  if is_class(value) and value ~= modules.Module then return describe_class(library, value) end
  local title = type(value) == "table" and public_name(value) or members.type_name(value)
  local list = list_members(library, value)
  return (title or type(value)) .. (list == "" and "" or "\n" .. list)
end

---@param sources table<string, string>
---@param ... any a value, or the path of one as a string
---@return string
local function help(sources, ...)
  if select("#", ...) == 0 then return overview end
  local value = ...
  if type(value) == "string" and value:find("^[%a_][%w_.:]*$") then
    value = members.at(value)
    if value == nil then return ("there is no %s"):format(...) end
  end
  local library = { sources = sources, lines = {} }
  library.classes, library.aliases = index_types(sources)
  return describe(library, value)
end

return help
