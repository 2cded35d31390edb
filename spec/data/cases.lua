-- The small data sets of spec/fixtures/data, whose model's ids are the bytes and four more.
local command = require "spec.support.command"
local z = require "zlua"

local cases = { folder = command.root .. "/spec/fixtures/data/" }

-- A loader of one epoch in order. A relative path is a case's.
function cases.open(paths, options)
  local whole = {}
  for i, path in ipairs(type(paths) == "table" and paths or { paths }) do
    whole[i] = path:find("^/") and path or cases.folder .. path
  end
  local all = { seq = 256, epochs = 1, shuffle = false, vocab_size = 264 }
  all.tokenizer = z.data.Tokenizer(cases.folder .. "model")
  for key, value in pairs(options or {}) do
    all[key] = value
  end
  return z.data.Loader(whole, all)
end

local added = { [256] = "<s>", [257] = "</s>", [258] = "<|im_start|>", [259] = "<|im_end|>" }

local function spell(id) return added[id] or string.char(id) end

local function add_examples(list, ids, labels, positions)
  local text = ""
  for at, id in ipairs(ids) do
    if at == 1 or positions and positions[at] == 0 then
      list[#list + 1], text = "", spell(id)
    end
    if labels[at] >= 0 then
      text = (text .. "«" .. spell(labels[at]) .. "»"):gsub("»«", "")
      list[#list] = text
    else
      text = text .. spell(ids[at + 1] or 0)
    end
  end
  while list[#list] == "" do -- padding
    list[#list] = nil
  end
end

-- The examples of all the steps, with what is labelled in «».
function cases.shown(data)
  local list = {}
  for step = 1, data.steps do
    for _, micro_batch in ipairs((data:micro_batches(step))) do
      local ids, labels, positions = micro_batch:read()
      for i = 1, ids:size(1) do
        add_examples(
          list,
          ids[i]:totable(),
          labels[i]:totable(),
          positions and positions[i]:totable()
        )
      end
    end
  end
  return list
end

-- Runs train.lua on the cases' model, in their folder.
function cases.train(line, options)
  local words = { "train.lua", "--model", "model" }
  for word in line:gmatch("%S+") do
    words[#words + 1] = word
  end
  options = options or {}
  options.cwd = cases.folder
  return command.zlua(words, options)
end

return cases
