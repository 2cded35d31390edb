-- Assertions that every spec has. Values are numbers, tensors, or nested tables of them; a tensor
-- may be compared with the table that holds its elements.
--
--   assert.close(expected, actual, tolerance)  |actual - expected| <= tolerance * max(1, |expected|)
--                                              in every element; the default tolerance is 1e-5
--   assert.same_bits(a, b)                     equal, with 0 apart from -0 and NaN equal to NaN
--   assert.fails(fn, text)                     fn raises an error that contains the plain text
--   assert.gradients(fn, inputs, options)      backward agrees with finite differences
local gradients = require "zlua.testing.gradients"
local luassert = require "luassert"
local shape_of = require("zlua.tensor.arguments").shape_text
local show = require("zlua.base.wording").exact

local function is_tensor(value) return type(value) == "userdata" and value.totable ~= nil end

-- Returns the path to the first difference and its description, or nothing.
local function difference(expected, actual, numbers_agree)
  -- Empty tensors of different shapes have the same table.
  if is_tensor(expected) and is_tensor(actual) and shape_of(expected) ~= shape_of(actual) then
    return "", ("expected shape %s, got %s"):format(shape_of(expected), shape_of(actual))
  end
  if is_tensor(expected) then expected = expected:totable() end
  if is_tensor(actual) then actual = actual:totable() end

  if type(expected) == "table" and type(actual) == "table" then
    if #expected ~= #actual then
      return "", ("expected %d elements, got %d"):format(#expected, #actual)
    end
    for key, value in pairs(expected) do
      local path, description = difference(value, actual[key], numbers_agree)
      if path then return ("[%s]%s"):format(tostring(key), path), description end
    end
    for key, value in pairs(actual) do
      if expected[key] == nil then
        return ("[%s]"):format(tostring(key)), "expected nil, got " .. show(value)
      end
    end
    return
  end
  if type(expected) == "number" and type(actual) == "number" then
    if numbers_agree(expected, actual) then return end
  elseif expected == actual then
    return
  end
  return "", ("expected %s, got %s"):format(show(expected), show(actual))
end

local function same_bits(a, b) return (a == b and 1 / a == 1 / b) or (a ~= a and b ~= b) end

local function compare(expected, actual, numbers_agree)
  if expected == nil then error("the expected value is nil", 2) end
  local path, description = difference(expected, actual, numbers_agree)
  if not path then return true, "the values agree" end
  return false, (path == "" and "" or "at " .. path .. ": ") .. description
end

-- `check` returns whether the assertion holds, and what it saw.
local function register(name, check)
  luassert:register("assertion", name, function(state, arguments)
    local holds, observation = check(unpack(arguments, 1, arguments.n))
    state.failure_message = name .. ": " .. observation
    return holds
  end)
end

register("close", function(expected, actual, tolerance)
  return compare(expected, actual, function(a, b)
    if a ~= a or math.abs(a) == math.huge then return same_bits(a, b) end
    return math.abs(a - b) <= (tolerance or 1e-5) * math.max(1, math.abs(a))
  end)
end)

register("same_bits", function(a, b) return compare(a, b, same_bits) end)

register("fails", function(fn, text)
  assert(
    type(fn) == "function" and type(text) == "string",
    "assert.fails needs a function and text"
  )
  local succeeded, raised = pcall(fn)
  if succeeded then return false, ("expected an error with '%s', got none"):format(text) end
  local message = tostring(raised)
  local found = message:find(text, 1, true) ~= nil
  return found, ("looked for '%s' in the error: %s"):format(text, message)
end)

register("gradients", function(...)
  local description = gradients(...)
  return not description, description or "the gradients agree"
end)
