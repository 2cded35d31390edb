---@meta
-- What runtime/bind adds to zlua.native for files. A bad or unreadable file gives nil and a message.

---@class zlua.native
local native = {}

---@param path string
---@return "file"|"folder"|nil kind
---@return string identity the same for all links to it, or else the message
---@return string? stamp which also changes when it is written
function native.path_kind(path) end

---@param path string
---@return string[]? names in no order
---@return string? message
function native.list_folder(path) end

---@param path string
---@return true? made
---@return string? message
function native.make_folder(path) end

---@param target string
---@param path string
---@return true? made
---@return string? message
function native.make_symlink(target, path) end

---Waits until a file's bytes, or a folder's names, are on the disk.
---@param path string
---@return true? done
---@return string? message
function native.sync_path(path) end

---@class zlua.FileLock
local FileLock = {}

---Harmless if repeated. Collection and the end of the process release it too.
function FileLock:release() end

---Takes a flock on a file. For one that is not `shared`, the file is made if it is missing.
---@param path string
---@param wait boolean?
---@param shared boolean?
---@return zlua.FileLock? lock
---@return string? message "busy" if another holds it and `wait` is not set
---@return true? is_unsupported if the file system has no locks
function native.lock_file(path, wait, shared) end

---@param path string
---@return integer? bytes
---@return number|string written when it last was, in seconds since 1970; or the message
function native.path_usage(path) end

---The limits of a process whose /proc and /sys are under that folder, for the specs.
---@param root string
---@return integer free_bytes
---@return integer cores
function native.cgroup_limits(root) end

---@param root string put before the paths of /sys
---@param cores integer that the ranks may use
---@param sharer integer this rank's place among them, from 0
---@param sharers integer
---@param threads integer
---@return integer[][] homes the cores of each thread
function native.thread_homes(root, cores, sharer, sharers, threads) end

---Unless `is_exact`, which gives the values of zlua.json, the text must be an object or a list,
---tables are plain, null is nil, and numbers are finite.
---@param text string
---@param is_exact boolean?
---@return any value
---@return string? message
function native.json_decode(text, is_exact) end

---@return userdata
function native.json_null() end

---@return table object an empty one, which remembers the order in which keys are assigned
function native.json_object() end

---@return table list an empty one
function native.json_list() end

---@param object table whose keys are strings
---@return string[] keys in their order, or sorted for a plain table
function native.json_keys(object) end

---@param value any
---@return boolean is_list also for a plain table that has a first item
function native.json_is_list(value) end

---@param container table
---@param key string|integer
---@return boolean is_float whether its value is a whole number that was written like 2.0
function native.json_is_float(container, key) end

---@param text string
---@return integer bytes the most memory that decoding it takes
function native.json_cost(text) end

---Collects and evicts until so many more bytes outside tensors fit in the real budget.
---@param bytes integer
---@param most integer what the budget that a refusal offers has room for
---@return true? fits
---@return string? message
function native.make_way(bytes, most) end

---@return integer bytes that would fit as things are; it may be negative
function native.headroom() end

---@param value any
---@param indent integer?
---@param is_exact boolean? refuses a list that has other keys, instead of leaving them out
---@return string? text
---@return string? message
function native.json_encode(value, indent, is_exact) end

---@param from string
---@param to string
---@return true? renamed
---@return string? message
function native.rename(from, to) end

---XXH64 in hex: of the whole file, or of about `samples` blocks across it.
---@param path string
---@param samples integer?
---@return string? digits
---@return string? message
function native.checksum(path, samples) end

---@alias zlua.Gate "allocate"|"read"|"write"|"fsync"|"rename"

---For the specs: makes a gate's `nth` call from now fail. With no `nth` it only counts.
---@param gate zlua.Gate? nil disarms
---@param nth integer?
---@return integer calls that the gate armed before has had
function native.arm_fault(gate, nth) end

---Passes a gate, for a call that Lua makes itself.
---@param gate zlua.Gate
---@return string? failure
function native.gate_failure(gate) end

