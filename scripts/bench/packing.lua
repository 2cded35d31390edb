-- The packing suite: one epoch of chats, as train.lua takes them with and without --pack.
local files = require "zlua.io.files"
local native = require "zlua.native"

local packing = {}

-- Log-normal, as the lengths of real turns are.
local function turn_length(median)
  local normal = math.sqrt(-2 * math.log(1 - math.random())) * math.cos(2 * math.pi * math.random())
  return math.ceil(median * math.exp(0.8 * normal))
end

---Writes chats of one or two questions and answers, as ids, so that no tokenizer is needed.
---@param path string
---@param count integer
---@param vocabulary integer
function packing.write_chats(path, count, vocabulary)
  math.randomseed(1)
  local lines = {}
  for i = 1, count do
    local ids, labels = {}, {}
    for turn = 1, math.random() < 0.25 and 4 or 2 do
      local is_answer = turn % 2 == 0
      for _ = 1, turn_length(is_answer and 50 or 25) do
        ids[#ids + 1] = math.floor(vocabulary ^ math.random()) - 1
        labels[#ids] = is_answer and ids[#ids] or -100
      end
    end
    lines[i] = native.json_encode { input_ids = ids, labels = labels } .. "\n"
  end
  files.write_text(path, table.concat(lines))
end

---@param metrics_path string
---@param output string of train.lua
---@return bench.Run run without its peak
function packing.read_run(metrics_path, output)
  local seconds, labelled = 0, 0
  for line in io.lines(metrics_path) do
    local step = assert(native.json_decode(line))
    seconds, labelled = seconds + step.seconds, labelled + step.tokens_per_second * step.seconds
  end
  local padding = output:match("packed into [^\n]- padding")
  return { losses = {}, seconds = { seconds }, peak = 0, labelled = labelled, note = padding }
end

return packing
