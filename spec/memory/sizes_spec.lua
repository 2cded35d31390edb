local command = require "spec.support.command"
local scratch = require "spec.support.scratch"

describe("a size", function()
  it("has a decimal point, even in a locale with a decimal comma", function()
    local folder = scratch.folder {
      characters = "<code_set_name> ANSI_X3.4-1968\n<escape_char> /\n"
        .. "CHARMAP\n<U0000>..<U007F> /x00\nEND CHARMAP\n",
      numbers = 'LC_NUMERIC\ndecimal_point ","\nthousands_sep ""\ngrouping -1\nEND LC_NUMERIC\n',
    }
    local compile = { "localedef", "-c", "-f", "./characters", "-i", "./numbers", "./comma" }
    command.run(compile, { cwd = folder }) -- it warns of the categories that are left out
    local script = [[
      assert(os.setlocale("comma", "numeric"))
      print(require("zlua").memory.format("1.5GiB"))
      os.setlocale("C")
    ]]
    local result = command.lua(script, { env = { LOCPATH = folder } })
    assert.equal("1.5 GiB\n", result.stdout, result.stderr)
  end)
end)
