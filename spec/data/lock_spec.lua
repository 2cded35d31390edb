local native = require "zlua.native"
local scratch = require "spec.support.scratch"

describe("a file lock", function()
  it("has one holder at a time", function()
    local path = scratch.folder() .. "/lock"
    local lock = assert(native.lock_file(path))
    assert.same({ nil, "busy" }, { native.lock_file(path) })
    lock:release()
    lock:release()
    assert(native.lock_file(path, true)):release()
  end)

  it("names a path that it cannot make", function()
    local _, message = native.lock_file("missing/lock", true)
    assert.equal("cannot lock missing/lock: No such file or directory", message)
  end)
end)
