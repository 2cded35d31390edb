-- A checkpoint's tensors. Each rank writes the pieces that it owns into its *part*, and the first
-- rank of each group of keepers writes a *layout*, which says how to put those together again.
local execution = require "zlua.execution"
local files = require "zlua.io.files"
local native = require "zlua.native"
local safetensors = require "zlua.io.safetensors"

local parts = {}

local layout_limit = 2 ^ 28

---@param rank integer
---@param ranks integer
---@return string
function parts.name(rank, ranks) return ("part-%05d-of-%05d.bin"):format(rank + 1, ranks) end

---@param rank integer
---@return string
function parts.layout_name(rank) return ("layout-%05d.json"):format(rank + 1) end

---The file that says that a rank's own files are on the disk.
---@param rank integer
---@return string
function parts.receipt_name(rank) return ("receipt-%05d.txt"):format(rank + 1) end

---One rank's part and layout, while tensors are added to them.
---@class zlua.PartWriter
---@field snapshot zlua.Snapshot
---@field layout table[] empty unless this rank leads the keepers of some tensor
---@field digest string of the tensors that it shares with other ranks, whose lists must agree
---@field package count integer
local Writer = {}
Writer.__index = Writer

---@return zlua.PartWriter
function parts.writer()
  return setmetatable({ snapshot = native.snapshot(), layout = {}, digest = "", count = 0 }, Writer)
end

-- Where several groups of ranks have the same tile, the one that is nearest to rank 0 saves it.
local function is_first_copy(placement)
  local tile = placement.tile
  return placement.lead == (tile and tile.rank * tile.stride or 0)
end

-- As one stripe, of which each keeper's share is all or nothing.
local function given_to(owner, placement)
  local count = placement.elements
  local stripe = { first = 0, count = count, offset = owner * count, share = math.max(count, 1) }
  local owned = { stripe, replicas = 1 }
  for _, key in ipairs { "lead", "stride", "keepers", "rank", "tile" } do
    owned[key] = placement[key]
  end
  return owned
end

local function own_pieces(tensor, placement)
  local pieces = {}
  if not placement.is_gathered or placement.tile or tensor:numel() == 0 then
    for slab in ipairs(placement) do
      pieces[slab] = native.own_values(tensor, slab)
    end
    return pieces
  end
  local first = 0 -- a whole copy might not fit in the budget
  execution.no_grad(safetensors.each_piece, { tensor = tensor }, function(rows)
    if not is_first_copy(placement) then return end
    local count = rows:numel()
    table.insert(pieces, native.own_values(rows, 1))
    placement[#pieces], first =
      { first = first, count = count, offset = 0, share = count }, first + count
  end)
  return pieces
end

---Adds a tensor that has the shape and the spec of `like`.
---@param name string
---@param like zlua.Tensor
---@param pieces zlua.Tensor[]? this rank's, one for each slab; by default those of `like` itself
---@param owner integer? the keeper whose pieces are all of it, if it is not shared out
function Writer:add(name, like, pieces, owner)
  local placement = native.placement(like)
  pieces = pieces or own_pieces(like, placement)
  if owner then placement = given_to(owner, placement) end
  self.count = self.count + 1
  if placement.keepers > 1 or placement.tile then
    local shape = table.concat(like:shape(), " ")
    self.digest = native.digest_text(("%s %d %s %s"):format(self.digest, self.count, name, shape))
  end
  if not is_first_copy(placement) then return end
  for _, piece in ipairs((owner or placement.rank) == placement.rank and pieces or {}) do
    self.snapshot:add(piece)
  end
  if placement.rank > 0 then return end
  local stripes = {}
  for slab, stripe in ipairs(placement) do
    local dtype = owner and "float32" or pieces[slab]:dtype()
    stripes[slab] = { stripe.first, stripe.count, stripe.offset, stripe.share, dtype }
  end
  table.insert(self.layout, {
    number = self.count,
    name = name,
    shape = like:shape(),
    encoding = placement.encoding,
    tile = placement.tile,
    keepers = { placement.lead, placement.stride, placement.keepers, placement.replicas },
    stripes = stripes,
  })
end

---Returns a meta tensor.
---@alias zlua.SavedValues fun(): zlua.Tensor

local function list_whole_tensors(path, names)
  local saved = {}
  for _, name in ipairs(names) do
    for _, stored in ipairs(safetensors.list(path .. "/" .. name)) do
      saved[stored.name] = function() return safetensors.read(stored, stored.shape, "", {}) end
    end
  end
  return saved
end

local function in_order_of_parts(a, b)
  return a.number < b.number or a.number == b.number and a.keepers[1] < b.keepers[1]
end

local function read_layouts(path, names)
  local entries = {}
  for _, name in ipairs(names) do
    local layout = name:find("^layout") and files.read_json(path .. "/" .. name, layout_limit)
    for _, entry in ipairs(layout and layout.tensors or {}) do
      entries[#entries + 1] = entry
    end
  end
  table.sort(entries, in_order_of_parts)
  return entries
end

local function open_parts(path, ranks, entries)
  local paths, stripes = {}, {}
  for rank = 0, ranks - 1 do
    paths[rank + 1] = path .. "/" .. parts.name(rank, ranks)
  end
  for _, entry in ipairs(entries) do
    local lead, stride, keepers, replicas = unpack(entry.keepers)
    for _, stripe in ipairs(entry.stripes) do
      local first, count, offset, share, dtype = unpack(stripe)
      stripes[#stripes + 1] =
        { first, count, offset, share, lead, stride, keepers, replicas, dtype }
    end
    entry.dtype = entry.stripes[1][5]:find("float") and "float32" or entry.stripes[1][5]
    entry.first, entry.count, entry.stripes = #stripes - #entry.stripes + 1, #entry.stripes, nil
  end
  return (files.need(native.open_parts(paths, stripes)))
end

local function join(opened, entries)
  local tiles, cut = {}, entries[1].tile
  for i, entry in ipairs(entries) do
    local shape = cut and entry.tile.shape or entry.shape
    tiles[i] = opened:load(entry.first, entry.count, entry.dtype, shape, entry.encoding)
  end
  if not cut then return tiles[1] end
  return native.join_tiles(tiles, entries[1].shape, cut.dims, cut.parts, cut.sections)
end

---@param path string of a checkpoint
---@param names string[] of its files, apart from the manifest
---@param manifest table
---@return table<string, zlua.SavedValues> by name
function parts.list(path, names, manifest)
  if manifest.version == 1 then return list_whole_tensors(path, names) end
  local entries = read_layouts(path, names)
  local opened, tiles, saved = open_parts(path, manifest.ranks, entries), {}, {}
  for _, entry in ipairs(entries) do
    local name = entry.name
    tiles[name] = tiles[name] or {}
    table.insert(tiles[name], entry)
    saved[name] = saved[name] or function() return join(opened, tiles[name]) end
  end
  return saved
end

return parts
