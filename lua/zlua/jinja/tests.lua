-- What may follow `is`. Each takes its subject, a list of arguments, and a dict of named ones.
local limits = require "zlua.jinja.limits"
local methods = require "zlua.jinja.methods"
local operators = require "zlua.jinja.operators"
local printing = require "zlua.jinja.printing"
local values = require "zlua.jinja.values"

---@type table<string, function>
local tests = {}

local define, binary = values.definer(tests), operators.binary

for name, kinds in pairs {
  undefined = "undefined",
  none = "none",
  boolean = "boolean",
  integer = "integer",
  float = "float",
  number = "integer float boolean",
  string = "string markup",
  escaped = "markup",
  mapping = "dict",
  callable = "function loop undefined",
  sequence = "string markup list tuple dict undefined",
  iterable = "string markup list tuple dict undefined view generator loop",
} do
  local passes = {}
  for kind in kinds:gmatch("%S+") do
    passes[kind] = true
  end
  tests[name] = function(value, arguments)
    if arguments[1] ~= nil then limits.fail("the test %s takes no arguments", name) end
    return passes[values.kind(value)] or false
  end
end

define("defined", "", function(value) return value ~= values.undefined end)
define("true", "", function(value) return value == true end)
define("false", "", function(value) return value == false end)
define("even", "", function(value) return values.equal(binary["%"](value, 2), 0) end)
define("odd", "", function(value) return values.equal(binary["%"](value, 2), 1) end)
define("lower", "", function(value) return methods.string.islower(printing.text(value), {}) end)
define("upper", "", function(value) return methods.string.isupper(printing.text(value), {}) end)

for names, holds in pairs {
  ["eq equalto =="] = binary["=="],
  ["ne !="] = binary["!="],
  ["lt lessthan <"] = binary["<"],
  ["le <="] = binary["<="],
  ["gt greaterthan >"] = binary[">"],
  ["ge >="] = binary[">="],
  ["in"] = binary["in"],
  sameas = rawequal,
  divisibleby = function(value, divisor) return values.equal(binary["%"](value, divisor), 0) end,
} do
  define(names, "other", function(value, other)
    if other == nil then limits.fail("a test's argument is missing") end
    return holds(value, other)
  end)
end

return tests
