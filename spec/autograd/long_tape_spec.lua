local z = require "zlua"

describe("backward", function()
  for nodes, name in pairs { [2 ^ 18] = "too long for a stack", [1e6] = "a million nodes long #long" } do
    it("passes, and frees, a tape " .. name, function()
      local x = z.tensor(1):requires_grad(true)
      local y = x
      for _ = 1, nodes do
        y = -y
      end
      y:backward()
      assert.equal(1, x:grad():item())
    end)
  end
end)
