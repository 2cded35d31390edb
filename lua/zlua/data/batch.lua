-- Samples as tensors. An example is a list of ids, in which those that are labels have a top bit.
local native = require "zlua.native"
local z = require "zlua.tensor"

local label_bit, ignored = 2 ^ 31, -100
local width_multiple = 8
local most_listed = 2 ^ 15 -- tokens in Lua's tables at once, which are outside the budget

local batch = { label_bit = label_bit, ignored = ignored }

---The ids and labels of packed samples, which a model refuses without their positions.
---@type table<zlua.Tensor, true>
batch.is_packed = setmetatable({}, { __mode = "k" })

-- An example's last token is only a label, so the next example takes its place. Each token of
-- padding is an example of its own, which costs attention nothing.
local function lay_out(examples, width)
  local ids, labels, positions, at = {}, {}, {}, 0
  for _, words in ipairs(examples) do
    for i = 1, #words - 1 do
      local following = words[i + 1]
      at = at + 1
      ids[at], positions[at] = words[i] % label_bit, i - 1
      labels[at] = following >= label_bit and following - label_bit or ignored
    end
  end
  for i = at + 1, width do
    ids[i], labels[i], positions[i] = 0, ignored, 0
  end
  local last = examples[#examples]
  if at < width then ids[at + 1] = last[#last] % label_bit end
  return ids, labels, positions
end

---@param source zlua.Samples
---@param chosen integer[]
---@param seq integer
---@param is_paired boolean whether a sample's two examples have a row each
---@return zlua.Tensor ids
---@return zlua.Tensor labels
---@return zlua.Tensor? positions
function batch.read(source, chosen, seq, is_paired)
  if source.read then return source.read(chosen) end
  local widest = native.is_dry() and source.widest or 0 -- a plan must fit them all
  for _, sample in ipairs(chosen) do
    widest = math.max(widest, (source.size(sample)))
  end
  local width = math.min(seq, math.ceil(widest / width_multiple) * width_multiple)
  local results = source.is_packed and { {}, {}, {} } or { {}, {} }
  local at_once = math.ceil(most_listed / width)
  for first = 1, #chosen, at_once do
    local lists = { {}, {}, {} }
    for i = first, math.min(first + at_once - 1, #chosen) do
      local examples = source.examples(chosen[i])
      for _, own in ipairs(is_paired and { { examples[1] }, { examples[2] } } or { examples }) do
        local row = #lists[1] + 1
        lists[1][row], lists[2][row], lists[3][row] = lay_out(own, width)
      end
    end
    for i, tensors in ipairs(results) do
      tensors[#tensors + 1] = z.tensor(lists[i], { dtype = "int64" })
    end
  end
  for i, tensors in ipairs(results) do
    results[i] = #tensors == 1 and tensors[1] or z.cat(tensors)
  end
  if source.is_packed then
    batch.is_packed[results[1]], batch.is_packed[results[2]] = true, true
  end
  return results[1], results[2], results[3]
end

return batch
