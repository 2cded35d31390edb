-- A metric over any number of steps, in a bounded number of buckets of consecutive steps.
local most_buckets = 400

---@alias zlua.Bucket { count: integer, steps: number, sum: number, least: number, most: number }

---@class zlua.Series
---@field width integer the steps in a bucket
---@field buckets table<integer, zlua.Bucket> `steps` and `sum` are totals over `count` values
---@field last number?
---@field total number
---@field count integer
local Series = {}
Series.__index = Series

local function merge(buckets, index, bucket)
  local into = buckets[index]
  buckets[index] = into or bucket
  if not into then return end
  into.count, into.steps = into.count + bucket.count, into.steps + bucket.steps
  into.sum = into.sum + bucket.sum
  into.least, into.most = math.min(into.least, bucket.least), math.max(into.most, bucket.most)
end

---Ignores anything but a finite number.
---@param step integer from 1
---@param value any
function Series:add(step, value)
  if type(value) ~= "number" or value - value ~= 0 then return end
  while step > self.width * most_buckets do
    local halved = {}
    for index, bucket in pairs(self.buckets) do
      merge(halved, math.ceil(index / 2), bucket)
    end
    self.buckets, self.width = halved, self.width * 2
  end
  local bucket = { count = 1, steps = step, sum = value, least = value, most = value }
  merge(self.buckets, math.ceil(step / self.width), bucket)
  self.last, self.total, self.count = value, self.total + value, self.count + 1
end

---@return { step: number, mean: number, least: number, most: number }[] in order
function Series:points()
  local points = {}
  for index = 1, most_buckets do
    local bucket = self.buckets[index]
    points[#points + 1] = bucket
      and {
        step = bucket.steps / bucket.count,
        mean = bucket.sum / bucket.count,
        least = bucket.least,
        most = bucket.most,
      }
  end
  return points
end

---@return zlua.Series
return function() return setmetatable({ width = 1, buckets = {}, total = 0, count = 0 }, Series) end
