local manual = require "spec.docs.manual"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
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
  local folder, context = scratch.folder(), nil
  local saving = z.checkpoint.save(folder, {}, { wait = false })
  local stdout = io.stdout
  io.stdout = io.tmpfile() -- luacheck: ignore 122
  local report = z.trainer.Report { steps = 0 } -- which introduces itself
  io.stdout = stdout -- luacheck: ignore 122
  local data = z.data.Loader("scripts/sample.txt", { seq = 1 })
  z.Function {
    forward = function(ctx, x)
      context = ctx
      return x + 1
    end,
    backward = function(_, gradient) return gradient end,
  }(z.ones(1))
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
    data = class_of(data),
    micro_batch = class_of(data:micro_batches()[1]),
    ctx = class_of(context),
    saving = class_of(saving),
    checkpoint = class_of(z.checkpoint.open(folder)),
    report = class_of(report),
    plan = class_of(z.memory.plan(function()
      return function() end
    end)),
    tokenizer = class_of(z.data.Tokenizer("spec/fixtures/tokenizers/gpt2")),
    profile = class_of(z.Profile()),
  } do
    add_methods(names, methods, receiver)
  end
  local model = z.init({ device = "meta" }, function() return z.models.load("tiny") end)
  add_methods(names, { loss = model.loss, logprobs = model.logprobs }, "model")
  names["optimizer:follow_model"] = nil -- for the library's own use
  return names
end

-- `t:f` stands for `z.f` too, and a package is there if one of its names is.
local function listed_names(section)
  local names = {}
  for name in section:gmatch("`([%a_]+[.:][%w_.]*[%w_])") do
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
  local stable, advanced = text:match("\n## Stable names\n(.*)\n## Advanced names\n(.-)\n## ")

  it("has every public name, and no function or method that does not exist", function()
    local public, listed = public_names(), listed_names(stable .. advanced)
    assert.equal("", missing(public, listed, ""))
    assert.equal("", missing(listed, public, "^z%.") .. missing(listed, public, ":"))
  end)

  it("marks no name both stable and advanced", function()
    local is_stable = {}
    for name in stable:gmatch("`([%w_.:]+)") do
      is_stable[name] = true
    end
    for name in advanced:gmatch("`([%w_.:]+)") do
      -- With a dim and an index it is an op, and with neither it keeps a parameter gathered.
      assert(not is_stable[name] or name == "t:gather", name)
    end
  end)
end)
