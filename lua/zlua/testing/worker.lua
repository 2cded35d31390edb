-- Runs one spec file under busted on one rank, and keeps a journal.
require "zlua.testing.assertions"
local journal = require "zlua.testing.journal"
local native = require "zlua.native"
local system = require "system"

local straggler_seconds = 10
local rank, rank_count = native.process_group():rank(), native.process_group():size()
local folder ---@type string

local function record(kind, test, message)
  journal.append(folder, rank, { kind = kind, test = test, message = message })
end

local function has_finished(other_rank, test)
  for _, event in ipairs(journal.read(folder, other_rank)) do
    if event.kind == "stop" and event.test == test then return true end
  end
  return false
end

-- After a failure the other ranks may be waiting in a collective that this one never reached.
local function end_job_unless_all_finish(test)
  local deadline = native.seconds() + straggler_seconds
  for other_rank = 0, rank_count - 1 do
    while not has_finished(other_rank, test) do
      if native.seconds() > deadline then os.exit(1) end
      system.sleep(0.02)
    end
  end
end

local function subscribe(census)
  local busted = require "busted"
  local uses = {}
  local test -- the one in progress: { name, census, failed }

  -- Ranks' results are matched by name, so no two may have the same.
  local function unique_name(element)
    local names = {}
    repeat
      table.insert(names, 1, element.name or element.descriptor)
      element = busted.parent(element)
    until not element or element.descriptor == "file" or not busted.parent(element)
    local name = table.concat(names, " ")
    uses[name] = (uses[name] or 0) + 1
    return uses[name] == 1 and name or ("%s (%d)"):format(name, uses[name])
  end

  local function stop()
    if not test then return end
    local leaks = test.census and not test.failed and census.growth(test.census, census.take())
    if leaks then record("fail", test.name, leaks) end
    record("stop", test.name)
    if test.failed then end_job_unless_all_finish(test.name) end
    test = nil
  end

  local function on(channel, handler)
    busted.subscribe(channel, function(...)
      handler(...)
      return nil, true
    end)
  end

  local function fail(element, _, message, trace)
    local outside_test = not test
    test = test or { name = unique_name(element) }
    test.failed = true
    record("fail", test.name, (message .. (trace and trace.traceback or "")):gsub("%s+$", ""))
    if outside_test then stop() end
  end

  on({ "failure" }, fail)
  on({ "error" }, fail)
  on(
    { "pending" },
    function(element, _, message)
      record("skip", test and test.name or unique_name(element), message)
    end
  )
  on({ "test", "start" }, function(element)
    test = { name = unique_name(element), census = census and census.take() }
    record("start", test.name)
  end)
  on({ "test", "end" }, function(element)
    if element.descriptor == "pending" then
      record("skip", test.name)
      stop()
    else
      element.env.finally(nil) -- busted would keep the closure, and its tensors, through after_each
    end
  end)
  busted.after_each(stop) -- the outermost runs last
  on({ "exit" }, function()
    record("done")
    os.exit(0) -- the journal has the verdict
  end)
end

---@param journals string their folder
---@param file string
---@param filter string text that a test's name must contain
---@param census_name string? a module that counts live objects, to check each test for leaks
---@param left_out string? a tag, whose tests are not run
return function(journals, file, filter, census_name, left_out)
  folder = journals
  local census = census_name and require(census_name)
  package.loaded["busted.outputHandlers.journal"] = function()
    return { subscribe = function() subscribe(census) end }
  end
  local beside = file:match("^(.*)/") or "."
  package.path = ("%s;%s/?.lua;%s/?/init.lua"):format(package.path, beside, beside)
  _G.arg = { "--output=journal", "--pattern=.", file:find("^%-") and "./" .. file or file }
  if filter ~= "" then table.insert(arg, 1, "--filter=" .. filter:gsub("%p", "%%%0")) end
  if left_out then table.insert(arg, 1, "--exclude-tags=" .. left_out) end
  require("busted.runner") { standalone = false }
end
