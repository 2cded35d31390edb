local z = require "zlua"

describe("backward", function()
  it("passes, and frees, a tape a million nodes long", function()
    local x = z.tensor(1):requires_grad(true)
    local y = x
    for _ = 1, 1e6 do
      y = -y
    end
    y:backward()
    assert.equal(1, x:grad():item())
  end)
end)
