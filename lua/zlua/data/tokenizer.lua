-- A model's tokenizer: the files of a folder, parsed when they are first needed.
local check = require "zlua.base.check"
local files = require "zlua.io.files"
local native = require "zlua.native"
local tables = require "zlua.base.tables"

local templates_folder = "additional_chat_templates"
local largest_settings = 2 ^ 22 -- Gemma 3's list of added tokens is past 1 MiB

local file_names = {
  "tokenizer.json",
  "tokenizer.model",
  "vocab.json",
  "merges.txt",
  "tokenizer_config.json",
  "special_tokens_map.json",
  "added_tokens.json",
  "chat_template.jinja",
  templates_folder .. "/tool_use.jinja",
}

---@class zlua.Tokenizer
---@field folder string
---@field names string[] the tokenizer's files that the folder has
---@field inherited table<string, string> the folders of those that are its base's
---@field tuning zlua.Tuning? once a loader has read chats with it
---@field last_chats table? what z.data.chat last opened
---@field package is_amended boolean?
---@field package bpe zlua.Bpe?
---@field package digests table<string, string> of the files that have been read; empty for none
local Tokenizer = {}
Tokenizer.__index = Tokenizer

---@param self zlua.Tokenizer
---@param name string
---@return string? path if there is such a file
local function path_of(self, name)
  local path = (self.inherited[name] or self.folder) .. "/" .. name
  return files.exists(path) and path or nil
end

-- Files are read at different times, and the cache's key must be of those that gave the ids.
---@param self zlua.Tokenizer
---@param name string
---@return string? path if there is such a file
---@return string digest
local function unchanged(self, name)
  local path = path_of(self, name)
  local digest = path and files.need(native.digest_file(path)) or ""
  self.digests[name] = self.digests[name] or digest
  if digest ~= self.digests[name] then
    files.refuse("%s/%s has changed since it was first read", self.folder, name)
  end
  return path, digest
end

local function text_in(value, key)
  if type(value) == "table" then value = value[key] end
  return type(value) == "string" and value or nil
end

local function read_json(self, name)
  local path = unchanged(self, name)
  return path and files.read_json(path, largest_settings) or {}
end

local function table_in(config, key) return type(config[key]) == "table" and config[key] or {} end

-- As in transformers, the map overrides only a config from before added_tokens_decoder.
local function read_config(self)
  local config = read_json(self, "tokenizer_config.json")
  for key, value in pairs(read_json(self, "special_tokens_map.json")) do
    if config[key] == nil or not config.added_tokens_decoder then config[key] = value end
  end
  return config
end

local usual_roles = { "bos", "eos", "unk", "sep", "pad", "cls", "mask" }

local function special_tokens(config)
  local tokens = {}
  for _, settings in ipairs { config, table_in(config, "extra_special_tokens") } do
    for key, value in pairs(settings) do
      if tostring(key):find("_token$") then tokens[key] = text_in(value, "content") end
    end
  end
  return tokens
end

local function count(members)
  local total = 0
  for _ in pairs(members) do
    total = total + 1
  end
  return total
end

local listed_token_cost = 1024 -- bytes, in Lua and as JSON

