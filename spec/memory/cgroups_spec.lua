local native = require "zlua.native"
local scratch = require "spec.support.scratch"

local none = { native.cgroup_limits(scratch.folder()) }

local function mount(top, point, kind, options)
  return ("36 27 0:32 %s %s rw,relatime shared:9 - %s cgroup %s\n"):format(
    top,
    point,
    kind,
    options
  )
end

local disk = "27 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
local unified = mount("/", "/sys/fs/cgroup", "cgroup2", "rw,nsdelegate")

-- The free bytes and the cores. `settings` are the files under /sys/fs/cgroup.
local function limits(groups, mounts, settings)
  local tree = { ["proc/self/cgroup"] = groups, ["proc/self/mountinfo"] = disk .. mounts }
  for name, text in pairs(settings) do
    tree["sys/fs/cgroup/" .. name] = text .. "\n"
  end
  return { native.cgroup_limits(scratch.folder(tree)) }
end

describe("cgroups of version 2", function()
  it("give the lowest limits on the path, and not those of a neighbour", function()
    for _, group in ipairs { "", "job/", "job/step/" } do
      local settings = { ["job/other/memory.max"] = 1, ["job/other/cpu.max"] = "1000 100000" }
      for _, each in ipairs { "", "job/", "job/step/" } do
        settings[each .. "memory.max"] = each == group and 5000 or 9000
        settings[each .. "memory.high"] = "max"
        settings[each .. "memory.current"] = 1000
        settings[each .. "cpu.max"] = each == group and "250000 100000" or "max 100000"
      end
      assert.same({ 4000, 3 }, limits("0::/job/step\n", unified, settings))
    end
  end)

  it("count memory.high, and all of the page cache but tmpfs as free", function()
    local settings = {
      ["memory.max"] = "max",
      ["memory.high"] = 8000,
      ["memory.current"] = 7000,
      ["memory.stat"] = "anon 1000\nfile 6000\nshmem 500\ninactive_file 1500\nactive_file 4000",
    }
    assert.same({ 6500, none[2] }, limits("0::/\n", unified, settings))
    settings["memory.high"] = 1000
    assert.same({ 0, none[2] }, limits("0::/\n", unified, settings))
  end)

  it("do not limit a process that is outside the part that is mounted", function()
    local settings = { ["memory.max"] = 1000 }
    assert.same(none, limits("0::/../other\n", unified, settings))
    assert.same(
      none,
      limits("0::/jobs\n", mount("/job", "/sys/fs/cgroup", "cgroup2", "rw"), settings)
    )
  end)
end)

describe("cgroups of version 1", function()
  local unlimited = "9223372036854771712"

  it("are found wherever they are mounted, jointly too, beside version 2", function()
    local groups = "5:cpuset:/small\n4:blkio,memory:/a:b/c\n3:cpu,cpuacct:/d/e\n0::/\n"
    local mounts = mount("/", "/sys/fs/cgroup/unified", "cgroup2", "rw")
      .. mount("/", "/sys/fs/cgroup/cpuset", "cgroup", "rw,cpuset")
      .. mount("/", "/sys/fs/cgroup/my\\040memory", "cgroup", "rw,blkio,memory")
      .. mount("/", "/sys/fs/cgroup/cpu,cpuacct", "cgroup", "rw,cpu,cpuacct")
    local settings = {
      ["my memory/a:b/c/memory.limit_in_bytes"] = unlimited,
      ["my memory/a:b/memory.limit_in_bytes"] = 9000,
      ["my memory/a:b/memory.usage_in_bytes"] = 8000,
      ["my memory/a:b/memory.stat"] = "active_file 1\ntotal_inactive_file 2000\ntotal_active_file 3000",
    }
    for group, quota in pairs { ["d/e"] = -1, d = 200000, small = 1 } do
      settings["cpu,cpuacct/" .. group .. "/cpu.cfs_quota_us"] = quota
      settings["cpu,cpuacct/" .. group .. "/cpu.cfs_period_us"] = 50000
    end
    assert.same({ 6000, 4 }, limits(groups, mounts, settings))
  end)

  it("give a container the limit of a parent that it cannot see", function()
    local mounts = mount("/pod/box", "/sys/fs/cgroup/memory", "cgroup", "rw,memory")
    local settings = {
      ["memory/inner/memory.limit_in_bytes"] = unlimited,
      ["memory/inner/memory.usage_in_bytes"] = 1000,
      ["memory/inner/memory.stat"] = "hierarchical_memory_limit 3000",
    }
    assert.same({ 2000, none[2] }, limits("4:memory:/pod/box/inner\n", mounts, settings))
    settings["memory/inner/memory.stat"] = "hierarchical_memory_limit " .. unlimited
    assert.same(none, limits("4:memory:/pod/box/inner\n", mounts, settings))
  end)
end)
