local fuzz = require "spec.support.fuzz"
local scratch = require "spec.support.scratch"
local support = require "spec.data.support"
local z = require "zlua"

local fixture = z.json.decode(scratch.read("spec/fixtures/templates.json"))
local pick, random = fuzz.pick, math.random

local function words_of(text)
  local words = {}
  for word in text:gmatch("%S+") do
    words[#words + 1] = word
  end
  return words
end

local function names_in(functions)
  local names = {}
  for name in pairs(functions) do
    names[#names + 1] = name:match("^%a+$")
  end
  table.sort(names)
  return names
end

local atoms = words_of(
  [[0 1 -1 3 2.5 1e999 (1e999-1e999) true false none nothing '' 'a' 'é' '%s' '{}' 'upper'
  'age' [] {} () (1,'a') text numbers record people range namespace() (text|safe) (numbers|select)]]
)
local operators = words_of("+ - * / // % ** ~ == < >= in and or")
local filters, tests = names_in(require "zlua.jinja.filters"), names_in(require "zlua.jinja.tests")
local methods = require "zlua.jinja.methods"
local method_names = { "text.", methods.string, "numbers.", methods.list, "record.", methods.dict }
for i = 2, #method_names, 2 do
  method_names[i] = names_in(method_names[i])
end
local functions =
  words_of("range dict namespace cycler joiner strftime_now loop loop.cycle loop.changed")

local function expression(depth)
  if depth == 0 then return pick(atoms) end
  local function inner() return "(" .. expression(random(0, depth - 1)) .. ")" end
  local arguments = {}
  for i = 1, random(0, random(0, 3)) do
    arguments[i] = inner()
  end
  local call, owner = "(" .. table.concat(arguments, ", ") .. ")", pick { 1, 1, 1, 1, 3, 5 }
  return pick {
    inner() .. " " .. pick(operators) .. " " .. inner(),
    inner() .. " | " .. pick(filters) .. call,
    inner() .. " | " .. pick(filters) .. call,
    inner() .. " is " .. pick(tests) .. call,
    inner() .. "[" .. inner() .. pick { "", ":", "::" .. inner() } .. "]",
    method_names[owner] .. pick(method_names[owner + 1]) .. call,
    pick(functions) .. call,
  }
end

local function accepts(source)
  local ok, result =
    pcall(fuzz.accepts, "z.data.render: ", z.data.render, source, fixture.variables)
  return ok and result or not ok and error(("%q: %s"):format(source, tostring(result)), 0)
end

describe("a template", function()
  it("that is mutated runs, or is refused", function()
    fuzz.run(1500, function() return accepts(fuzz.mutate(pick(fixture.cases).source)) end)
  end)

  it("that gives any value to any filter, test, method or operator runs, or is refused", function()
    fuzz.run(
      2500,
      function() return accepts("{% for _ in [1] %}{{ " .. expression(2) .. " }}{% endfor %}") end
    )
  end)

  it("for chats that is mutated gives labels, or is refused", function()
    local tokenizer = support.tokenizer("qwen")
    fuzz.run(150, function()
      local layout = support.chats.layouts[pick { "smollm2", "qwen3", "llama3.1" }]
      local options = { template = fuzz.mutate(layout.template) }
      return (fuzz.accepts("", z.data.chat, tokenizer, pick(support.chats.chats), options))
    end)
  end)
end)
