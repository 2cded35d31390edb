-- The model that embed.c trains. Its globals are what the C program calls.
local z = require "zlua"

z.set_device("cpu") -- so that the C program can read the results where they are
z.seed(1)
local model = z.nn.Linear(2, 1)
local optimizer = z.optim.SGD(model, { lr = 0 })

---@param x zlua.Tensor
---@param y zlua.Tensor
---@param rate number
---@return number loss
function _G.step(x, y, rate)
  local loss = z.mse_loss(model(x), y)
  loss:backward()
  optimizer:step { lr = rate }
  return loss:item()
end

---@param x zlua.Tensor
---@return zlua.Tensor
function _G.predict(x) return z.no_grad(model, x) end
