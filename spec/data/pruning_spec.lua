local command = require "spec.support.command"
local lfs = require "lfs"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"

-- `open(name)` makes an entry of 1024 bytes, and prints the name, unless it is there.
local prelude = [[
  require "zlua"
  local function open(name)
    require("zlua.native").sleep(0.02) -- past a tick of the clock that dates files
    return require("zlua.data.cache").open({}, { name }, function(write)
      io.write(name)
      write(("x"):rep(512))
      return {}
    end)
  end
  local function use(names)
    for name in names:gmatch(".") do open(name) end
  end
]]

local function run(source, size, home)
  local env = { XDG_CACHE_HOME = home or scratch.folder(), ZLUA_CACHE_SIZE = size }
  local result = command.lua(prelude .. source, { env = env })
  return result.stdout .. result.stderr
end

local function names_in(folder)
  local names = {}
  for name in lfs.dir(folder) do
    names[#names + 1] = name:find("^%w") and name:gsub("^%x+%.", ".") or nil
  end
  table.sort(names)
  return table.concat(names, " ")
end

describe("a token cache that outgrows its size", function()
  it(
    "loses what was least recently used",
    function() assert.equal("abcd b", run("use 'abcad' io.write ' ' use 'acdb'", "3KiB")) end
  )

  it("keeps what a job is reading, and what it has just made", function()
    local source = "local held = open 'a' use 'bc' io.write ' ' use 'acb' held:list(0, 1)"
    assert.equal("abc b", run(source, "1"))
  end)

  it("loses what a killed maker left, but not a live one's, nor other files", function()
    local home = scratch.folder {
      ["zlua/aa.unfinished"] = "killed",
      ["zlua/bb.index-0123456789abcdef"] = "killed",
      ["zlua/cc.unfinished-0123"] = "live",
      ["zlua/notes.txt"] = "other",
    }
    local lock = native.lock_file(home .. "/zlua/cc.lock")
    assert.equal("ab", run("use 'ab'", "1", home))
    lock:release()
    assert.equal(".lock .lock .tokens .unfinished-0123 notes.txt", names_in(home .. "/zlua"))
  end)

  it(
    "refuses a size that is none",
    function() assert.matches("^zlua: ZLUA_CACHE_SIZE: [^\n]*lots[^\n]*\n$", run("use 'a'", "lots")) end
  )
end)
