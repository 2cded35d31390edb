-- A stand-in for the Hugging Face Hub on 127.0.0.1, in a process of its own.
--
--   local server = hub.start { repositories = { ["org/name"] = "spec/fixtures/gpt2" } }
--   command.zlua({ ... }, { env = server:env() })   online, with a new empty cache
--   server:requests()                               { port, method, path, token, range } for each
--   server:stop()
--
-- A repository is a folder, or { folder, commit, token, gated }; with a token it is private. Its
-- revisions are main, refs/pr/1 and the commit. As on the Hub, *.safetensors have a SHA-256 and are
-- redirected to storage, here a second port, and other files are redirected within the first.
--
-- A data set is a repository whose name starts with "datasets/". Its *.parquet are in storage too.
--
-- `faults` is a list. Each request uses the first that fits and has `times` left (1 by default):
--   method, path   what it fits: "GET" or "HEAD", and a Lua pattern
--   status         answer with this, and no body
--   headers        add these, or replace them
--   body           send this as the file
--   cut            close after so many bytes of the body
--   no_range       ignore a Range header
--   gate           wait until this file exists before sending the body
local command = require "spec.support.command"
local pretty = require "pl.pretty"
local scratch = require "spec.support.scratch"
local system = require "system"

local hub = { commit = ("c0ffee12"):rep(5) }

local Server = {}
Server.__index = Server

-- The variables for a child that uses this server, with any of `changes`.
function Server:env(changes)
  local env = { HF_ENDPOINT = self.url, HF_HOME = scratch.folder(), HF_HUB_OFFLINE = false }
  env.no_proxy = "127.0.0.1"
  for name, value in pairs(changes or {}) do
    env[name] = value
  end
  return env
end

function Server:requests() return assert(pretty.read("{" .. scratch.read(self.log) .. "}")) end

function Server:stop()
  if not self.job then return end
  self.job:signal("TERM")
  self.job:result()
  self.job = nil
end

function hub.start(options)
  local folder = scratch.folder { log = "" }
  local settings = { repositories = {}, faults = options.faults or {}, log = folder .. "/log" }
  for name, given in pairs(options.repositories) do
    local repository = type(given) == "string" and { folder = given } or given
    settings.repositories[name] = repository
    repository.commit = repository.commit or hub.commit
  end
  local path = scratch.write(folder .. "/settings", pretty.write(settings))
  local job =
    command.start(command.zlua_words { "spec/support/hub_server.lua", path }, { seconds = 600 })
  while not job:stdout():find("\n") do
    if job:finished() then error("the server did not start: " .. job:wait().stderr) end
    system.sleep(0.005)
  end
  local url, storage_url = job:stdout():match("(%S+) (%S+)")
  return setmetatable(
    { job = job, log = settings.log, url = url, storage_url = storage_url },
    Server
  )
end

return hub