-- The tokens that transformers adds to those of tokenizer.json, in its order. One that has
-- `overrides` also replaces that file's flags.
local function listed_tokens(self)
  local config, listed, is_special = read_config(self), {}, {}
  local named, specials = special_tokens(config), {}
  for _, role in ipairs(usual_roles) do
    specials[#specials + 1] = config[role .. "_token"]
  end
  for _, key in ipairs(tables.sorted_keys(named)) do
    specials[#specials + 1] = named[key]
  end
  for _, key in ipairs { "extra_special_tokens", "additional_special_tokens" } do
    table.move(table_in(config, key), 1, #table_in(config, key), #specials + 1, specials)
  end
  local by_id = table_in(config, "added_tokens_decoder")
  local by_token = config.added_tokens_decoder and {} or read_json(self, "added_tokens.json")
  files.make_way(self.folder, listed_token_cost * (#specials + count(by_id) + count(by_token)))
  for _, token in ipairs(specials) do
    is_special[text_in(token, "content") or ""] = true
  end
  local function add(token, id, overrides)
    local entry, flags =
      { content = text_in(token, "content"), id = id }, type(token) == "table" and token or {}
    entry.special, entry.overrides = flags.special or is_special[entry.content or ""], overrides
    entry.normalized = flags.normalized
    for _, flag in ipairs { "single_word", "lstrip", "rstrip" } do
      entry[flag] = flags[flag] or nil -- there may be thousands, and each key takes memory
    end
    listed[#listed + 1] = entry.content and entry
  end
  for id, token in pairs(by_id) do
    if tostring(id):find("^%d+$") then add(token, tonumber(id), true) end
  end
  for token, id in pairs(by_token) do
    if type(id) == "number" then add(token, id) end
  end
  table.sort(
    listed,
    function(a, b) return a.id < b.id or a.id == b.id and a.content < b.content end
  )
  for _, token in ipairs(specials) do
    add(token)
  end
  for _, entry in ipairs(listed) do
    entry.id = nil
  end
  return listed[1] and files.need(native.json_encode(listed)) or "[]"
end

---@param self zlua.Tokenizer
---@return zlua.Bpe
local function parsed(self)
  check.that(getmetatable(self) == Tokenizer, self, "Tokenizer", "self", "a tokenizer")
  if self.bpe then return self.bpe end
  local path = path_of(self, "tokenizer.json")
  if not path then
    files.refuse(
      "%s has no tokenizer.json, and other forms of a tokenizer%s are not supported; "
        .. "transformers writes one with AutoTokenizer.from_pretrained(folder).save_pretrained(folder)",
      self.folder,
      path_of(self, "tokenizer.model") and ", such as its tokenizer.model," or ""
    )
  end
  unchanged(self, "tokenizer.json")
  local listed = listed_tokens(self)
  self.bpe, self.is_amended = files.need(native.open_tokenizer(path --[[@as string]], listed))
  return self.bpe
end

local function encode(bpe, texts, packed, befores)
  local bytes = 0
  for _, text in ipairs(type(texts) == "table" and texts or {}) do
    bytes = bytes + (type(text) == "string" and #text or 0)
  end
  files.make_way("the text", bytes * bpe:byte_cost())
  return (files.need(bpe:encode(texts, packed, befores)))
end

local function wants_special(options, caller)
  return check.boolean(check.options(options, caller, "special").special, caller, "special", true)
end

---@param text string
---@param options { special: boolean? }? whether to add the affixes, as is the default
---@return integer[] ids
function Tokenizer:encode(text, options)
  local bpe = parsed(self)
  check.that(type(text) == "string", text, "encode", "the text", "a string")
  local special = wants_special(options, "encode")
  local ids = encode(bpe, { text }, false)[1]
  if not special then return ids end
  local all, after = bpe:affixes()
  for _, part in ipairs { ids, after } do
    table.move(part, 1, #part, #all + 1, all)
  end
  return all
end

---Encodes on all threads, without the affixes.
---@param texts string[]
---@return string[] packed for each text, its ids as little-endian uint32
function Tokenizer:encode_packed(texts) return encode(parsed(self), texts, true) end

---@param ids integer[]
---@param options { special: boolean? }? whether to keep special tokens, as is the default
---@return string bytes which may start or end inside a character
function Tokenizer:decode(ids, options)
  return parsed(self):decode(ids, wants_special(options, "decode"))
end

---@return integer size the highest id, plus one
function Tokenizer:size() return parsed(self):size() end

---@param token string as tokenizer.json spells it
---@return integer? id
function Tokenizer:id(token) return parsed(self):id(token) end

---The ids that the post-processor puts around a text.
---@return integer[] before
---@return integer[] after
function Tokenizer:affixes() return parsed(self):affixes() end

---The last place at which the text can be encoded in two parts, whatever follows it.
---@param text string which may end inside a character
---@return integer length of the first part, or 0
function Tokenizer:safe_cut(text) return parsed(self):safe_cut(text, true) end

---@param self zlua.Tokenizer
---@return table<string, string> by_name of which one should be "default"
local function templates(self)
  local by_name = {}
  for _, name in ipairs { "chat_template.jinja", unpack(self.names) } do
    local path = name:find("%.jinja$") and unchanged(self, name)
    if path then
      by_name[name:match("/(.*)%.jinja") or "default"] =
        files.read_text(path, 2 ^ 20):gsub("\r\n", "\n")
    end
  end
  if next(by_name) then return by_name end
  local given = read_json(self, "tokenizer_config.json").chat_template
  for key, value in pairs(type(given) == "table" and given or { default = given }) do
    local name = type(key) == "string" and key or type(value) == "table" and text_in(value, "name")
    if name then by_name[name] = text_in(value, "template") end
  end
  return by_name
end

---@class zlua.TokenizerSettings
---@field bos_token string?
---@field eos_token string?
---@field pad_token string?
---@field chat_template string?

---@return zlua.TokenizerSettings
function Tokenizer:settings()
  local named = special_tokens(read_config(self))
  return {
    bos_token = named.bos_token,
    eos_token = named.eos_token,
    pad_token = named.pad_token,
    chat_template = templates(self).default,
  }
end

---@return string hash of the files that decide the ids and the settings
function Tokenizer:fingerprint()
  local hash = ("0"):rep(32)
  local names = { "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json" }
  names[#names + 1] = "chat_template.jinja"
  for _, name in ipairs(self.names) do
    if name == "added_tokens.json" or name:find("/") then names[#names + 1] = name end
  end
  for _, name in ipairs(names) do
    local path, digest = unchanged(self, name)
    if path then hash = native.digest_text(hash .. name .. digest) end
  end
  return hash
end

-- An adapter may come with only a template, or with none.
local function inherit(self, base)
  local has_templates, is_whole =
    next(templates(self)) ~= nil, path_of(self, "tokenizer.json") ~= nil
  for _, name in ipairs(base.names) do
    local is_own = is_whole
    if name:find("%.jinja$") then is_own = has_templates end
    if not (is_own or path_of(self, name)) then
      self.inherited[name], self.digests[name] = base.inherited[name] or base.folder, nil
      table.insert(self.names, name)
    end
  end
end

---@param folder string
---@param base zlua.Tokenizer? that gives what the folder lacks
---@return zlua.Tokenizer? tokenizer nil if the folder has none of a tokenizer's files
local function find(folder, base)
  check.that(type(folder) == "string", folder, "Tokenizer", "the folder", "a string")
  local self =
    setmetatable({ folder = folder, names = {}, digests = {}, inherited = {} }, Tokenizer)
  for _, name in ipairs(file_names) do
    if path_of(self, name) then table.insert(self.names, name) end
  end
  local others = native.list_folder(folder .. "/" .. templates_folder) or {}
  table.sort(others)
  for _, name in ipairs(others) do
    if name:find("^[%w_-]+%.jinja$") and name ~= "tool_use.jinja" and #self.names < 64 then
      table.insert(self.names, templates_folder .. "/" .. name)
    end
  end
  if not self.names[1] then return nil end
  if getmetatable(base) == Tokenizer then inherit(self, base) end
  return self
end

---@param folder string
---@return zlua.Tokenizer
local function new(folder)
  return (files.need(find(folder), folder .. " is not a folder with a tokenizer.json"))
end

---The most memory that a byte of text takes while it is encoded and its ids are copied.
---@param tokenizer zlua.Tokenizer? without one, bytes are the ids
---@return integer
local function byte_cost(tokenizer)
  return getmetatable(tokenizer) == Tokenizer
      and parsed(tokenizer --[[@as zlua.Tokenizer]]):byte_cost()
    or 48
end

return {
  Tokenizer = new,
  byte_cost = byte_cost,
  file_names = file_names,
  find = find,
  templates = templates,
  ---As `encode_packed`, where text i goes on from any `befores[i]`. It then gets a leading space only
  ---if it would in the whole.
  encode_after = function(tokenizer, texts, befores)
    return encode(parsed(tokenizer), texts, true, befores)
  end,
  ---As `safe_cut`, for a rest that goes to `encode_after`.
  last_cut = function(tokenizer, text) return parsed(tokenizer):safe_cut(text, false) end,
  ---The tokens' own bytes. Unlike `decode`, it keeps a leading space.
  spell = function(tokenizer, ids) return parsed(tokenizer):decode(ids, true, true) end,
  is_special = function(tokenizer, id) return parsed(tokenizer):decode({ id }, false, true) == "" end,
  ---Cuts packed ids at places in what they spell, and gives the pieces and that spelling.
  cut = function(tokenizer, packed, places) return parsed(tokenizer):cut(packed, places) end,
  ---Those with a role, by names such as "eos_token".
  special_tokens = function(tokenizer) return special_tokens(read_config(tokenizer)) end,
  ---Whether the files beside tokenizer.json change its ids, which 0.1.0 did not see.
  is_amended = function(tokenizer)
    return getmetatable(tokenizer) == Tokenizer and parsed(tokenizer) and tokenizer.is_amended
  end,
}
