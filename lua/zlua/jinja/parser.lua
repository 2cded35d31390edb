-- Tokens as a tree, by Jinja's grammar. A node has a `kind`, and its children in its array part or
-- in named fields. A body is a list of statements.
local limits = require "zlua.jinja.limits"
local tokenize = require "zlua.jinja.lexer"

local Parser = {}
Parser.__index = Parser

function Parser:advance()
  local token = self.token
  self.at = math.min(self.at + 1, #self.tokens)
  self.token, limits.line = self.tokens[self.at], token.line
  return token.value
end

-- The spelling of a name or a mark that is so many tokens ahead.
function Parser:word(ahead)
  local token = self.tokens[self.at + (ahead or 0)] or self.token
  return (token.kind == "name" or token.kind == "mark") and token.value or ""
end

function Parser:take(word) return self:word() == word and self:advance() end

function Parser:unexpected(wanted)
  local token = self.token
  limits.line = token.line
  local found = token.kind == "end" and token.value
    or self:word() ~= "" and ("'%.40s'"):format(token.value)
    or "a literal"
  limits.fail("expected %s, and found %s", wanted, found)
end

function Parser:expect(word) return self:take(word) or self:unexpected("'" .. word .. "'") end

function Parser:name()
  return self.token.kind == "name" and self:advance() or self:unexpected("a name")
end

function Parser:nested(parse, ...)
  self.depth = self.depth + 1
  if self.depth > limits.nesting then
    limits.fail("it is nested past the limit of %d", limits.nesting)
  end
  local node = parse(self, ...)
  self.depth = self.depth - 1
  return node
end

-- Calls `parse` for each item up to the closing mark. A comma may follow the last.
function Parser:items(closer, parse)
  while not self:take(closer) do
    parse()
    if self:word() ~= closer then self:expect(",") end
  end
end

local function constant(value) return { kind = "constant", value = value } end

local constants = { ["true"] = true, True = true, ["false"] = false, False = false }

function Parser:primary()
  local kind = self.token.kind
  if kind == "name" then
    local name = self:advance()
    if constants[name] ~= nil then return constant(constants[name]) end
    self.names[name] = true
    return { kind = (name == "none" or name == "None") and "none" or "name", name = name }
  elseif kind == "string" then
    local parts = {}
    while self.token.kind == "string" do
      parts[#parts + 1] = self:advance()
    end
    return constant(table.concat(parts))
  elseif kind == "integer" or kind == "float" then
    return { kind = kind, value = self:advance() }
  elseif self:take("(") then
    local node = self:word() == ")" and { kind = "tuple" } or self:tuple(self.expression)
    self:expect(")")
    return node
  end
  local opener = self:take("[") or self:take("{") or self:unexpected("an expression")
  local node = { kind = opener == "[" and "list" or "dict" }
  self:items(opener == "[" and "]" or "}", function()
    node[#node + 1] = self:expression()
    if opener == "{" then node[#node + 1] = self:expect(":") and self:expression() end
  end)
  return node
end

-- Positional arguments are in the array part, and named ones in `named`, as pairs.
function Parser:arguments()
  local arguments = { named = {} }
  if not self:take("(") then return arguments end
  self:items(")", function()
    if self:take("*") then
      arguments.spread = self:expression()
    elseif self:take("**") then
      arguments.spread_named = self:expression()
    elseif self.token.kind == "name" and self:word(1) == "=" then
      local name = self:name()
      table.insert(arguments.named, { name, self:advance() and self:expression() })
    elseif arguments.named[1] or arguments.spread or arguments.spread_named then
      limits.fail("a positional argument follows a named one")
    else
      arguments[#arguments + 1] = self:expression()
    end
  end)
  return arguments
end

function Parser:subscript(node)
  local function bound()
    return (self:word() == ":" or self:word() == "]") and { kind = "none" } or self:expression()
  end
  local first = self:word() == "]" and self:unexpected("an index") or bound()
  if self:take(":") then
    node = { kind = "slice", node, first, bound() }
    node[4] = self:take(":") and bound() or { kind = "none" }
  else
    node = { kind = "item", node, first }
  end
  return self:expect("]") and node
end

function Parser:postfix(node)
  while true do
    if self:take(".") then
      node = self.token.kind == "integer" and { kind = "item", node, self:primary() }
        or { kind = "attribute", name = self:name(), node }
    elseif self:take("[") then
      node = self:subscript(node)
    elseif self:word() == "(" then
      node = { kind = "call", arguments = self:arguments(), node }
    else
      return node
    end
  end
end

function Parser:filter(node)
  return { kind = "filter", name = self:name(), arguments = self:arguments(), node }
end

local ends_test = { ["else"] = true, ["or"] = true, ["and"] = true }

function Parser:test(node)
  local is_negated = self:take("not")
  local test = { kind = "test", name = self:name(), node }
  local word = self:word()
  local has_bare = self.token.kind ~= "mark" and not ends_test[word] or word == "[" or word == "{"
  test.arguments = has_bare and { named = {}, self:postfix(self:primary()) } or self:arguments()
  return is_negated and { kind = "not", test } or test
end

function Parser:unary(without_filters)
  local sign = self:take("-") or self:take("+")
  local node = sign and { kind = "sign", sign = sign, self:nested(self.unary, true) }
    or self:primary()
  node = self:postfix(node)
  while not without_filters do
    if self:take("|") then
      node = self:filter(node)
    elseif self:take("is") then
      node = self:test(node)
    elseif self:word() == "(" then
      node = { kind = "call", arguments = self:arguments(), node }
    else
      break
    end
  end
  return node
end

local levels =
  { ["+"] = 1, ["-"] = 1, ["~"] = 2, ["*"] = 3, ["/"] = 3, ["//"] = 3, ["%"] = 3, ["**"] = 4 }

function Parser:arithmetic(least)
  local node = self:unary()
  while (levels[self:word()] or 0) >= least do
    local operator = self:advance()
    node = { kind = "binary", operator = operator, node, self:arithmetic(levels[operator] + 1) }
  end
  return node
end

local comparisons =
  { ["=="] = 1, ["!="] = 1, ["<"] = 1, ["<="] = 1, [">"] = 1, [">="] = 1, ["in"] = 1 }

function Parser:comparison()
  if self:take("not") then return { kind = "not", self:nested(self.comparison) } end
  local node = { kind = "compare", operators = {}, self:arithmetic(1) }
  while true do
    local operator = comparisons[self:word()] and self:advance()
      or self:word(1) == "in" and self:take("not") and self:advance() and "not in"
    if not operator then return node[2] and node or node[1] end
    node.operators[#node], node[#node + 1] = operator, self:arithmetic(1)
  end
end

function Parser:conjunction()
  local node = self:comparison()
  while self:take("and") do
    node = { kind = "and", node, self:comparison() }
  end
  return node
end

function Parser:disjunction()
  local node = self:conjunction()
  while self:take("or") do
    node = { kind = "or", node, self:conjunction() }
  end
  return node
end

function Parser:conditional()
  local node = self:disjunction()
  while self:take("if") do
    node = { kind = "choice", self:disjunction(), node }
    node[3] = self:take("else") and self:expression() or { kind = "undefined" }
  end
  return node
end

function Parser:expression() return self:nested(self.conditional) end

local ends_tuple = { [")"] = true, ["}}"] = true, ["%}"] = true, ["in"] = true, ["="] = true }

-- One item, or several with commas.
function Parser:tuple(parse)
  local first = parse(self)
  if self:word() ~= "," then return first end
  local node = { kind = "tuple", first }
  while self:take(",") and not ends_tuple[self:word()] do
    node[#node + 1] = parse(self)
  end
  return node
end

function Parser:target()
  if self:take("(") then
    local node = self:nested(self.tuple, self.target)
    return self:expect(")") and node
  end
  local name = self:name()
  if not self:take(".") then return { kind = "name", name = name } end
  return { kind = "attribute", name = self:name(), { kind = "name", name = name } }
end

local tags = {}

function Parser:statements(enders)
  local body = {}
  while self.token.kind ~= "end" do
    local line = self.token.line
    local node
    if self.token.kind == "text" then
      node = { kind = "output", value = constant(self:advance()) }
    elseif self:take("{{") then
      node = { kind = "output", value = self:tuple(self.expression) }
      self:expect("}}")
    else
      local name = self:expect("{%") and self:name()
      for _, ender in ipairs(enders) do
        if name == ender then
          body.ender = name
          return body
        end
      end
      if not tags[name] then limits.fail("the tag '%.40s' is unknown or out of place", name) end
      node = tags[name](self)
      node.kind = name
      self:expect("%}")
    end
    body[#body + 1], node.line = node, line
  end
  if enders[1] then limits.fail("%s is missing", enders[1]) end
  return body
end

-- From the end of a tag to the name of one of these, which is left in `ender`.
function Parser:body(...)
  self:take(":")
  self:expect("%}")
  return self:nested(self.statements, { ... })
end

-- A body that `break` and `continue` cannot leave. Also gives the names that it uses.
function Parser:closed_body(ender)
  local loops, names = self.loops, self.names
  self.loops, self.names =
    0, setmetatable({}, {
      __newindex = function(inner, name)
        rawset(inner, name, true)
        names[name] = true
      end,
    })
  local body, used = self:body(ender), self.names
  self.loops, self.names = loops, names
  return body, used
end

tags["if"] = function(parser)
  local node = {}
  repeat
    local branch = { condition = parser:tuple(parser.disjunction), line = limits.line }
    node[#node + 1], branch.body = branch, parser:body("endif", "elif", "else")
  until branch.body.ender ~= "elif"
  node.otherwise = node[#node].body.ender == "else" and parser:body("endif") or {}
  return node
end

tags["for"] = function(parser)
  local node = { target = parser:tuple(parser.target) }
  node.items = parser:expect("in") and parser:tuple(parser.disjunction)
  node.condition = parser:take("if") and parser:expression()
  node.is_recursive = parser:take("recursive")
  parser.loops = parser.loops + 1
  node.body = parser:body("endfor", "else")
  parser.loops = parser.loops - 1
  node.otherwise = node.body.ender == "else" and parser:body("endfor") or {}
  return node
end

local function loop_control(parser)
  if parser.loops == 0 then limits.fail("break or continue is outside a loop") end
  return {}
end

tags["break"], tags.continue = loop_control, loop_control

function tags.set(parser)
  local node = { target = parser:tuple(parser.target) }
  if parser:take("=") then
    node.value = parser:tuple(parser.expression)
    return node
  end
  local captured = { kind = "capture" }
  node.value = captured
  while parser:take("|") do
    node.value = parser:filter(node.value)
  end
  captured.body = parser:closed_body("endset")
  return node
end

function tags.filter(parser)
  local captured = { kind = "capture" }
  local node = { value = captured }
  repeat
    node.value = parser:filter(node.value)
  until not parser:take("|")
  captured.body = parser:closed_body("endfilter")
  return node
end

function tags.with(parser)
  local node = {}
  while parser:word() ~= "%}" do
    if node[1] then parser:expect(",") end
    node[#node + 1] =
      { target = parser:target(), value = parser:expect("=") and parser:expression() }
  end
  node.body = parser:body("endwith")
  return node
end

function Parser:parameters()
  local macro = { kind = "macro", defaults = {} }
  if not self:take("(") then return macro end
  self:items(")", function()
    macro[#macro + 1] = self:name()
    macro.defaults[#macro] = self:take("=") and self:expression() or nil
  end)
  return macro
end

function tags.macro(parser)
  local name = parser:name()
  local macro = parser:word() == "(" and parser:parameters() or parser:unexpected("'('")
  macro.body, macro.names = parser:closed_body("endmacro")
  macro.name = name
  return { target = { kind = "name", name = name }, value = macro }
end

function tags.call(parser)
  local caller, call = parser:parameters(), parser:expression()
  if call.kind ~= "call" then limits.fail("the call tag needs a call") end
  caller.body, caller.names = parser:closed_body("endcall")
  caller.name = "caller"
  table.insert(call.arguments.named, { "caller", caller })
  return { value = call }
end

function tags.print(parser) return { value = parser:expression() } end

function tags.generation(parser)
  parser.has_generation = true
  return { body = (parser:closed_body("endgeneration")) }
end

---@param source string
---@return table body
---@return table<string, true> names that its expressions read
---@return boolean has_generation whether it has that tag
return function(source)
  local tokens = tokenize(source)
  local self = { tokens = tokens, at = 1, token = tokens[1], depth = 0, loops = 0, names = {} }
  return setmetatable(self, Parser):statements {}, self.names, self.has_generation or false
end
