-- Examples that share samples. Which go together is kept in the cache: each sample's examples by
-- number, and then an index of four words for each sample, as in examples.lua.
local cache = require "zlua.data.cache"
local files = require "zlua.io.files"
local native = require "zlua.native"
local wording = require "zlua.base.wording"

local most_at_once, bytes_for_each = 2 ^ 14, 256 -- examples, which bounds the memory
local entry_words = 4

-- The place of the largest width that fits, or 0. `widths` rise.
local function largest_within(widths, room)
  local low, high = 0, #widths
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if widths[middle] <= room then
      low = middle
    else
      high = middle - 1
    end
  end
  return low
end

-- The place of the width to add next: the largest that fits, unless that leaves a gap which nothing
-- fills, and two others would leave less.
local function choose(widths, waiting, room)
  local best = largest_within(widths, room)
  if best == 0 or room - widths[best] >= widths[1] then return best end
  local gap, low, high = room - widths[best], 1, best
  while gap > 0 and (low < high or low == high and #waiting[widths[low]] > 1) do
    local left = room - widths[low] - widths[high]
    if left >= 0 and left < gap then
      best, gap = high, left
    end
    if left >= 0 then
      low = low + 1
    else
      high = high - 1
    end
  end
  return best
end

-- Lists of examples. Each starts with the widest that is left, which is the hardest to place.
local function fill(widths, waiting, seq)
  local samples = {}
  while #widths > 0 do
    local sample, room, place = {}, seq, #widths
    while place > 0 do
      local width = widths[place]
      sample[#sample + 1], room = table.remove(waiting[width]), room - width
      if #waiting[width] == 0 then table.remove(widths, place) end
      place = choose(widths, waiting, room)
    end
    table.sort(sample)
    samples[#samples + 1] = sample
  end
  table.sort(samples, function(a, b) return a[1] < b[1] end)
  return samples
end

-- A round takes examples from all over the data, which may be sorted by length or by subject.
local function pack_round(source, seq, first, stride)
  local widths, waiting = {}, {}
  for example = first, source.samples - 1, stride do
    local width = source.size(example)
    if not waiting[width] then
      widths[#widths + 1], waiting[width] = width, {}
    end
    table.insert(waiting[width], example)
  end
  table.sort(widths)
  return fill(widths, waiting, seq)
end

local function pack(source, seq, write, write_index)
  local counts, start = { samples = 0, used = 0, widest = 0 }, 0
  local rounds = math.ceil(source.samples / most_at_once)
  for round = 0, rounds - 1 do
    files.make_way("packing", bytes_for_each * math.ceil(source.samples / rounds))
    for _, sample in ipairs(pack_round(source, seq, round, rounds)) do
      local width, labelled = 0, 0
      for _, example in ipairs(sample) do
        local inputs, labels = source.size(example)
        width, labelled = width + inputs, labelled + labels
      end
      write(native.pack_words(sample))
      write_index(native.pack_words { start, #sample, width, labelled })
      start, counts.samples = start + #sample, counts.samples + 1
      counts.used, counts.widest = counts.used + width, math.max(counts.widest, width)
    end
  end
  return counts
end

---@param source zlua.Examples
---@param seq integer
---@return zlua.Samples
return function(source, seq)
  local words, summary = cache.open(
    {},
    { "packed", source.digest(), seq },
    function(write, write_index) return pack(source, seq, write, write_index) end
  )
  local counts, digest = summary.counts, native.digest_text(source.digest() .. summary.body)
  local function entry(sample)
    return unpack(files.need(words:list(source.samples + sample * entry_words, entry_words)))
  end
  local filling = ("packed into %s with %.1f%% padding"):format(
    wording.count(counts.samples, "sample"),
    100 * (1 - counts.used / (counts.samples * seq))
  )
  return {
    tokens = source.tokens,
    samples = counts.samples,
    widest = counts.widest,
    is_packed = true,
    description = source.describe_with(filling),
    digest = function() return digest end,
    contents = function() return digest end,
    size = function(sample) return select(3, entry(sample)) end,
    examples = function(sample)
      local start, count = entry(sample)
      local examples = {}
      for i, example in ipairs(files.need(words:list(start, count))) do
        examples[i] = source.examples(example)[1]
      end
      return examples
    end,
  }
end
