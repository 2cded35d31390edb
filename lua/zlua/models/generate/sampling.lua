-- Choosing each row's next token, where the logits are. The host reads only the choices.
--
-- A uniform draw picks a place among the tokens in order of likelihood. It nearly always falls among
-- the first few, so only a row for which it does not is sorted further.
local files = require "zlua.io.files"
local native = require "zlua.native"
local z = require "zlua.tensor"

local first_look, widening = 64, 32
local coldest = 1e-30 -- below which a temperature is 0 in float32
local unresolved, not_finite = -1, -2

local function penalized(logits, texts, penalty)
  local longest, padded = 0, {}
  for _, text in ipairs(texts) do
    longest = math.max(longest, #text)
  end
  for row, text in ipairs(texts) do
    padded[row] = {}
    for i = 1, longest do
      padded[row][i] = text[i] or text[1]
    end
  end
  local ids = z.tensor(padded, { dtype = "int64" })
  local is_seen = z.zeros_like(logits):scatter_add(2, ids, z.ones(ids:shape())):gt(0)
  return z.where(is_seen, z.where(logits:lt(0), logits * penalty, logits / penalty), logits)
end

local function count(condition) return condition:sum(2, true) end

-- Looks at each row's `width` likeliest tokens.
local function draw(logits, uniforms, options, width)
  local best, ids = logits:topk(width)
  local highest, is_all = best:narrow(2, 1, 1), width >= math.min(options.top_k, logits:size(2))
  local function softened(values) return ((values - highest) / options.temperature):softmax(2) end
  local shares = is_all and softened(best) or softened(logits):gather(2, ids)
  local sums = shares:cumsum(2)
  -- With nothing to cut them off, it is one more than those looked at.
  local kept = options.top_p < 1 and count(sums:lt(options.top_p)) + 1 or count(sums:ge(0)) + 1
  if options.min_p > 0 then
    local likely = count(shares:ge(shares:narrow(2, 1, 1) * options.min_p))
    kept = kept:minimum(z.where(likely:eq(width), likely + 1, likely))
  end
  local is_cut = kept:le(is_all and width + 1 or width)
  kept = kept:clamp(1, width)
  local place = count(sums:le(uniforms * z.where(is_cut, sums:gather(2, kept - 1), 1)))
  local has_cuts = options.top_p < 1 or options.min_p > 0
  local is_known = has_cuts and is_cut or is_cut:logical_or(place:lt(width))
  local chosen = z.where(is_known, ids:gather(2, place:minimum(kept - 1)), unresolved)
  return z.where(sums:narrow(2, 1, 1):isfinite(), chosen, not_finite):flatten():totable()
end

local function likeliest(logits)
  local highest, ids = logits:max(2)
  return z.where(highest:isfinite(), ids, not_finite):totable()
end

local function sample(logits, uniforms, options)
  local most = math.min(options.top_k, logits:size(2))
  local draws = z.tensor(uniforms):unsqueeze(2)
  local first_width = most < logits:size(2) and most or math.min(most, first_look)
  local ids = draw(logits, draws, options, first_width)
  for row = 1, #ids do
    local width = first_width
    while ids[row] == unresolved or native.is_dry() and row == 1 and width < most do
      width = math.min(most, width * widening)
      ids[row] = draw(logits:narrow(1, row, 1), draws:narrow(1, row, 1), options, width)[1]
    end
  end
  return ids
end

---@param logits zlua.Tensor float32 [rows, vocabulary]
---@param texts integer[][] each row's ids so far
---@param uniforms number[] a draw for each row
---@param options zlua.Generation
---@return integer[] ids
---@return number[]? logprobs of those, as the model gives them, if the options ask
return function(logits, texts, uniforms, options)
  local penalty = options.repetition_penalty
  local scores = penalty ~= 1 and penalized(logits, texts, penalty) or logits
  local ids = options.temperature < coldest and likeliest(scores)
    or sample(scores, uniforms, options)
  for _, id in ipairs(ids) do
    if id == not_finite then files.refuse("the model's logits are not finite") end
  end
  if not options.logprobs then return ids end
  local index = z.tensor(ids, { dtype = "int64" }):unsqueeze(2)
  return ids, logits:log_softmax(2):gather(2, index):flatten():totable()
end
