-- Models and data sets from the Hugging Face Hub, in the cache that huggingface_hub uses. Nothing is
-- collective.
local files = require "zlua.io.files"
local http = require "zlua.io.http"
local native = require "zlua.native"
local process = require "zlua.io.process"

local hub = {}

local variable = process.variable
local longest_listing = 2 ^ 24 -- in bytes

local function is_on(...)
  local value = (variable(...) or ""):upper()
  return value == "1" or value == "ON" or value == "YES" or value == "TRUE"
end

local function timeout(name)
  local seconds = tonumber(variable(name) or "") or 0
  return seconds > 0 and math.min(math.ceil(seconds), 86400) or 10
end

local function expand(path)
  path = (path .. "/"):gsub("^~/", { ["~/"] = (variable("HOME") or "~") .. "/" })
  return (path:gsub("%${([%w_]+)}", os.getenv):gsub("%$([%w_]+)", os.getenv):gsub("/+$", ""))
end

local function home()
  return variable("HF_HOME") or (variable("XDG_CACHE_HOME") or "~/.cache") .. "/huggingface"
end

local function read_line(path)
  if native.path_kind(path) ~= "file" then return nil end
  return files.read_text(path, 4096):match("%S.*%S")
end

local function find_token()
  if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") then return nil end
  local path = expand(variable("HF_TOKEN_PATH") or home() .. "/token")
  local given = (variable("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN") or ""):match("%S.*%S")
  local token = given or read_line(path)
  if token and token:find("[^!-~]") then
    files.refuse("the token in %s has spaces or odd characters", given and "HF_TOKEN" or path)
  end
  return token
end

local function is_commit(text) return text ~= nil and #text == 40 and not text:find("[^0-9a-f]") end

-- Whether the path stays inside the folder that it is joined to.
local function is_inside(path)
  return #path <= 1024 and not path:find("[%c\\]") and not ("/" .. path .. "/"):find("/%.?%.?/")
end

local function is_word(text)
  return #text <= 96
    and text:find("^[%w_][%w_.-]*$")
    and not (text:find("[.-]$") or text:find("--", 1, true) or text:find("..", 1, true))
end

local function parse(text)
  local id, at, revision = text:match("^([^@]*)(@?)(.*)$")
  local owner, name = id:match("^([^/]+)/([^/]+)$")
  if at == "" then revision = "main" end
  if owner and is_word(owner) and is_word(name) and is_inside(revision) then return id, revision end
end

---Whether the text has the form ORG/NAME or ORG/NAME@REVISION.
---@param text string
---@return boolean
function hub.is_name(text) return parse(text) ~= nil end

---@class zlua.Repository
---@field id string ORG/NAME
---@field commit string
---@field folder string the commit's snapshot
---@field package is_dataset boolean
---@field package route string its part of a URL
---@field package names string[]? a data set's files
---@field package revision string
---@field package root string its folder in the cache
---@field package locks string
---@field package endpoint string
---@field package token string?
---@field package offline string? why only the cache is used
---@field package has_failed boolean? the commit is the cache's, since the Hub did not answer
---@field package known table<string, { etag: string, size: integer }|false> the Hub's answers
---@field package has_ref boolean?
local Repository = {}
Repository.__index = Repository

local function escape(text)
  return (text:gsub("[^%w_.~-]", function(byte) return ("%%%02X"):format(byte:byte()) end))
end

local function request_for(repository, name, timeout_name)
  local revision, path =
    escape(repository.commit or repository.revision), name:gsub("[^/]+", escape)
  return {
    url = ("%s/%s/resolve/%s/%s"):format(repository.endpoint, repository.route, revision, path),
    token = repository.token,
    timeout = timeout(timeout_name),
  }
end

