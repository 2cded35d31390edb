local command = require "spec.support.command"
local scratch = require "spec.support.scratch"

describe("zlua test and zlua doctor", function()
  local function run(name, files)
    local stand_in =
      "package.loaded['zlua.commands.%s'] = function(args) print(unpack(args)) return 3 end"
    local arguments = { "-e", stand_in:format(name), name, "-n", 2, "a b" }
    return command.zlua(arguments, { cwd = scratch.folder(files) })
  end

  it("get the arguments that follow, and give the exit status", function()
    for _, name in ipairs { "test", "doctor" } do
      assert.same({ status = 3, stdout = "-n\t2\ta b\n", stderr = "" }, run(name))
    end
  end)

  it("give way to a file of that name, but not to a folder", function()
    assert.equal("mine\n", run("test", { test = "print('mine')" }).stdout)
    assert.equal(3, run("test", { ["test/a_spec.lua"] = "" }).status)
  end)
end)
