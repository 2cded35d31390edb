local z = require "zlua"

describe("z.trainer", function()
  local report
  setup(function()
    local write = stub(getmetatable(io.stdout).__index, "write")
    report = z.trainer.Report { steps = 1 }
    write:revert()
  end)

  it("names a format that does not fit its values", function()
    assert.fails(function() report:say(3) end, "report:say: the format must be a string, not 3")
    assert.fails(function() report:say("%d", "many") end, "do not fit the format '%d'")
    assert.fails(function() report:say("50% done") end, "write %% for a percent sign")
    assert.fails(function() z.trainer.refuse() end, "z.trainer.refuse: the format must be a string")
  end)

  it("says that a report's method needs the report, and a step its loss", function()
    for _, method in ipairs { "say", "step", "run", "sync", "finish" } do
      assert.fails(function() report[method]("text") end, method .. ": self must be a report")
    end
    assert.fails(function() report:step { step = 1 } end, "report:step: loss must be a number")
  end)
end)
