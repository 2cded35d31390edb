local command = require "spec.support.command"
local manual = require "spec.docs.manual"

local function flags_in(text, found)
  for flag in text:gmatch("%-%-%l[%l-]*") do
    found[flag] = true
  end
  return found
end

local function flags_of(script)
  local flags = {}
  for line in command.zlua({ script, "--help" }).stdout:gmatch("\n   (%-%-%S+)") do
    flags_in(line, flags)
  end
  return flags
end

-- Those in the first column of the tables under a heading.
local function tabled(path, heading)
  local flags, prose = {}, manual.by_path[path].prose .. "\n#"
  for cell in prose:match("\n## " .. heading .. "\n(.-)\n#"):gmatch("\n|([^|]*)") do
    flags_in(cell, flags)
  end
  return flags
end

describe("the manual", function()
  it(
    "has a row for each flag of train.lua",
    function() assert.same(flags_of("train.lua"), tabled("docs/training.md", "Flags")) end
  )

  it(
    "has a row for each flag of generate.lua",
    function() assert.same(flags_of("generate.lua"), tabled("docs/generation.md", "Flags")) end
  )

  for script, heading in pairs { ["dpo.lua"] = "Preferences", ["grpo.lua"] = "Rewards" } do
    it("has a row for each flag that " .. script .. " adds", function()
      local own = flags_of(script)
      for flag in pairs(flags_of("train.lua")) do
        own[flag] = nil
      end
      assert.same(own, tabled("docs/preferences.md", heading))
    end)
  end

  for _, script in ipairs { "train.lua", "dpo.lua", "grpo.lua", "generate.lua", "simulate.lua" } do
    it("gives " .. script .. " only flags that it has", function()
      local known = flags_of(script)
      for _, page in ipairs(manual.pages) do
        for words in page.text:gmatch("[ `]" .. script .. " ([^\n`#]*)") do
          for flag in pairs(flags_in(words, {})) do
            assert(known[flag] or flag == "--help", ("%s: %s %s"):format(page.path, script, flag))
          end
        end
      end
    end)
  end
end)
