-- `zlua test`: runs a user's busted specs.
local files = require "zlua.io.files"

local modules = { "busted.runner", "luassert", "lfs", "pl.dir", "dkjson", "system" }

---@param arguments string[]
---@return integer status
return function(arguments)
  for _, name in ipairs(modules) do
    if not package.searchpath(name, package.path .. ";" .. package.cpath) then
      files.refuse(
        "zlua test needs busted for Lua 5.1, and its module '%s' is missing; run "
          .. "`apt-get install lua-busted` or `luarocks --lua-version 5.1 install busted`",
        name
      )
    end
  end
  if require("zlua.dist").size() > 1 then
    files.refuse("zlua test starts the ranks itself: use `zlua test -n RANKS FILES`")
  end
  local runner = require "zlua.testing.runner"
  return runner.run(
    runner.parser("zlua test", "Runs busted specs, on any number of ranks."):parse(arguments)
  )
end
