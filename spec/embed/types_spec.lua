local files = require "zlua.io.files"
local scratch = require "spec.support.scratch"
local z = require "zlua"

describe("the definitions for editors", function()
  it("have each name that a loop copies into z and z.nn", function()
    local declared = {}
    local function declare(path, prefix, pattern)
      for name in scratch.read(path):gmatch(pattern) do
        declared[prefix .. name] = true
      end
    end
    for _, path in ipairs(files.under("lua/zlua/tensor")) do
      declare(path, "z.", "\nfunction functions%.([%w_]+)")
    end
    declare("lua/types/tensor.lua", "z.", "@field ([%w_]+)")
    declare("lua/types/public.lua", "z.", "\nz%.([%w_]+) =")
    declare("lua/types/public.lua", "nn.", "@field ([%w_]+)")

    for name, fn in pairs(require "zlua.tensor") do
      assert(z[name] ~= fn or declared["z." .. name], "lua/types/public.lua lacks z." .. name)
    end
    for name in pairs(require "zlua.nn.layers") do
      assert(declared["nn." .. name], "lua/types/public.lua lacks nn." .. name)
    end
  end)
end)
