-- Trace files: JSON Lines, with a header, then a line for each buffer, then one for each use.
local check = require "zlua.check"
local native = require "zlua.native"

local traces = {}

return traces
