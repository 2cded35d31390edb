local command = require "spec.support.command"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local z = require "zlua"

describe("the threads' homes", function()
  -- Two nodes of two caches, each with two cores. Core n + 8 is the second thread of core n.
  local function two_sockets(node_of)
    local tree = {}
    for cpu = 0, 15 do
      local folder, first = "sys/devices/system/cpu/cpu" .. cpu, cpu % 8 - cpu % 2
      tree[folder .. "/cache/index3/shared_cpu_list"] = ("%d-%d,%d-%d\n"):format(
        first,
        first + 1,
        first + 8,
        first + 9
      )
      tree[("%s/node%d/cpulist"):format(folder, node_of(cpu % 8))] = ""
    end
    return scratch.folder(tree)
  end
  local function by_socket(core) return math.floor(core / 4) end
  local a, b, c, d = { 0, 1, 8, 9 }, { 2, 3, 10, 11 }, { 4, 5, 12, 13 }, { 6, 7, 14, 15 }

  it("put neighbours on one cache, and caches in order of their nodes", function()
    assert.same(
      { a, a, b, b, c, c, d, d },
      native.thread_homes(two_sockets(by_socket), 16, 0, 1, 8)
    )
    local alternating = two_sockets(function(core) return math.floor(core / 2) % 2 end)
    assert.same({ a, a, c, c, b, b, d, d }, native.thread_homes(alternating, 16, 0, 1, 8))
  end)

  it(
    "give each rank of a host its own part",
    function() assert.same({ c, c, d, d }, native.thread_homes(two_sockets(by_socket), 16, 1, 2, 4)) end
  )

  it("keep to a node that has only part of a cache", function()
    local homes = native.thread_homes(two_sockets(function(core) return core end), 16, 0, 1, 8)
    assert.same({ { 0, 8 }, { 1, 9 } }, { homes[1], homes[2] })
  end)

  it("leave a few threads free, and any on a system that tells nothing", function()
    assert.equal(16, #native.thread_homes(two_sockets(by_socket), 16, 0, 1, 7)[3])
    assert.same({ { 0, 1 }, { 0, 1 } }, native.thread_homes(scratch.folder(), 2, 0, 1, 2))
  end)
end)

it("a step has the same bits on far more threads than there are neighbours to help", function()
  local threads = z.machine().threads
  finally(function() z.set_threads(threads) end)
  local function gradients(count)
    z.set_threads(count)
    z.seed(1)
    local model = z.models.load("tiny")
    z.shard(model)
    local ids = (z.rand(3, 200) * 256):to("int64")
    local optimizer = z.optim.AdamW(model, { clip = 1 })
    model:loss(ids, ids):backward()
    return { optimizer:step(), model:loss(ids, ids):item() }
  end
  assert.same(gradients(1), gradients(37))
end)

describe("ZLUA_INSTRUCTION_SET", function()
  local function version(name)
    return command.zlua({ "--version" }, { env = { ZLUA_INSTRUCTION_SET = name } })
  end

  it(
    "chooses the kernels",
    function()
      assert.matches(
        "instructions +portable\nbf16 products +by way of float32",
        version("portable").stdout
      )
    end
  )

  it("is refused with the names that would work", function()
    local result = version("sse9")
    assert.equal(1, result.status)
    assert.matches(
      "ZLUA_INSTRUCTION_SET: .* no instruction set 'sse9'; it has .*portable",
      result.stderr
    )
  end)
end)
