-- Parsers keep within the budget, or refuse their input with a budget in which they do.
local command = require "spec.support.command"
local compressed = require "spec.data.compressed"
local harness = require "spec.memory.harness"
local make = require "spec.support.files"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local support = require "spec.data.support"

local MiB = harness.MiB

local child = [[
  local z = require "zlua"
  local files, safetensors = require "zlua.io.files", require "zlua.io.safetensors"
  local function load(path, tokenizer)
    local options = { seq = 64, eos = 0, tokenizer = tokenizer and z.data.Tokenizer(tokenizer) }
    return z.data.Loader(path, options)
  end
  z.memory.configure { ram = %d * 2 ^ 20 }
  local ok, failure = pcall(function() %s end)
  assert(ok or files.is_refusal(failure), failure)
  io.write(z.memory.stats().peak_resident, " ", ok and "" or tostring(failure))
]]

-- Returns the refusal, or "".
local function run(folder, code, budget)
  local options = { cwd = folder, env = { XDG_CACHE_HOME = scratch.folder() } }
  local result = harness.succeeded(command.lua(child:format(budget, code), options))
  local peak, refusal = result.stdout:match("^(%d+) (.*)")
  harness.at_most(budget * MiB, tonumber(peak))
  return refusal
end

local function list_of(count, format, skipped)
  local items = {}
  for i = 1, count do
    items[i] = format:gsub("#", i + (skipped or 0))
  end
  return table.concat(items, ",")
end

local function fixture(name) return command.root .. "/spec/fixtures/tokenizers/" .. name end

local function load(path, tokenizer)
  return ("load(%q, %s)"):format(path, tokenizer and ("%q"):format(fixture(tokenizer)) or "nil")
end

local function tokenizer_with(opening, members)
  local text = scratch.read(fixture("gpt2") .. "/tokenizer.json")
  return (text:gsub(opening, function(found) return found .. members .. "," end, 1))
end

local function row(text) return support.jsonl { { text = text } } end

local function lists(count) return '{"text":"hello","extra":[' .. ("[],"):rep(count) .. "[]]}\n" end

local open_tokenizer = 'z.data.Tokenizer("."):size()'

describe("under a budget of 32 MiB,", function()
  if harness.sanitized then return pending(harness.why_no_sizes) end

  local function refuses(what, place, code, contents)
    it(what .. " is refused, and fits in the budget that is offered", function()
      local folder = scratch.folder { [place:match("^[^:,]*")] = contents() }
      local refusal = run(folder, code, 32)
      assert.matches(place .. ": reading it may take", refusal, 1, true)
      assert.equal("", run(folder, code, tonumber(refusal:match("a budget of (%d+)MiB would do$"))))
    end)
  end

  refuses(
    "the dearest of several rows of lists",
    "a.jsonl:2",
    load("a.jsonl"),
    function() return lists(1e5) .. lists(2e5) .. row("a") end
  )
  refuses(
    "a row of one word",
    "a.jsonl:1",
    load("a.jsonl", "gpt2"),
    function() return row(("e"):rep(1e6)) end
  )
  refuses(
    "a word that NFC makes longer",
    "a.jsonl:1",
    load("a.jsonl", "qwen"),
    function() return row(("\240\157\133\160"):rep(1e5)) end
  )
  refuses(
    "a long row read as bytes",
    "a.jsonl:1",
    load("a.jsonl"),
    function() return row(("to be "):rep(2e5)) end
  )
  refuses(
    "a long row of an array",
    "a.json:2 (row 2)",
    load("a.json", "gpt2"),
    function() return "[" .. row("a") .. "," .. row(("e"):rep(1e6)) .. "]" end
  )
  refuses(
    "a long cell",
    "a.csv:3",
    load("a.csv", "gpt2"),
    function() return "text\na\n" .. ("e"):rep(1e6) end
  )
  refuses(
    "a large window",
    "a.jsonl.zst, for zstd's window",
    load("a.jsonl.zst"),
    function() return compressed.zstd(row("ab"), { window_log = 25, runs = 300, byte = "\n" }) end
  )
  refuses("text of one word", "a.txt", load("a.txt", "gpt2"), function() return ("e"):rep(1e6) end)
  refuses(
    "a row whose spaces become marks",
    "a.jsonl:1",
    load("a.jsonl", "llama2"),
    function() return row((" "):rep(1e6)) end
  )
  refuses(
    "a tokenizer with many notes",
    "tokenizer.json",
    open_tokenizer,
    function() return tokenizer_with("{", '"notes":[' .. ("{},"):rep(2e5) .. "{}]") end
  )
  refuses(
    "a tokenizer with a high id",
    "tokenizer.json",
    open_tokenizer,
    function() return tokenizer_with('"vocab": *{', '"far":2097000') end
  )
  refuses(
    "a config of many objects",
    "a.json",
    'files.read_json("a.json")',
    function() return "[" .. ("{},"):rep(2e5) .. "{}]" end
  )
  refuses("a header of many tensors", "a", 'safetensors.list("a")', function()
    local entries = list_of(5e4, '"t#":{"dtype":"F32","shape":[0],"data_offsets":[0,0]}')
    return make.safetensors("{" .. entries .. "}")
  end)

  it("a header's metadata is passed over", function()
    local metadata = list_of(2e5, '"k#":""') .. ',"long":"' .. ("a"):rep(12 * MiB) .. '"'
    local folder = scratch.folder { a = make.safetensors('{"__metadata__":{' .. metadata .. "}}") }
    assert.equal("", run(folder, 'safetensors.list("a")', 32))
  end)

  it("a vocabulary of 150,000 tokens, and much ordinary text, are read", function()
    local known = native.json_decode(scratch.read(fixture("gpt2") .. "/tokenizer.json")).model.vocab
    local last = 0
    for _, id in pairs(known) do
      last = math.max(last, id)
    end
    local tokens = list_of(15e4, (" "):rep(100) .. '"token#":#', last)
    local folder = scratch.folder {
      ["tokenizer.json"] = tokenizer_with('"vocab": *{', tokens),
      ["a.txt"] = ("to be or not "):rep(1e5),
      ["a.jsonl"] = row(("to be or not "):rep(100)):rep(1000),
    }
    assert.equal("", run(folder, 'load("a.txt", "."); collectgarbage(); load("a.jsonl", ".")', 32))
  end)

  it("a dry run's parsers answer to the real budget", function()
    local code = [[
      local dry = require "zlua.memory.dry"
      local machine = { ranks = 1, capacity = dry.unlimited, policy = "lru", rates = dry.nominal_rates }
      dry.run(machine, 1, function() files.read_json("a.json") return function() end end)]]
    local folder = scratch.folder { ["a.json"] = lists(2e5) }
    assert.matches("the budget of 32 MiB has no room", run(folder, code, 32))
  end)

  it("tensors make way for a parser", function()
    local code = [[
      local kept = {}
      for i = 1, 40 do kept[i] = z.full({ 2 ^ 18 }, i) end
      files.read_json("a.json")
      for i = 1, 40 do assert(kept[i][1]:item() == i) end]]
    assert.equal("", run(scratch.folder { ["a.json"] = lists(5e4) }, code, 32))
  end)
end)
