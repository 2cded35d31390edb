-- Data is fixed when a loader is made, and is the same on every rank.
local command = require "spec.support.command"
local files = require "zlua.io.files"
local scratch = require "spec.support.scratch"
local support = require "spec.data.support"
local z = require "zlua"

local function batch_of(data, step) return data:micro_batches(step)[1]:read():totable() end

local changes = {
  ["written over"] = function(path, other) scratch.write(path, other) end,
  ["renamed over"] = function(path, other)
    scratch.write(path .. "~", other)
    assert(os.rename(path .. "~", path))
  end,
  truncated = function(path) scratch.write(path, "") end,
}

-- Keeps the time of modification, which only a large token file may rely on.
local function change_unseen(change, path)
  local stamp = scratch.folder() .. "/stamp"
  os.execute(("touch -r '%s' '%s'"):format(path, stamp))
  change(path, (scratch.read(path):gsub(".", "c")))
  os.execute(("touch -r '%s' '%s'"):format(stamp, path))
end

local function cache_file(data)
  for _, path in ipairs(files.under(os.getenv("XDG_CACHE_HOME") .. "/zlua")) do
    local is_entry = path:find("%.tokens$") and scratch.read(path):find(data:state().data, 1, true)
    if is_entry then return path end
  end
end

local text = ("ab"):rep(40)

describe("data that changes", function()
  local function keeps_or_refuses(data, path, change, keeps)
    local before = batch_of(data, 1)
    change_unseen(change, path)
    if keeps then return assert.same(before, batch_of(data, 1)) end
    assert.fails(function() batch_of(data, 1) end, "cannot read " .. path .. ": it has ")
  end

  for how, change in pairs(changes) do
    local keeps_open_file = how == "renamed over"

    it("is never read from a token file that was " .. how, function()
      local path = support.file("a.bin", text)
      keeps_or_refuses(z.data.Loader(path, { seq = 8 }), path, change, keeps_open_file)
    end)

    it("is never read from a folder's text that was " .. how, function()
      local folder = scratch.folder { a = text, b = text }
      keeps_or_refuses(z.data.Loader(folder, { seq = 100 }), folder .. "/b", change, false)
    end)

    it("is never read from JSON Lines, or their cache, that were " .. how, function()
      local path = support.file("a.jsonl", support.jsonl { { text = how } })
      local data = z.data.Loader(path, { seq = 64 })
      keeps_or_refuses(data, path, change, true)
      local entry = cache_file(data)
      keeps_or_refuses(data, entry, change, keeps_open_file)
      os.remove(entry)
    end)
  end

  it("is not tokenized by a tokenizer whose files have changed since it read them", function()
    for _, name in ipairs { "tokenizer.json", "tokenizer_config.json" } do
      local options = { seq = 8, tokenizer = support.tokenizer("gpt2") }
      local path, changed = support.file("a.txt", text), options.tokenizer.folder .. "/" .. name
      z.data.Loader(path, options)
      scratch.write(changed, scratch.read(changed) .. " ")
      assert.fails(function() z.data.Loader(path, options) end, changed .. " has changed")
    end
  end)

  it("is noticed at the end of a token file that is too large to read at the start", function()
    local path = support.file("a.bin", "")
    os.execute(("truncate -s 33M '%s'; touch -d yesterday '%s'"):format(path, path))
    local data = z.data.Loader(path, { seq = 8, shuffle = false })
    batch_of(data, data.samples)
    local file = assert(io.open(path, "r+b"))
    file:seek("end", -32)
    file:write("new!")
    file:close()
    assert.fails(function() batch_of(data, data.samples) end, "it has changed since it was opened")
  end)
end)

describe("ranks", function()
  -- Each rank has its own working folder, as on hosts that share no files.
  local function train(contents, path)
    local script = [[
      local z, ffi = require "zlua", require "ffi"
      ffi.cdef "int chdir(const char *)"
      local rank = z.dist.rank()
      ffi.C.chdir(tostring(rank))
      if rank == 0 then z.data.Loader("a.txt", { seq = 1 }):micro_batches()[1]:read() end
      local data = z.data.Loader(%s, { seq = 8, batch = 2 })
      z.no_grad(z.accumulate, (data:micro_batches()), function() return z.ones(1) end)
    ]]
    return command.lua(script:format(path), { ranks = 2, cwd = scratch.folder(contents) })
  end

  it("are refused if one path has different data, even in a byte that no sample hashes", function()
    local start, rest = ("a"):rep(4500), ("a"):rep(5e6)
    local result =
      train({ ["0/a.txt"] = start .. "a" .. rest, ["1/a.txt"] = start .. "b" .. rest }, '"a.txt"')
    assert.equal(1, result.status)
    assert.matches("ranks 0 and 1 find different data in a.txt", result.stderr, 1, true)
  end)

  it("may be given paths of their own, and make a loader alone", function()
    local contents = { ["0/a.txt"] = text, ["1/b.txt"] = text:upper() }
    local result = train(contents, 'rank == 0 and "a.txt" or "b.txt"')
    assert.same({ 0, "" }, { result.status, result.stderr })
  end)
end)
