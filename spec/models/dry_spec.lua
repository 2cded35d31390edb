local fixtures = require "spec.models.fixtures"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local z = require "zlua"

after_each(fixtures.release)

-- Plans a job on GPT-2 with adapters, whose step is `step(model)`.
local function plan(step)
  z.memory.plan(function(layout)
    local model = z.init(
      { device = "meta" },
      function() return z.models.load(fixtures.gpt2.folder) end
    )
    local group = z.shard(z.lora(model), { chunk_size = layout.chunk_size, blocks = layout.blocks })
    return function() step(model) end, group
  end, { layout = { chunk_size = 2 ^ 16 } })
end

describe("in a dry run,", function()
  for _, name in ipairs { "export", "export_adapter" } do
    it(name .. " does its work on tensors, and touches no file", function()
      local folder, launches = scratch.folder(), 0
      plan(function(model)
        local before = native.memory_stats().launches
        z.models[name](model, folder .. "/out")
        launches = native.memory_stats().launches - before
      end)
      assert.is_true(launches >= 4)
      assert.same({}, fixtures.names_in(folder))
    end)
  end

  it("generate returns as many ids as it ever can", function()
    local counts = {}
    plan(function(model)
      for i, tokens in ipairs { 1, 12, 50 } do
        counts[i] = #z.models.generate(model, { 1 }, { tokens = tokens, stop = { 0, 1 } })
      end
    end)
    assert.same({ 1, 12, 20 }, counts)
  end)
end)
