local command = require "spec.support.command"
local lfs = require "lfs"
local scratch = require "spec.support.scratch"

local folder = command.root .. "/scripts/examples"

local function contains(output, ...)
  for _, text in ipairs { ... } do
    assert.matches(text, output, 1, true)
  end
end

local function loss_at(output, step)
  return tonumber(output:match(("step %d: loss (%%S+)"):format(step)))
end

-- Each gets the outputs on one rank and on two.
local checks = {}

checks["checkpoint.lua"] = function(one, two)
  assert.equal(one, two)
  assert.is_true(loss_at(one, 200) < 0.01, one)
  local words = { folder .. "/checkpoint.lua", scratch.folder() }
  assert.equal(one, command.zlua(words).stdout)
  assert(os.rename(words[2] .. "/checkpoint-000002", words[2] .. "/aside")) -- back to step 100
  assert.equal(one, command.zlua(words, { ranks = 2 }).stdout)
  assert.is_nil(lfs.attributes(words[2] .. "/checkpoint-000003"))
end

checks["chunks.lua"] = function(...)
  for _, output in ipairs { ... } do
    contains(output, "layer 1 is free", "layer 2 is hold", "layer 3 is hold", "chunks: true")
    contains(output, "3 reduces")
  end
end

checks["convnet.lua"] = function(one, two)
  assert.equal(one, two)
  assert.is_true(loss_at(one, 60) < loss_at(one, 1) / 4, one)
  assert.is_true(tonumber(one:match("right on (%d+) of 200")) >= 190, one)
end

checks["hooks.lua"] = function(one, two)
  assert.equal(one, two)
  assert.equal(
    [[
model pre_iteration
embedding pre_forward
embedding post_forward
linear pre_forward
linear post_forward
linear pre_backward
linear post_backward
embedding pre_backward
embedding post_backward
model post_iteration
]],
    one
  )
end

checks["init_context.lua"] = function(...)
  for ranks, output in ipairs { ... } do
    local weight = ("[10, 8]  float32  Shard(dims [2], parts [%d])  "):format(ranks)
    contains(output, weight .. "-      meta", weight .. "1      ram")
    contains(output, "2.bias stays replicated", "2 modules share", "would have had: true")
  end
end

checks["lion.lua"] = function(one, two)
  assert.equal(one, two)
  assert.is_true(loss_at(one, 1) > 0.1 and loss_at(one, 200) < 0.01, one)
end

checks["placement.lua"] = function(...)
  for _, output in ipairs { ... } do
    contains(output, "lru loads 3 times", "auto loads 3 times", "belady loads 2 times")
  end
end

checks["specs.lua"] = function(one, two)
  contains(one, "backward: 0\n", "on one rank: true")
  contains(two, "backward: 2\n", "on one rank: true")
  contains(
    two,
    "Shard(dims [1], parts [2]): rank 0 has 0 1 2 3 4 5 6 7\n",
    "Shard(dims [2], parts [2]): rank 0 has 0 1 4 5 8 9 12 13\n",
    "Replicate: rank 0 has 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15\n"
  )
end

checks["training_loop.lua"] = function(...)
  for _, output in ipairs { ... } do
    assert.is_true(loss_at(output, 1) > 0.1 and loss_at(output, 200) < 0.01, output)
  end
end

describe("the example", function()
  local names = {}
  for name in lfs.dir(folder) do
    if name:find("%.lua$") then names[#names + 1] = name end
  end
  table.sort(names)

  it("folder has a check for each file, and a file for each check", function()
    local checked = {}
    for name in pairs(checks) do
      checked[#checked + 1] = name
    end
    table.sort(checked)
    assert.same(checked, names)
  end)

  for _, name in ipairs(names) do
    it(name .. " shows its point on 1 and 2 ranks, with public names alone", function()
      local path, outputs = folder .. "/" .. name, {}
      for required in scratch.read(path):gmatch('require[ (]+(%b"")') do
        assert.equal('"zlua"', required)
      end
      for ranks = 1, 2 do
        local result = command.zlua({ path }, { ranks = ranks > 1 and ranks or nil })
        assert.equal("", result.stderr)
        assert.equal(0, result.status)
        outputs[ranks] = result.stdout
      end
      checks[name](unpack(outputs))
    end)
  end
end)
