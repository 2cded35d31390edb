-- The program behind scripts/test: `zlua test`, with what zlua's own specs need besides. They
--   * run in the repository's root;
--   * have a leak check: what the library counts as live at the start of a test must not have
--     grown once its after_each has run;
--   * may require spec.support.command (child jobs) and spec.support.scratch (files).
require "zlua"
local command = require "spec.support.command"
local runner = require "zlua.testing.runner"

local function parse_options()
  -- Many specs mostly wait, so one more job keeps the cores busy.
  local parser = runner.parser("scripts/test", "Builds zlua and runs its specs.", 1)
  parser:option("--except", "Leave out these files and folders."):args("+")
  parser:flag("--long", "Also run the long tests, which are tagged #long.")
  parser:flag("--late", "Make CPU streams run late, to expose missing waits.")
  parser:mutex(
    parser:flag("--sanitize", "Build with the address and undefined-behaviour sanitizers."),
    parser:flag("--threads", "Build with the thread sanitizer.")
  )
  return parser:parse()
end

local function environment(options)
  return {
    LUA_INIT = options.late and 'require "zlua" require("zlua.native").configure { late = true }',
    -- A GPU would be the default device. Only scripts/test-gpu leaves it in sight.
    CUDA_VISIBLE_DEVICES = not os.getenv("ZLUA_TEST_GPUS") and "" or nil,
    OMPI_MCA_btl = "self,vader", -- shared memory only: the machine's networks are not under test
    EVENT_NOEPOLL = 1, -- or bare mpirun sometimes adds a warning to a failed job's output
    -- A status of their own keeps a sanitizer's report from passing for an expected error.
    ASAN_OPTIONS = "exitcode=99:allocator_may_return_null=1",
    UBSAN_OPTIONS = "exitcode=99:print_stacktrace=1",
    TSAN_OPTIONS = ("exitcode=99:allocator_may_return_null=1:halt_on_error=1:suppressions='%s'"):format(
      command.root .. "/spec/support/threads.supp"
    ),
  }
end

local options = parse_options()
options.left_out = not options.long and "long" or nil
options.root, options.env, options.census =
  command.root, environment(options), "spec.support.census"
os.exit(runner.run(options))
