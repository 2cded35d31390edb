-- A tree as closures, each of which takes a scope. A scope is a table of variables that falls back
-- on the one around it, and it ends at the template's own globals, so nothing of Lua's can be reached.
local filters = require "zlua.jinja.filters"
local limits = require "zlua.jinja.limits"
local methods = require "zlua.jinja.methods"
local operators = require "zlua.jinja.operators"
local output = require "zlua.jinja.output"
local printing = require "zlua.jinja.printing"
local tests = require "zlua.jinja.tests"
local values = require "zlua.jinja.values"

local fail, spend, write = limits.fail, limits.spend, output.write
local Dict, is_true, undefined = values.Dict, values.is_true, values.undefined

local expressions, statements = {}, {}
local height, nodes = 0, 0 -- of what is being compiled

local function expression(node)
  height, nodes = height + 1, nodes + 1
  if height > limits.height then
    fail("an expression is past the limit of %d levels", limits.height)
  end
  spend(16)
  local run = expressions[node.kind](node)
  height = height - 1
  return run
end

local function each(list)
  local runs = {}
  for i, node in ipairs(list) do
    runs[i] = expression(node)
  end
  return runs
end

local function evaluate_all(runs, scope)
  local results = {}
  for i = 1, #runs do
    results[i] = runs[i](scope)
  end
  return results
end

-- Gives a closure that pays for its nodes, which the enclosing body then does not.
local function paid(node)
  local outer = nodes
  nodes = 1
  local run = expression(node)
  local steps = nodes
  nodes = outer
  return function(scope)
    spend(steps)
    return run(scope)
  end
end

-- Its closure returns "break" or "continue" if it has met one.
local function body(list)
  local outer, runs, lines = nodes, {}, {}
  nodes = 1 + #list
  for i, node in ipairs(list) do
    limits.line = node.line
    runs[i], lines[i] = statements[node.kind](node), node.line
  end
  local steps, count = nodes, #list
  nodes = outer
  return function(scope)
    spend(steps)
    for i = 1, count do
      limits.line = lines[i]
      local jump = runs[i](scope)
      if jump then return jump end
    end
  end
end

local function inside(scope)
  spend(8)
  return setmetatable({}, { __index = scope })
end

local function constant(value)
  return function() return value end
end

function expressions.constant(node) return constant(node.value) end
function expressions.integer(node) return constant(values.integer(node.value)) end
function expressions.float(node) return constant(values.float(node.value)) end
function expressions.none() return constant(values.none) end
function expressions.undefined() return constant(undefined) end

function expressions.name(node)
  local name = node.name
  return function(scope)
    local value = scope[name]
    if value == nil then return undefined end
    return value
  end
end

function expressions.list(node)
  local items, make = each(node), values[node.kind]
  nodes = nodes + 4
  return function(scope) return make(evaluate_all(items, scope)) end
end
expressions.tuple = expressions.list

function expressions.dict(node)
  local items = each(node)
  nodes = nodes + 16
  return function(scope)
    local dict = values.dict()
    for i = 1, #items, 2 do
      values.put(dict, items[i](scope), items[i + 1](scope))
    end
    return dict
  end
end

-- An expression as a message spells it, if it is a path.
local function spelling(node)
  if node.kind == "name" then return node.name end
  local key = node.kind == "attribute" and node.name or node.kind == "item" and node[2].value
  local parent = key and spelling(node[1])
  return parent and (parent .. "." .. tostring(key):sub(1, 40)):sub(-100)
end

local function fail_undefined(node) fail("%s is undefined", spelling(node) or "a value") end

local function look_up(node, name, slow)
  local subject, is_plain = expression(node[1]), operators.is_plain(name)
  return function(scope)
    local value = subject(scope)
    if is_plain and getmetatable(value) == Dict then
      value = value.map[name]
      if value == nil then return undefined end
      return value
    end
    if value == undefined then fail_undefined(node[1]) end
    return slow(value, name)
  end
end

function expressions.attribute(node) return look_up(node, node.name, operators.attribute) end

function expressions.item(node)
  if type(node[2].value) == "string" then return look_up(node, node[2].value, operators.item) end
  local subject, key = expression(node[1]), expression(node[2])
  return function(scope)
    local value = subject(scope)
    if value == undefined then fail_undefined(node[1]) end
    return operators.item(value, key(scope))
  end
end

function expressions.slice(node)
  local parts = each(node)
  return function(scope) return operators.slice(unpack(evaluate_all(parts, scope))) end
end

local no_arguments = {}

