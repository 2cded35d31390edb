-- Reading a config.json by rules. A rule's test returns what a wrong value should have been.
local files = require "zlua.io.files"
local native = require "zlua.native"

local settings = {}

---@alias zlua.SettingTest fun(value: any): string?

---@param most integer
---@return zlua.SettingTest
function settings.count(most)
  return function(value)
    if type(value) == "number" and value % 1 == 0 and value >= 1 and value <= most then return end
    return ("a whole number from 1 to %d"):format(most)
  end
end

---@type zlua.SettingTest
function settings.fraction(value)
  if type(value) ~= "number" or value < 0 or value > 1 then return "a number from 0 to 1" end
end

---@type zlua.SettingTest
function settings.positive(value)
  if type(value) ~= "number" or value <= 0 then return "a number above 0" end
end

---@type zlua.SettingTest
function settings.number(value)
  if type(value) ~= "number" then return "a number" end
end

---@type zlua.SettingTest
function settings.whole(value)
  if type(value) ~= "number" or value % 1 ~= 0 then return "a whole number" end
end

---@type zlua.SettingTest
function settings.boolean(value)
  if type(value) ~= "boolean" then return "true or false" end
end

---@type zlua.SettingTest
function settings.object(value)
  if type(value) ~= "table" or #value > 0 then return "an object" end
end

---For a feature that zlua lacks.
---@type zlua.SettingTest
function settings.absent(value)
  if value and (type(value) ~= "table" or next(value)) then return "none" end
end

---@type zlua.SettingTest
function settings.anything() end

---@param ... string|boolean|number
---@return zlua.SettingTest
function settings.one_of(...)
  local choices = { ... }
  return function(value)
    local names = {}
    for i, choice in ipairs(choices) do
      if value == choice then return end
      names[i] = native.json_encode(choice)
    end
    return table.concat(names, " or ")
  end
end

---@param test zlua.SettingTest
---@return zlua.SettingTest
function settings.list_of(test)
  return function(value)
    if type(value) ~= "table" or #value == 0 and next(value) then return "a list" end
    for _, entry in ipairs(value) do
      if test(entry) then return test(entry) .. " for each entry" end
    end
  end
end

local nulls_of = setmetatable({}, { __mode = "k" })

---Notes which of the keys that `values` lacks were null.
---@param values table
---@param nulls table<string, boolean>
---@return table values
function settings.with_nulls(values, nulls)
  nulls_of[values] = nulls
  return values
end

---@class zlua.SettingRule
---@field [1] string the key
---@field [2] zlua.SettingTest
---@field [3] any the default
---@field nullable boolean? a null then stands for none, and not for the default
---@field alias string? another key for it

---@param values table
---@param rules zlua.SettingRule[]
---@param origin string for messages
---@return table config with the rules' keys only
function settings.read(values, rules, origin)
  local config, nulls = {}, nulls_of[values] or {}
  for _, rule in ipairs(rules) do
    local key, value = rule[1], values[rule[1]]
    if value == nil and rule.alias then value = values[rule.alias] end
    local expected = value ~= nil and rule[2](value)
    if expected then
      local shown = native.json_encode(value) or type(value)
      files.refuse("%s: %s is %.60s, and zlua needs %s", origin, key, shown, expected)
    end
    if value == nil and not (rule.nullable and nulls[key]) then value = rule[3] end
    config[key] = value
  end
  return config
end

return settings
