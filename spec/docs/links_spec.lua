local command = require "spec.support.command"
local manual = require "spec.docs.manual"
local pl_path = require "pl.path"

-- As GitHub makes them.
local function anchors(page)
  local found = {}
  for heading in ("\n" .. page.prose):gmatch("\n#+ ([^\n]+)") do
    found[heading:lower():gsub("[^%w _-]", ""):gsub(" ", "-")] = true
  end
  return found
end

local function is_valid(page, link)
  local file, anchor = link:match("^([^#]*)#?(.*)")
  local path = file == "" and page.path
    or pl_path.normpath(pl_path.join(pl_path.dirname(page.path), file))
  if anchor == "" then return pl_path.exists(command.root .. "/" .. path) end
  return manual.by_path[path] and anchors(manual.by_path[path])[anchor]
end

describe("the manual", function()
  it("links only to files and headings that exist", function()
    local broken = {}
    for _, page in ipairs(manual.pages) do
      for link in page.prose:gsub("`[^`\n]*`", "code"):gmatch("%]%(([^)]*)%)") do
        if not link:find("^https://") and not is_valid(page, link) then
          table.insert(broken, page.path .. ": " .. link)
        end
      end
    end
    assert.same({}, broken)
  end)

  it("has each page in the README's table", function()
    for _, page in ipairs(manual.pages) do
      local row = "\n|[^\n]+%]%(" .. page.path:gsub("%p", "%%%0") .. "%)"
      assert(page.path == "README.md" or manual.by_path["README.md"].prose:find(row), page.path)
    end
  end)
end)
