-- Layouts: which modules are split over a tensor-parallel group, and how. A mode only gives specs to
-- parameters. The ops see those and add the collectives, so a model needs no word about ranks.
local check = require "zlua.base.check"
local execution = require "zlua.execution"
local layers = require "zlua.nn.layers"
local modules = require "zlua.nn.module"
local native = require "zlua.native"
local tables = require "zlua.base.tables"

local layouts = {}

---@alias zlua.Mode fun(module: zlua.Module, group: zlua.ProcessGroup, options: table): table<string, zlua.Spec>

---@type table<table, table<string, zlua.Mode>>
local registry = setmetatable({}, { __mode = "k" })

---Gives a class of modules, and its subclasses, a mode. `mode` returns specs by parameter field.
---@param class table
---@param name string
---@param mode zlua.Mode
function layouts.register(class, name, mode)
  local caller = "z.dist.register"
  check.that(
    type(class) == "table" and rawget(class, "_class_name"),
    class,
    caller,
    "the class",
    "a module class"
  )
  check.that(type(name) == "string", name, caller, "the mode's name", "a string")
  registry[class] = registry[class] or {}
  registry[class][name] = check.callable(mode, caller, "the mode")
end

---"1, 2 or 4": the divisors of `number` up to `most`.
---@param number integer
---@param most integer
---@return string
function layouts.divisors(number, most)
  local found = {}
  for divisor = 1, math.min(number, most) do
    if number % divisor == 0 then found[#found + 1] = divisor end
  end
  return (table.concat(found, ", "):gsub(", (%d+)$", " or %1"))
end

-- `units` is a count, such as of heads, that the cut must not split one of.
local function along(dim, module, group, options, uneven)
  check.options(options, "a layout's mode", "sections", "units", "uneven", "gather")
  uneven = check.boolean(options.uneven, "a layout's mode", "uneven", uneven)
  local sections = check.integer(options.sections or 1, "a layout's mode", "sections", 1)
  local size = module.weight:size(dim)
  local units = check.integer(
    options.units or math.max(1, math.floor(size / sections)),
    "a layout's mode",
    "units",
    1
  )
  if units % group:size() ~= 0 and (options.units or not uneven) then
    check.fail(
      "%d %s do not divide over %d ranks; tp may be %s",
      units,
      options.units and "heads or other units" or "features",
      group:size(),
      layouts.divisors(units, 64)
    )
  end
  return native.shard({ dim }, { group:size() }, group, sections, uneven)
end

-- An adapter's matrix is cut along with the side of the weight that it shares.
layouts.register(layers.Linear, "column", function(module, group, options)
  local spec = along(1, module, group, options)
  return { weight = spec, bias = module.bias and spec, lora_B = module.lora_B and spec }
end)
layouts.register(layers.Linear, "row", function(module, group, options)
  local spec = along(2, module, group, options)
  return { weight = spec, lora_A = module.lora_A and spec }
end)
layouts.register(layers.Embedding, "column", function(...) return { weight = along(2, ...) } end)
layouts.register(layers.Embedding, "row", function(module, group, options)
  local spec = along(1, module, group, options, true)
  return { weight = spec, lora_B = module.lora_B and spec }
end)

local function find_mode(module, name, path)
  local class, known = getmetatable(module), {}
  while class do
    if registry[class] and registry[class][name] then return registry[class][name] end
    for other in pairs(registry[class] or {}) do
      known[#known + 1] = other
    end
    class = getmetatable(class).__index
  end
  table.sort(known)
  check.fail(
    "z.dist.distribute: %s is a %s, which has no mode '%s'; %s",
    path,
    module._class_name,
    name,
    known[1] and "use " .. table.concat(known, " or ") or "give it one with z.dist.register"
  )
end

-- A star stands for any one part of a name.
local function as_lua_pattern(pattern)
  return "^" .. pattern:gsub("[^%w*]", "%%%0"):gsub("%*", "[^.]+") .. "$"
end

local function string_keys(map, what)
  local keys = tables.sorted_keys(map)
  for _, key in ipairs(keys) do
    check.that(type(key) == "string", key, "z.dist.distribute", what, "a string")
  end
  return keys
end

-- Each module that the layout names, in the model's order, with its entry.
local function match(model, layout)
  local patterns, used, matches, names = string_keys(layout, "each pattern"), {}, {}, {}
  local lua_patterns = {}
  for i, pattern in ipairs(patterns) do
    lua_patterns[i] = as_lua_pattern(pattern)
  end
  for name, module in model:named_modules() do
    local found
    for i, pattern in ipairs(patterns) do
      if name:find(lua_patterns[i]) then
        if found then
          check.fail("z.dist.distribute: %s matches both '%s' and '%s'", name, found, pattern)
        end
        found, used[pattern] = pattern, true
        matches[#matches + 1] = { name = name, module = module, entry = layout[pattern] }
      end
    end
    local general = name:gsub("%f[^.%z]%d+%f[.%z]", "*")
    if not names[general] and modules.own_parameters(module)[1] then
      names[#names + 1], names[general] = general, true
    end
  end
  for _, pattern in ipairs(patterns) do
    if not used[pattern] then
      check.fail(
        "z.dist.distribute: the pattern '%s' matches no module; those with parameters are %s",
        pattern,
        table.concat(names, ", ")
      )
    end
  end
  return matches
end

local function specs_for(matched, group)
  local entry = type(matched.entry) == "string" and { matched.entry } or matched.entry
  check.that(
    type(entry) == "table" and type(entry[1]) == "string",
    entry,
    "z.dist.distribute",
    "each mode",
    "a name, or a table of one and its options"
  )
  local options = {}
  for key, value in pairs(entry) do
    if key ~= 1 then options[key] = value end
  end
  matched.gathers = options.gather
  local ok, specs =
    pcall(find_mode(matched.module, entry[1], matched.name), matched.module, group, options)
  if not ok then
    error(type(specs) == "string" and ("%s (in %s)"):format(specs, matched.name) or specs, 0)
  end
  return check.that(
    type(specs) == "table",
    specs,
    "z.dist.distribute",
    "a mode's result",
    "a table of specs"
  )
end

local function check_cut(parameter, spec, group, chosen, path)
  local problem = native.role(parameter) ~= "parameter" and "it is not a parameter"
    or getmetatable(spec) ~= getmetatable(native.replicate()) and "that is not a spec"
    or native.misfit(parameter, spec)
    or spec:is_shard() and spec:group() ~= group and "its spec is in another process group than the layout"
    or native.is_sharded(parameter) and "it is already in a chunk; lay a model out before z.shard"
    or parameter:grad() and "it has a gradient, which would be lost"
  local earlier = not problem
    and (chosen[parameter] or parameter:spec():is_shard() and parameter:spec())
  if earlier and earlier ~= spec then
    problem = ("it is already %s, by a tie or an earlier layout"):format(earlier)
  end
  if problem then
    check.fail("z.dist.distribute: %s cannot be %s: %s", path, tostring(spec), problem)
  end
end

local function gather_results(_, ...)
  local results, count = { ... }, select("#", ...)
  for i = 1, count do
    if native.role(results[i]) and results[i]:spec():is_shard() then
      results[i] = results[i]:redistribute(native.replicate())
    end
  end
  return unpack(results, 1, count)
end

---Makes a tensor the same on the ranks of a group, though they were seeded or loaded differently.
---@param tensor zlua.Tensor
---@param group zlua.ProcessGroup
function layouts.synchronize(tensor, group)
  if group:size() == 1 then return end
  if tensor:device() == "meta" then
    native.agree_on_draw(group, tensor)
  else
    execution.no_grad(function()
      local own = native.words(tensor) or tensor:tile()
      native.ops.copy_(own, native.broadcast(group, own, 0))
    end)
  end
end

---Ranks that split a layer work on the same samples, so they must draw the same dropout masks.
---@param group zlua.ProcessGroup
function layouts.share_random_state(group)
  local own = native.random_state()
  local all = native.gather_numbers(group, own, "agree on the random state")
  native.set_random_state { unpack(all, 1, #own) }
end

---Collective. Cuts the parameters of the modules that the layout names, and makes the model gather
---its own results. A refusal changes nothing.
---@param model zlua.Module
---@param layout table<string, string|table> from name patterns to modes
---@param group zlua.ProcessGroup? all the ranks by default
function layouts.distribute(model, layout, group)
  check.that(modules.is_module(model), model, "z.dist.distribute", "the model", "a module")
  check.that(type(layout) == "table", layout, "z.dist.distribute", "the layout", "a table")
  group = group or native.process_group()
  local size, matches, chosen = native.ProcessGroup.size(group), match(model, layout), {}
  for _, matched in ipairs(matches) do
    local specs = specs_for(matched, group)
    for _, field in ipairs(string_keys(specs, "each field of a mode's result")) do
      -- A copy that trains beside adapters is cut as its original is.
      for _, holder in ipairs { matched.module.lora_copy or matched.module, matched.module.lora_base } do
        check_cut(holder[field], specs[field], group, chosen, matched.name .. "." .. field)
        chosen[holder[field]] = specs[field]
      end
    end
  end
  if size == 1 then return end
  layouts.share_random_state(group)
  for name, parameter in model:named_parameters() do
    if not parameter:spec():is_shard() and not native.is_sharded(parameter) then
      native.set_name(parameter, name)
      layouts.synchronize(parameter, group)
    end
    native.convert(parameter, nil, chosen[parameter])
  end
  for _, buffer in model:named_buffers() do
    layouts.synchronize(buffer, group)
  end
  for _, matched in ipairs(matches) do
    if matched.gathers then
      modules.Module.hook(matched.module, { post_forward = gather_results })
    end
  end
  modules.Module.hook(model, { post_forward = gather_results })
end

return layouts
