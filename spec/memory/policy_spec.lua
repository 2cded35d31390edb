local harness = require "spec.memory.harness"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local z = require "zlua"

local unit, visit, spilled = harness.unit, harness.visit, harness.spilled
local order = { 0, 1, 2, 0, 1 }

before_each(harness.reset)
after_each(harness.reset)

local function copy(fields)
  local copied = {}
  for key, value in pairs(fields) do
    copied[key] = value
  end
  return copied
end

local function loads_an_iteration(policy)
  local parameters = spilled(3)
  harness.room_for(2.8, policy)
  local function iterate()
    for _ = 1, 4 do
      visit(parameters, order)
    end
  end
  iterate()
  return harness.counted(iterate).loads / 4
end

describe("auto", function()
  it("keeps Gemini's residents through ten uses", function()
    local parameters = spilled(3)
    harness.room_for(2.8, "auto")
    assert.same({ "0", "01", "12", "02", "12" }, visit(parameters, order))
    assert.same({ "01", "01", "02", "02", "12" }, visit(parameters, order))
  end)

  it("evicts the farthest next use, whichever was loaded first or last", function()
    for _, case in ipairs { { { 0, 1, 2, 0, 1 }, "02" }, { { 0, 1, 2, 1, 0 }, "12" } } do
      local parameters = spilled(3)
      visit(parameters, case[1])
      for i = 0, 2 do
        native.evict(parameters[i])
      end
      harness.room_for(2.8, "auto")
      assert.same({ "0", "01", case[2] }, { unpack(visit(parameters, case[1]), 1, 3) })
    end
  end)

  it("keeps its reserve free during warm-up only", function()
    local parameters = spilled(3)
    harness.room_for(3.2, z.policy.auto { reserve = 0.5 })
    assert.same({ "0", "1", "2" }, visit(parameters, { 0, 1, 2 }))
    assert.same({ "02", "012", "012" }, visit(parameters, { 0, 1, 2 }))
    assert.equal(20, z.policy.auto.room { warmup = true, capacity = 100 })
    assert.fails(function() z.policy.auto { reserve = 2 } end, "reserve")
  end)

  it("makes room for the coming period's other data", function()
    local parameters, asked = spilled(2), 0
    local function iteration()
      z.memory.use({ parameters[0] }, native.settle)
      z.memory.use({ parameters[1] }, native.settle)
      local tier = parameters[0]:tier()
      native.discard(z.zeros(unit / 2))
      return tier
    end
    z.iteration("visit", iteration)
    local function room(request)
      asked = math.max(asked, z.policy.auto.room(request))
      return z.policy.auto.room(request)
    end
    harness.room_for(3.5, { victim = z.policy.auto.victim, room = room })
    assert.equal("disk", z.iteration("visit", iteration))
    assert.equal(2 * unit, asked)
  end)
end)