-- A HEAD. The Hub describes a file in its redirect, which the storage behind it does not repeat.
local function ask(repository, name)
  local request, first = request_for(repository, name, "HF_HUB_ETAG_TIMEOUT"), {}
  function request.is_enough(reply)
    for _, key in ipairs { "x-repo-commit", "x-linked-etag" } do
      first[key] = first[key] or reply.headers[key]
    end
    return reply.headers["x-linked-size"] ~= nil
  end
  local reply = http.send(request)
  for key, value in pairs(first) do
    reply.headers[key] = value
  end
  return reply
end

local function explain(repository, reply, what)
  local id, endpoint, code = repository.id, repository.endpoint, reply.headers["x-error-code"]
  local advice = repository.token and "the token in use does not give access"
    or "set HF_TOKEN to a token with access"
  if code == "GatedRepo" then
    return ("%s is gated: accept its terms at %s/%s; %s"):format(
      id,
      endpoint,
      repository.route,
      advice
    )
  elseif code == "RevisionNotFound" then
    return ("%s has no revision %s"):format(id, repository.commit or repository.revision)
  elseif reply.status == 401 or reply.status == 404 and not repository.commit then
    local format = "%s has no %s %s (%s): check the spelling; if it is private, %s"
    return format:format(
      endpoint,
      repository.is_dataset and "data set" or "model",
      id,
      reply.failure,
      advice
    )
  end
  return ("cannot get %s from %s: %s"):format(what, endpoint, reply.failure)
end

local function make_parent(path) files.make_folder(path:match("^(.*)/")) end

local function write_file(path, text)
  make_parent(path)
  files.write_text(path, text)
end

local function rename(from, to)
  make_parent(to)
  files.need(native.rename(from, to))
end

local function marker_path(repository, name)
  return ("%s/.no_exist/%s/%s"):format(repository.root, repository.commit, name)
end

-- Some mirrors give a bare 404 for a missing file.
local function is_absent(reply)
  return reply.status == 404
    and (reply.headers["x-error-code"] or "EntryNotFound") == "EntryNotFound"
end

local function remember(repository, name, reply)
  local what, headers = repository.id .. "/" .. name, reply.headers
  if is_absent(reply) then
    -- The marker is for ever, so it takes the Hub's own word. The cache may be read-only.
    if headers["x-error-code"] then pcall(write_file, marker_path(repository, name), "") end
    repository.known[name] = false
    return
  end
  if reply.failure then files.refuse("%s", explain(repository, reply, what)) end
  local etag = (headers["x-linked-etag"] or headers.etag or "")
    :gsub("^W/", "")
    :match('^"?([%w_-]+)"?$')
  local size = (headers["x-linked-size"] or headers["content-length"] or ""):match("^%d+$")
  if not etag or #etag > 128 or not size or #size > 15 then
    files.refuse("%s gave no usable ETag and size for %s", repository.endpoint, what)
  end
  repository.known[name] = { etag = etag, size = tonumber(size) }
end

---Whether the repository has this file. Downloads nothing.
---@param name string
---@return boolean
---@return string? doubt set if the file is not in the cache and the Hub could not be asked
function Repository:has(name)
  if not is_inside(name) then
    files.refuse("%q is not the name of a file inside %s", http.printable(name), self.id)
  end
  if native.path_kind(self.folder .. "/" .. name) == "file" then return true end
  if self.known[name] == nil then
    if native.path_kind(marker_path(self, name)) == "file" then return false end
    local what = self.id .. "/" .. name
    if not self.offline then
      local reply = http.retry(what, function() return ask(self, name) end)
      if self.has_failed and reply.status == 0 then
        self.offline = "the Hub could not be asked: " .. explain(self, reply, what)
      else
        remember(self, name, reply)
      end
    end
    if self.offline then
      return false, ("%s is not in the cache, and %s"):format(what, self.offline)
    end
  end
  return self.known[name] ~= false
end