-- Its closure gives a list, and a dict if any argument has a name.
local function arguments_of(node)
  if not (node[1] or node.named[1] or node.spread or node.spread_named) then
    return constant(no_arguments)
  end
  local positional, named_runs = each(node), {}
  for i, pair in ipairs(node.named) do
    named_runs[i] = expression(pair[2])
  end
  local spread = node.spread and expression(node.spread)
  local spread_named = node.spread_named and expression(node.spread_named)
  nodes = nodes + 4
  return function(scope)
    local arguments = evaluate_all(positional, scope)
    if spread then
      local more = values.items(spread(scope))
      spend(#more)
      table.move(more, 1, #more, #arguments + 1, arguments)
    end
    if not (named_runs[1] or spread_named) then return arguments end
    local named, more = values.dict(), spread_named and spread_named(scope)
    for i, run in ipairs(named_runs) do
      values.put(named, node.named[i][1], run(scope))
    end
    if spread_named and getmetatable(more) ~= Dict then fail("** needs a dict") end
    for _, key in ipairs(more and more.keys or no_arguments) do
      values.put(named, key, more.map[key])
    end
    return arguments, named
  end
end

local function call(callee, node, arguments, named)
  if type(callee) == "table" and callee.call then return callee.call(arguments, named) end
  fail(
    "%s is %s, and cannot be called",
    spelling(node) or node.name or "a value",
    values.named(callee)
  )
end

function expressions.call(node)
  local target, arguments = node[1], arguments_of(node.arguments)
  if target.kind ~= "attribute" then
    local callee = expression(target)
    return function(scope) return call(callee(scope), target, arguments(scope)) end
  end
  local subject, name = expression(target[1]), target.name
  return function(scope)
    local value = subject(scope)
    local own = methods[values.kind(value)]
    if own and own[name] then return own[name](value, arguments(scope)) end
    if value == undefined then fail_undefined(target[1]) end
    return call(operators.attribute(value, name), target, arguments(scope))
  end
end

-- One that is unknown fails only if it is reached, as under an `if` in Jinja.
function expressions.filter(node)
  local apply = (node.kind == "test" and tests or filters)[node.name]
    or function() fail("there is no %s named '%s'", node.kind, node.name) end
  local subject, arguments = expression(node[1]), arguments_of(node.arguments)
  return function(scope) return apply(subject(scope), arguments(scope)) end
end
expressions.test = expressions.filter

function expressions.sign(node)
  local operand, factor = expression(node[1]), node.sign == "-" and -1 or 1
  return function(scope)
    local value = operand(scope)
    local number = values.need_number(value) * factor
    return type(value) == "table" and values.float(number) or number + 0
  end
end

function expressions.binary(node)
  local left, right, apply =
    expression(node[1]), expression(node[2]), operators.binary[node.operator]
  local takes_undefined = node.operator == "~" or node.operator == "%"
  return function(scope)
    local a, b = left(scope), right(scope)
    if (a == undefined or b == undefined) and not takes_undefined then
      fail_undefined(node[a == undefined and 1 or 2])
    end
    return apply(a, b)
  end
end

function expressions.compare(node)
  local operands, holds = each(node), {}
  for i, operator in ipairs(node.operators) do
    holds[i] = operators.binary[operator]
  end
  local count = #holds
  return function(scope)
    local left = operands[1](scope)
    for i = 1, count do
      local right = operands[i + 1](scope)
      if not holds[i](left, right) then return false end
      left = right
    end
    return true
  end
end

expressions["not"] = function(node)
  local operand = expression(node[1])
  return function(scope) return not is_true(operand(scope)) end
end

expressions["and"] = function(node)
  local left, right, goes_on = expression(node[1]), expression(node[2]), node.kind == "and"
  return function(scope)
    local value = left(scope)
    if is_true(value) == goes_on then return right(scope) end
    return value
  end
end
expressions["or"] = expressions["and"]

function expressions.choice(node)
  local condition, first, second = unpack(each(node))
  return function(scope)
    if is_true(condition(scope)) then return first(scope) end
    return second(scope)
  end
end

function expressions.capture(node)
  local run = body(node.body)
  return function(scope) return output.capture(run, inside(scope)) end
end

local function bind_macro(node, defaults, scope, arguments, named)
  local rest = named and values.dict()
  spend(2 * #node + #arguments)
  for i, name in ipairs(node) do
    local value = arguments[i]
    if value == nil and named then value = named.map[name] end
    if value == nil then value = defaults[i](scope) end
    scope[name] = value
  end
  for _, key in ipairs(named and named.keys or no_arguments) do
    if key == "caller" and node.names.caller then
      scope.caller = named.map.caller
    elseif (node.places[key] or 0) <= #arguments then
      values.put(rest, key, named.map[key])
    end
  end
  if node.names.kwargs and not node.places.kwargs then
    scope.kwargs = rest or values.dict()
  elseif rest and rest.keys[1] ~= nil then
    fail("the macro %s takes no argument '%s'", node.name, printing.text(rest.keys[1]))
  end
  if node.names.varargs and not node.places.varargs then
    scope.varargs = values.tuple(table.move(arguments, #node + 1, #arguments, 1, {}))
  elseif #arguments > #node then
    fail("the macro %s takes at most %d arguments", node.name, #node)
  end
end

function expressions.macro(node)
  local run, defaults = body(node.body), {}
  node.places = {}
  for i, name in ipairs(node) do
    node.places[name] = i
    defaults[i] = node.defaults[i] and paid(node.defaults[i]) or constant(undefined)
  end
  nodes = nodes + 8
  return function(around)
    local function call_macro(arguments, named)
      local scope, line = inside(around), limits.line
      local text = output.capture(function()
        bind_macro(node, defaults, scope, arguments, named)
        run(scope)
      end)
      limits.line = line
      return text
    end
    return values.callable { call = call_macro }
  end
end

local function assignment(target)
  local name = target.name
  nodes = nodes + 2
  if target.kind == "name" then
    return function(scope, value) scope[name] = value end
  elseif target.kind == "attribute" then
    local owner = expression(target[1])
    return function(scope, value)
      local namespace = owner(scope)
      if values.kind(namespace) ~= "namespace" then
        fail("%s is not a namespace", target[1].name)
      end
      namespace.map[name] = value
    end
  end
  local parts = {}
  for i, part in ipairs(target) do
    parts[i] = assignment(part)
  end
  return function(scope, value)
    local items = values.items(value)
    if #items ~= #parts then fail("cannot unpack %d values into %d names", #items, #parts) end
    for i, assign in ipairs(parts) do
      assign(scope, items[i])
    end
  end
end

function statements.output(node)
  local value, text_of = expression(node.value), printing.text
  return function(scope) write(text_of(value(scope))) end
end
statements.print, statements.filter, statements.call =
  statements.output, statements.output, statements.output

function statements.set(node)
  local assign, value = assignment(node.target), expression(node.value)
  return function(scope) assign(scope, value(scope)) end
end
statements.macro = statements.set

statements["break"] = function(node) return constant(node.kind) end
statements.continue = statements["break"]

statements["if"] = function(node)
  local conditions, bodies, lines, count = {}, {}, {}, #node
  for i, branch in ipairs(node) do
    conditions[i], bodies[i], lines[i] =
      expression(branch.condition), body(branch.body), branch.line
  end
  local otherwise = node.otherwise[1] and body(node.otherwise)
  return function(scope)
    for i = 1, count do
      limits.line = lines[i]
      local value = conditions[i](scope)
      if value == true or value and is_true(value) then return bodies[i](scope) end
    end
    return otherwise and otherwise(scope)
  end
end

function statements.with(node)
  local assigns, sources = {}, {}
  for i, pair in ipairs(node) do
    assigns[i], sources[i] = assignment(pair.target), expression(pair.value)
  end
  local run = body(node.body)
  return function(around)
    local scope = inside(around)
    for i, assign in ipairs(assigns) do
      assign(scope, sources[i](around))
    end
    return run(scope)
  end
end

function statements.generation(node)
  local run = body(node.body)
  return function(scope) output.marked(output.generation, run, inside(scope)) end
end

statements["for"] = function(node)
  local source, before = expression(node.items), nodes
  local assign = assignment(node.target)
  local condition = node.condition and expression(node.condition)
  local steps, run, otherwise = nodes - before + 4, body(node.body), body(node.otherwise)

  -- Gives the items, and a function that counts them once there are so many, or all. The condition is
  -- tested no sooner than that, as the body may change what it reads.
  local function chosen(around, all)
    if not condition then
      return all, function() return #all end
    end
    local items, scope, at = {}, inside(around), 0
    return items,
      function(wanted)
        while #items < wanted and at < #all do
          spend(steps)
          at = at + 1
          assign(scope, all[at])
          if is_true(condition(scope)) then items[#items + 1] = all[at] end
        end
        return #items
      end
  end

  local function run_loop(around, iterable, depth)
    local items, count = chosen(around, values.items(iterable))
    local loop, fallback =
      values.loop { items = items, count = count, index = 0, depth = depth }, { __index = around }
    loop.call = node.is_recursive
      and function(arguments)
        return output.capture(function() run_loop(around, arguments[1] or false, depth + 1) end)
      end
    local has_finished_one = false
    while count(loop.index + 1) > loop.index do
      loop.index = loop.index + 1
      local scope, item = setmetatable({ loop = loop }, fallback), items[loop.index]
      spend(steps)
      assign(scope, item)
      local jump = output.marked(item, run, scope)
      if jump == "break" then break end
      has_finished_one = has_finished_one or not jump
    end
    if not has_finished_one then return otherwise(inside(around)) end
  end
  nodes = nodes + 8
  return function(scope) return run_loop(scope, source(scope), 1) end
end

---@param tree table
---@return fun(scope: table)
return function(tree)
  height, nodes = 0, 0
  return body(tree)
end
