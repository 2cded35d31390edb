-- The waves of a profiled step: their passes, and when each micro-batch had its turns.
local ffi = require "ffi"

local waves = {}

local most_rows = 32

---@class zlua.Waves
---@field count integer of forward passes
---@field passes { pass: string, name: string, span: zlua.Span }[] those wide enough to draw
---@field numbers integer[] of the micro-batches that took turns, in order
---@field rows { forward: ffi.cdata*, backward: ffi.cdata*, turns: integer, seconds: number }[] their share of each column
---@field in_row integer micro-batches
---@field package places table<integer, integer> in `numbers`

local function micro_batch_of(name) return tonumber(name:match("^micro%-batch (%d+)")) end

---@return zlua.Waves
function waves.new()
  return { count = 0, passes = {}, numbers = {}, rows = {}, in_row = 1, places = {} }
end

---Every turn is surveyed before any is added.
---@param self zlua.Waves
---@param name string of a turn
function waves.survey(self, name)
  local number = micro_batch_of(name)
  if self.places[number] then return end
  table.insert(self.numbers, number)
  self.places[number], self.in_row = #self.numbers, math.ceil(#self.numbers / most_rows)
end

---@class zlua.Span
---@field seconds number
---@field first number in columns, from 0
---@field last number

---@param self zlua.Waves
---@param name string
---@param pass string
---@param span zlua.Span
function waves.add_pass(self, name, pass, span)
  if pass == "forward" then self.count = self.count + 1 end
  if math.floor(span.first + 0.5) == math.floor(span.last + 0.5) then return end
  table.insert(self.passes, { pass = pass, name = name, span = span })
end

---@param self zlua.Waves
---@param name string
---@param pass string
---@param span zlua.Span
---@param columns integer
function waves.add_turn(self, name, pass, span, columns)
  local index = math.ceil(self.places[micro_batch_of(name)] / self.in_row)
  local row = self.rows[index]
    or {
      forward = ffi.new("float[?]", columns),
      backward = ffi.new("float[?]", columns),
      turns = 0,
      seconds = 0,
    }
  self.rows[index], row.turns, row.seconds = row, row.turns + 1, row.seconds + span.seconds
  local shares = row[pass]
  for column = math.floor(span.first), math.ceil(span.last) - 1 do
    shares[column] = shares[column] + math.min(span.last, column + 1) - math.max(span.first, column)
  end
end

return waves
