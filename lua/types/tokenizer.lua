---@meta
-- What runtime/native/tokenizer.c adds to zlua.native. Bad files and text give nil and a message.

---@class zlua.native
local native = {}

---@class zlua.Bpe
local Bpe = {}

---@param texts string[]
---@param packed boolean for a string of uint32 in place of each list
---@param befores table<integer, string>? what some of the texts follow
---@return any[]? ids for each text
---@return string? message
function Bpe:encode(texts, packed, befores) end

---@param ids integer[]
---@param special boolean
---@param is_spelling boolean? for each token's own bytes, whatever the decoder says
---@return string
function Bpe:decode(ids, special, is_spelling) end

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
---@param is_alone boolean whether the rest will be encoded as if nothing came before it
---@return integer
function Bpe:safe_cut(text, is_alone) end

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
