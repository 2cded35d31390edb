local harness = require "spec.memory.harness"
local native = require "zlua.native"
local z = require "zlua"
local nn = z.nn

before_each(harness.reset)
after_each(harness.reset)

describe("experts on the disk", function()
  for _, trains in ipairs { false, true } do
    it(("are read only if chosen, when %s"):format(trains and "trained" or "frozen"), function()
      local model, modules, width = nn.Module(), {}, 128
      for i = 1, 6 do
        modules[i] = nn.Linear(width, width, { bias = false })
        modules[i].weight:requires_grad(trains)
      end
      model.first, model.experts = nn.Linear(width, width, { bias = false }), nn.Experts(modules)
      z.shard(model)
      local optimizer, bytes = z.optim.SGD(model), 4 * width * width
      local function pass(chosen)
        local choices = z.tensor(chosen, { dtype = "int64" }):unsqueeze(2)
        model
          .experts(model.first(z.ones(#chosen, width)), choices, z.ones(#chosen, 1))
          :sum()
          :backward()
        native.settle()
      end
      for _ = 1, 3 do -- the trace now has them all
        pass { 0, 1, 2, 3, 4, 5 }
        optimizer:step()
      end
      z.iteration("updates", function()
        for _, expert in ipairs(modules) do
          expert.weight:totable() -- which applies any update that is owed
        end
      end)
      z.memory.configure { ram = bytes / 2, reserve = 0 }
      z.memory.configure { ram = "1GiB", reserve = 0 }
      native.settle()
      assert.equal((1 + 2) * bytes, harness.counted(pass, { 1, 4 }).bytes_read)
    end)
  end
end)
