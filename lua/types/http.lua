---@meta
-- What runtime/native/http.c adds to zlua.native.

---@class zlua.native
local native = {}

---@class zlua.HttpOptions
---@field head boolean? else a GET
---@field token string?
---@field range string? such as "100-"
---@field ca_file string?
---@field ca_folder string?
---@field timeout integer? seconds without a connection or a byte

---One request. `receive` gets each line of the reply's head, then the body in pieces.
---@param url string
---@param options zlua.HttpOptions
---@param receive fun(text: string, is_body: boolean)
---@return string? redirect its whole URL, or ""
---@return string message
---@return boolean is_passing whether another try might work
function native.http_send(url, options, receive) end

---@param path string
---@return string? digest in hexadecimal
---@return string? message
function native.file_sha256(path) end
