-- A little text from a model of bytes, to show what it has learnt.
local check = require "zlua.base.check"
local generate = require "zlua.models.generate"
local native = require "zlua.native"
local printer = require "zlua.trainer.printer"

---Collective. Goes on from the start of the first step's first sample.
---@param model zlua.Module
---@param data zlua.Loader of text
---@param length integer in bytes
---@return string
return function(model, data, length)
  local caller = "z.trainer.sample"
  check.that(type(data) == "table" and data.is_text, data, caller, "the data", "a loader of text")
  check.integer(length, caller, "the length", 1, 4096)
  local first = data:micro_batches(1)[1]:read()[1]
  local bytes = first:narrow(1, 1, math.min(16, data.seq, length)):totable()
  local options = { temperature = 0.6, stop = {} }
  for _ = 1, native.is_dry() and 2 or length do -- the second window is the longest
    if #bytes >= length then break end
    collectgarbage() -- a plan saw only two windows, and the least budget has no room for more garbage
    -- The model has learnt no more positions than a sample has.
    local window = { unpack(bytes, math.max(1, #bytes - math.ceil(data.seq / 2) + 1)) }
    options.tokens, options.seed = math.min(length - #bytes, data.seq - #window + 1), #bytes
    for _, id in ipairs(generate(model, window, options)) do
      bytes[#bytes + 1] = id < 256 and id or ("?"):byte()
    end
  end
  return printer.printable(string.char(unpack(bytes)))
end
