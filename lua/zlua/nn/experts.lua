-- A layer whose rows each go through a few of its modules. The ranks agree on which modules any of
-- them needs, and all call those in order, with no rows if need be.
local autograd = require "zlua.tensor.autograd"
local check = require "zlua.base.check"
local execution = require "zlua.execution"
local Module = require("zlua.nn.module").Module
local native = require "zlua.native"
local parts = require "zlua.nn.parts"
local wave = require "zlua.execution.wave"
local z = require "zlua.tensor"

local caller = "nn.Experts"
local experts = {}

local Experts = Module:extend("Experts")
experts.Experts, Experts._is_routed = Experts, true

---@param modules zlua.Module[] each takes [rows, inputs], with any number of rows, 0 included
function Experts:init(modules)
  check.that(parts.is_module(self), self, caller, "self", "a layer")
  local is_list = type(modules) == "table" and not getmetatable(modules) and modules[1]
  check.that(is_list, modules, caller, "the experts", "a list of modules")
  local count = 0
  for _ in pairs(modules) do -- so that a gap or a name is refused, and not passed over
    count = count + 1
  end
  for i = 1, count do
    check.that(parts.is_module(modules[i]), modules[i], caller, "expert " .. i, "a module")
    self[i] = modules[i]
  end
end

-- For each sharded layer, its experts' parameters. It only guides prefetching.
local placed = setmetatable({}, { __mode = "k" })

local function each_layer(model, visit)
  for _, module in model:named_modules() do
    if module._is_routed then visit(module) end
  end
end

---The expert that each of a model's parameters belongs to, if any.
---@param model zlua.Module
---@return table<zlua.Tensor, zlua.Module>
function experts.owners(model)
  local owners = {}
  each_layer(model, function(layer)
    for _, expert in ipairs(layer) do
      for _, parameter in ipairs(expert:parameters()) do
        owners[parameter] = expert
      end
    end
  end)
  return owners
end

---Keeps a sharded model's experts from being fetched ahead, until they have been chosen.
---@param model zlua.Module
function experts.withhold(model)
  each_layer(model, function(layer)
    placed[layer] = {}
    for number, expert in ipairs(layer) do
      placed[layer][number] = expert:parameters()
      native.withhold(placed[layer][number], true)
    end
  end)
end

local function withhold(layer, routes, withheld)
  for number, parameters in ipairs(placed[layer] or {}) do
    if routes.is_needed[number] then native.withhold(parameters, withheld) end
  end
end

local function is_sharded(value) return native.role(value) ~= nil and native.is_sharded(value) end

local function fellow_users(layer)
  if native.process_group():size() == 1 then return nil end
  for _, expert in ipairs(layer) do
    if parts.has_parameter(expert, is_sharded) then
      for _, parameter in ipairs(expert:parameters()) do
        if native.is_sharded(parameter) then return native.fellow_users(parameter) end
      end
    end
  end
end

---@class zlua.Routes
---@field taken zlua.Tensor the row of each choice, in order of expert
---@field places zlua.Tensor [rows, choices] where each choice is in that order
---@field counts integer[] this rank's rows for each expert
---@field is_needed table<integer, true> by any rank

---@param layer zlua.Module
---@param choices zlua.Tensor
---@return zlua.Routes
local function find_routes(layer, choices)
  local taken, places, counts = native.route(choices, #layer)
  local group, is_needed = fellow_users(layer), {}
  local purpose = ("agree on which of %d experts are needed"):format(#layer)
  for i, count in ipairs(group and native.gather_numbers(group, counts, purpose) or counts) do
    if count > 0 or native.is_dry() then is_needed[(i - 1) % #layer + 1] = true end
  end
  if not next(is_needed) then is_needed[1] = true end -- which gives the result its width
  return { taken = taken, places = places, counts = counts, is_needed = is_needed }
end

local function check_output(output, number, count, earlier)
  local is_matrix, width = native.role(output) and output:dim() == 2, earlier and earlier:size(2)
  if is_matrix and output:size(1) == count and output:size(2) == (width or output:size(2)) then
    return output
  end
  local found = native.role(output) and "[" .. table.concat(output:shape(), ", ") .. "]"
  local format = "%s: expert %d was given %d rows, and must return [%d, %s], not %s"
  check.fail(format, caller, number, count, count, width or "outputs", found or type(output))
end

local function run_experts(layer, rows, routes)
  local sorted, outputs, first = z.embedding(routes.taken, rows), {}, 1
  local carried, draws = native.carried(), native.fork_draws()
  for number, expert in ipairs(layer) do
    local count = routes.counts[number]
    if routes.is_needed[number] then
      native.take_fork(draws, number)
      local output = expert(sorted:narrow(1, first, count))
      outputs[#outputs + 1] = check_output(output, number, count, outputs[1])
    else
      wave.pass_over(carried, expert)
    end
    first = first + count
  end
  native.take_fork(draws)
  return z.cat(outputs)
end

local function weighted_sums(layer, rows, routes, weights)
  local outputs = run_experts(layer, rows, routes)
  local dtype = outputs:dtype()
  return (z.embedding(routes.places, outputs) * weights:to(dtype)):sum(2):to(dtype)
end

-- Apart from the call, whose tensors these closures would otherwise keep alive.
local function backward_events(layer, routes)
  routes = { is_needed = routes.is_needed }
  local function enter()
    withhold(layer, routes, false)
    for number, expert in ipairs(layer) do
      if not routes.is_needed[number] then native.give_zero_gradients(expert:parameters()) end
    end
  end
  return enter, function() withhold(layer, routes, true) end
end

local function check_shapes(x, choices, weights)
  local leading = table.concat(check.tensor(x, caller, "the input"):shape(), ", ", 1, x:dim() - 1)
  local shape = check.tensor(choices, caller, "the choices"):shape()
  local text = table.concat(shape, ", ")
  if x:dim() == 0 or #shape ~= x:dim() or table.concat(shape, ", ", 1, #shape - 1) ~= leading then
    local format = "%s: an input of [%s] needs a list of choices for each row, not [%s]"
    check.fail(format, caller, table.concat(x:shape(), ", "), text)
  end
  if not x:dtype():find("float") then
    check.fail("%s: the input must hold floats, not %s", caller, x:dtype())
  end
  local found = table.concat(check.tensor(weights, caller, "the weights"):shape(), ", ")
  if found ~= text then
    check.fail("%s: the weights must have the choices' shape, [%s], not [%s]", caller, text, found)
  end
  return shape
end

---Collective, if the experts are sharded.
---@param x zlua.Tensor [..., inputs]
---@param choices zlua.Tensor int64 [..., k], each row's experts, from 0
---@param weights zlua.Tensor [..., k]
---@return zlua.Tensor sums [..., outputs] of each row's experts' results, by those weights
function Experts:forward(x, choices, weights)
  check.that(parts.is_module(self), self, caller, "self", "a layer")
  local shape, count = check_shapes(x, choices, weights), 1
  local each = table.remove(shape)
  for _, size in ipairs(shape) do
    count = count * size
  end
  local routes = autograd.once(find_routes, self, choices:reshape(count, each))
  local rows, factors = x:reshape(count, x:size(-1)), weights:reshape(count, each, 1)
  withhold(self, routes, false)
  local mark = native.enter_span(backward_events(self, routes))
  local sums = execution.within(mark, weighted_sums, self, rows, routes, factors)
  withhold(self, routes, true)
  shape[#shape + 1] = sums:size(2)
  return sums:reshape(shape)
end

return experts
