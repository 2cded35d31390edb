-- What a job says about its data: the counts, and for --show-data the samples themselves.
local dist = require "zlua.dist"
local printable = require("zlua.trainer.printer").printable
local tokenizers = require "zlua.data.tokenizer"

local showing = {}

local function name_of(paths) return type(paths) == "table" and table.concat(paths, ", ") or paths end

---A line for the training data, and one for any validation data.
---@param job zlua.TrainingJob
---@return string
function showing.summary(job)
  local args = job.args
  local format = "%s: %s, in steps of %d x %d"
  local text = format:format(name_of(args.data), job.data:describe(), args.batch, args.seq)
  if not job.validation then return text end
  local name = name_of(args.val_data) or "what is held out"
  return ("%s\nvalidating on %s: %s"):format(text, name, job.validation:describe())
end

-- An id that the tokenizer lacks, or any if there is none and they are not bytes, shows as a number.
local function spell(model, id)
  local text = model.tokenizer
      and id < model.tokenizer:size()
      and tokenizers.spell(model.tokenizer, { id })
    or not model.tokenizer and model.vocab_size <= 256 and string.char(id)
  return text and text ~= "" and text or ("<%d>"):format(id)
end

local escapes = { ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t", ["\0"] = "\\0", ["\\"] = "\\\\" }

local function one_line(pieces)
  return printable((table.concat(pieces):gsub("[\n\r\t%z\\]", escapes)))
end

-- The inputs from `first` to `last`, and then the last one's label.
local function example_line(model, ids, labels, first, last)
  local pieces, is_marked = { spell(model, ids[first]) }, false
  for at = first, last do
    local is_label = labels[at] >= 0
    if is_label ~= is_marked then pieces[#pieces + 1] = is_label and "«" or "»" end
    pieces[#pieces + 1], is_marked = spell(model, is_label and labels[at] or ids[at + 1]), is_label
  end
  return one_line(pieces) .. "»"
end

local function print_sample(model, title, ids, labels, positions)
  local used, labelled = 0, 0
  for at, label in ipairs(labels) do
    if label >= 0 then
      used, labelled = at, labelled + 1
    end
  end
  print(("\n%s: %d inputs, %d labelled"):format(title, used, labelled))
  local first = 1
  for at = 1, used do
    if at == used or positions and positions[at + 1] == 0 then
      print(example_line(model, ids, labels, first, at))
      first = at + 1
    end
  end
end

-- Each prints the i-th sample of what a micro-batch has read.
local printers = {
  examples = function(model, number, i, ids, labels, positions)
    local own_positions = positions and positions[i]:totable()
    print_sample(model, "sample " .. number, ids[i]:totable(), labels[i]:totable(), own_positions)
  end,
  preferences = function(model, number, i, ids, labels)
    for side, name in ipairs { "chosen", "rejected" } do
      local row, title = 2 * (i - 1) + side, ("pair %d, %s"):format(number, name)
      print_sample(model, title, ids[row]:totable(), labels[row]:totable())
    end
  end,
  prompts = function(model, number, i, prompts)
    local pieces = {}
    for at, id in ipairs(prompts[i]) do
      pieces[at] = spell(model, id)
    end
    print(("\nprompt %d: %d tokens\n%s"):format(number, #pieces, one_line(pieces)))
  end,
}

---Prints the run's first samples on rank 0, an epoch's at most, with the labelled tokens in «».
---@param job zlua.TrainingJob with its model
function showing.samples(job)
  if dist.rank() ~= 0 then return end
  print(showing.summary(job))
  local wanted, shown = math.min(job.args.show_data, job.data.samples), 0
  for step = 1, job.data.steps or math.huge do
    for _, micro_batch in ipairs((job.data:micro_batches(step))) do
      local first, second, third = micro_batch:read()
      for i = 1, math.min(#micro_batch:samples(), wanted - shown) do
        shown = shown + 1
        printers[job.data.rows](job.model, shown, i, first, second, third)
      end
      if shown == wanted then return end
    end
  end
end

return showing