local function with_lock(repository, key, on_wait, fn, ...)
  files.make_folder(repository.locks)
  local path = ("%s/%s.lock"):format(repository.locks, key)
  local lock = native.lock_file(path, false)
  if not lock and on_wait then on_wait() end
  lock = lock or files.need(native.lock_file(path, true))
  local ok, failure = pcall(fn, ...)
  lock:release()
  if not ok then error(failure, 0) end
end

local function store(repository, name, about)
  local path, blob = repository.folder .. "/" .. name, repository.root .. "/blobs/" .. about.etag
  if native.path_kind(path) == "file" then return end
  if not files.exists(blob) then
    local what, partial = repository.id .. "/" .. name, blob .. ".incomplete"
    make_parent(blob)
    local reply = http.download(request_for(repository, name, "HF_HUB_DOWNLOAD_TIMEOUT"), {
      name = what,
      path = partial,
      size = about.size,
      sha256 = #about.etag == 64 and about.etag:match("^[0-9a-f]+$") or nil,
      is_quiet = is_on("HF_HUB_DISABLE_PROGRESS_BARS"),
    })
    if reply.failure then files.refuse("%s", explain(repository, reply, what)) end
    files.need(native.sync_path(partial))
    rename(partial, blob)
  end
  make_parent(path)
  os.remove(path) -- a link whose blob was deleted
  local up = ("../"):rep(2 + select(2, name:gsub("/", "")))
  -- Where there are no links, huggingface_hub too keeps the file itself in the snapshot.
  if not native.make_symlink(up .. "blobs/" .. about.etag, path) then rename(blob, path) end
end

local function ref_path(repository) return repository.root .. "/refs/" .. repository.revision end

local function write_ref(repository)
  local partial = repository.locks .. "/ref.incomplete"
  write_file(partial, repository.commit)
  rename(partial, ref_path(repository))
end

---The path of a file in the snapshot, downloaded if need be; nil if the repository has none such.
---@param name string
---@return string? path
---@return string? doubt as from `has`
function Repository:fetch(name)
  local has, doubt = self:has(name)
  if not has then return nil, doubt end
  local path = self.folder .. "/" .. name
  if native.path_kind(path) ~= "file" then
    local about = self.known[name] --[[@as table]]
    with_lock(self, about.etag, function()
      if about.size < http.least_shown or native.process_group():rank() ~= 0 then return end
      native.notify(("waiting for another process to download %s/%s"):format(self.id, name))
    end, store, self, name, about)
  end
  -- Only now is there a snapshot for the ref to name. The cache may be read-only.
  if not self.has_ref then pcall(with_lock, self, "ref", nil, write_ref, self) end
  self.has_ref = true
  return path
end

local function pin(repository, commit)
  repository.commit, repository.folder = commit, repository.root .. "/snapshots/" .. commit
  repository.has_ref = commit == repository.revision or commit == read_line(ref_path(repository))
end

local function cached_commit(repository)
  local commit = repository.revision
  if not is_commit(commit) then commit = read_line(ref_path(repository)) end
  return is_commit(commit) and files.exists(repository.root .. "/snapshots/" .. commit) and commit
end

local function listing_path(repository)
  return ("%s/.listings/%s.json"):format(repository.root, repository.commit)
end

