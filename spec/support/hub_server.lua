-- The process behind spec/support/hub.lua, which describes it. It ends with its settings file.
local lfs = require "lfs"
local pretty = require "pl.pretty"
local socket = require "socket"
local unescape = require("socket.url").unescape

local function read(path)
  if lfs.attributes(path, "mode") ~= "file" then return nil end
  local file = assert(io.open(path, "rb"))
  local contents = file:read("*a")
  file:close()
  return contents
end

local settings = assert(pretty.read(read(arg[1])))
local front, storage = assert(socket.bind("127.0.0.1", 0)), assert(socket.bind("127.0.0.1", 0))

local function url_of(listener) return "http://127.0.0.1:" .. select(2, listener:getsockname()) end

local function etag_of(program, path)
  local pipe = assert(io.popen(("%s <'%s'"):format(program, path:gsub("'", [['\'']]))))
  local digest = pipe:read("*a"):match("%x+")
  pipe:close()
  return '"' .. digest .. '"'
end

local function listing_of(repository)
  local siblings = {}
  for i, path in ipairs(require("pl.dir").getallfiles(repository.folder)) do
    siblings[i] = ('{"rfilename": %q}'):format(path:sub(#repository.folder + 2))
  end
  local format = '{"sha": "%s", "siblings": [%s], "cardData": null}'
  return format:format(repository.commit, table.concat(siblings, ", "))
end

local function answer(request, fault)
  local id, route, revision, name = request.path:match("^/api/(datasets/.+)/(revision)/([^/]+)$")
  for _, prefix in ipairs { "datasets/", "" } do
    if id then break end
    id, route, revision, name =
      request.path:match("^/(" .. prefix .. "[^/]+/[^/]+)/(%a+)/([^/]+)/(.+)$")
  end
  local repository = settings.repositories[id]
  if not repository then
    return request.token and 404 or 401, { ["X-Error-Code"] = "RepoNotFound" }
  end
  if request.port == "front" and repository.token and request.token ~= repository.token then
    return 401, { ["X-Error-Code"] = repository.gated and "GatedRepo" or "RepoNotFound" }
  end
  if revision ~= "main" and revision ~= "refs%2Fpr%2F1" and revision ~= repository.commit then
    return 404, { ["X-Error-Code"] = "RevisionNotFound" }
  end
  if route == "revision" then return 200, {}, fault.body or listing_of(repository) end
  local path = repository.folder .. "/" .. unescape(name)
  local size, headers = lfs.attributes(path, "size"), { ["X-Repo-Commit"] = repository.commit }
  if not size then
    headers["X-Error-Code"] = "EntryNotFound"
    return 404, headers
  end
  if route == "resolve" then
    local is_large = name:find("%.safetensors$") or name:find("%.parquet$")
    local target = ("/%s/content/%s/%s"):format(id, repository.commit, name)
    headers.Location = is_large and url_of(storage) .. target or target
    headers["X-Linked-Etag"] = etag_of(is_large and "sha256sum" or "sha1sum", path)
    headers["X-Linked-Size"] = is_large and size
    return is_large and 302 or 307, headers
  end
  local body = fault.body or read(path)
  local first = not fault.no_range and tonumber((request.range or ""):match("^bytes=(%d+)%-$"))
  if not first then return 200, {}, body end
  local range = ("bytes %d-%d/%d"):format(first, #body - 1, #body)
  return 206, { ["Content-Range"] = range }, body:sub(first + 1)
end

local function fault_for(request)
  for _, fault in ipairs(settings.faults) do
    local fits = (fault.method or request.method) == request.method
      and request.path:find(fault.path or "")
    if fits and fault.times ~= 0 then
      fault.times = (fault.times or 1) - 1
      return fault
    end
  end
  return {}
end

local held = {}

local function serve(client, port)
  local request = { port = port }
  request.method, request.path = (client:receive() or ""):match("^(%u+) (%S+)")
  if not request.method then return client:close() end
  for line in function() return client:receive() end do
    if line == "" then break end
    request.token = request.token or line:match("^Authorization: Bearer (.*)")
    request.range = request.range or line:match("^Range: (.*)")
  end
  local log = assert(io.open(settings.log, "a"))
  log:write(pretty.write(request, ""), ",\n")
  log:close()

  local fault = fault_for(request)
  local status, headers, body = fault.status, {}, nil
  if not status then
    status, headers, body = answer(request, fault)
  end
  body = body or ""
  headers["Content-Length"], headers.Connection = #body, "close"
  for name, value in pairs(fault.headers or {}) do
    headers[name] = value
  end
  local lines = { ("HTTP/1.1 %d Status"):format(status) }
  for name, value in pairs(headers) do
    lines[#lines + 1] = value and name .. ": " .. value or nil
  end
  client:send(table.concat(lines, "\r\n") .. "\r\n\r\n")
  held[client] =
    { gate = fault.gate, body = request.method == "GET" and body:sub(1, fault.cut) or "" }
end

print(url_of(front) .. " " .. url_of(storage))
io.stdout:flush()
while lfs.attributes(arg[1]) do
  for _, listener in ipairs((socket.select({ front, storage }, nil, 0.05))) do
    serve(listener:accept(), listener == front and "front" or "storage")
  end
  for client, reply in pairs(held) do
    if not reply.gate or lfs.attributes(reply.gate) then
      client:send(reply.body)
      client:close()
      held[client] = nil
    end
  end
end
