local command = require "spec.support.command"
local scratch = require "spec.support.scratch"

local function prints(expected, result)
  assert.same({ status = 0, stdout = expected, stderr = "" }, result)
end

describe("the command line", function()
  it("prints the version and the help", function()
    assert.matches("^zlua %d+%.%d+%.%d+\n", command.zlua({ "--version" }).stdout)
    local help = command.zlua { "--help" }
    assert.equal(0, help.status)
    assert.matches("^usage: zlua.*%-n RANKS", help.stdout)
  end)

  for _, case in ipairs {
    { { "--stpes" }, "unknown option '--stpes'" },
    { { "-x" }, "unknown option '-x'" },
    { { "-e" }, "option '-e' needs a value" },
    { { "-n", "0" }, "from 1 to 1024, not '0'" },
    { { "-n", "2x" }, "from 1 to 1024, not '2x'" },
    { { "-n", "train.lua" }, "from 1 to 1024, not 'train.lua'" },
    { { "-n", "4294967297" }, "from 1 to 1024, not '4294967297'" },
  } do
    it("refuses " .. table.concat(case[1], " ") .. " in one line", function()
      local result = command.zlua(case[1])
      assert.equal(2, result.status)
      assert.matches("^zlua: [^\n]*\n$", result.stderr)
      assert.matches(case[2], result.stderr, 1, true)
    end)
  end

  it("runs LUA_INIT, then -e and -l in order, then the script", function()
    local folder = scratch.folder {
      ["init.lua"] = "print(1)",
      ["third.lua"] = "print(3)",
      ["main.lua"] = "print(5)",
    }
    for _, init in ipairs { "print(1)", "@init.lua" } do
      local arguments = { "-e", "print(2)", "-l", "third", "-eprint(4)", "main.lua" }
      prints(
        "1\n2\n3\n4\n5\n",
        command.zlua(arguments, { cwd = folder, env = { LUA_INIT = init } })
      )
    end
  end)

  it("lays out arg and ... as luajit does", function()
    local folder = scratch.folder {
      ["-main.lua"] = "print(table.concat(arg, '|', -4, #arg)) print(...)",
    }
    prints(
      command.executable .. "|-e|x=1|--|-main.lua|--help||-n\n--help\t\t-n\n",
      command.zlua({ "-e", "x=1", "--", "-main.lua", "--help", "", "-n" }, { cwd = folder })
    )
  end)

  it("takes the script from standard input after -, or when there is no terminal", function()
    prints("-\ta\n", command.zlua({ "-", "a" }, { stdin = "print(arg[0], ...)" }))
    prints("1\n", command.zlua({}, { stdin = "print(1)" }))
    prints("", command.zlua {})
  end)

  it(
    "leaves standard input to -e",
    function() prints("text\n", command.zlua({ "-e", "print(io.read())" }, { stdin = "text\n" })) end
  )

  it("reads a script with a byte-order mark and CRLF", function()
    local source = "\239\187\191print(1)\r\nprint(2)\r\n"
    prints("1\n2\n", command.lua(source))
    prints("1\n2\n", command.zlua({ "-" }, { stdin = source }))
  end)

  it("has the library built in", function()
    local options = { cwd = scratch.folder(), env = { LUA_PATH = "", LUA_CPATH = "" } }
    prints("3\n", command.lua("print(require('zlua').ones(3):sum():item())", options))
  end)
end)

describe("finding a script", function()
  local show_script = { "-e", "print(arg[0]) os.exit()", "train.lua" }

  it("falls back on the shipped one", function()
    local result = command.zlua(show_script, { cwd = scratch.folder() })
    prints(command.root .. "/scripts/train.lua\n", result)
  end)

  it(
    "prefers the folder's own",
    function()
      prints(
        "train.lua\n",
        command.zlua(show_script, { cwd = scratch.folder { ["train.lua"] = "" } })
      )
    end
  )

  it("names one that is missing", function()
    for name, message in pairs {
      ["absent.lua"] = "cannot open absent.lua: No such file or directory",
      lint = "there is no file or command 'lint'; see 'zlua --help'",
    } do
      local result = command.zlua({ name }, { cwd = scratch.folder() })
      assert.equal(1, result.status)
      assert.equal("zlua: " .. message .. "\n", result.stderr)
    end
  end)

  it("lets it require the modules beside it", function()
    local folder = scratch.folder {
      ["my job/main.lua"] = "print(require 'model', (require 'data'))",
      ["my job/model.lua"] = "return 1",
      ["my job/data/init.lua"] = "return 2",
    }
    prints("1\t2\n", command.zlua({ "my job/main.lua" }, { cwd = folder }))
  end)
end)

describe("scripts/run", function()
  it("runs in the caller's folder, with its arguments and status, and adds no output", function()
    local folder = scratch.folder { ["main.lua"] = "print(...) os.exit(7)" }
    local words = { command.root .. "/scripts/run", "main.lua", "a b", "$HOME" }
    local result = command.run(words, { cwd = folder, seconds = 500 })
    assert.equal(7, result.status)
    assert.equal("a b\t$HOME\n", result.stdout)
  end)
end)
