local cases = require "spec.data.cases"
local compressed = require "spec.data.compressed"
local containers = require "zlua.data.containers"
local fuzz = require "spec.support.fuzz"
local scratch = require "spec.support.scratch"
local support = require "spec.data.support"
local z = require "zlua"

local gzip, zstd, mark = compressed.gzip, compressed.zstd, "\239\187\191"

local function rows_of(name, contents, wanted)
  return compressed.rows(support.file(name, contents), wanted)
end

local function refuses(name, contents, message)
  local path = support.file(name, contents)
  assert.fails(function() compressed.rows(path) end, message)
end

local pairs_rows = {
  '{"prompt": "Yeast, \\"dry\\"", "completion": " é\\n\\n}]\\\\"}',
  '{"prompt": "042", "completion": ""}',
}
local first, second = unpack(pairs_rows)
local clean = {
  jsonl = first .. "\n" .. second .. "\n",
  json = "[\n  " .. first:gsub(', "c', ',\n"c') .. ",\n  " .. second .. "\n]\n",
  csv = 'prompt,completion\n"Yeast, ""dry"""," é\n\n}]\\"\n042,\n',
  tsv = 'prompt\tcompletion\nYeast, "dry"\t" é\n\n}]\\"\n042\t\n',
}

describe("a container", function()
  it("is known by its name", function()
    for name, kind in pairs {
      ["a.b/C.NDJSON.Zst"] = "jsonl",
      ["a.json.gz"] = "json",
      ["a.csv/b"] = "text",
      ["csv.gz"] = "text",
      ["a.bin"] = "tokens",
    } do
      assert.equal(kind, (containers.kind(name)))
    end
  end)

  for extension, text in pairs(clean) do
    local name = "a." .. extension
    it("of " .. extension .. " reads the same however it was saved", function()
      local windows, half = mark .. text:gsub("\n", "\r\n"), math.floor(#text / 2)
      for _, case in ipairs {
        { name, text },
        { name:upper(), windows },
        { name, "\n \n" .. text .. "\n\n \n" },
        { name, text:sub(1, -2) },
        { name .. ".GZ", gzip(windows) },
        { name .. ".zst", zstd(windows) },
        { name .. ".gz", text }, -- as some browsers save it
        { name, gzip(text:sub(1, half)) .. gzip(text:sub(half + 1)) .. "\0\0\0" },
        { name, "\80\42\77\24\1\0\0\0x" .. zstd(text:sub(1, half)) .. zstd(text:sub(half + 1)) },
      } do
        assert.same(pairs_rows, (rows_of(case[1], case[2])))
      end
    end)

    it("of " .. extension .. " reads the same wherever a block ends", function()
      local windows, path = text:gsub("\n", "\r\n"), scratch.folder() .. "/" .. name
      for before = 0, #windows do
        scratch.write(path, (" "):rep(2 ^ 14 - 1 - before) .. "\n" .. windows)
        assert.same(pairs_rows, (compressed.rows(path)))
      end
    end)

    it("of " .. extension .. " is refused by name, or read, after any mutation", function()
      local path, sources = scratch.folder() .. "/" .. name, { text, text, gzip(text), zstd(text) }
      fuzz.run(250, function()
        scratch.write(path, fuzz.mutate(fuzz.pick(sources)))
        return (fuzz.accepts(path, compressed.rows, path))
      end)
    end)

    it("of " .. extension .. " says what else the file is", function()
      local wide = text:gsub(".", "%0\0")
      refuses(name, "\255\254" .. wide, name .. " is UTF-16 text; save it as UTF-8")
      refuses(name, wide, name .. " is UTF-16 text")
      refuses(name, gzip("\254\255\0" .. wide), name .. " is UTF-16 text")
      refuses(name, gzip(zstd(text)), "is compressed twice")
      refuses(name, "PK\3\4", "is a zip archive")
      refuses(name, "version https://git-lfs.github.com/spec/v1\n", "only a Git LFS pointer")
      local offset = #mark + 3e4 + text:find("é") - 1
      local latin = mark .. ("\r\n"):rep(15e3) .. text:gsub("é", "\233")
      refuses(name, latin, ("not valid UTF-8 at byte offset %d;"):format(offset))
    end)
  end

  it("gives each row's place", function()
    local function places(name) return select(2, rows_of("a." .. name, "\n" .. clean[name])) end
    assert.same({ "a.jsonl:2", "a.jsonl:3" }, places("jsonl"))
    assert.same({ "a.json:3 (row 1)", "a.json:5 (row 2)" }, places("json"))
    assert.same({ "a.csv:3", "a.csv:6" }, places("csv"))
  end)

  it("refuses a row of 100 GiB at once", function()
    for name, start in pairs { jsonl = '{"a": "', json = '[{"a": "', csv = "a\n", tsv = 'a\n"' } do
      refuses("a." .. name, zstd(start, { runs = 8e5 }), "is past the limit of 8 MiB")
    end
    refuses("a.json", zstd("[", { runs = 8e5, byte = " " }), "is past the limit of 8 MiB")
    refuses("a.csv", zstd("a\nb", { runs = 8e5, byte = "," }), "is past the limit of 16384 cells")
  end)
end)

describe("compressed data", function()
  it("of text has the tokens of the text, with or without a tokenizer", function()
    local text = mark .. ("Sauté the 日本 leeks.\r\n"):rep(2000)
    for _, options in ipairs { {}, { tokenizer = support.tokenizer("gpt2") } } do
      local function tokens(name, contents)
        return table.concat(support.tokens_of(support.file(name, contents), options), " ")
      end
      local expected = tokens("a.txt", text)
      assert.is_true(expected == tokens("a.txt.gz", gzip(text)))
      assert.is_true(expected == tokens("a", zstd(text)))
      assert.fails(function() tokens("a.jsonl.xz", "\2537zXZ\0") end, "is compressed with xz")
      assert.fails(
        function() tokens("a.bin.gz", gzip(text)) end,
        "a token file is read in any order"
      )
    end
  end)

  it("is refused if it is cut anywhere", function()
    for _, whole in ipairs { gzip(clean.jsonl), zstd(clean.jsonl) } do
      local path = scratch.folder() .. "/a.jsonl"
      for size = 4, #whole - 1 do
        scratch.write(path, whole:sub(1, size))
        assert.fails(function() compressed.rows(path) end, "a.jsonl is truncated")
      end
    end
  end)

  it("is refused if it is damaged", function()
    local whole = gzip(clean.jsonl)
    refuses("a.jsonl", whole:sub(1, -9) .. "sums" .. whole:sub(-4), "is damaged: gzip says")
    refuses("a.jsonl", zstd(clean.jsonl) .. "and more", "is damaged: zstd says")
  end)
end)

describe("JSON", function()
  it("may be lines, arrays or objects end to end, under either name", function()
    assert.same(pairs_rows, (rows_of("a.jsonl", clean.json)))
    assert.same(pairs_rows, (rows_of("a.json", clean.jsonl)))
    assert.same(pairs_rows, (rows_of("a.json", first:gsub(', "c', ',\n"c') .. mark .. second)))
    assert.same(pairs_rows, (rows_of("a.json", "[" .. first .. "][][" .. second .. "]")))
  end)

  it("says where it is wrong", function()
    for text, message in pairs {
      ['[{"a": 1},\n{"a": 2}'] = "a.json:2 (row 2): bad JSON: the file ends before the array is",
      ['[{"a": 1},\n{"a": [2'] = "a.json:2 (row 2): bad JSON: the file ends before the row is",
      ['[{"a": 1}\n{"a": 2}]'] = "a.json:2: bad JSON: ',' or ']' is needed after a row",
      ['[{"a": 1},]'] = "a comma follows the last row",
      ['[{"a": 1}, "b"]'] = "each row must be one JSON object",
      ['[{"a": 1,\n\n"b": True}]'] = "a.json:3 (row 1): bad JSON: a value is needed, at 'True}'",
      ['[{"a": "b\n},{"a": 2}]'] = "a.json:1 (row 1): bad JSON: a string is not closed on its line",
    } do
      refuses("a.json", text, message)
    end
    refuses("a.jsonl", '{"a": 1\n{"a": 2}\n', "a.jsonl:1: bad JSON: the text ends too soon")
    refuses("a.jsonl", '{"a": 1},\n', "a.jsonl:1: bad JSON: text follows")
  end)
end)

describe("a table", function()
  local expected = { '{"a": "1,5", "b": " 2 "}' }

  it("has the separator of its header", function()
    for _, text in ipairs {
      "a;b\n1,5; 2 ",
      "a\tb\n1,5\t 2 ",
      "a|b\r1,5| 2 \r",
      "sep=:\r\na:b\r\n1,5: 2 ",
      ';;\n;"a"; b\n;;\n0;1,5; 2 \n;;\n', -- with pandas' index, and a spreadsheet's blank rows
    } do
      assert.same(expected, (rows_of("a.csv", text)))
    end
    assert.same({ '{"a;b;c": "1;", "d": "2"}' }, (rows_of("a.csv", '"a;b;c",d\n1;,2')))
    assert.same({ '{"a": "1;2"}' }, (rows_of("a.csv", "a\n1;2")))
  end)

  it("gives the samples of the same rows in JSON Lines", function()
    local shown = cases.shown(cases.open("pairs.jsonl"))
    assert.same({ shown[1], shown[2] }, cases.shown(cases.open("layouts/pairs.tsv")))
    local path = support.file("a.csv", "question,answer\n1,2\n")
    assert.fails(function() z.data.Loader(path, { seq = 4 }) end, '"question", "answer"')
  end)

  it("names a wanted column in any letter case", function()
    local wanted = { a = true, b = true }
    assert.same(expected, (rows_of("a.csv", "A;B\n1,5; 2 ", wanted)))
    assert.same({ '{"A": "1", "a": "2"}' }, (rows_of("a.csv", "A,a\n1,2", wanted)))
  end)

  it("keeps every quote of TSV that was written without quoting", function()
    local rows = rows_of("a.tsv", 'a\tb\n"Oh"\t5" pan\n"Hi," I said\t"\n')
    assert.same({ a = '"Oh"', b = '5" pan' }, z.json.decode(rows[1]))
    assert.same({ a = '"Hi," I said', b = '"' }, z.json.decode(rows[2]))
  end)

  it("never joins or shifts cells in silence", function()
    refuses("a.csv", "a,b\n1,2\n1,2,3\n", "a.csv:3: the header has 2 columns and this row has 3")
    refuses("a.csv", "a,b\n1\n", "a.csv:2: the header has 2 columns and this row has 1")
    refuses("a.csv", 'a,b\n"Hi" I said,1\n"x",2\n', "a.csv:2: text follows the closing quote")
    refuses("a.csv", 'a,b\n1,"2\n3,4\n', "a.csv:2: a quoted cell is not closed")
    refuses("a.tsv", 'a\tb\n1\t"2\n3\t4\n', "a.tsv:2: a quoted cell is not closed")
    refuses("a.csv", "a,b,a\n1,2,3\n", 'a.csv:1: two columns are named "a"')
  end)
end)
