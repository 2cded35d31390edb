local command = require "spec.support.command"
local files = require "zlua.io.files"
local native = require "zlua.native"
local runs = require "spec.checkpoint.runs"
local scratch = require "spec.support.scratch"
local toy = require "spec.support.toy"
local z = require "zlua"

local function save(folder, number, options)
  return z.checkpoint.save(folder, { state = { number, z.ones(3) } }, options)
end

-- The number in the checkpoint that loads, and what was said of others.
local function load(folder)
  local notify, said = native.notify, {}
  native.notify = function(text) said[#said + 1] = text end
  local ok, state = pcall(z.checkpoint.load, folder, {})
  native.notify = notify
  assert(ok, tostring(state))
  return state[1], table.concat(said)
end

local function two_saves()
  local folder = scratch.folder()
  return folder, save(folder, 1), save(folder, 2)
end

describe("a folder of checkpoints", function()
  it("keeps the newest two, or as many as asked, and leaves other files alone", function()
    local folder = scratch.folder { ["notes.txt"] = "", ["checkpoint-best/a"] = "" }
    for number = 1, 4 do
      save(folder, number, { keep = 3 })
    end
    local others = " checkpoint-best notes.txt"
    assert.equal(
      ".lock checkpoint-000002 checkpoint-000003 checkpoint-000004" .. others,
      runs.names_in(folder)
    )
    save(folder, 5)
    assert.equal(".lock checkpoint-000004 checkpoint-000005" .. others, runs.names_in(folder))
    assert.same({ 5, 4 }, { load(folder), (load(folder .. "/checkpoint-000004")) })
  end)

  it("orders them by number, past six digits too", function()
    local folder = scratch.folder()
    assert(os.rename(save(folder, 1), folder .. "/checkpoint-999999"))
    save(folder, 2, { keep = 1 })
    assert.equal(".lock checkpoint-1000000", runs.names_in(folder))
  end)

  it("has all of the new one on the disk before the old one goes", function()
    local folder, calls = scratch.folder() .. "/all", {}
    save(folder, 1)
    local originals = { sync_path = native.sync_path, rename = native.rename }
    for name, original in pairs(originals) do
      native[name] = function(path, ...)
        calls[#calls + 1] = name .. " " .. path:match("[^/]*$"):gsub("^(%.partial)%-[%x-]+$", "%1")
        return original(path, ...)
      end
    end
    native.arm_fault("fsync", 0)
    local ok = pcall(save, folder, 2, { keep = 1 })
    assert.equal(7, native.arm_fault()) -- the part's, the layout's, the manifest's and these
    native.sync_path, native.rename = originals.sync_path, originals.rename
    assert.is_true(ok)
    assert.same({
      "sync_path checksums.txt",
      "sync_path .partial",
      "rename .partial",
      "sync_path all",
      "sync_path ..",
      "rename checkpoint-000001",
    }, calls)
  end)

  it("never writes or removes under a name that it has used before", function()
    local folder, rename, names = scratch.folder(), native.rename, {}
    native.rename = function(from, to)
      local hidden = from:match("/%.[^/]*$") or to:match("/%.[^/]*$")
      names[hidden], names[#names + 1] = names[hidden] or #names + 1, hidden
      return rename(from, to)
    end
    finally(function() native.rename = rename end)
    for number = 1, 3 do
      save(folder, number, { keep = 1 })
    end
    assert.equal(5, #names)
    for i, name in ipairs(names) do
      assert.equal(i, names[name])
    end
  end)

  it("goes on past leftovers that cannot be removed, and removes them once they can be", function()
    local leftovers, tree = { ".partial", ".partial-0f", ".removing", ".removing-0f" }, {}
    for _, name in ipairs(leftovers) do
      tree[name .. "/.nfs0001/busy"] = "" -- a full folder resists as an open file does on NFS
    end
    local folder = scratch.folder(tree)
    save(folder, 1, { keep = 1 })
    assert.equal(
      "checksums.txt layout-00001.json manifest.json part-00001-of-00001.bin",
      runs.names_in(save(folder, 2, { keep = 1 }))
    )
    for path in pairs(tree) do
      assert(os.remove(folder .. "/" .. path))
    end
    save(folder, 3, { keep = 1 })
    assert.equal(".lock checkpoint-000003", runs.names_in(folder))
  end)

  it("says so, and goes on, if an old one cannot be removed", function()
    local folder, first = two_saves()
    local notify, said = native.notify, nil
    native.notify = function(text) said = text end
    finally(function() native.notify = notify end)
    native.arm_fault("rename", 2)
    save(folder, 3)
    native.arm_fault()
    assert.matches(first .. " stays for now", said, 1, true)
    save(folder, 4)
    assert.equal(".lock checkpoint-000003 checkpoint-000004", runs.names_in(folder))
  end)

  it("removes a link to a checkpoint, and not what it leads to", function()
    local folder, elsewhere = scratch.folder(), save(scratch.folder(), 1)
    assert(native.make_symlink(elsewhere, folder .. "/checkpoint-000001"))
    save(folder, 2, { keep = 1 })
    assert.same({ ".lock checkpoint-000002", 1 }, { runs.names_in(folder), (load(elsewhere)) })
  end)

  it("has one writer at a time", function()
    local folder = two_saves()
    local lock = files.lock(folder .. "/.lock", "")
    assert.fails(function() save(folder, 3) end, "another job is saving")
    lock:release()
    assert.equal(2, (load(folder)))
  end)

  for _, name in ipairs {
    "part-00001-of-00001.bin",
    "layout-00001.json",
    "manifest.json",
    "checksums.txt",
  } do
    it("passes over one whose " .. name .. " has any byte flipped, is cut or is gone", function()
      local folder, _, newest = two_saves()
      local path = newest .. "/" .. name
      local bytes = scratch.read(path)
      local function assert_skipped()
        local number, said = load(folder)
        assert.equal(1, number)
        assert.matches("skipping the damaged " .. newest, said, 1, true)
      end
      for position = 1, #bytes do
        runs.flip(path, position)
        assert_skipped()
        scratch.write(path, bytes:sub(1, position - 1))
        assert_skipped()
        scratch.write(path, bytes)
      end
      assert.same({ 2, "" }, { load(folder) })
      os.remove(path)
      assert_skipped()
      assert.fails(function() load(newest) end, name)
    end)
  end

  it("does not start afresh when none is intact", function()
    local folder, first, second = two_saves()
    runs.flip(first .. "/manifest.json")
    runs.flip(second .. "/manifest.json")
    assert.fails(function() load(folder) end, "is intact")
  end)

  it("does not count a damaged one among those that it keeps", function()
    local folder, first, second = two_saves()
    runs.flip(second .. "/manifest.json")
    load(folder)
    save(folder, 3)
    assert.equal(1, (load(first)))
    save(folder, 4)
    assert.equal(".lock checkpoint-000003 checkpoint-000004", runs.names_in(folder))
  end)

  it("refuses a later version, and does not go back to an older checkpoint", function()
    local folder, _, newest = two_saves()
    local path = scratch.write(newest .. "/manifest.json", '{"version": 3}')
    scratch.write(newest .. "/checksums.txt", native.checksum(path) .. "  manifest.json\n")
    assert.fails(function() load(folder) end, "has format version 3, and this zlua reads up to 2")
  end)
end)

describe("the checkpoint of each version", function()
  -- make_checkpoint.lua says how it was made. AdamW's second step, worked by hand: the gradients 1
  -- and 3 give the moments 0.39 and 0.009999, and so a move of 0.5 * 0.91778.
  for version = 1, 2 do
    it("still resumes: " .. version, function()
      local model = toy.vectors(3, 2)
      model.count = z.nn.Buffer(toy.integers { 0 })
      z.shard(model)
      local optimizer = z.optim.AdamW(model, { weight_decay = 0 })
      local data =
        z.data.Loader(command.root .. "/spec/fixtures/gpt2/tokens.bin", { seq = 16, batch = 2 })
      local state = z.checkpoint.load(
        command.root .. "/spec/fixtures/checkpoint-v" .. version,
        { model = model, optimizer = optimizer, data = data }
      )
      assert.same({ 1, 2 }, state.tensor:totable())
      if version > 1 then
        assert.same({ { 1, 2 }, { 3, 4 } }, state.tiled:totable())
        assert.same({ { 127, 1, 2, 3 }, { 4, -6, 8, -254 } }, state.quantized:totable())
      end
      state.tensor, state.tiled, state.quantized = nil, nil, nil
      assert.same({ best = math.huge, sparse = { [3] = "\255" } }, state)
      assert.same({ 7, 1, 1 }, { model.count:item(), data.step, data.micro_batch })
      local drawn = z.rand(2):totable()
      z.mul(model.p1:sum(), 3):backward()
      optimizer:step()
      assert.close({ p1 = { 0.04111, 1.04111, 2.04111 }, p2 = { 3.5, 4.5 } }, toy.weights(model))
      z.seed(11)
      assert.same(z.rand(2):totable(), drawn)
    end)
  end
end)
