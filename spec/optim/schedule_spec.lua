local schedule = require("zlua").optim.schedule

local function rates(fn, steps)
  local list = {}
  for step = 1, steps do
    list[step] = fn(step)
  end
  return list
end

describe("a schedule", function()
  it("warms up in a line, and stays constant", function()
    assert.close({ 1, 2, 3, 3 }, rates(schedule.constant { lr = 3, warmup = 3 }, 4))
    assert.close({ 3, 3 }, rates(schedule.constant { lr = 3 }, 2))
  end)

  it("follows half a cosine down to its floor", function()
    local cosine = schedule.cosine { lr = 10, warmup = 2, steps = 5, min_lr = 2 }
    assert.close({ 5, 10, 10, 8, 4, 2, 2 }, rates(cosine, 7))
    assert.close({ 10, 5.5, 1 }, rates(schedule.cosine { lr = 10, steps = 2 }, 3))
    assert.close({ 5, 10, 1 }, rates(schedule.cosine { lr = 10, steps = 1, warmup = 2 }, 3))
  end)

  it("refuses bad options and steps", function()
    assert.fails(function() schedule.cosine { lr = 1 } end, "steps")
    assert.fails(function() schedule.constant { lr = 1 }(0) end, "the step")
  end)
end)
