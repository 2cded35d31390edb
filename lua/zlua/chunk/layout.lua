-- Packing parameters into chunks, from their shapes alone.
local native = require "zlua.native"

local layout = {}

local least_stretch = 2 ^ 20 -- bytes; smaller ones are packed as they come

---@class zlua.Piece one slab of a parameter
---@field [1] zlua.Tensor
---@field [2] integer
---@field bytes integer
---@field family string only pieces of one family share a chunk
---@field stretch { bytes: integer, first: zlua.Piece } those of its family in one stretch of a wave

---@class zlua.ChunkLayout
---@field [integer] zlua.Piece
---@field bytes integer

---@param parameters zlua.Tensor[]
---@param halves table<zlua.Tensor, string>? the half that a float32 parameter will be kept as
---@param stretches table<zlua.Tensor, any>? which each belongs to
---@param experts table<zlua.Tensor, any>? likewise; each has chunks of its own, to be fetched alone
---@return zlua.Piece[]
function layout.pieces(parameters, halves, stretches, experts)
  local pieces, open = {}, {}
  for _, parameter in ipairs(parameters) do
    local count, _, alignment = native.slabs(parameter)
    -- Frozen parameters stay apart, so that their chunks need no gradient or optimizer memory.
    local half, encoding = halves and halves[parameter], native.encoding(parameter)
    local family = parameter:dtype()
      .. (half or encoding or "")
      .. tostring(parameter:requires_grad())
    if experts and experts[parameter] then family = ("%s %p"):format(family, experts[parameter]) end
    local element_size = half and 2 or encoding and 4 or parameter:element_size()
    local owner = stretches and stretches[parameter]
    if not open[family] or open[family].owner ~= owner then
      open[family] = { owner = owner, bytes = 0 }
    end
    local stretch = open[family]
    for slab = 1, count do
      local length = native.slab_length(parameter, slab)
      local bytes = math.ceil(length / alignment) * alignment * element_size
      pieces[#pieces + 1] = { parameter, slab, bytes = bytes, family = family, stretch = stretch }
      stretch.bytes, stretch.first = stretch.bytes + bytes, stretch.first or pieces[#pieces]
    end
  end
  return pieces
end

---Matrices first. They often differ from the rest in weight decay, and neighbours that share a rule
---are updated in one launch.
---@param chunk zlua.ChunkLayout
---@return zlua.Piece[]
function layout.arrange(chunk)
  local pieces = {}
  for _, matrices in ipairs { true, false } do
    for _, piece in ipairs(chunk) do
      if piece[1]:dim() >= 2 == matrices then pieces[#pieces + 1] = piece end
    end
  end
  return pieces
end

-- In a wave, a chunk that spans stretches has a gradient open for each micro-batch meanwhile. So a
-- stretch joins a chunk only if both are whole.
local function would_straddle(chunk, piece, size)
  local stretch, before = piece.stretch, chunk[1].stretch
  if stretch.first ~= piece or math.max(stretch.bytes, before.bytes) < least_stretch then
    return false
  end
  return before.first ~= chunk[1] or chunk.bytes + stretch.bytes > size
end

---Fills chunks of up to `size` bytes in order. A larger piece gets a chunk to itself.
---@param pieces zlua.Piece[]
---@param size number
---@return zlua.ChunkLayout[]
function layout.pack(pieces, size)
  local chunks, open = {}, {}
  for _, piece in ipairs(pieces) do
    local chunk = open[piece.family]
    local is_full = not chunk or size == 0 or chunk.bytes + piece.bytes > size
    if is_full or would_straddle(chunk, piece, size) then
      chunk = { bytes = 0 }
      chunks[#chunks + 1], open[piece.family] = chunk, chunk
    end
    chunk[#chunk + 1], chunk.bytes = piece, chunk.bytes + piece.bytes
  end
  return chunks
end

---@param items { bytes: integer }[]
---@return integer largest
---@return integer total
function layout.measure(items)
  local largest, total = 0, 0
  for _, item in ipairs(items) do
    largest, total = math.max(largest, item.bytes), total + item.bytes
  end
  return largest, total
end

---The chunk size from `least` to `most` that leaves the least of its blocks unused.
---@param pieces zlua.Piece[]
---@param least number
---@param most number
---@return integer
function layout.search(pieces, least, most)
  local steps = math.max(4, math.min(64, math.floor(1e5 / #pieces)))
  local best, least_held = 0, math.huge
  for step = 0, steps do
    local chunks = layout.pack(pieces, least + (most - least) * step / steps)
    local size = layout.measure(chunks)
    if size * #chunks < least_held then
      best, least_held = size, size * #chunks
    end
  end
  return best
end

---The range worth searching: smaller chunks cost more collectives, and larger ones more memory and
---less overlap.
---@param pieces zlua.Piece[]
---@param ranks integer
---@return number least
---@return number most
function layout.default_range(pieces, ranks)
  local largest, total = layout.measure(pieces)
  local most_chunks = 2048 -- placing each costs time, whatever its size
  local least = math.max(
    largest,
    total / most_chunks,
    math.min(total / 8, math.min(math.max(8, 4 * ranks), 256) * 2 ^ 20)
  )
  return least, 1.25 * least
end

return layout
