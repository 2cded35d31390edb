-- The README and docs/, parsed. Each page has
--   path, text
--   prose    the text outside code blocks
--   blocks   { language, marks, code, line } for each; "```lua ranks=2 fragment" has the marks
--            { ranks = "2", fragment = true }
local command = require "spec.support.command"
local lfs = require "lfs"
local scratch = require "spec.support.scratch"

local function parse(path)
  local page = { path = path, text = scratch.read(command.root .. "/" .. path), blocks = {} }
  local prose, block, number = {}, nil, 0
  for line in page.text:gmatch("([^\n]*)\n") do
    number = number + 1
    local language, marks = line:match("^```(%S*)(.*)")
    if language and block then
      table.insert(page.blocks, block)
      block = nil
    elseif language then
      block = { language = language, marks = {}, code = "", line = number }
      for name, value in marks:gmatch("([^%s=]+)=?(%S*)") do
        block.marks[name] = value == "" or value
      end
    elseif block then
      block.code = block.code .. line .. "\n"
    else
      table.insert(prose, line)
    end
  end
  assert(not block, path .. " has a code block with no end")
  page.prose = table.concat(prose, "\n")
  return page
end

local paths = { "README.md", "CHANGELOG.md", "CONTRIBUTING.md" }
for name in lfs.dir(command.root .. "/docs") do
  if name:find("%.md$") then table.insert(paths, "docs/" .. name) end
end
table.sort(paths)

local manual = { pages = {}, by_path = {} }
for i, path in ipairs(paths) do
  manual.pages[i] = parse(path)
  manual.by_path[path] = manual.pages[i]
end
return manual
