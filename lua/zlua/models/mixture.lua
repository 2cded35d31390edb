-- A mixture of experts with a softmax router, its balancing loss, and a tally of its load.
local native = require "zlua.native"
local nn = require "zlua.nn"
local z = require "zlua.tensor"

local mixture = {}

---What a router made of a micro-batch.
---@class zlua.Routing
---@field probabilities zlua.Tensor float32 [batch, positions, experts]
---@field choices zlua.Tensor [batch, positions, active]

local Mixture = nn.Module:extend("Mixture")
mixture.Mixture = Mixture

---@param gate zlua.Module
---@param experts zlua.Module[]
---@param traits zlua.ExpertTraits
function Mixture:init(gate, experts, traits)
  self.gate, self.experts = gate, nn.Experts(experts)
  self.active, self.renormalizes, self.jitter =
    traits.active, traits.renormalize, traits.jitter or 0
end

---@param x zlua.Tensor [batch, positions, width]
---@return zlua.Tensor
---@return zlua.Routing
function Mixture:forward(x)
  if self.training and self.jitter > 0 then
    x = x * (z.rand(x:shape()) * (2 * self.jitter) + (1 - self.jitter)):to(x:dtype())
  end
  local probabilities = self.gate(x):to("float32"):softmax(-1)
  local weights, choices = probabilities:topk(self.active)
  if self.renormalizes then weights = weights / weights:sum(-1, true) end
  return self.experts(x, choices, weights), { probabilities = probabilities, choices = choices }
end

-- 1 for each token, and 0 for the padding after a sequence's last label.
local function token_mask(is_label)
  local labels = is_label:to("int64")
  return (labels:sum(2, true) - labels:cumsum(2) + labels):gt(0):to("float32"):unsqueeze(-1)
end

local function tokens_by_expert(routing, mask)
  local choices = routing.choices
  local chosen = z.zeros(routing.probabilities:shape())
    :scatter_add(3, choices, mask:expand(choices:shape()))
  return chosen:sum { 1, 2 }
end

-- By model, the tokens that each expert of each layer has had since they were last read.
local tallies = setmetatable({}, { __mode = "k" })

---Tallies a micro-batch's load if it is watched, and returns its balancing loss if the model has
---a coefficient for that. As in transformers, the layers' tokens are taken together.
---@param model zlua.Module
---@param routings zlua.Routing[]
---@param is_label zlua.Tensor bool [batch, positions]
---@return zlua.Tensor?
function mixture.balance(model, routings, is_label)
  local tally, coefficient = tallies[model], model.router_loss
  if not tally and coefficient == 0 then return nil end
  local mask, counts, sums = token_mask(is_label), {}, {}
  for i, routing in ipairs(routings) do
    counts[i] = tokens_by_expert(routing, mask)
    sums[i] = coefficient > 0 and (routing.probabilities * mask):sum { 1, 2 } or nil
  end
  local load = z.stack(counts)
  if tally then
    tally.counts = load:to("int64") * (native.is_stand_in() and 0 or 1) + (tally.counts or 0)
  end
  if coefficient == 0 then return nil end
  local rows = (mask:sum() * #routings):maximum(1)
  return (load:sum(1) * z.stack(sums):sum(1)):sum() / rows:square() * (coefficient * load:size(2))
end

---From now on, `model:loss` tallies the load in training.
---@param model zlua.Module
function mixture.watch(model) tallies[model] = {} end

---Collective. The load since the last call.
---@param model zlua.Module
---@param group zlua.ProcessGroup the ranks that take different samples
---@return number? busiest the most tokens that an expert had, over its layer's mean
---@return integer? idle how many experts had none
function mixture.take_load(model, group)
  local counts = tallies[model] and tallies[model].counts
  if not counts then return nil, nil end
  tallies[model] = {}
  local layers, experts = unpack(counts:shape())
  local all = native.gather_numbers(group, counts:flatten():totable(), "sum the experts' loads")
  local busiest, idle = 0, 0
  for layer = 0, layers - 1 do
    local most, total = 0, 0
    for expert = 1, experts do
      local count = 0
      for at = layer * experts + expert, #all, layers * experts do
        count = count + all[at]
      end
      most, total, idle = math.max(most, count), total + count, idle + (count == 0 and 1 or 0)
    end
    busiest = math.max(busiest, most * experts / math.max(total, 1))
  end
  return busiest, idle
end

return mixture
