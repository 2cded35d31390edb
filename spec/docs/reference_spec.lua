local manual = require "spec.docs.manual"
local native = require "zlua.native"
local z = require "zlua"

local text = manual.by_path["docs/reference.md"].prose

-- Classes and policies are tables too, but are not packages.
local function add_package(names, package, prefix)
  for key, value in pairs(package) do
    local name = prefix .. "." .. key
    names[name] = true
    if type(value) == "table" and not getmetatable(value) and not value.victim then
      add_package(names, value, name)
    end
  end
  return names
end

local function add_methods(names, methods, receiver)
  for key, value in pairs(methods) do
    if type(value) == "function" and not key:find("^_") then
      names[receiver .. ":" .. key] = true
    end
  end
end

local function public_names()
  local names = add_package({}, z, "z")
  local function class_of(object) return getmetatable(object).__index end
  for receiver, methods in pairs {
    t = native.Tensor,
    module = z.nn.Module,
    hook = native.Hook,
    spec = native.Spec,
    ranks = native.ProcessGroup,
    pool = native.Pool,
    chunk = native.Chunk,
    group = native.ChunkGroup,
    fetcher = native.Fetcher,
    optimizer = class_of(z.optim.AdamW(z.nn.Linear(1, 1))),
    data = class_of(z.data.Loader("scripts/sample.txt", { seq = 1 })),
    tokenizer = class_of(z.data.Tokenizer("spec/fixtures/tokenizers/gpt2")),
    profile = class_of(z.Profile()),
  } do
    add_methods(names, methods, receiver)
  end
  names["optimizer:follow_model"] = nil -- for the library's own use
  return names
end

-- `t:f` stands for `z.f` too, and a package is there if one of its names is.
local function listed_names()
  local names = {}
  for name in text:gmatch("`([%a]+[.:][%w_.]*[%w_])") do
    names[name] = true
    local method = name:match("^t:(.*)")
    if method and type(z[method]) == "function" then names["z." .. method] = true end
    for dot in name:gmatch("()%.") do
      if dot > 2 then names[name:sub(1, dot - 1)] = true end
    end
  end
  return names
end

local function missing(names, from, pattern)
  local list = {}
  for name in pairs(names) do
    if not from[name] and name:find(pattern) then table.insert(list, name) end
  end
  table.sort(list)
  return table.concat(list, " ")
end

describe("the Lua reference", function()
  it(
    "has every public name",
    function() assert.equal("", missing(public_names(), listed_names(), "")) end
  )

  it(
    "has no function or tensor method that does not exist",
    function() assert.equal("", missing(listed_names(), public_names(), "^[zt][.:]")) end
  )
end)
