---@meta
-- What runtime/bind/tokenizer.c adds to zlua.native. Bad files and text give nil and a message.

---@class zlua.native
local native = {}

---@class zlua.Bpe
local Bpe = {}

---@param texts string[]
---@param packed boolean for a string of uint32 in place of each list
---@return any[]? ids for each text
---@return string? message
function Bpe:encode(texts, packed) end

---@param ids integer[]
---@param special boolean
---@return string
function Bpe:decode(ids, special) end

---@param packed string
---@param places integer[]
---@return string[] pieces
---@return string spelling
function Bpe:cut(packed, places) end

---@return integer
function Bpe:size() end

---@return integer bytes the most memory that encoding takes for a byte of text
function Bpe:byte_cost() end

---@param token string
---@return integer?
function Bpe:id(token) end

---@return integer[] before
---@return integer[] after
function Bpe:affixes() end

---@param text string
---@return integer
function Bpe:safe_cut(text) end

---@param path string a tokenizer.json
---@param listed string? a JSON list of more added tokens
---@return zlua.Bpe? tokenizer
---@return any amended whether those changed anything, or the message
function native.open_tokenizer(path, listed) end

---@param code integer
---@return string category such as "Lu"
---@return string lower
---@return string upper
---@return string title
function native.describe_character(code) end
