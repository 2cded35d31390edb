-- Requests with redirects and retries, and downloads that resume.
local files = require "zlua.io.files"
local native = require "zlua.native"
local process = require "zlua.io.process"

local http = {}

local most_redirects, most_tries = 10, 5
local longest_wait = 300 -- the Hub counts requests in windows of five minutes

---@class zlua.HttpReply
---@field status integer 0 if none came
---@field headers table<string, string> by lower-case name
---@field failure string? set unless the status is 2xx or 3xx and the whole reply came
---@field is_passing boolean? whether another try might work

---@class zlua.HttpRequest
---@field url string
---@field token string? sent only to the URL's own scheme, host and port
---@field timeout integer in seconds
---@field range string?
---@field receive fun(text: string, reply: zlua.HttpReply)? gets the body; without it, this is a HEAD
---@field is_enough (fun(reply: zlua.HttpReply): boolean)? whether to stop at this redirect

---Text from a server or a user, made safe for a terminal.
---@param text string
---@return string
function http.printable(text) return (text:sub(1, 300):gsub("[^ -~]", "?")) end

local function send_once(request, url, token)
  local reply = { status = 0, headers = {} }
  local redirect, failure, is_passing = native.http_send(url, {
    head = not request.receive,
    token = token,
    range = request.range,
    timeout = request.timeout,
    ca_file = process.variable("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    ca_folder = process.variable("SSL_CERT_DIR"),
  }, function(text, is_body)
    if is_body then
      if reply.status == 200 or reply.status == 206 then request.receive(text, reply) end
    elseif text:find("^HTTP/%S+ %d%d%d") then
      reply.status, reply.headers = tonumber(text:match(" (%d%d%d)")), {}
    else
      local name, value = text:match("^([%w-]+):(.*)")
      if name then reply.headers[name:lower()] = value:match("%S.*%S") or value:match("%S") end
    end
  end)
  if not redirect then
    reply.failure, reply.is_passing = http.printable(failure), is_passing
  elseif reply.status >= 300 and redirect == "" then
    local detail = reply.headers["x-error-message"]
    reply.failure = ("HTTP %d%s"):format(
      reply.status,
      detail and ": " .. http.printable(detail) or ""
    )
    reply.is_passing = reply.status == 408 or reply.status == 429 or reply.status >= 500
  end
  return reply, redirect or ""
end

local function origin(url) return url:match("^%a+://[^/]*/") end

---Tries once, following redirects.
---@param request zlua.HttpRequest
---@return zlua.HttpReply
function http.send(request)
  local url, token = request.url, request.token
  for _ = 0, most_redirects do
    local reply, redirect = send_once(request, url, token)
    if redirect == "" or request.is_enough and request.is_enough(reply) then return reply end
    -- Compared as text, so that no other reading of a URL can let the token through.
    if not origin(url) or origin(redirect) ~= origin(url) then token = nil end
    url = redirect
  end
  return { status = 0, headers = {}, failure = ("more than %d redirects"):format(most_redirects) }
end

-- The Hub's 429 has a header such as `RateLimit: "resolvers";r=0;t=55`: for each quota, the requests
-- that remain, and the seconds until it is renewed.
local function asked_wait(reply)
  local seconds = tonumber((reply.headers["retry-after"] or ""):match("^%d+$"))
  if seconds or reply.status ~= 429 then return seconds end
  for quota in (reply.headers.ratelimit or ""):gmatch("[^,]+") do
    local renewal = tonumber(quota:match(";%s*t=(%d+)"))
    if renewal and not quota:find(";%s*r=[1-9]") then seconds = math.max(seconds or 1, renewal) end
  end
  return seconds
end

---Repeats `try` while it fails in a way that may pass. A try that advanced starts the count again.
---@param what string for the messages
---@param try fun(): zlua.HttpReply, boolean?
---@return zlua.HttpReply
function http.retry(what, try)
  local failures = 0
  while true do
    local reply, has_advanced = try()
    failures = has_advanced and 1 or failures + 1
    if not reply.is_passing or failures == most_tries then return reply end
    local seconds = math.min(asked_wait(reply) or (2 ^ (failures - 1)), longest_wait)
    native.notify(("%s: %s; trying again in %d s"):format(what, reply.failure, seconds))
    native.sleep(seconds)
  end
end

http.least_shown = 2 ^ 20 -- smaller files come without a word
local redraw_seconds, longest_silence = 0.1, 20

-- Returns a function to call with the bytes so far, and with nothing to take the bar away.
local function progress(name, size)
  local width = process.terminal_width()
  local shown = -math.huge
  return function(done)
    if not done then return native.notify("", true) end
    local now, fraction = native.seconds(), done / size
    if done < size and now - shown < (width and redraw_seconds or longest_silence) then return end
    shown = now
    local text = ("downloading %s: %d%% of %s"):format(name, 100 * fraction, native.size_text(size))
    if not width then return native.notify(text, true) end
    local room = math.min(30, width - #text - 4)
    local filled = math.floor(room * fraction)
    local bar = room >= 5 and ("[%s%s] "):format(("="):rep(filled), (" "):rep(room - filled)) or ""
    native.notify((bar .. text):sub(1 - width), true)
  end
end

local function size_of(path)
  local file = io.open(path, "rb")
  if not file then return 0 end
  local size = file:seek("end")
  file:close()
  return size
end

---@class zlua.Download
---@field name string for messages
---@field path string may hold the start already
---@field size integer
---@field sha256 string?
---@field is_quiet boolean? shows no progress

local function fetch_rest(request, download, done, show)
  local path, file = download.path, nil
  local function written(ok, message)
    if not ok then files.refuse("cannot write %s: %s", path, message) end
  end
  local ok, reply = pcall(http.send, {
    url = request.url,
    token = request.token,
    timeout = request.timeout,
    range = done > 0 and ("%d-"):format(done) or nil,
    receive = function(text, reply)
      if not file then
        local range = reply.headers["content-range"] or ""
        if reply.status == 200 then
          done = 0
        elseif tonumber(range:match("^bytes (%d+)%-")) ~= done then
          files.refuse("cannot download %s: the server sent the wrong part of it", download.name)
        end
        local opened, message = io.open(path, done == 0 and "wb" or "ab")
        file = files.need(opened, ("cannot write %s"):format(message))
      end
      done = done + #text
      if done > download.size then
        os.remove(path)
        files.refuse("cannot download %s: it is longer than %d bytes", download.name, download.size)
      end
      written(file:write(text))
      show(done)
    end,
  })
  show()
  local closed, message = true, nil
  if file then
    closed, message = file:close()
  end
  if not ok then error(reply, 0) end
  written(closed, message)
  return reply
end

---Completes a file and checks it. After a failure, whatever can be resumed is left there.
---@param request zlua.HttpRequest
---@param download zlua.Download
---@return zlua.HttpReply
function http.download(request, download)
  local path, size, sha256 = download.path, download.size, download.sha256
  local is_shown = size >= http.least_shown and not download.is_quiet
  local show = is_shown and progress(download.name, size) or function() end
  if size == 0 or size_of(path) > size then files.write_text(path, "") end
  local furthest = size_of(path)
  return http.retry(download.name, function()
    local start, reply = size_of(path), { status = 200, headers = {} }
    if start < size then reply = fetch_rest(request, download, start, show) end
    local done = size_of(path)
    if reply.status == 416 and start > 0 then
      os.remove(path)
      reply.is_passing = true
    elseif done < size and not reply.failure then
      reply.failure, reply.is_passing = ("%d of its %d bytes came"):format(done, size), true
    elseif not reply.failure and sha256 and files.need(native.file_sha256(path)) ~= sha256 then
      os.remove(path)
      -- The part from before may be what was damaged.
      reply.failure, reply.is_passing = "its SHA-256 is wrong", start > 0
    end
    local has_advanced = done > furthest
    furthest = math.max(furthest, done)
    return reply, has_advanced
  end)
end

return http