---Which ranks keep a tensor, or this rank's tile of it, and where each slab lies among their shares.
---@class zlua.Keeping
---@field [integer] { first: integer, count: integer, offset: integer, share: integer }
---@field lead integer the first keeper, as a rank of the job
---@field stride integer
---@field keepers integer
---@field rank integer this one's, among them
---@field replicas integer
---@field elements integer
---@field is_gathered boolean as it is read, like a master or a part of a sharded parameter
---@field encoding string? if the slabs are its words
---@field tile { rank: integer, stride: integer, shape: integer[], dims: integer[], parts: integer[], sections: integer }?

---@class zlua.Snapshot
---@field add fun(self: zlua.Snapshot, vector: zlua.Tensor)
---@field start fun(self: zlua.Snapshot, run_ahead: boolean, path: string, receipt: string, ...: string|false): true?, string?
---@field is_done fun(self: zlua.Snapshot): boolean
---@field finish fun(self: zlua.Snapshot): true?, string?
---@field abandon fun(self: zlua.Snapshot)

---@class zlua.Parts
---@field load fun(self: zlua.Parts, first: integer, count: integer, dtype: zlua.Dtype, shape: integer[], encoding: string?): zlua.Tensor

---@class zlua.Safetensors
local Safetensors = {}

---A meta tensor in meta mode, which is read when it is filled.
---@param entry integer
---@param transposed boolean?
---@param dtype string? the stored one by default
---@return zlua.Tensor? tensor
---@return string? message
function Safetensors:load(entry, transposed, dtype) end

---@param entry integer
---@param most integer
---@return string? bytes its first ones
---@return string? message
function Safetensors:bytes(entry, most) end

---@param a integer
---@param other zlua.Safetensors
---@param b integer
---@return boolean
function Safetensors:equal(a, other, b) end

---@param entry integer
---@param transposed boolean? the rows are of the entry's transpose
---@param rows zlua.Tensor
---@param first_row integer
---@return true? written
---@return string? message
function Safetensors:write(entry, transposed, rows, first_row) end

---Tensors that were loaded from it stay good.
---@return true? written
---@return string? message
function Safetensors:close() end

---@alias zlua.SafetensorsEntry { name: string, shape: integer[], dtype: string? }

---@param path string
---@return zlua.Safetensors? archive
---@return zlua.SafetensorsEntry[]|string entries or the message
function native.open_safetensors(path) end

---Makes the file and its header.
---@param path string
---@param entries zlua.SafetensorsEntry[]
---@return zlua.Safetensors? archive
---@return string? message
function native.create_safetensors(path, entries) end

---@class zlua.Tokens
local Tokens = {}

---@param path string
---@param is_text boolean
---@param width 2|4|nil the bytes of an id, in a file with no header
---@return integer? count of all the tokens so far
---@return string? message
function Tokens:add(path, is_text, width) end

---Adds a file's first uint32, and keeps it open.
---@param path string
---@param count integer
---@return string? digest as `digest_file` gives for them
---@return string? message
function Tokens:add_words(path, count) end

---@param first integer from 0
---@param length integer
---@return integer[]? ids
---@return string? message
function Tokens:list(first, length) end

---Of the count, and of the ids or an even sample of them.
---@return string? hex
---@return string? message
function Tokens:digest() end

---@return string hex of all the blocks that were read when their files were added
function Tokens:hashes() end

---@param firsts integer[] from 0
---@param length integer
---@return zlua.Tensor? rows
---@return string? message
function Tokens:read(firsts, length) end

---@param vocabulary integer
---@return zlua.Tokens
function native.tokens(vocabulary) end

---@param text string
---@return string hex 32 digits
function native.digest_text(text) end

---@param path string
---@param size integer? of its start; all of it by default
---@return string? hex
---@return string? message
function native.digest_file(path, size) end

---@param words integer[]
---@return string bytes of uint32
function native.pack_words(words) end

---@param bytes string of uint32
---@return integer[]
function native.unpack_words(bytes) end

---@param bytes string
---@param bounds integer[] where runs of labels start and stop, from 0
---@return string labelled with the top bit set on those
---@return integer highest
function native.label_words(bytes, bounds) end

---@param index integer from 0
---@param count integer
---@param seed integer
---@param epoch integer
---@return integer
function native.shuffle(index, count, seed, epoch) end
