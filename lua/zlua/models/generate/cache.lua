-- The keys and values of a batch of texts. Texts of different lengths are padded on the left, so
-- that they all end in the same column and each new token is one more.
local z = require "zlua.tensor"

---@class zlua.Cache
---@field length integer the columns that it holds
---@field totals integer[] for each row of the next pass, the length of its whole text so far
---@field package rows integer
---@field package capacity integer in columns
---@field package layers table<zlua.Module, zlua.Tensor[]>
---@field package stores zlua.Tensor[] the same, in the order of their use
local Cache = {}
Cache.__index = Cache

local function new_store(self, like)
  local shape = { self.rows, like:size(2), self.capacity, like:size(4) }
  table.insert(self.stores, z.zeros(shape, { dtype = like:dtype() }):redistribute(like:spec()))
  return self.stores[#self.stores]
end

---Stores a layer's next keys and values for the first rows, and returns all of those rows'.
---@param layer zlua.Module
---@param ... zlua.Tensor [rows, heads, columns, width]
---@return zlua.Tensor ...
function Cache:extend(layer, ...)
  local stores, whole = self.layers[layer] or {}, {}
  self.layers[layer] = stores
  for i, new in ipairs { ... } do
    stores[i] = stores[i] or new_store(self, new)
    local rows, columns = new:size(1), new:size(3)
    local store = rows == self.rows and stores[i] or stores[i]:narrow(1, 1, rows)
    store:narrow(3, self.length + 1, columns):copy_(new)
    whole[i] = store:narrow(3, 1, self.length + columns)
  end
  return unpack(whole)
end

---Copies the columns that a row holds to another.
---@param from integer
---@param to integer
---@param shift integer? how many columns later they go there
function Cache:copy_row(from, to, shift)
  for _, store in ipairs(from ~= to and self.stores or {}) do
    local target = store:narrow(1, to, 1):narrow(3, 1 + (shift or 0), self.length)
    target:copy_(store:narrow(1, from, 1):narrow(3, 1, self.length))
  end
end

---Starts an empty cache with the first columns of another, which is left empty.
---@param earlier zlua.Cache with as many rows
---@param length integer
function Cache:take_over(earlier, length)
  local copies = {}
  for i, store in ipairs(earlier.stores) do
    copies[store], earlier.stores[i] = new_store(self, store), nil
    copies[store]:narrow(3, 1, length):copy_(store:narrow(3, 1, length))
  end
  for layer, stores in pairs(earlier.layers) do
    self.layers[layer] = { copies[stores[1]], copies[stores[2]] }
  end
  self.length, earlier.length, earlier.layers = length, 0, {}
end

---@param rows integer
---@param capacity integer
---@return zlua.Cache
return function(rows, capacity)
  local cache =
    { length = 0, totals = {}, rows = rows, capacity = capacity, layers = {}, stores = {} }
  return setmetatable(cache, Cache)
end
