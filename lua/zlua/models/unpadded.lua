-- A padded batch as one packed sequence, so that no work is spent on the padding.
local ignored = require("zlua.data.batch").ignored
local native = require "zlua.native"
local z = require "zlua.tensor"

-- Up to each row's last label. A plan is for a batch with no padding.
local function lengths_of(is_label)
  local rows, width = is_label:size(1), is_label:size(2)
  local lengths = (is_label * z.arange(1, width + 1)):max(2):totable()
  for row = 1, native.is_dry() and rows or 0 do
    lengths[row] = width
  end
  lengths[1] = math.max(lengths[1], 1)
  return lengths
end

---Calls `fn` on the tokens that matter, and lays what it gives for each out as the labels are.
---@param ids zlua.Tensor [batch, positions]
---@param labels zlua.Tensor
---@param fn fun(ids: zlua.Tensor, labels: zlua.Tensor, positions: zlua.Tensor): zlua.Tensor all [1, tokens]
---@return zlua.Tensor values with 0 where there is no label
return function(ids, labels, fn)
  local is_label = labels:ne(ignored)
  local lists, starts, total = { {}, {}, {} }, {}, 0
  for row, length in ipairs(lengths_of(is_label)) do
    lists[1][row], lists[2][row] = ids[row]:narrow(1, 1, length), labels[row]:narrow(1, 1, length)
    lists[3][row], starts[row], total = z.arange(length), { total }, total + length
  end
  for i, list in ipairs(lists) do
    lists[i] = z.cat(list):unsqueeze(1)
  end
  local values = fn(unpack(lists)):reshape(total, 1)
  local places = (z.tensor(starts, { dtype = "int64" }) + z.arange(ids:size(2))):minimum(total - 1)
  return z.where(is_label, z.embedding(places, values):squeeze(3), 0)
end
