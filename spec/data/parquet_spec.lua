-- spec/fixtures/make_parquet.py wrote the files, with pyarrow.
local cases = require "spec.data.cases"
local command = require "spec.support.command"
local compressed = require "spec.data.compressed"
local fuzz = require "spec.support.fuzz"
local harness = require "spec.memory.harness"
local parquet = require "zlua.data.parquet"
local scratch = require "spec.support.scratch"
local support = require "spec.data.support"

local function fixture(name)
  return ("%s/spec/fixtures/parquet/%s.parquet"):format(command.root, name)
end

local function chats(count)
  local format = '{"messages": [{"role": "user", "content": "é \\"%d\\"\\n"},'
    .. ' {"role": "assistant", "content": "%s"}]}'
  local rows = {}
  for i = 0, count - 1 do
    rows[i + 1] = format:format(i % 7, ("ab"):rep(i % 11))
  end
  return rows
end

local function refuses(contents, message)
  local path = support.file("a.parquet", contents)
  assert.fails(function() compressed.rows(path) end, message)
end

describe("Parquet without DuckDB", function()
  it("says how to get it", function()
    local folder = scratch.folder()
    command.run { "cp", require("zlua.native").parquet_reader(), folder }
    scratch.write(folder .. "/libduckdb.so", "not a library")
    local code = [[
      require("zlua.native").parquet_reader = function() return %q end
      require("zlua.data.containers").each_row(%q, print)]]
    local result = command.lua(code:format(folder .. "/zlua_parquet", fixture("none")))
    assert.matches("needs DuckDB's library.*Put libduckdb.so.* in " .. folder, result.stderr)
  end)
end)

describe("Parquet", function()
  if parquet.lack() then return pending(parquet.lack()) end
  local plain = scratch.read(fixture("none"))

  it("reads with every codec, encoding and page version", function()
    for name in ("none snappy gzip brotli lz4 zstd pages-v2 delta format-v1"):gmatch("%S+") do
      assert.same(chats(30), (compressed.rows(fixture(name))), name)
    end
    assert.same({}, (compressed.rows(fixture("no-rows"))))
  end)

  it("gives the samples of the same rows in JSON Lines", function()
    local expected = cases.shown(cases.open("chats.jsonl"))
    assert.same(expected, cases.shown(cases.open("layouts/chats.parquet")))
  end)

  it("keeps the order of rows over chunks and row groups", function()
    local rows, places = compressed.rows(fixture("row-groups"))
    assert.same(chats(5000), rows)
    assert.equal("row-groups.parquet (row 5000)", places[5000])
  end)

  it(
    "gives every type as JSON would, without its null fields",
    function()
      assert.same({
        '{"Text": "a\\u0000\\t\\\\ long enough to be apart", "input_ids": [1, null, 65535],'
          .. ' "label": false, "weight": 2.0, "price": 1.25, "big": 9.223372036854776e+18,'
          .. ' "calls": [{"name": "weigh", "a \\"b\\"); --": 2, "on": "2024-07-26"}, {"name": "rest"}],'
          .. ' "notes": {"k\'": -1}, "tools": [{"b": 1.0, "a": null}], "bytes": "plain"}',
        '{"input_ids": [], "label": true, "weight": null, "big": 0, "notes": {}}',
      }, (compressed.rows(fixture("types"))))
    end
  )

  it("gives the wanted columns, or else the names of all", function()
    local rows = compressed.rows(fixture("types"), { text = true, label = true })
    assert.same({ '{"label": true}', true }, { rows[2], rows[1]:find('^{"text": "a') ~= nil })
    rows = compressed.rows(fixture("image"), { prompt = true })
    assert.same({ '{"image": true, "text": true}' }, rows)
  end)

  it("takes a file's name as it is", function()
    local name = "text=x/a'); --$(b) [1]*?.PARQUET"
    local folder = scratch.folder { [name] = plain, ["text=x/a'); --$(b) 1xy.PARQUET"] = plain }
    assert.same(chats(30), (compressed.rows(folder .. "/" .. name)))
  end)

  it("reads under gzip and zstd", function()
    assert.same(chats(30), (compressed.rows(support.file("a.parquet.gz", compressed.gzip(plain)))))
    assert.same(chats(30), (compressed.rows(support.file("a.parquet.zst", compressed.zstd(plain)))))
  end)

  it("says what is wrong with a file", function()
    refuses("", "a.parquet is empty")
    refuses('{"text": "a"}', "a.parquet is not Parquet")
    refuses(plain:sub(1, -20), "a.parquet is truncated")
    refuses("PAR1" .. ("\255"):rep(40) .. plain:sub(45), "a.parquet is damaged")
    refuses(scratch.read(fixture("huge-row")), "(row 2): the row is past the limit of 8 MiB")
  end)

  it("is refused by name, or read, after any mutation", function()
    local path = scratch.folder() .. "/a.parquet"
    fuzz.run(8, function()
      local at = math.random(5, #plain - 8)
      scratch.write(
        path,
        plain:sub(1, at - 1) .. string.char(math.random(0, 255)) .. plain:sub(at + 1)
      )
      return (fuzz.accepts(path, compressed.rows, path))
    end)
  end)

  describe("under a budget", function()
    if harness.sanitized then return pending(harness.why_no_sizes) end

    -- Returns the refusal, or else the peaks of the rank and of its reader together.
    local function read(name, budget)
      local code = [[
        local z, containers = require "zlua", require "zlua.data.containers"
        z.memory.configure { ram = %d * 2 ^ 20 }
        local path, wanted = %q, { text = true }
        containers.make_way({ path }, 0, wanted)
        containers.each_row(path, function() end, wanted)
        local ffi = require "ffi"
        ffi.cdef "int getrusage(int, long *)"
        local children = ffi.new("long[18]")
        ffi.C.getrusage(-1, children)
        print(z.memory.stats().peak_resident + tonumber(children[4]) * 1024)]]
      local result = command.lua(code:format(budget, fixture(name)))
      return tonumber(result.stdout) or result.stderr
    end

    it(
      "does not read an unused column",
      function() harness.at_most(96 * 2 ^ 20, read("image", 96)) end
    )

    it("is refused with a budget that works, and promises none before it has measured", function()
      for _, case in ipairs {
        { "image", 32, "does for most Parquet files" },
        { "large-page", 96, "holds a whole row group" },
      } do
        local offer = tonumber(read(case[1], case[2]):match("a budget of (%d+)MiB " .. case[3]))
        harness.at_most(offer * 2 ^ 20, read(case[1], offer))
      end
    end)

    it("leaves the tokenizer only the room that the reader does not take", function()
      local result = command.lua(
        ([[
        local z, new_encoder = require "zlua", require "zlua.data.encoder"
        z.memory.configure { ram = 96 * 2 ^ 20 }
        local room, encoder = require("zlua.native").headroom(), new_encoder(nil, nil, 256)
        local cost = require("zlua.data.containers").make_way({ %q }, 0, { text = true })
        encoder:leave_room(cost)
        print(cost > 2 ^ 25 and cost + 2 * encoder.batch_bytes * encoder.byte_cost <= room)]]):format(
          fixture("image")
        )
      )
      assert.equal("true\n", result.stdout)
    end)
  end)
end)
