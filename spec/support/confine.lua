-- zlua confine.lua FOLDER PROGRAM ARGUMENTS...
-- Runs a program that Landlock lets change nothing outside the folder, nor use TCP, and whose files
-- stay under 256 MiB. Its status is 77 if the system has no Landlock.
local ffi = require "ffi"

ffi.cdef [[
  long syscall(long, ...);
  int prctl(int, long, long, long, long);
  int open(const char *, int, ...);
  int setrlimit(int, const uint64_t *);
  void *signal(int, intptr_t);
  int execv(const char *, const char **);
  struct __attribute__((packed)) beneath { uint64_t access; int32_t folder; };
]]

local C = ffi.C
local CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
local NO_NEW_PRIVILEGES, FILE_SIZE_LIMIT, SIGXFSZ, IGNORE = 38, 1, 25, 1

local function call(number, a, b, c)
  local function long(value) return ffi.cast("long", value or 0) end
  return tonumber(C.syscall(number, long(a), long(b), long(c), long(0)))
end

local version = call(CREATE_RULESET, 0, 0, 1)
if version < 1 then os.exit(77) end
-- Writing, removing and making; later versions add moving between folders, and truncating.
local changes = 0x1ff2 + (version >= 2 and 0x2000 or 0) + (version >= 3 and 0x4000 or 0)
local handled = ffi.new("uint64_t[2]", changes, version >= 4 and 3 or 0)
local rules = call(CREATE_RULESET, handled, ffi.sizeof(handled))
local allowed = ffi.new("struct beneath[1]", { { changes, C.open(arg[1], 0) } })
assert(rules >= 0 and call(ADD_RULE, rules, 1, allowed) == 0, "cannot make the rules")
assert(C.prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0 and call(RESTRICT_SELF, rules) == 0)
assert(C.setrlimit(FILE_SIZE_LIMIT, ffi.new("uint64_t[2]", 2 ^ 28, 2 ^ 28)) == 0)
C.signal(SIGXFSZ, IGNORE)

local words = ffi.new("const char *[?]", #arg)
for i = 2, #arg do
  words[i - 2] = arg[i]
end
C.execv(arg[2], words)
error("cannot run " .. arg[2])
