-- Stands in for another file system. In a child job, `failing_calls("flock", "ENOLCK")` makes that
-- system call fail from then on, through a seccomp filter.
local ffi = require "ffi"

ffi.cdef [[
  int prctl(int, long, const void *, long, long);
  struct instruction { uint16_t code; uint8_t if_true, if_false; uint32_t operand; };
  struct filter { uint16_t count; struct instruction *instructions; };
]]

local calls = ({ x64 = { flock = 73, close = 3 }, arm64 = { flock = 32, close = 57 } })[ffi.arch]
local errors = { EIO = 5, ENOLCK = 37, ENOSYS = 38, EDQUOT = 122 }
local LOAD, JUMP_IF_EQUAL, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7fff0000
local NO_NEW_PRIVILEGES, SET_SECCOMP, FILTER = 38, 22, 2

return function(call, failure)
  local instructions = ffi.new("struct instruction[4]", {
    { LOAD, 0, 0, 0 },
    { JUMP_IF_EQUAL, 0, 1, calls[call] },
    { RETURN, 0, 0, FAIL + errors[failure] },
    { RETURN, 0, 0, ALLOW },
  })
  assert(ffi.C.prctl(NO_NEW_PRIVILEGES, 1, nil, 0, 0) == 0)
  assert(ffi.C.prctl(SET_SECCOMP, FILTER, ffi.new("struct filter", 4, instructions), 0, 0) == 0)
  return instructions -- alive until here
end
