-- Compares the gradients that backward gives with finite differences.
local check = require "zlua.base.check"
local native = require "zlua.native"
local z = require "zlua"

local caller = "assert.gradients"
local rounding = 2 ^ -21 -- of a float32 result, after a few ops
local golden = (math.sqrt(5) - 1) / 2

local function flatten(values, list)
  if type(values) ~= "table" then values = { values } end
  for _, value in ipairs(values) do
    if type(value) == "table" then
      flatten(value, list)
    else
      list[#list + 1] = value
    end
  end
  return list
end

-- The weights of the sum that is differentiated. Equal ones would give a softmax no gradient.
local function weight(position) return (position * golden % 1) * 4 - 2 end

local function whole(tensor)
  if tensor:spec():is_shard() then tensor = tensor:redistribute(z.dist.Replicate()) end
  return tensor:detach():clone()
end

local function needs_gradient(value) return native.role(value) and value:requires_grad() end

-- Calls `fn` on copies of the inputs, with the same random numbers each time. Returns the outputs
-- that have a gradient, and the copies.
local function call(problem)
  local copies, outputs = {}, {}
  for i, input in ipairs(problem.inputs) do
    copies[i] = needs_gradient(input) and whole(input):requires_grad(true) or input
  end
  native.set_random_state(problem.random_state)
  for _, output in ipairs(flatten({ problem.fn(unpack(copies)) }, {})) do
    if needs_gradient(output) then outputs[#outputs + 1] = output end
  end
  return outputs, copies
end

-- The weighted sum of the outputs, in double precision, and the size of its rounding error.
local function evaluate(problem)
  local values, sum, squares = {}, 0, 0
  for _, output in ipairs((call(problem))) do
    flatten(whole(output):totable(), values)
  end
  for position, value in ipairs(values) do
    sum, squares = sum + weight(position) * value, squares + (weight(position) * value) ^ 2
  end
  return sum, rounding * math.sqrt(squares)
end

local function run_backward(problem)
  local outputs, copies = call(problem)
  if not outputs[1] then check.fail("%s: no result depends on a tensor with a gradient", caller) end
  local position = 0
  for i, output in ipairs(outputs) do
    local weights = {}
    for j = 1, output:numel() do
      weights[j] = weight(position + j)
    end
    position = position + #weights
    local incoming = z.tensor(weights):reshape(output:shape())
    output:backward(incoming:redistribute(output:spec()), { retain_graph = i < #outputs })
  end
  return copies
end

-- Gives each leaf its `gradient`. A hook takes a parameter's, and lets zeros through.
local function find_gradients(problem, leaves)
  local hooks = {}
  for _, leaf in ipairs(leaves) do
    hooks[#hooks + 1] = not leaf.slot
        and leaf.tensor:hook(function(gradient)
          leaf.gradient = leaf.gradient and leaf.gradient + gradient or gradient:clone()
          return gradient:clone():fill_(0)
        end)
      or nil
  end
  local ok, copies = pcall(run_backward, problem)
  for _, hook in ipairs(hooks) do
    hook:remove()
  end
  if not ok then error(copies, 0) end
  for _, leaf in ipairs(leaves) do
    if leaf.slot then leaf.gradient = copies[leaf.slot]:grad() end
  end
end

local function write(tensor, values) tensor:copy_(values:redistribute(tensor:spec())) end

-- The slope towards a nearby value of one element.
local function slope(problem, tensor, original, element, step)
  local moved = original:clone()
  moved:view(-1)[element]:add_(step)
  step = moved:view(-1)[element]:item() - original:view(-1)[element]:item()
  write(tensor, moved)
  local ok, sum = pcall(evaluate, problem)
  write(tensor, original)
  if not ok then error(sum, 0) end
  return (sum - problem.sum) / step
end

local function subscripts(shape, element)
  local text, rest = "", element - 1
  for dim = #shape, 1, -1 do
    text, rest = ("[%d]%s"):format(rest % shape[dim] + 1, text), math.floor(rest / shape[dim])
  end
  return text
end

local function difference(problem, leaf)
  local original, count = whole(leaf.tensor), leaf.tensor:numel()
  local gradient = leaf.gradient and flatten(whole(leaf.gradient):totable(), {}) or {}
  local elements, largest = {}, 0
  for i = 1, math.min(count, problem.elements) do
    elements[i] = count <= problem.elements and i or math.floor(i * golden % 1 * count) + 1
  end
  -- A sample may miss the few rows of an embedding that were used.
  for element, value in ipairs(gradient) do
    if not (math.abs(value) <= largest) then -- luacheck: ignore 581 (NaN counts)
      largest = math.abs(value)
      if count > problem.elements then elements[1] = element end
      if value ~= value then break end
    end
  end
  for _, element in ipairs(elements) do
    local found = gradient[element] or 0
    local step = problem.step * math.max(1, math.abs(original:view(-1)[element]:item()))
    local left = slope(problem, leaf.tensor, original, element, -step)
    local right = slope(problem, leaf.tensor, original, element, step)
    -- Near a kink, such as ReLU's, the true gradient is anywhere between the two slopes.
    local allowed = math.abs(right - left) / 2 + problem.noise / step
    allowed = allowed + (largest < math.huge and problem.tolerance * largest or 0)
    local agrees = math.abs(found - (left + right) / 2) <= allowed and allowed < math.huge
    if not agrees then
      local format = "at %s%s: backward gives %.6g, and finite differences give %.6g"
      local place = subscripts(original:shape(), element)
      return format:format(leaf.name, place, found, (left + right) / 2)
    end
  end
end

local function find_leaves(fn, inputs)
  local leaves = {}
  for slot, input in ipairs(inputs) do
    if needs_gradient(input) then
      leaves[#leaves + 1] = { name = "input " .. slot, tensor = input:detach(), slot = slot }
    end
  end
  if type(fn) == "table" and fn.named_parameters then
    for name, parameter in fn:named_parameters() do
      if parameter:requires_grad() then
        leaves[#leaves + 1] = { name = name, tensor = parameter }
      end
    end
  end
  if not leaves[1] then
    check.fail("%s: nothing to check; give an input with :requires_grad(true), or a module", caller)
  end
  for _, leaf in ipairs(leaves) do
    if leaf.tensor:dtype() ~= "float32" then
      check.fail(
        "%s: %s is %s, and only float32 is precise enough",
        caller,
        leaf.name,
        leaf.tensor:dtype()
      )
    end
  end
  return leaves
end

---Describes the first element whose gradient is wrong, if there is one.
---@param fn function|zlua.Module
---@param inputs any[] its arguments
---@param options { tolerance: number?, step: number?, elements: integer? }?
---@return string?
return function(fn, inputs, options)
  options = check.options(options, caller, "tolerance", "step", "elements")
  local problem = {
    fn = check.callable(fn, caller, "the first argument"),
    inputs = check.that(type(inputs) == "table", inputs, caller, "the inputs", "a list"),
    tolerance = check.number(options.tolerance or 1e-3, caller, "tolerance", 0),
    step = check.number(options.step or (2 ^ -9), caller, "step", 1e-6),
    elements = check.integer(options.elements or 32, caller, "elements", 1),
    random_state = native.random_state(),
  }
  local leaves = find_leaves(fn, inputs)
  find_gradients(problem, leaves)
  problem.sum, problem.noise = evaluate(problem)
  for _, leaf in ipairs(leaves) do
    local text = difference(problem, leaf)
    if text then return text end
  end
end
