-- Jinja, as transformers sets it up for chat templates.
local compile = require "zlua.jinja.compiler"
local globals = require "zlua.jinja.globals"
local limits = require "zlua.jinja.limits"
local output = require "zlua.jinja.output"
local parse = require "zlua.jinja.parser"
local values = require "zlua.jinja.values"

local jinja = {}

---@class zlua.Template
---@field names table<string, true> the variables that it reads
---@field has_generation boolean whether it has that tag
---@field package run function
---@field package around table the metatable of its outermost scope
local Template = {}
Template.__index = Template

local function build(source, date)
  if #source > limits.source then limits.fail("it is past the limit of 1 MiB") end
  local tree, names, has_generation = parse(source)
  local known = setmetatable({ strftime_now = globals.clock(date) }, { __index = globals.names })
  local template = { run = compile(tree), names = names, has_generation = has_generation }
  template.around = { __index = known }
  return setmetatable(template, Template)
end

---@param source string
---@param date integer|string|nil for `strftime_now`: seconds in UTC, or its result; now by default
---@return zlua.Template? template
---@return string? problem
function jinja.compile(source, date) return limits.run(build, source, date) end

---Makes variables from a table of values as `z.json` has them.
---@param variables table<string, any>
---@return table<string, any>? imported
---@return string? problem
function jinja.import(variables)
  return limits.run(function() return values.import(variables).map or {} end)
end

local function collect(template, variables, watched)
  local scope = setmetatable({}, template.around)
  for name, value in pairs(variables) do
    scope[name] = value
  end
  return { output.collect(template.run, scope, watched) }
end

---@param variables table<string, any> imported ones
---@return string? text
---@return string? problem
function Template:render(variables)
  local result, problem = limits.run(collect, self, variables)
  return result and result[1], problem
end

---Like `render`, and says which stretches a loop wrote while its item was one of `watched`, or
---`{% generation %}` did, if `jinja.generation` is. There are none if that cannot be known.
---@param variables table<string, any>
---@param watched table<any, integer> a tag for each
---@return string? text
---@return zlua.Stretch[]|string|nil stretches or the problem
function Template:trace(variables, watched)
  local marked, stretches, is_certain =
    unpack(limits.run(collect, self, variables, watched) or {}, 1, 3)
  if is_certain then return marked, stretches end
  local text, problem = self:render(variables)
  return text, problem or text == marked and stretches or nil
end

jinja.generation = output.generation

return jinja
