local command = require "spec.support.command"
local hub = require "zlua.io.hub"
local lfs = require "lfs"
local mock = require "spec.support.hub"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local system = require "system"

local weights = ("0123456789abcde"):rep(100000)
local function digest(program, text)
  return command.run({ program }, { stdin = text }).stdout:match("%x+")
end
local weights_etag, config_etag = digest("sha256sum", weights), digest("sha1sum", "{}")
local source = scratch.folder {
  ["config.json"] = "{}",
  ["model.safetensors"] = weights,
  ["extra/a b#?.txt"] = "odd",
  empty = "",
}

-- Prints each file's path, or nil and the doubt. Waits are announced, but not made.
local script = scratch.write(
  scratch.folder() .. "/fetch.lua",
  [[
  require "zlua"
  require("zlua.native").sleep = function() end
  for i = 2, #arg do print(require("zlua.io.hub").open(arg[1]):fetch(arg[i])) end
]]
)

describe("the Hub", function()
  local server, env, root, snapshot, blob

  local function start(faults, repository)
    server = mock.start { repositories = { ["org/name"] = repository or source }, faults = faults }
    env = server:env()
    root = env.HF_HOME .. "/hub/models--org--name"
    snapshot, blob = root .. "/snapshots/" .. mock.commit, root .. "/blobs/" .. weights_etag
  end

  after_each(function()
    if server then server:stop() end
  end)

  local function fetch(name, ...) return command.zlua({ script, name, ... }, { env = env }) end

  local function has_text(text, part)
    assert(text:find(part, 1, true), ("no %q in %q"):format(part, text))
  end

  local function gets_weights()
    local result = fetch("org/name", "model.safetensors")
    assert.equal(snapshot .. "/model.safetensors\n", result.stdout, result.stderr)
    assert.is_true(weights == scratch.read(snapshot .. "/model.safetensors"))
    return result.stderr
  end

  local function refuses(text, name, file)
    local result = fetch(name or "org/name", file or "model.safetensors")
    assert.equal(1, result.status)
    has_text(result.stderr, text)
    assert.is_nil(result.stderr:find("traceback"))
    return result.stderr
  end

  -- The Range of each GET that reached storage.
  local function ranges()
    local found = {}
    for _, request in ipairs(server:requests()) do
      if request.port == "storage" then found[#found + 1] = request.range or "all" end
    end
    return found
  end

  local function at_storage(fault)
    fault.method, fault.path = "GET", "/content/.*safetensors"
    return fault
  end

  it("knows a name from a path", function()
    for _, name in ipairs { "a/b", "Qwen/Qwen2.5-1.5B", "a/b@v1.0", "a/b@refs/pr/1" } do
      assert.is_true(hub.is_name(name), name)
    end
    local paths = "gpt2 ./a ../a /a/b a/b/c a/b/ a/.. a--b/c a/b@ a/b@../x a/b@/x a/b@x\ny ~/a"
    for name in paths:gmatch("[^ ]+") do
      assert.is_false(hub.is_name(name), name)
      assert.fails(function() hub.open(name) end, "is not of the form ORG/NAME")
    end
  end)

  it("is out of reach for specs", function()
    assert.fails(function() hub.open("org/name") end, "HF_HUB_OFFLINE is set")
  end)

  it("fills the cache as huggingface_hub does", function()
    start()
    local result = fetch("org/name", "config.json", "extra/a b#?.txt", "empty", "none.json")
    assert.equal(
      ("@/config.json\n@/extra/a b#?.txt\n@/empty\nnil\tnil\n"):gsub("@", snapshot),
      result.stdout
    )
    assert.equal("", result.stderr)
    assert.equal(mock.commit, scratch.read(root .. "/refs/main"))
    assert.equal(
      "../../blobs/" .. config_etag,
      lfs.symlinkattributes(snapshot .. "/config.json", "target")
    )
    assert.equal("odd", scratch.read(snapshot .. "/extra/a b#?.txt"))
    assert.equal("", scratch.read(snapshot .. "/empty"))
    assert.equal("", scratch.read(root .. "/.no_exist/" .. mock.commit .. "/none.json"))
    assert.truthy(
      lfs.attributes(env.HF_HOME .. "/hub/.locks/models--org--name/" .. config_etag .. ".lock")
    )
  end)

  it("asks once for each file, and downloads nothing for has", function()
    start()
    local result = command.lua(
      [[
      require "zlua"
      for _ = 1, 2 do
        local repository = require("zlua.io.hub").open("org/name")
        print(repository:has("model.safetensors"), repository:has("none"), repository:has("config.json"))
      end
    ]],
      { env = env }
    )
    assert.equal(("true\tfalse\ttrue\n"):rep(2), result.stdout)
    local asked = {}
    for _, request in ipairs(server:requests()) do
      assert.equal("HEAD", request.method)
      asked[#asked + 1] = request.path:match("/resolve/(.*)")
    end
    assert.same(
      { "main/config.json", mock.commit .. "/model.safetensors", mock.commit .. "/none" },
      asked
    )
  end)

  it("follows a moved branch, keeps unchanged blobs, and mends a broken link", function()
    start()
    gets_weights()
    os.remove(blob)
    gets_weights()
    server:stop()
    local commit = ("1"):rep(40)
    server = mock.start { repositories = { ["org/name"] = { folder = source, commit = commit } } }
    env.HF_ENDPOINT, snapshot = server.url .. "/", root .. "/snapshots/" .. commit
    gets_weights()
    assert.same({}, ranges())
    assert.equal(commit, scratch.read(root .. "/refs/main"))
  end)

  it("takes revisions", function()
    start()
    assert.equal(snapshot .. "/empty\n", fetch("org/name@" .. mock.commit, "empty").stdout)
    assert.is_nil(lfs.attributes(root .. "/refs"))
    assert.equal(snapshot .. "/empty\n", fetch("org/name@refs/pr/1", "empty").stdout)
    assert.equal(mock.commit, scratch.read(root .. "/refs/refs/pr/1"))
    refuses("org/name has no revision v2", "org/name@v2")
  end)

  it("finds the cache by the standard variables", function()
    start()
    local home = scratch.folder()
    env.HOME, env.HF_HOME = home, false
    for _, case in ipairs {
      { "XDG_CACHE_HOME", false, "/.cache/huggingface/hub" },
      { "XDG_CACHE_HOME", home .. "/x", "/x/huggingface/hub" },
      { "HF_HOME", "~/h", "/h/hub" },
      { "HUGGINGFACE_HUB_CACHE", "$HOME/old", "/old" },
      { "HF_HUB_CACHE", "${HOME}/new/", "/new" },
    } do
      env[case[1]] = case[2]
      has_text(
        fetch("org/name", "empty").stdout,
        home .. case[3] .. "/models--org--name/snapshots/"
      )
    end
  end)

  it("uses only the cache when offline, or when the network is down", function()
    start()
    env.HF_HUB_OFFLINE = "yes"
    refuses("org/name is not in the cache")
    env.HF_HUB_OFFLINE = "0"
    fetch("org/name", "model.safetensors", "none")
    local count = #server:requests()
    env.HF_HUB_OFFLINE = "1"
    assert.equal("", gets_weights())
    assert.equal(
      "nil\tnil\nnil\torg/name/empty is not in the cache, and HF_HUB_OFFLINE is set\n",
      fetch("org/name", "none", "empty").stdout
    )
    assert.equal(count, #server:requests())
    server:stop()
    env.HF_HUB_OFFLINE = false
    has_text(gets_weights(), "using the cached copy of org/name")
    has_text(refuses("cannot get org/other from " .. server.url, "org/other"), "again in 8 s")
  end)

  it("backs off after 5xx and 429", function()
    start {
      { method = "HEAD", status = 503, times = 2 },
      at_storage { status = 429, headers = { ["Retry-After"] = 7 } },
      at_storage { status = 500 },
    }
    local waits = {}
    for status, seconds in gets_weights():gmatch("HTTP (%d+); trying again in (%d+) s") do
      waits[#waits + 1] = status .. ":" .. seconds
    end
    assert.same({ "503:1", "503:2", "429:7", "500:2" }, waits)
  end)

  it("waits until the quota that ran out is renewed", function()
    local function limited(status, text)
      return at_storage { status = status, headers = { RateLimit = text } }
    end
    start {
      limited(429, '"resolvers";r=0;t=241'),
      limited(429, '"api";r=7;t=99, "resolvers";r=0;t=0'),
      limited(503, '"resolvers";r=0;t=99'),
      limited(429, '"resolvers";r=0;t=9999'),
    }
    local waits = {}
    for seconds in gets_weights():gmatch("trying again in (%d+) s") do
      waits[#waits + 1] = tonumber(seconds)
    end
    assert.same({ 241, 1, 4, 300 }, waits)
  end)

  it("resumes after each cut, for as long as it advances", function()
    start { at_storage { cut = 100000, times = 6 } }
    gets_weights()
    local expected = { "all" }
    for i = 1, 6 do
      expected[i + 1] = ("bytes=%d00000-"):format(i)
    end
    assert.same(expected, ranges())
  end)

  it("gives up, and resumes in the next run", function()
    start { at_storage { cut = 1000 }, at_storage { status = 502, times = 4 } }
    refuses("cannot get org/name/model.safetensors from " .. server.url .. ": HTTP 502")
    assert.is_nil(lfs.attributes(blob))
    assert.equal(1000, lfs.attributes(blob .. ".incomplete", "size"))
    gets_weights()
    assert.equal("bytes=1000-", ranges()[6])
  end)

  it("starts again if the server ignores or refuses the range, or the part is damaged", function()
    for _, fault in ipairs { { no_range = true }, { status = 416 }, {} } do
      start { at_storage(fault) }
      scratch.write(blob .. ".incomplete", "damaged")
      gets_weights()
      assert.same({ "bytes=7-", not fault.no_range and "all" or nil }, ranges())
      server:stop()
    end
  end)

  it("tries again when a download stalls", function()
    start { at_storage { gate = source .. "/never" } }
    env.HF_HUB_DOWNLOAD_TIMEOUT = "1"
    has_text(gets_weights(), "trying again in 1 s")
  end)

  it("keeps nothing of the wrong content or size", function()
    start {
      at_storage { body = weights:upper() },
      at_storage { body = weights .. "x" },
      at_storage { body = "short", no_range = true, times = 5 },
    }
    for _, text in ipairs {
      "its SHA-256 is wrong",
      "longer than 1500000 bytes",
      "5 of its 1500000 bytes",
    } do
      refuses(text)
      assert.is_nil(lfs.attributes(blob))
    end
  end)

  it("sends the token to the endpoint alone", function()
    start(nil, { folder = source, token = "secret" })
    scratch.write(env.HF_HOME .. "/token", "secret\r\n")
    gets_weights()
    assert.equal(snapshot .. "/config.json\n", fetch("org/name", "config.json").stdout)
    assert.same({ "all" }, ranges())
    for _, request in ipairs(server:requests()) do
      assert.equal(request.port == "front" and "secret" or nil, request.token)
    end
    env.HF_TOKEN = "secret\r\nX-Other: 1"
    assert.is_nil(refuses("the token in HF_TOKEN has spaces"):find("secret"))
  end)

  it("explains private, gated and misspelt repositories", function()
    start(nil, { folder = source, token = "secret" })
    refuses("if it is private, set HF_TOKEN")
    env.HF_TOKEN = "secret"
    refuses("has no model org/nmae (HTTP 404): check the spelling", "org/nmae")
    server:stop()
    start(nil, { folder = source, token = "secret", gated = true })
    refuses("org/name is gated: accept its terms at " .. server.url .. "/org/name; set HF_TOKEN")
    env.HF_TOKEN = "other"
    refuses("the token in use does not give access")
  end)

  it("lets no name, commit or ETag out of the cache", function()
    start {
      { path = "main/config", headers = { ["X-Repo-Commit"] = "../../../out" } },
      { path = "safetensors", headers = { ["X-Linked-Etag"] = '"../../../out"' } },
    }
    refuses("gave no commit id")
    refuses("gave no usable ETag")
    for _, name in ipairs { "../out", "/out", "a/../../out", "a\r\nb", "", "a/" } do
      refuses("is not the name of a file inside org/name", "org/name", name)
    end
    assert.equal("", command.run({ "find", env.HF_HOME, "-mindepth", 1 }).stdout)
  end)

  it("stops at endless redirects, and at those that leave HTTP", function()
    start {
      { status = 302, headers = { Location = "file://" .. source .. "/config.json" } },
      { status = 302, headers = { Location = "/again" }, times = 100 },
    }
    refuses('Protocol "file"')
    refuses("more than 10 redirects")
  end)

  it("gives the path and the error when a write fails", function()
    start()
    local words = command.zlua_words { script, "org/name", "model.safetensors" }
    local line = "trap '' XFSZ; ulimit -f 100; exec " .. command.quote(words)
    local result = command.run({ "sh", "-c", line }, { env = env })
    has_text(result.stderr, "cannot write " .. blob .. ".incomplete: File too large")
    gets_weights()
    assert.same({ "all", "bytes=51200-" }, ranges())
  end)

  it("downloads once while another process waits", function()
    local gate = scratch.folder() .. "/gate"
    start { at_storage { gate = gate } }
    local words = command.zlua_words { script, "org/name", "model.safetensors" }
    local jobs = { command.start(words, { env = env }), command.start(words, { env = env }) }
    local function waits(job)
      return scratch.read(job.folder .. "/stderr"):find("waiting for another")
    end
    while not (waits(jobs[1]) or waits(jobs[2]) or jobs[1]:finished()) do
      system.sleep(0.01)
    end
    scratch.write(gate, "")
    for _, job in ipairs(jobs) do
      assert.equal(snapshot .. "/model.safetensors\n", job:wait().stdout)
    end
    assert.same({ "all" }, ranges())
  end)

  it("shows progress as a few lines, as a bar, or not at all", function()
    start()
    local lines = gets_weights()
    assert.equal(
      2,
      select(2, lines:gsub("downloading org/name/model.safetensors: %d+%% of [^\r\n]+\n", ""))
    )
    os.remove(blob)
    local shown = command.zlua(
      { script, "org/name", "model.safetensors" },
      { env = env, terminal = 100 }
    )
    has_text(
      shown.stdout,
      "\r\27[K[" .. ("="):rep(30) .. "] downloading org/name/model.safetensors: 100%"
    )
    os.remove(blob)
    env.HF_HUB_DISABLE_PROGRESS_BARS = "1"
    assert.equal("", gets_weights())
  end)

  it(
    "hashes as FIPS 180-2's example does",
    function()
      assert.equal(
        "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0",
        native.file_sha256(scratch.write(scratch.folder() .. "/a", ("a"):rep(1e6)))
      )
    end
  )
end)
