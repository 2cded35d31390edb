-- Muon's two rules, and which parameters each takes. The first is that of torch.optim.Muon with
-- match_rms_adamw, which sizes its updates as AdamW's are, so that both can have one rate.
local layers = require "zlua.nn.layers"

local muon = { moments = { "momentum_buffer", "exp_avg", "exp_avg_sq" } }

-- Newton-Schulz, with the quintic that pushes small singular values up the fastest.
local function orthogonalized(matrix, settings)
  local a, b, c = 3.4445, -4.7750, 2.0315
  local is_tall = matrix:size(1) > matrix:size(2)
  local x = (matrix / matrix:norm():maximum(1e-7)):to(settings.precision)
  if is_tall then x = x:transpose(1, 2) end
  for _ = 1, settings.ns_steps do
    local gram = x:matmul(x:transpose(1, 2))
    x = x * a + (gram * b + gram:matmul(gram) * c):matmul(x)
  end
  return (is_tall and x:transpose(1, 2) or x):to("float32")
end

local function toward(start, goal, weight) return start + (goal - start) * weight end

---@type zlua.Rule
local for_matrices = {
  state = { "momentum_buffer" },
  whole = true,
  update = function(weights, gradient, state, settings)
    local buffer = state.momentum_buffer
    buffer:copy_(toward(buffer, gradient, 1 - settings.momentum))
    local direction = settings.nesterov and toward(gradient, buffer, settings.momentum) or buffer
    local size = 0.2 * math.sqrt(math.max(weights:size(1), weights:size(2)))
    local change = orthogonalized(direction, settings) * (settings.lr * size)
    weights:copy_(weights * (1 - settings.lr * settings.weight_decay) - change)
  end,
}

---@type zlua.Rule
local adamw = {
  state = { "exp_avg", "exp_avg_sq" },
  whole = false,
  update = function(weights, gradient, state, settings)
    local beta1, beta2, step = settings.beta1, settings.beta2, settings.step
    state.exp_avg:copy_(toward(state.exp_avg, gradient, 1 - beta1))
    state.exp_avg_sq:copy_(toward(state.exp_avg_sq, gradient:square(), 1 - beta2))
    local spread = state.exp_avg_sq:sqrt() / math.sqrt(1 - beta2 ^ step) + settings.eps
    local change = state.exp_avg / spread * (settings.lr / (1 - beta1 ^ step))
    weights:copy_(weights * (1 - settings.lr * settings.weight_decay) - change)
  end,
}

local function is_embedding(module)
  local class = getmetatable(module)
  while class and class ~= layers.Embedding do
    class = getmetatable(class).__index
  end
  return class ~= nil
end

---Those of a model's embeddings and of its head, which is a module called `lm_head` or `head`.
---@param model zlua.Module
---@return table<zlua.Tensor, true>
function muon.outer_parameters(model)
  local outer = {}
  for name, module in model:named_modules() do
    local own_name = name:match("[^.]*$")
    if is_embedding(module) or own_name == "lm_head" or own_name == "head" then
      for _, parameter in module:named_parameters() do
        outer[parameter] = true
      end
    end
  end
  return outer
end

---@param model zlua.Module?
---@return fun(parameter: zlua.Tensor, group: zlua.ParameterGroup): zlua.Rule
function muon.chooser(model)
  local outer, known = {}, {}
  return function(parameter, group)
    if model and not known[parameter] then -- the model may have grown
      outer = muon.outer_parameters(model)
      for _, each in model:named_parameters() do
        known[each] = true
      end
    end
    local is_inner = parameter:dim() == 2 and not (outer[parameter] or group.adamw)
    return is_inner and for_matrices or adamw
  end
end

return muon
