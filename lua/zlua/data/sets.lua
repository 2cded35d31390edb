-- One set of samples from several paths: end to end, or mixed in given shares.
local examples = require "zlua.data.examples"
local files = require "zlua.io.files"
local native = require "zlua.native"
local new_encoder = require "zlua.data.encoder"
local pack = require "zlua.data.packing"
local preferences = require "zlua.data.preferences"
local prompts = require "zlua.data.prompts"
local sources = require "zlua.data.sources"
local stream = require "zlua.data.stream"
local tables = require "zlua.base.tables"
local wording = require "zlua.base.wording"

local sets = {}

local openers = { examples = examples.open, preferences = preferences.open, prompts = prompts.open }

---One epoch's samples, numbered from 0.
---@class zlua.Samples
---@field tokens integer
---@field samples integer
---@field widest integer the most inputs that a sample has
---@field description string
---@field digest fun(): string as checkpoints store it
---@field contents fun(): string a hash of all that has been read, for ranks to compare
---@field size fun(sample: integer): integer, integer its inputs, and its labels
---@field examples fun(sample: integer): integer[][] as batch.lua takes them; of a prompt, its ids and its row
---@field read (fun(samples: integer[]): zlua.Tensor, zlua.Tensor)? a shorter way to ids and labels
---@field draw (fun(place: integer, order: fun(place: integer, count: integer): integer): integer)?
---the sample at a place in the run, if that is not `order(place, samples)`
---@field is_packed boolean?
---@field is_text boolean? whether the tokens are bytes of plain text
---@field is_agreed boolean? once the ranks have compared it

-- Each part takes its share of the places that those before it leave, at even intervals, and goes
-- through its own epochs.
local function mixed_draw(parts, firsts, weights)
  local shares, rest = {}, 0
  for i = #parts, 1, -1 do
    rest = rest + weights[i]
    shares[i] = weights[i] / rest
  end
  return function(place, order)
    for i, share in ipairs(shares) do
      local earlier = math.floor(place * share + 0.5)
      if math.floor((place + 1) * share + 0.5) > earlier then
        return firsts[i] + order(earlier, parts[i].samples)
      end
      place = place - earlier
    end
  end
end

local function describe_parts(parts, names, weights)
  local total, lines = 0, {}
  for _, weight in ipairs(weights or {}) do
    total = total + weight
  end
  for i, part in ipairs(parts) do
    local share = weights and ("%.3g%% from "):format(100 * weights[i] / total) or ""
    lines[i] = ("%s%s (%s)"):format(share, names[i], part.description)
  end
  return table.concat(lines, ", ")
end

local function join(parts, names, weights)
  if #parts == 1 then return parts[1] end
  ---@type table<string, any>
  local set, firsts = { tokens = 0, samples = 0, widest = 0, is_text = true }, {}
  for i, part in ipairs(parts) do
    firsts[i], set.samples = set.samples, set.samples + part.samples
    set.tokens, set.widest = set.tokens + part.tokens, math.max(set.widest, part.widest)
    set.is_packed, set.is_text = set.is_packed or part.is_packed, set.is_text and part.is_text
  end
  for _, method in ipairs { "size", "examples" } do
    set[method] = function(sample)
      local i = #parts
      while firsts[i] > sample do
        i = i - 1
      end
      return parts[i][method](sample - firsts[i])
    end
  end
  for _, method in ipairs { "digest", "contents" } do
    set[method] = function()
      local hashes = {}
      for i, part in ipairs(parts) do
        hashes[i] = part[method]()
      end
      return native.digest_text(table.concat(hashes))
    end
  end
  set.description = describe_parts(parts, names, weights)
  set.draw = weights and mixed_draw(parts, firsts, weights)
  return set
end

-- Unless they are to be mixed, neighbours of one kind are read as the files of one folder are.
local function find_sources(paths, options)
  local found, left_out = {}, {}
  for _, path in ipairs(paths) do
    local source = sources.find(path, options.split == "validation" and not options.val_split)
    local last = found[#found]
    if #source.paths == 0 then files.refuse("%s is empty", path) end
    table.move(source.left_out, 1, #source.left_out, #left_out + 1, left_out)
    if last and last.kind == source.kind and not options.mix then
      last.name = last.name .. ", " .. source.name
      table.move(source.paths, 1, #source.paths, #last.paths + 1, last.paths)
    else
      found[#found + 1] = source
    end
  end
  return found, left_out
end

local function splitter(source, options)
  if not options.val_split then return nil end
  return {
    fraction = options.val_split,
    is_held = options.split == "validation",
    held_of = function(count)
      if count < 2 then
        files.refuse("%s has too little to hold any out for validation", source.name)
      end
      return math.max(1, math.min(count - 1, math.floor(count * options.val_split + 0.5)))
    end,
  }
end

local function check_columns(name, columns, seen)
  for _, ours in ipairs(tables.sorted_keys(columns)) do
    if columns[ours] ~= "" and not seen[ours] then
      files.refuse(
        "--columns names %s, which no row of %s has",
        wording.quoted(columns[ours]),
        name
      )
    end
  end
end

---@class zlua.Split
---@field fraction number
---@field is_held boolean whether the part that is wanted is the one held out
---@field held_of fun(count: integer): integer

---@param paths string[]
---@param options zlua.LoaderOptions checked, with `vocab_size` and `columns` filled in
---@return zlua.Samples
function sets.open(paths, options)
  local found, left_out = find_sources(paths, options)
  local parts, names, seen, encoder = {}, {}, {}, nil
  for i, source in ipairs(found) do
    local split = splitter(source, options)
    names[i] = source.name
    if options.rows ~= "examples" and source.kind ~= "rows" then
      files.refuse(
        "%s has no rows, which %s must be: use JSON, CSV or Parquet",
        source.name,
        options.rows
      )
    elseif stream.is_plain(source, options) then
      parts[i] = stream.open_plain(source, options, split)
    else
      encoder = encoder or new_encoder(options.tokenizer, options.eos, options.vocab_size)
      if source.kind == "text" then
        parts[i] = stream.open_text(source, options.seq, encoder, split)
      else
        local rows = openers[options.rows](source, options, encoder, split, seen)
        parts[i] = options.pack and pack(rows, options.seq) or rows
      end
    end
    parts[i].is_text = source.kind == "text" and not options.tokenizer
  end
  -- Validation data may be in the usual columns already, and is all taken once.
  local is_validation = options.split == "validation"
  if not is_validation then check_columns(table.concat(paths, ", "), options.columns, seen) end
  local set = join(parts, names, not is_validation and options.mix or nil)
  if #left_out > 0 then
    set.description = ("%s (files left out: %s)"):format(set.description, wording.some(left_out))
  end
  return set
end

return sets
