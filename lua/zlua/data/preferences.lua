-- Samples from rows that prefer one answer to another. They are tokenized as trl does it: an answer
-- is all that follows the prompt, and both answers follow the same ids.
--
-- In the cache a sample is two runs as examples.lua has them, the chosen one first.
local files = require "zlua.io.files"
local json = require "zlua.io.json"
local native = require "zlua.native"
local open_rows = require "zlua.data.row_cache"
local rows = require "zlua.data.rows"
local wording = require "zlua.base.wording"

local word_bytes = 4

local preferences = {}

local function common_length(a, b)
  local length = 0
  while length < #a and a:byte(length + 1) == b:byte(length + 1) do
    length = length + 1
  end
  return length
end

-- The prompt is what both begin with, up to the end of a character and without a last space.
local function split_texts(chosen, rejected)
  local length = common_length(chosen, rejected)
  while length > 0 and chosen:find("^[\128-\191]", length + 1) do
    length = length - 1
  end
  if chosen:sub(length, length) == " " then length = length - 1 end
  return { chosen:sub(1, length), chosen:sub(length + 1), rejected:sub(length + 1) }
end

local function split_chats(chosen, rejected)
  local prompt = { messages = json.list(), tools = chosen.tools }
  for i = 1, math.min(#chosen.messages, #rejected.messages) - 1 do
    if json.encode(chosen.messages[i]) ~= json.encode(rejected.messages[i]) then break end
    prompt.messages[i] = chosen.messages[i]
  end
  for _, whole in ipairs { chosen, rejected } do
    local first = whole.messages[#prompt.messages + 1]
    if not (prompt.messages[1] and first and first.role == "assistant") then
      files.refuse(
        '"chosen" and "rejected" must be the same chat up to an answer of the assistant\'s'
      )
    end
  end
  return { prompt, chosen, rejected }
end

local function is_whole(chat)
  for _, message in ipairs(chat and chat.messages or {}) do
    if message.role ~= "system" then return message.role == "user" end
  end
end

-- Many data sets have whole chats, and repeat their first request as a "prompt".
local function read(field)
  local chosen, rejected = rows.read_chat(field, "chosen"), rows.read_chat(field, "rejected")
  if chosen and rejected and (field("prompt") == nil or is_whole(chosen)) then
    return split_chats(chosen, rejected)
  elseif field("prompt") ~= nil then
    return { rows.read_prompted(field, "chosen", "rejected") }
  elseif type(field("chosen")) ~= "string" or type(field("rejected")) ~= "string" then
    files.refuse('with no "prompt", "chosen" and "rejected" must both be chats, or both strings')
  end
  return split_texts(field("chosen"), field("rejected"))
end

local layouts = { needs = '"chosen" and "rejected"', { "chosen", "rejected", read = read } }

-- The ends of the answers go, as in trl. So does the start of a prompt that would leave them nothing.
local function write_pair(job, wholes, prompt, place)
  local counts, room = job.counts, job.options.seq + 1
  local lengths = { #wholes[1] / word_bytes, #wholes[2] / word_bytes }
  local longest = math.max(unpack(lengths))
  prompt = math.max(prompt, 1) -- nothing predicts the first token
  if math.min(unpack(lengths)) <= prompt then
    counts.dropped = counts.dropped + 1
    return
  end
  local skipped = prompt < room and 0
    or prompt - room + math.min(longest - prompt, math.floor(room / 2))
  for side, whole in ipairs(wholes) do
    local length = math.min(lengths[side] - skipped, room)
    local ids = whole:sub(skipped * word_bytes + 1, (skipped + length) * word_bytes)
    local words, highest = native.label_words(ids, { prompt - skipped, length })
    job.encoder:check({ highest }, place)
    job.write(words, length - prompt + skipped)
    counts.labelled = counts.labelled + length - prompt + skipped
    counts.longest = math.max(counts.longest, length)
  end
  counts.samples, counts.cut = counts.samples + 1, counts.cut + (longest > room and 1 or 0)
end

local function add_texts(job, texts)
  return function(place)
    local wholes = {}
    for side = 1, 2 do
      job.encoder:add({ texts[1], texts[1 + side] }, place, function(pieces)
        job.encoder:add_ends(pieces)
        wholes[side] = table.concat(pieces)
        if side == 2 then write_pair(job, wholes, #pieces[1] / word_bytes, place) end
      end)
    end
  end
end

local function add_chats(job, chats)
  local texts = {}
  for i, chat in ipairs(chats) do
    texts[i] = job.render({ messages = chat.messages, tools = chat.tools }, i == 1)
  end
  return function(place)
    local ids = {}
    for i, own in ipairs(texts) do
      job.encoder:add(own, place, function(pieces)
        ids[i] = table.concat(pieces)
        if i < #texts then return end
        local shared = math.min(common_length(ids[1], ids[2]), common_length(ids[1], ids[3]))
        write_pair(job, { ids[2], ids[3] }, math.floor(shared / word_bytes), place)
      end)
    end
  end
end

local function start(job)
  job.counts.labelled, job.counts.longest, job.counts.cut, job.counts.dropped = 0, 0, 0, 0
  return function(row)
    local parts = job.read(row)
    return (type(parts[1]) == "string" and add_texts or add_chats)(job, parts)
  end
end

---@param ... any as row_cache.lua takes them
---@return zlua.Samples
function preferences.open(...)
  local cached = open_rows({ name = "preferences", layouts = layouts, start = start }, ...)
  local counts, format = cached.counts, "%s, %d tokens, %d labelled; %d cut, %d dropped"
  return {
    tokens = counts.tokens,
    samples = counts.samples,
    widest = counts.longest - 1,
    description = format:format(
      wording.count(counts.rows, "pair"),
      counts.tokens,
      counts.labelled,
      counts.cut,
      counts.dropped
    ),
    digest = cached.digest,
    contents = cached.digest,
    size = function(sample)
      local chosen, chosen_labels = cached.entry(2 * sample)
      local rejected, rejected_labels = cached.entry(2 * sample + 1)
      return math.max(chosen, rejected) - 1, chosen_labels + rejected_labels
    end,
    examples = function(sample) return { cached.words(2 * sample), cached.words(2 * sample + 1) } end,
  }
end

return preferences
