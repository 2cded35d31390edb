local command = require "spec.support.command"
local scratch = require "spec.support.scratch"
local z = require "zlua"

local fixture = z.json.decode(scratch.read("spec/fixtures/templates.json"))
local render = z.data.render

local function refuses(source, text, variables)
  assert.fails(function() render(source, variables) end, text)
end

describe("z.data.render", function()
  for i, case in ipairs(fixture.cases) do
    it(("agrees with transformers on line %d of templates.txt"):format(i), function()
      if not case.text then
        return refuses(case.source, "z.data.render: line 1: ", fixture.variables)
      end
      assert.equal(case.text, render(case.source, fixture.variables))
      assert.equal(case.text, render(case.source:gsub("\n", "\r\n"), fixture.variables))
    end)
  end

  it("agrees with Jinja on loops that are cut short, safe text and wide spaces", function()
    for source, text in pairs {
      ["{% set n = namespace(a=0) %}{% for i in [1, 2, 3] if n.a < 2 %}{% set n.a = n.a + 1 %}{{ i }}{% endfor %}"] = "12",
      ["{% for i in [1, 2, 3] if i != 2 %}{{ loop.nextitem }}{{ loop.last }}{{ loop.revindex }}{% endfor %}"] = "3False2True1",
      ["{% for i in [1, 2] %}{% continue %}{% else %}E{% endfor %}"] = "E",
      ["{{ ('a' | safe | trim) + '<' }}{{ ('bc' | safe)[0] + '<' }}"] = "a&lt;b&lt;",
      ["{{\u{A0}'a'\u{3000}| upper\u{A0}}}"] = "A",
      ["{{ '{:2}|{!s:2}|'.format(true, 1) }}"] = " 1|1 |",
    } do
      assert.equal(text, render(source))
    end
  end)

  it("refuses what it would write otherwise than Jinja", function()
    refuses("{% set g = [1] | select %}{{ g | list }}{{ g | list }}", "is used twice; add | list")
    refuses("{{ ('{}' | safe).format('<') }}", "not supported after safe")
    refuses("{{ '%s' | safe | format('<') }}", "not supported after safe")
    refuses("{{ '%.3d' % 1 }}", "not supported for an integer")
    refuses("{{ '{:<05d}'.format(1) }}", "not supported")
  end)

  it("takes plain tables, whose keys are sorted", function()
    local variables = { a = { y = 1.5, x = { 2, z.json.null } }, empty = {} }
    assert.equal('{"x": [2, null], "y": 1.5} []', render("{{ a | tojson }} {{ empty }}", variables))
    refuses("", "cannot be given a function", { f = print })
    variables.a.x[3] = variables
    refuses("", "nested past the limit of 100", variables)
  end)

  it("names the line and the cause, in text that is safe to print", function()
    refuses("\n\n{{ a.b.c }}", "line 3: a.b is undefined", { a = { c = 1 } })
    refuses(
      "{% if a %}\n{% elif 1 + '' %}{% endif %}",
      "line 2: cannot apply + to an integer and a string"
    )
    refuses("\n{% for a %}", "line 2: expected 'in', and found '%}'")
    refuses("{{ raise_exception('a\\x1b[2J\\u009bb') }}", "the template says: a [2J b")
    refuses("{{ 2 ** 64 }}", "an integer is past the limit of 2^53")
  end)

  it("refuses nesting past its limits", function()
    refuses("{{ " .. ("("):rep(1e4) .. (")"):rep(1e4) .. " }}", "nested past the limit of 64")
    refuses("{{ " .. ("not "):rep(1e4) .. "1 }}", "nested past the limit of 64")
    refuses(("{% if 1 %}"):rep(1e4), "nested past the limit of 64")
    refuses("{{ 1" .. (" + 1"):rep(1e4) .. " }}", "past the limit of 1000 levels")
    refuses((" "):rep(2 ^ 20 + 1), "past the limit of 1 MiB")
    refuses("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "past the limit of 100")
    refuses("{% macro m(a=m()) %}{% endmacro %}{{ m() }}", "past the limit of 100")
    refuses("{% macro m() %}{{ m()" .. (" ~ 1"):rep(900) .. " }}{% endmacro %}{{ m() }}", "nested")
    local deep = "{% set n = namespace(a=[], b=[]) %}{% for _ in range(999) %}"
      .. "{% set n.a, n.b = [n.a], [n.b] %}{% endfor %}"
    for _, use in ipairs { "n.a", "n.a | tojson", "n.a == n.b", "n.a < n.b" } do
      refuses(deep .. "{{ " .. use .. " }}", "past the limit of 100")
    end
  end)

  it("refuses one filter or operator that would make too much, before it does", function()
    for _, code in ipairs {
      "'ab' * 10 ** 15",
      "[1] * 10 ** 15",
      "'a'.center(10 ** 15)",
      "'1'.zfill(10 ** 15)",
      "'%999999999999s' % 1",
      "'%.999999999f' % 1",
      "'{:999999999999}'.format(1)",
      "('{0}' * 99).format(big)",
      "big | replace('a', big)",
      "big.replace('', big)",
      "range(9999) | join(big)",
      "([big] * 99) | join",
      "('\n' * 99) | indent(big, blank=true)",
      "'a' | indent(10 ** 15)",
      "[[1]] | tojson(indent=10 ** 15)",
      "range(99) | list | tojson(separators=(big, ''))",
      "[1] | batch(10 ** 15, 0)",
      "[1] | slice(10 ** 15)",
      "(big * 9) | list",
      "big ~ 'b' in big * 9",
      "(big * 9).split(big ~ 'b')",
      "strftime_now('%9999999Y' * 9999)",
      "range(10 ** 15)",
      "9 ** 99",
    } do
      refuses("{% set big = 'a' * 10 ** 6 %}{{ " .. code .. " }}", "past the limit")
    end
    refuses("{% set big = 'a' * 10 ** 6 %}{% for _ in range(99) %}{{ big }}{% endfor %}", "16 MiB")
    local doubling =
      "{% set n = namespace(a='a') %}{% for _ in range(99) %}{% set n.a = n.a ~ n.a %}"
    refuses(doubling .. "{% endfor %}", "16 MiB")
  end)

  it("takes large texts and lists that are within the limits", function()
    local source =
      "{{ text.split('b') | length }} {{ text[1:] | length }} {{ range(9999) | sort | last }}"
    assert.equal("2 1000002 9998", render(source, { text = ("é"):rep(1e6) .. "abc" }))
  end)

  it("stops a template that would run for too long", function()
    local loop = "{% for _ in range(99999) %}"
    local body = "{% if 0 %}{% elif 1 %}{% elif " .. ("a or "):rep(200) .. "a %}{% endif %}"
    refuses(loop:rep(3) .. body .. ("{% endfor %}"):rep(3), "past the limit of 67108864 steps")
  end)

  it("stops a template that makes garbage just under the limit of memory", function()
    local result = command.lua([[
      require("zlua").data.render "{% set n = namespace(a=[]) %}{% for i in range(253) %}\z
        {% set n.a = [n.a, 'a' * 1048000 ~ i] %}{% endfor %}\z
        {% for i in range(9999) %}{% set garbage = 'b' * 40000 ~ i %}{% endfor %}"
    ]])
    assert.matches("past the limit of 67108864 steps", result.stderr)
  end)

  it("keeps to a budget", function()
    local result = command.lua([[
      local z = require "zlua"
      z.memory.configure { ram = "64MiB" }
      z.data.render "{% set n = namespace(a=[]) %}{% for i in range(999) %}\z
        {% set n.a = n.a + ['a' * 10 ** 6 ~ i] %}{% endfor %}"
    ]])
    assert.matches("the template: reading it may take .* the budget of 64", result.stderr)
  end)

  it("is not loaded until it is needed", function()
    local result = command.lua('assert(require("zlua").data.render) print(package.loaded.lpeg)')
    assert.equal("nil\n", result.stdout)
  end)
end)
