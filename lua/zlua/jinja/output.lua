-- What a template writes, and which parts of that were written for what.
--
-- Such a part is put between marks, which are bytes that UTF-8 never has, so that it can be found
-- even if it comes out through a macro or a variable.
local limits = require "zlua.jinja.limits"

local output = {}

---Stands for what `{% generation %}` writes.
output.generation = {}

local parts, count, bytes, depth = {}, 0, 0, 0
local tags, marks, is_exposed = {}, 0, false

---@param text string
function output.write(text)
  if text == "" then return end
  count, bytes = count + 1, bytes + #text
  parts[count] = text
  if bytes > limits.text then limits.spend_text(bytes) end
end

---What `run` writes, as a value.
---@param run function
---@param scope table?
---@return string
function output.capture(run, scope)
  local first, before = count + 1, bytes
  depth = limits.deeper(depth)
  run(scope)
  limits.spend_text(bytes - before)
  local text = table.concat(parts, "", first, count)
  count, bytes, depth = first - 1, before, depth - 1
  return text
end

---Calls `run`, and marks what it writes if its subject is one that is watched.
---@param subject any
---@param run function
---@param scope table
---@return any result
function output.marked(subject, run, scope)
  local tag, first = tags[subject], count + 1
  if not tag then return run(scope) end
  count, parts[first] = first, ""
  local result = run(scope)
  if count == first then
    count = first - 1
  else
    parts[first], marks = "\255" .. tag .. "\255", marks + 2
    output.write("\255\255")
    is_exposed = is_exposed or depth > 1
  end
  return result
end

---@class zlua.Stretch
---@field tag integer
---@field from integer the bytes before it
---@field to integer the bytes up to its end

-- Gives the text without its marks, its stretches by their innermost tags, and the number of marks.
local function unmark(marked)
  local plain, stretches, open, at, size = {}, {}, {}, 1, 0
  while true do
    local first = marked:find("\255", at, true)
    local text = marked:sub(at, (first or 0) - 1)
    limits.spend(8)
    if open[1] and text ~= "" then
      stretches[#stretches + 1] = { tag = open[#open], from = size, to = size + #text }
    end
    plain[#plain + 1], size = text, size + #text
    local tag, after = marked:match("^\255(%d*)\255()", first or #marked + 1)
    if not tag then
      return table.concat(plain), stretches, not first and not open[1] and #plain - 1
    end
    open[#open + (tag == "" and 0 or 1)], at = tonumber(tag), after
  end
end

---Runs a template. With `watched`, it also gives what was written for each of those subjects,
---and whether that is certain: a template that could see the marks may have acted on them.
---@param run function
---@param scope table
---@param watched table<any, integer>?
---@return string text
---@return zlua.Stretch[]? stretches
---@return boolean? is_certain
function output.collect(run, scope, watched)
  parts, count, bytes, depth = {}, 0, 0, 0
  tags, marks, is_exposed = watched or {}, 0, false
  local text = output.capture(run, scope)
  parts, tags = {}, {}
  if not watched then return text end
  local plain, stretches, found = unmark(text)
  return plain, found and stretches or nil, found == marks and not is_exposed
end

return output