describe("the built-in policies", function()
  for _, case in ipairs { { "auto", 3 }, { "lru", 3 }, { "belady", 2 } } do
    it(
      ("%s loads %d times an iteration in the long run"):format(case[1], case[2]),
      function() assert.equal(case[2], loads_an_iteration(case[1])) end
    )
  end

  it("lru evicts what was used longest ago, not what was loaded first", function()
    local parameters = spilled(3)
    harness.room_for(2.8, "lru")
    assert.same({ "0", "01", "01", "02" }, visit(parameters, { 0, 1, 0, 2 }))
  end)

  it("offload keeps only what is in use", function()
    local parameters = spilled(3)
    harness.room_for(100, "offload")
    assert.same({ "", "", "", "", "" }, visit(parameters, order))
    assert.equal("ram", z.memory.use({ parameters[1] }, parameters[1].tier, parameters[1]))
  end)

  it("resident never evicts, and no room is an error", function()
    local parameters = spilled(3)
    harness.room_for(2.8, "resident")
    assert.fails(function() visit(parameters, order) end, "the policy 'resident' names no victim")
    assert.same({ "01", "01" }, visit(parameters, { 1, 0 }))
  end)

  it("static keeps its fractions, counting each buffer once", function()
    local parameters = spilled(8)
    harness.room_for(100, z.policy.static { parameter = { ram = 0.75, disk = 0.25 } })
    local resident = visit(parameters, { 0, 0, 0, 1, 2, 1, 3, 4, 5, 6, 7 })
    assert.equal(6, #resident[#resident])
    assert.fails(function() z.policy.static { optimizer = { ram = 0.5 } } end, "add up to 0.5")
  end)
end)

describe("a user's policy", function()
  it("comes from a file, and is swapped between iterations", function()
    local folder = scratch.folder {
      ["first.lua"] = "return { victim = function(c) return c[1] end }",
      ["last.LUA"] = "\239\187\191return {\r\n victim = function(c) return c[#c] end }\r\n",
    }
    local parameters = spilled(3)
    harness.room_for(2.8, folder .. "/first.lua")
    assert.same({ "0", "01", "12" }, visit(parameters, { 0, 1, 2 }))
    z.memory.configure { policy = folder .. "/last.LUA" }
    assert.same({ "01", "01", "02" }, visit(parameters, { 0, 1, 2 }))
  end)

  it("is refused by name if it cannot be loaded", function()
    local folder = scratch.folder {
      ["syntax.lua"] = "return {",
      ["raises.lua"] = "error('boom')",
      ["number.lua"] = "return 1",
      ["empty.lua"] = "return {}",
      ["typo.lua"] = "return { victim = print, prefech = print }",
    }
    for _, name in ipairs { "syntax", "raises", "number", "empty", "typo", "absent" } do
      local path = ("%s/%s.lua"):format(folder, name)
      assert.fails(function() z.memory.configure { policy = path } end, path)
    end
    local number = { policy = folder .. "/number.lua" }
    assert.fails(function() z.memory.configure(number) end, "must return a table, not number")
    assert.fails(function() z.memory.configure { policy = "fifo" } end, "belady, auto")
  end)

  it("sees candidates in id order, and the request", function()
    local parameters, seen = spilled(3), nil
    local function victim(candidates, request)
      seen = seen or { copy(candidates[1]), copy(candidates[2]), copy(request), #candidates }
      return candidates[1]
    end
    visit(parameters, { 1, 0, 2, 0 })
    for i = 0, 2 do
      native.evict(parameters[i])
    end
    harness.room_for(2.5, { victim = victim })
    visit(parameters, { 1, 0, 2, 0 })
    local first, second, request, count = unpack(seen)
    local now = request.now
    local function candidate(id, last_use, next_use)
      return {
        id = id,
        name = "parameter",
        kind = "parameter",
        tier = "ram",
        bytes = unit,
        dirty = false,
        last_use = last_use,
        next_use = next_use,
      }
    end
    assert.equal(2, count)
    assert.is_true(first.id < second.id)
    assert.same(candidate(first.id, now - 1, now + 1), first)
    assert.same(candidate(second.id, now - 2, now + 2), second)
    assert.same({
      tier = "ram",
      bytes = unit,
      free = unit / 2,
      capacity = 2.5 * unit,
      other_growth = 0,
      now = now,
      iteration_end = now + 1,
      warmup = false,
    }, request)
  end)

  local function first(candidates) return candidates[1] end
  local function boom() error("boom") end
  for _, case in ipairs {
    { "raises", "victim", boom, "boom" },
    { "raises a table", "victim", function() error {} end, "" },
    { "yields", "victim", coroutine.yield, "" },
    { "returns a number", "victim", function() return 1 end, "one of the candidates" },
    { "returns a copy", "victim", function(c) return copy(c[1]) end, "one of the candidates" },
    { "runs an op", "victim", function() return z.ones(1) end, "policy" },
    { "changes the budget", "victim", function() z.memory.configure { ram = "1GiB" } end, "" },
    { "changes the policy", "victim", function() z.memory.configure { policy = "lru" } end, "" },
    { "raises", "prefetch", boom, "boom" },
    { "returns strangers", "prefetch", function() return { {} } end, "one of the candidates" },
    { "returns less than 0", "room", function() return -1 end, "the result" },
    { "names no tier", "home", function() return "tape" end, '"disk"' },
    { "raises", "after_use", boom, "boom" },
  } do
    it(("that %s in %s is named, and nothing is lost"):format(case[1], case[2]), function()
      local parameters = spilled(6)
      local function twice()
        visit(parameters, { 0, 1, 2, 3, 4, 5 })
        visit(parameters, { 0, 1, 2, 3, 4, 5 })
      end
      local policy = { name = "mine", victim = first }
      policy[case[2]] = case[3]
      local _, message = pcall(function()
        harness.room_for(4, policy)
        twice()
      end)
      assert.matches("the policy 'mine' failed in " .. case[2], tostring(message), 1, true)
      assert.matches(case[4], tostring(message), 1, true)
      assert.equal(0, native.census().pins)
      harness.room_for(4, "lru")
      for i = 0, 5 do
        assert.equal(i, parameters[i]:detach():mean():item())
      end
    end)
  end

  it("that writes into what it is given changes nothing in the runtime", function()
    local parameters = spilled(4)
    local function vandal(candidates, request)
      local choice = candidates[#candidates]
      for i, candidate in ipairs(candidates) do
        candidate.id, candidate.bytes, candidate.dirty, candidate.next_use = "x", -1, false, nil
        candidates[i] = nil
      end
      request.bytes, request.capacity = 0, math.huge
      return choice
    end
    harness.room_for(2.8, { victim = vandal })
    assert.same({ "0", "01", "02", "03" }, visit(parameters, { 0, 1, 2, 3 }))
    z.memory.configure { policy = "belady" }
    for i = 0, 3 do
      assert.equal(i, parameters[i]:detach():mean():item())
    end
  end)

  it("may ask for room in a fraction of bytes, or for more than there is", function()
    for _, bytes in ipairs { 0.5, 2 ^ 40 } do
      local parameters = spilled(2)
      harness.room_for(3, { victim = first, room = function() return bytes end })
      assert.same({ "0", bytes < 1 and "01" or "1" }, visit(parameters, { 0, 1 }))
    end
  end)
end)
