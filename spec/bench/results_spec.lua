local picture = require "scripts.bench.picture"
local summary = require "scripts.bench.summary"

local MiB = 2 ^ 20

local function setup(name, program, peak, rounds, budget)
  local runs = {}
  for i, seconds in ipairs(rounds) do
    runs[i] = { losses = { 10, 9, 8 }, seconds = seconds, peak = peak * MiB }
  end
  return { name = name, program = program, ranks = 1, untimed = 1, runs = runs, budget = budget }
end

local function example()
  local setups = {
    setup("zlua, no budget", "zlua", 2048, { { 4, 9 }, { 3, 4 } }),
    setup("zlua in 512 MiB", "zlua", 512, { { 5, 7 } }, 512 * MiB),
    setup("PyTorch <eager>", "pytorch", 4096, { { 8, 8 } }),
  }
  return { model = "gpt2", batch = 4, seq = 256, timed = 2, setups = setups }
end

local function markdown(work)
  return summary.markdown { suite = "budget", rates = { { fma = 200e9 } }, works = { work } }
end

describe("the benchmark's tables", function()
  it("take the median of an odd or even count, and the range", function()
    assert.same({ 2, 1, 10 }, { summary.median { 10, 1, 2 } })
    assert.same({ 3, 1, 10 }, { summary.median { 4, 10, 1, 2 } })
  end)

  it("pool the rounds, and give ratios of medians", function()
    local text, passed = markdown(example())
    assert.is_true(passed)
    assert.matches("| zlua, no budget | 1 | 4.00 | 3.00 to 9.00 | 4 | 1.00 | 2048 |", text, 1, true)
    assert.matches("| zlua in 512 MiB | 1 | 6.00 | 5.00 to 7.00 | 2 | 1.50 | 512 |", text, 1, true)
  end)

  it("allow the peer its rounding", function()
    local work = example()
    work.setups[3].runs[1].losses[3] = 8.0004
    assert.matches("Up to step 3, the losses agree to 5.0e-05", markdown(work), 1, true)
  end)

  it("name an optional peer that failed, and still pass", function()
    local work = example()
    work.setups[3].optional, work.setups[3].runs, work.setups[3].failure = true, {}, "no compiler"
    local text, passed = markdown(work)
    assert.is_true(passed)
    assert.matches("- NOT RUN PyTorch <eager>: no compiler", text, 1, true)
    assert.not_matches("agree", text)
  end)

  it("compare the steps that the first run did not take", function()
    local work = example()
    work.setups[2].runs[1].losses[4], work.setups[3].runs[1].losses[4] = 7, 7.7
    assert.matches("are off by 1.0e-01", markdown(work), 1, true)
  end)

  it("set the products beside the FMA peak", function()
    local work = example()
    work.setups[4] = setup("products", "products", 1, { { 4 } })
    work.setups[4].runs[1].losses, work.setups[4].runs[1].flops = {}, 600e9
    assert.matches("600.0 GFLOP, at 150 GFLOP/s: 75% of the FMA peak", markdown(work), 1, true)
  end)

  it("give each limit that any suite measured", function()
    local text = summary.machine {
      { machine = "A machine.", rates = { { fma = 190e9 }, { fma = 200e9 } } },
      { machine = "A machine.", rates = { { fma = 230e9, read = 750e6 } } },
    }
    assert.matches("| FMA peak (GFLOP/s) | 200 | 190 to 230 |", text, 1, true)
    assert.matches("| Disk, direct reads (MB/s) | 750 | 750 to 750 |", text, 1, true)
  end)

  local faults = {
    { "are off by 1.0e-03", function(setups) setups[3].runs[1].losses[3] = 8.008 end },
    { "the same bits", function(setups) setups[2].runs[1].losses[3] = 8 + 2 ^ -49 end },
    { "1 KiB over", function(setups) setups[2].runs[1].peak = 512 * MiB + 1024 end },
    { "failed: no room", function(setups) setups[2].failure = "no room" end },
    { "did not run", function(setups) setups[2].runs = {} end },
  }
  for _, fault in ipairs(faults) do
    it("fail with '" .. fault[1] .. "'", function()
      local work = example()
      fault[2](work.setups)
      local text, passed = markdown(work)
      assert.is_false(passed)
      assert.matches(fault[1], text, 1, true)
    end)
  end
end)

describe("the benchmark's picture", function()
  it("puts memory on a logarithmic scale, and time on a linear one from zero", function()
    local svg = picture(example())
    local x512, y6, x2048, y4 = svg:match('<polyline points="(.-),(.-) (.-),(.-)"')
    local x4096, above_y8 = svg:match('<path d="M(%S+) (%S+)l7')
    local y0 = svg:match('<path d="M%S+ ([%d.]+)H')
    assert.close(2, (x2048 - x512) / (x4096 - x2048), 0.01)
    assert.close({ 1.5, 2 }, { (y0 - y6) / (y0 - y4), (y0 - above_y8 - 7) / (y0 - y4) }, 0.01)
  end)

  it(
    "keeps names as text",
    function() assert.matches(">PyTorch &lt;eager&gt;<", picture(example()), 1, true) end
  )
end)
