-- A little text from a model of bytes, to show what it has learnt.
local check = require "zlua.check"
local inference = require "zlua.trainer.inference"
local native = require "zlua.native"
local z = require "zlua.tensor"

local temperature = 0.6

local function next_byte(model, window)
  local logits = model(z.tensor({ window }, { dtype = "int64" }))[1][-1]
  logits = logits:narrow(1, 1, math.min(256, #logits)):totable()
  local highest, total = math.max(unpack(logits)), 0
  for i, logit in ipairs(logits) do
    total = total + math.exp((logit - highest) / temperature)
    logits[i] = total
  end
  local target = z.rand(1):item() * total
  for i, running in ipairs(logits) do
    if running > target then return i - 1 end
  end
  return 0 -- the logits are not finite
end

-- The model may make any bytes, and a terminal would obey some of them.
local function printable(text)
  text = text:gsub("[\128-\255][\128-\191]*", function(character)
    local is_control = character:find("^\194[\128-\159]")
    if is_control or not native.json_encode(character) then return "?" end
  end)
  return (text:gsub("[^\t\n -~\128-\255]", "?"))
end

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
  while #bytes < length do
    local window = { unpack(bytes, math.max(1, #bytes - data.seq + 1)) }
    bytes[#bytes + 1] = inference(caller, model, next_byte, model, window)
  end
  return printable(string.char(unpack(bytes)))
end
