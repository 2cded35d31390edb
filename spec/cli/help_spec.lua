local command = require "spec.support.command"
local scratch = require "spec.support.scratch"
local z = require "zlua"

describe("help", function()
  local function help(argument, cwd)
    local result = command.zlua({ "-i" }, { stdin = "help(" .. argument .. ")", cwd = cwd })
    assert.equal("", result.stderr)
    return result.stdout
  end

  for argument, pattern in pairs {
    [""] = "Tab +completes",
    ["z.shard"] = "z.shard%(model, options%)\nCollective%..*\n  model +zlua.Module\n.*\n  chunk_size ",
    ["'z.matmul'"] = "z.matmul%(a: zlua.Tensor, b: zlua.Tensor%): zlua.Tensor",
    ["z.exp"] = "z.exp%(x: zlua.Tensor%)",
    ["z.mean"] = "z.mean%(...%).*returns +zlua.Tensor",
    ["z.ones(1).tier"] = "Tensor:tier%(",
    ["z.nn.Linear"] = "z.nn.Linear%(inputs, outputs, options%).*Linear:forward%(x%)",
    ["z.nn.Linear(1, 1)"] = "Linear:forward%(x%).*\n  parameters +Each parameter once",
    ["z.dist"] = "z.dist\n.*\n  rank +This process's rank",
    ["z.ones(1)"] = "Tensor\n.*\n  backward ",
    ["z"] = "\n  accumulate +Deals",
    ["'z.absent'"] = "there is no z.absent",
    ["nil"] = "^> nil\n",
  } do
    it("describes (" .. argument .. ")", function() assert.matches(pattern, help(argument)) end)
  end

  it("reads the comments in a user's file", function()
    local folder = scratch.folder {
      ["mine.lua"] = "---Doubles it.\r\n---@param x number\r\nlocal function twice(x) return 2 * x end\r\nreturn twice",
    }
    assert.matches("twice%(x%)\nDoubles it.\n  x  number\n", help("dofile 'mine.lua'", folder))
  end)
end)

describe("completion", function()
  local complete = require "zlua.repl.complete"
  before_each(function()
    _G.sample = { blocks = { z.nn.Linear(1, 1) }, text = "", alpha_1 = 1, alpha_2 = 2, _own = 3 }
    _G.trap = setmetatable({}, { __index = error })
  end)
  after_each(function()
    _G.sample, _G.trap = nil, nil
  end)

  for before, answer in pairs {
    ["x = samp"] = "le\n",
    ["f(sample.al"] = "pha_\n",
    ["sample.alpha_"] = "\nalpha_1  alpha_2",
    ["sample."] = "\nalpha_1  alpha_2  blocks  text",
    ["sample.blocks[1].wei"] = "ght\n",
    ["sample.blocks[1]:named_p"] = "arameters\n",
    ["sample.blocks[1]:wei"] = "\n",
    ["sample.blocks[1].weight:matm"] = "ul\n",
    ["sample.text:upp"] = "er\n",
    ["'a' ..samp"] = "le\n",
    ["'a'..sample.te"] = "xt\n",
    ["f().samp"] = "\n",
    ["absent.field.samp"] = "\n",
    ["trap.field."] = "\n",
    ["  "] = "  \n",
  } do
    it("answers " .. before, function() assert.equal(answer, complete(before)) end)
  end
end)
