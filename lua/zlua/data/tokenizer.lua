-- A model's tokenizer: the files of a folder, parsed when they are first needed.
local check = require "zlua.check"
local files = require "zlua.io.files"
local native = require "zlua.native"

local file_names = {
  "tokenizer.json",
  "tokenizer.model",
  "vocab.json",
  "merges.txt",
  "tokenizer_config.json",
  "special_tokens_map.json",
  "added_tokens.json",
  "chat_template.jinja",
}

---@class zlua.Tokenizer
---@field folder string
---@field names string[] the tokenizer's files that the folder has
---@field package bpe zlua.Bpe?
---@field package digests table<string, string> of the files that have been read; empty for none
local Tokenizer = {}
Tokenizer.__index = Tokenizer

---@param self zlua.Tokenizer
---@param name string
---@return string? path if there is such a file
local function path_of(self, name)
  local path = self.folder .. "/" .. name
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

---@param self zlua.Tokenizer
---@return zlua.Bpe
local function parsed(self)
  check.that(getmetatable(self) == Tokenizer, self, "Tokenizer", "self", "a tokenizer")
  if self.bpe then return self.bpe end
  local path = path_of(self, "tokenizer.json")
  if not path then
    files.refuse(
      "%s has no tokenizer.json, and other forms of a tokenizer are not supported; "
        .. "transformers writes one with AutoTokenizer.from_pretrained(folder).save_pretrained(folder)",
      self.folder
    )
  end
  unchanged(self, "tokenizer.json")
  self.bpe = files.need(native.open_tokenizer(path --[[@as string]]))
  return self.bpe
end

local function encode(bpe, texts, packed)
  local bytes = 0
  for _, text in ipairs(type(texts) == "table" and texts or {}) do
    bytes = bytes + (type(text) == "string" and #text or 0)
  end
  files.make_way("the text", bytes * bpe:byte_cost())
  return (files.need(bpe:encode(texts, packed)))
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

---The last end of a word at which the text can be encoded in two parts, whatever follows it.
---@param text string which may end inside a character
---@return integer length of the first part, or 0
function Tokenizer:safe_cut(text) return parsed(self):safe_cut(text) end

local function text_in(value, key)
  if type(value) == "table" then value = value[key] end
  return type(value) == "string" and value or nil
end

local function default_template(templates)
  if type(templates) ~= "table" then return text_in(templates) end
  for _, named in ipairs(templates) do
    if text_in(named, "name") == "default" then return text_in(named, "template") end
  end
  return text_in(templates, "default")
end

---@class zlua.TokenizerSettings
---@field bos_token string?
---@field eos_token string?
---@field pad_token string?
---@field chat_template string?

---@return zlua.TokenizerSettings
function Tokenizer:settings()
  local function read_json(name)
    local path = unchanged(self, name)
    return path and files.read_json(path) or {}
  end
  local config, map = read_json("tokenizer_config.json"), read_json("special_tokens_map.json")
  -- As in transformers, the map overrides only a config from before added_tokens_decoder.
  local first, second = map, config
  if config.added_tokens_decoder then
    first, second = config, map
  end
  local settings = {}
  for _, key in ipairs { "bos_token", "eos_token", "pad_token" } do
    settings[key] = text_in(first[key], "content") or text_in(second[key], "content")
  end
  local template = unchanged(self, "chat_template.jinja")
  settings.chat_template = template and files.read_text(template, 2 ^ 20):gsub("\r\n", "\n")
    or default_template(config.chat_template)
  return settings
end

---@return string hash of the files that decide the ids and the settings
function Tokenizer:fingerprint()
  local hash = ("0"):rep(32)
  for _, name in ipairs {
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
  } do
    local path, digest = unchanged(self, name)
    if path then hash = native.digest_text(hash .. name .. digest) end
  end
  return hash
end

---@param folder string
---@return zlua.Tokenizer? tokenizer nil if the folder has none of a tokenizer's files
local function find(folder)
  check.that(type(folder) == "string", folder, "Tokenizer", "the folder", "a string")
  local self = setmetatable({ folder = folder, names = {}, digests = {} }, Tokenizer)
  for _, name in ipairs(file_names) do
    if path_of(self, name) then table.insert(self.names, name) end
  end
  return self.names[1] and self or nil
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

return { Tokenizer = new, byte_cost = byte_cost, file_names = file_names, find = find }
