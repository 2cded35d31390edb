-- What a line prints. Rank 0's appears as it is written. The others' is held until the line ends,
-- and shown only where it differs.
local native = require "zlua.native"

local function labelled(ranks, text)
  local label = ("rank%s %s:"):format(ranks[2] and "s" or "", table.concat(ranks, ", "))
  return label .. (text:find("\n.") and "\n" or " ") .. text:gsub("\n?$", "\n", 1)
end

-- Each distinct text once, with its ranks unless that is all of them, but for those like `shown`.
local function merge(texts, shown, key_of)
  local ranks_of, firsts = {}, {}
  for i, text in ipairs(texts) do
    local key = key_of and key_of(text) or text
    if not ranks_of[key] then
      ranks_of[key] = {}
      firsts[#firsts + 1] = { text = text, ranks = ranks_of[key] }
    end
    table.insert(ranks_of[key], i - 1)
  end
  local merged = {}
  for _, first in ipairs(firsts) do
    if first.text ~= "" and first.text ~= shown then
      merged[#merged + 1] = firsts[2] and labelled(first.ranks, first.text) or first.text
    end
  end
  return merged
end

-- Tracebacks hold addresses, which differ between ranks.
local function first_line(text) return text:match("[^\n]*") end

local held = {}

local function hold_output(is_first)
  local write = io.write
  local function emit(...)
    if io.output() ~= io.stdout then return write(...) end
    for i = 1, select("#", ...) do
      local value = select(i, ...)
      if type(value) ~= "string" and type(value) ~= "number" then return write(value) end -- raises
      held[#held + 1] = value
    end
    return is_first and write(...) or io.stdout
  end
  rawset(io, "write", emit)
  rawset(_G, "print", function(...)
    local texts = {}
    for i = 1, select("#", ...) do
      texts[i] = tostring((select(i, ...)))
    end
    held[#held + 1] = table.concat(texts, "\t") .. "\n"
    if is_first then io.stdout:write(held[#held]) end
  end)
end

---@param host zlua.ReplHost
---@return fun(values: string, problem: string?) report collective; ends a line
local function output(host)
  local rank, size = native.process_group():rank(), native.process_group():size()
  if size > 1 then hold_output(rank == 0) end

  local function gather(text)
    local texts = {}
    for root = 0, size - 1 do
      texts[root + 1] = host.share(text, root)
    end
    return texts
  end

  return function(values, problem)
    local printed = gather(table.concat(held))
    held = {}
    local all_values, problems = gather(values), gather(problem and problem .. "\n" or "")
    if rank > 0 then return end
    io.stdout:write(table.concat(merge(printed, printed[1])), table.concat(merge(all_values)))
    io.stdout:flush()
    for _, text in ipairs(merge(problems, nil, first_line)) do
      native.notify((text:gsub("^(ranks? [%d, ]+:)\n", "%1 "):gsub("\n$", "")))
    end
  end
end

return output