-- One reply has a data set's commit and the names of its files.
local function ask_for_listing(repository, what)
  local request, pieces, size = request_for(repository, "", "HF_HUB_ETAG_TIMEOUT"), {}, 0
  local format = "%s/api/%s/revision/%s"
  request.url = format:format(repository.endpoint, repository.route, escape(repository.revision))
  function request.receive(text)
    pieces[#pieces + 1], size = text, size + #text
    if size > longest_listing then
      files.refuse(
        "the list of %s is past the limit of %s",
        what,
        native.size_text(longest_listing)
      )
    end
    files.make_way(what, size)
  end
  local reply = http.send(request)
  local text = table.concat(pieces)
  files.make_way(what, native.json_cost(text))
  local about = native.json_decode(text)
  if type(about) ~= "table" or type(about.siblings) ~= "table" then return reply end
  reply.headers["x-repo-commit"], repository.names = tostring(about.sha), {}
  for _, file in ipairs(about.siblings) do
    local name = type(file) == "table" and file.rfilename
    if type(name) == "string" then table.insert(repository.names, name) end
  end
  return reply
end

local function write_listing(repository)
  local partial = repository.locks .. "/listing.incomplete"
  write_file(partial, files.need(native.json_encode { names = repository.names }))
  rename(partial, listing_path(repository))
end

---The names of a data set's files. The Hub's list is kept, so that offline a file that the cache
---lacks is missed, and not passed over.
---@return string[]
function Repository:list()
  if self.names then return self.names end
  if files.exists(listing_path(self)) then
    self.names = files.read_json(listing_path(self), longest_listing).names
  end
  if self.names then return self.names end
  self.names = files.under(self.folder)
  for i, path in ipairs(self.names) do
    self.names[i] = path:sub(#self.folder + 2)
  end
  if native.process_group():rank() == 0 then
    native.notify(("cannot tell whether the cache has all the files of %s"):format(self.id))
  end
  return self.names
end

local function resolve(repository, name)
  local cached, probe = cached_commit(repository), "config.json"
  if is_on("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE") then
    repository.offline = (variable("HF_HUB_OFFLINE") and "HF_HUB" or "TRANSFORMERS")
      .. "_OFFLINE is set"
    if cached then return pin(repository, cached) end
    files.refuse("%s is not in the cache (%s), and %s", name, repository.root, repository.offline)
  end
  repository.token = find_token()
  local function try()
    return repository.is_dataset and ask_for_listing(repository, name) or ask(repository, probe)
  end
  local reply = cached and try() or http.retry(name, try)
  local commit = reply.headers["x-repo-commit"]
  if is_commit(commit) and (not reply.failure or is_absent(reply)) then
    pin(repository, commit)
    if not repository.is_dataset then return remember(repository, probe, reply) end
    -- The cache may be read-only.
    if repository.names then
      return pcall(with_lock, repository, "listing", nil, write_listing, repository)
    end
  end
  repository.names = nil
  local why = reply.failure and explain(repository, reply, name)
    or ("%s gave no commit id for %s; is it a Hugging Face Hub?"):format(repository.endpoint, name)
  if not cached then files.refuse("%s", why) end
  if native.process_group():rank() == 0 then
    native.notify(("using the cached copy of %s: %s"):format(name, why))
  end
  -- A failure that may pass says nothing of the files that the cache lacks.
  repository.has_failed = true
  repository.offline = not reply.is_passing and "the Hub could not be asked: " .. why or nil
  pin(repository, cached)
end

local opened = {}

---A repository, which stays at one commit for the rest of the process.
---@param name string ORG/NAME or ORG/NAME@REVISION
---@param kind "dataset"? by default a model
---@return zlua.Repository
function hub.open(name, kind)
  local id, revision = parse(name)
  if not id then
    files.refuse("%q is not of the form ORG/NAME or ORG/NAME@REVISION", http.printable(name))
  end
  local cache = expand(variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") or home() .. "/hub")
  local folder_name = (kind or "model") .. "s--" .. id:gsub("/", "--")
  local key = ("%s/%s@%s"):format(cache, folder_name, revision)
  if not opened[key] then
    local repository = setmetatable({
      id = id,
      is_dataset = kind ~= nil,
      route = kind and "datasets/" .. id or id,
      revision = revision,
      root = cache .. "/" .. folder_name,
      locks = cache .. "/.locks/" .. folder_name,
      endpoint = (variable("HF_ENDPOINT") or "https://huggingface.co"):gsub("/$", ""),
      known = {},
    }, Repository)
    resolve(repository, name)
    opened[key] = repository
  end
  return opened[key]
end

return hub
