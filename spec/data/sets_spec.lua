-- Several sources, their shares, and what is held out of them.
local cases = require "spec.data.cases"
local make = require "spec.support.files"
local mock = require "spec.support.hub"
local scratch = require "spec.support.scratch"
local support = require "spec.data.support"
local z = require "zlua"

local function numbered(prefix, count)
  local rows = {}
  for i = 1, count do
    rows[i] = { text = prefix .. i }
  end
  return support.file("a.jsonl", support.jsonl(rows))
end

local function texts(data)
  local list = cases.shown(data)
  for i, text in ipairs(list) do
    list[i] = text:gsub("</?s>", ""):gsub("«", ""):gsub("»", "")
  end
  return list
end

local function sorted(list)
  table.sort(list)
  return list
end

describe("several paths", function()
  it("are read in the order given, as one file would be", function()
    local both = scratch.read(cases.folder .. "chats.jsonl")
      .. scratch.read(cases.folder .. "pairs.jsonl")
    local data = cases.open { "layouts/sharegpt.jsonl", "pairs.jsonl" }
    assert.same(cases.open(support.file("a.jsonl", both)):state(), data:state())
    assert.matches("^6 examples", data:describe())
  end)

  it("may be of different kinds", function()
    local ids = support.file("a.bin", make.pack("uint16_t", make.range(97, 9)))
    local data = cases.open({ ids, numbered("x", 2) }, { seq = 4, batch = 4, pack = true })
    assert.same({ "a«bcde»", "e«fghi»", "<s>«x1</s>»", "<s>«x2</s>»" }, cases.shown(data))
    assert.equal(14, select(2, data:micro_batches(1)))
  end)

  it("have their shares of every stretch, and each goes through its own epochs", function()
    local paths = { numbered("a", 7), numbered("b", 200), numbered("c", 93) }
    local options = { mix = { 5, 2, 3 }, shuffle = true, batch = 10, seed = 3 }
    local drawn, by_source = texts(cases.open(paths, options)), { a = {}, b = {}, c = {} }
    for place, text in ipairs(drawn) do
      table.insert(by_source[text:sub(1, 1)], text)
      assert.is_true(
        math.abs(#by_source.b - 0.2 * place) <= 1 and math.abs(#by_source.c - 0.3 * place) <= 1
      )
    end
    assert.same({ 150, 60, 90 }, { #by_source.a, #by_source.b, #by_source.c })
    local first, second = { unpack(by_source.a, 1, 7) }, { unpack(by_source.a, 8, 14) }
    assert.are_not.same(first, second)
    assert.same(texts(cases.open(paths[1])), sorted(first))
    assert.same(first, sorted(second))
    local state = cases.open(paths, options):state()
    options.mix = { 1, 1, 1 }
    assert.fails(
      function() cases.open(paths, options):restore(state) end,
      "mix was 5,2,3, and is now 1,1,1"
    )
    assert.fails(function() cases.open(paths, { mix = { 1 } }) end, "mix has 1 share for 3 paths")
  end)
end)

describe("val_split", function()
  it("holds out whole rows from all over, whatever the seed", function()
    local path = numbered("", 100)
    local kept = texts(cases.open(path, { val_split = 0.1, seed = 1 }))
    local held = texts(cases.open(path, { val_split = 0.1, split = "validation", seed = 2 }))
    assert.same({ 90, 10 }, { #kept, #held })
    assert.is_true(tonumber(held[1]) < 30 and tonumber(held[10]) > 70)
    assert.same(sorted(texts(cases.open(path))), sorted(table.move(held, 1, 10, 91, kept)))
    local long = support.file("a.jsonl", '{"text": "aaaaaaa"}\n{"text": "bbbbbbb"}')
    local sides = {}
    for i, split in ipairs { "train", "validation" } do
      sides[i] = table.concat(texts(cases.open(long, { seq = 4, val_split = 0.01, split = split })))
    end
    assert.same({ "aaaaaaaa", "bbbbbbbb" }, sorted(sides))
    assert.fails(function() cases.open(numbered("", 1), { val_split = 0.5 }) end, "too little")
  end)

  it("holds out the end of a run of tokens", function()
    local path, options =
      support.file("a.txt", "abcdefghi"), { seq = 2, val_split = 0.25, tokenizer = false }
    assert.same({ "a«bc»", "c«de»", "e«fg»" }, cases.shown(cases.open(path, options)))
    options.split = "validation"
    assert.same({ "g«hi»" }, cases.shown(cases.open(path, options)))
  end)
end)

describe("a folder", function()
  it("is not trained on its validation and test files, and lists them", function()
    local data = cases.open("misread/splits")
    assert.same({ "Proof overnight.", "Then: proof overnight." }, texts(data))
    assert.matches("left out: test.jsonl, valid.jsonl", data:describe())
    assert.equal("Score the top.", texts(cases.open("misread/splits", { split = "validation" }))[1])
    assert.equal("Cool on a rack.", texts(cases.open("misread/splits/test.jsonl"))[1])
  end)

  it("knows them by the first word of a name inside it", function()
    local folder = scratch.folder {
      ["test/valley.txt"] = "ab",
      ["test/latest.txt"] = "cd",
      ["test/Dev_1.txt"] = "!",
      ["test/VAL"] = "!",
      ["test/validation-00000-of-00001.txt"] = "!",
      ["test/test2/a.txt"] = "!",
    } .. "/test/"
    assert.same({ "c«dab»" }, cases.shown(cases.open(folder, { seq = 3, tokenizer = false })))
    assert.equal(4, z.data.Loader(folder, { seq = 1 }).tokens)
    local function load() cases.open(scratch.folder { ["test.txt"] = "abc" }) end
    assert.fails(load, "only files to validate or test on (test.txt)")
  end)

  it("of rows may have a data set's card", function()
    local folder = scratch.folder {
      ["README.md"] = "#",
      ["dataset_infos.json"] = "{}",
      ["licenses.jsonl"] = '{"text": "a"}',
    }
    assert.same({ "a" }, texts(cases.open(folder)))
  end)
end)

describe("a token file with no header", function()
  it("is refused if its ids look wider than they are said to be", function()
    assert.fails(
      function() cases.open("misread/uint32.bin", { seq = 32 }) end,
      "--token-dtype uint32"
    )
    local data = cases.open("misread/uint32.bin", { seq = 14, token_dtype = "uint32" })
    assert.same({ 40, "F«old the dough,»" }, { data.tokens, cases.shown(data)[1] })
    assert.equal(80, cases.open("misread/uint32.bin", { seq = 32, token_dtype = "uint16" }).tokens)
    local function load(ctype, ids, dtype)
      return z.data.Loader(
        support.file("a.bin", make.pack(ctype, ids)),
        { seq = 1, token_dtype = dtype }
      )
    end
    assert.fails(function() load("uint32_t", make.range(150000, 9)) end, "seems to hold 32-bit ids")
    assert.fails(
      function() load("int64_t", make.range(1, 9), "uint32") end,
      "seems to hold 64-bit ids"
    )
    assert.fails(function() load("uint16_t", { 1, 2, 3 }, "uint32") end, "not a multiple of 4")
    assert.equal(8, load("uint16_t", { 3, 0, 1, 2, 3, 1, 0, 2 }).tokens)
  end)
end)

describe("a state of 0.1.0", function()
  -- What that release's loader gave for these files.
  local function state(samples, data)
    return {
      step = 1,
      seq = 256,
      batch = 1,
      seed = 0,
      shuffle = false,
      samples = samples,
      data = data,
    }
  end

  it("is taken over, unless its data was misread", function()
    for path, hash in pairs {
      ["chats.jsonl"] = "99ca002393b09ade9839a97849ba2f95",
      ["pairs.jsonl"] = "35087a7cc143ca10f84961426b3311b2",
    } do
      local data = cases.open(path)
      data:restore(state(3, hash))
      assert.equal(1, data.step)
    end
    local data = cases.open("misread/weight.jsonl")
    assert.fails(
      function() data:restore(state(2, "e73d04b5e99a6197b064c7c5cfd54b0b")) end,
      "zlua 0.1.0, which saved this run, misread"
    )
  end)
end)

describe("a data set on the Hub", function()
  local server, env
  local function row(text) return ('{"text": "%s"}\n'):format(text) end
  local folder = scratch.folder {
    [".gitattributes"] = "",
    ["README.md"] = "",
    ["load.py"] = "",
    ["en/train-00000.jsonl"] = row("one"),
    ["en/train-00001.jsonl"] = row("two"),
    ["en/test-00000.jsonl"] = row("held"),
    ["fr/train #1.jsonl"] = row("un"),
  }

  local function start(repository, faults)
    server = mock.start { repositories = { ["datasets/org/name"] = repository }, faults = faults }
    env = server:env()
  end
  after_each(function() server:stop() end)

  local function show(path, rest)
    local result = cases.train(
      ("--no-shuffle --show-data 9 --data hf://datasets/%s %s"):format(path, rest or ""),
      { env = env }
    )
    local list = {}
    for text in result.stdout:gmatch("«(%a+)") do
      list[#list + 1] = text
    end
    return table.concat(list, " "), result.stdout .. result.stderr
  end

  it("gives a subfolder's training files, and then gives them offline", function()
    start(folder)
    local shown, said = show("org/name/en")
    assert.equal("one two", shown, said)
    assert.matches("left out: test-00000.jsonl", said, 1, true)
    for _, request in ipairs(server:requests()) do
      assert.is_truthy(request.path:find("/en/train") or request.path:find("^/api/"), request.path)
    end
    local snapshot = env.HF_HOME .. "/hub/datasets--org--name/snapshots/" .. mock.commit
    assert.equal(row("one"), scratch.read(snapshot .. "/en/train-00000.jsonl"))
    env.HF_HUB_OFFLINE = "1"
    assert.equal("one two", (show("org/name/en/")))
    assert.matches("fr/train #1.jsonl is not in the cache", select(2, show("org/name")))
  end)

  it("is taken whole, by revision, by file and for validation, with a token", function()
    start { folder = folder, token = "secret" }
    assert.matches("has no data set org/name .* set HF_TOKEN", select(2, show("org/name")))
    env.HF_TOKEN = "secret"
    local shown, said = show("org/name", "--val-data hf://datasets/org/name")
    assert.equal("one two un", shown, said)
    assert.matches("validating on hf://datasets/org/name: 1 examples, 6 tokens", said)
    assert.equal("held", (show("org/name@" .. mock.commit .. "/en/test-00000.jsonl")))
    assert.matches("org/name has no de; it has ", select(2, show("org/name/de")))
    assert.matches("is not of the form hf://datasets/ORG/NAME", select(2, show("name")))
  end)

  it("is refused if its list is not one, or leads out of the cache", function()
    local outside = ('{"sha": "%s", "siblings": [{"rfilename": "a//b.jsonl"}]}'):format(mock.commit)
    start(folder, { { body = "<html>" }, { body = outside } })
    assert.matches("is it a Hugging Face Hub?", select(2, show("org/name")), 1, true)
    assert.matches("is not the name of a file inside org/name", select(2, show("org/name")))
  end)
end)
