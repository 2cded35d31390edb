-- Finds the functions to call: all under `z`, each userdata's methods, and those of what they return.
local native = require "zlua.native"
local z = require "zlua"

-- A target is { name, fn, kind }, where `kind` is that of its self, if it is a method.
local targets = {}
local known = setmetatable({}, { __mode = "k" }) -- functions and classes seen, and targets by name

function targets.sorted_keys(fields)
  local keys = {}
  for key in next, fields do
    if type(key) == "string" then keys[#keys + 1] = key end
  end
  table.sort(keys)
  return keys
end

function targets.kind_of(value) return getmetatable(value) or type(value) end

local function is_ours(fn)
  local source = debug.getinfo(fn, "S").source
  return source == "=[C]" or source:find("^=zlua/")
end

-- A closure that is made again and again stays one target, with the newest as its function.
local function add(name, fn, kind)
  if known[fn] or not is_ours(fn) or name:find("__gc$") then return end
  if not known[name] then
    targets[#targets + 1] = { name = name, kind = kind }
    known[name] = targets[#targets]
  end
  known[name].fn, known[fn] = fn, true
end

local function add_methods(name, class, kind)
  if type(class) ~= "table" or known[class] then return end
  known[class] = true
  for _, key in ipairs(targets.sorted_keys(class)) do
    if type(class[key]) == "function" then add(name .. ":" .. key, class[key], kind) end
  end
  add_methods(name, rawget(class, "__index"), kind)
  add_methods(name, getmetatable(class), kind)
end

-- Of a value that a call returned. Modules differ only in their classes, which are named.
function targets.discover(origin, value)
  if type(value) == "function" and #origin < 60 then add(origin .. "()", value) end
  local class = type(value) == "table" and getmetatable(value)
  if type(class) == "table" then
    add_methods(rawget(class, "_class_name") or origin .. "()", class, class)
  end
end

function targets.add(name, fn) targets[#targets + 1] = { name = name, fn = fn } end

local function walk(name, value)
  if type(value) == "function" then return add(name, value) end
  if type(value) ~= "table" then return end
  if getmetatable(value) then targets.add(name, function(...) return value(...) end) end
  for _, key in ipairs(targets.sorted_keys(value)) do
    if key:sub(1, 1) ~= "_" then walk(name .. "." .. key, value[key]) end
  end
end

walk("z", z)
for _, name in ipairs(targets.sorted_keys(native.metatables)) do
  add_methods(name, native[name], "zlua." .. name)
  add_methods(name, native.metatables[name], "zlua." .. name)
end

return targets
