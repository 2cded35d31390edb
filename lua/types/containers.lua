---@meta
-- What runtime/bind adds to zlua.native for streaming data files.

---@class zlua.native
local native = {}

---A file's bytes, decompressed if it starts as gzip or zstd does.
---@class zlua.Inflow
local Inflow = {}

---@return string? block of 16 KiB, or less only at the end
---@return string? message
function Inflow:read() end

---@return integer? bytes nil if it is compressed
function Inflow:size() end

---@return integer bytes the most that zstd's window has needed so far
function Inflow:cost() end

function Inflow:close() end

---@param path string
---@return zlua.Inflow? inflow
---@return string? message
function native.open_inflow(path) end

---@param text string
---@return integer size of its valid start
---@return integer newlines in that
function native.valid_utf8(text) end

---@class zlua.JsonRows
local JsonRows = {}

---Finds the next row, or part of one. A failure gives nil, a message and its line.
---@param block string
---@param used integer of its bytes
---@return integer? stop
---@return any start nil if the rest of the block has no row
---@return integer line on which the row starts
---@return integer index in its array, or 0
---@return integer size of the row so far
---@return integer cost of decoding that
---@return boolean is_whole
function JsonRows:next(block, used) end

---@return boolean is_closed whether no row or array is open
function JsonRows:is_closed() end

---@param by_line boolean whether a row outside an array ends with its line
---@param longest integer blank line
---@return zlua.JsonRows
function native.json_rows(by_line, longest) end

---@class zlua.Csv
local Csv = {}

---@param block string "" at the end
---@return (string|integer)[] items cells, and after each row the number of the next line
---@return integer open_bytes of the cell that has not ended
---@return boolean is_sound false after a stray quote, or at the end inside a quoted cell
function Csv:feed(block) end

function Csv:close() end

---@param separator string
---@param has_quotes boolean
---@return zlua.Csv? reader
---@return string? message
function native.csv(separator, has_quotes) end

---@return string path of the program that prints Parquet as JSON Lines
function native.parquet_reader() end
