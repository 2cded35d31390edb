-- ranks: 2
-- An op on sharded tensors gives what it gives on the whole ones, or an error that says why not.
local harness = require "spec.ops.harness"
local native = require "zlua.native"
local z = require "zlua"

local Shard, Replicate = z.dist.Shard, z.dist.Replicate

local function gradient_for(x)
  return (z.arange(x:numel()):to("float32") * 0.7):cos():reshape(x:shape()):to(x:dtype())
end

-- The whole outputs, and then the gradients of the leaves.
local function finish(outputs, leaves)
  local result = {}
  for i, output in ipairs(outputs) do
    output = output:redistribute(Replicate())
    result[i] = { output:dtype(), output:shape(), output:totable() }
    if output:requires_grad() then
      output:backward(gradient_for(output), { retain_graph = true })
    end
  end
  for _, leaf in ipairs(leaves) do
    result[#result + 1] = leaf:grad() and leaf:grad():totable() or false
  end
  return result
end

-- Every way to cut a tensor in two, evenly or not, after the way that leaves it whole.
local function specs_for(x)
  local specs = { Replicate() }
  for dim, size in ipairs(x:shape()) do
    if size ~= 1 then specs[#specs + 1] = native.shard({ dim }, { 2 }, nil, 1, true) end
    if size == 4 then specs[#specs + 1] = native.shard({ dim }, { 2 }, nil, 2) end
  end
  if x:dim() == 2 and x:size(2) % 2 == 0 then specs[#specs + 1] = Shard({ 1, 2 }, { 1, 2 }) end
  return specs
end

-- Returns how many of the layouts had an answer.
local function try_layouts(case, sizes)
  local leaves = harness.inputs(case, sizes)
  local valid, outputs = pcall(harness.forward, case, sizes, leaves)
  if not valid then return 0 end
  local expected, choices, total, answered = finish(outputs, leaves), {}, 1, 0
  for i, leaf in ipairs(leaves) do
    choices[i] = specs_for(leaf)
    total = total * #choices[i]
  end
  for layout = 1, total - 1 do
    local inputs, names, rest = harness.inputs(case, sizes), {}, layout
    for i, specs in ipairs(choices) do
      local spec = specs[rest % #specs + 1]
      inputs[i] = inputs[i]:redistribute(spec):detach():requires_grad(inputs[i]:requires_grad())
      names[i], rest = tostring(spec), math.floor(rest / #specs)
    end
    harness.aspect(case.name .. " on " .. table.concat(names, ", "), function()
      local ok, found = pcall(harness.forward, case, sizes, inputs)
      if not ok then
        return assert(found:lower():find "shard" or found:find "does not divide", found)
      end
      assert.close(expected, finish(found, inputs), 1e-4)
      answered = answered + 1
    end)
  end
  return answered
end

describe("on sharded inputs,", function()
  for _, sizes in ipairs { { N = 2, M = 4 }, { N = 4, M = 3 }, { N = 0, M = 2 } } do
    it(("each op's case is right or refused, at %d by %d"):format(sizes.N, sizes.M), function()
      local answered = 0
      for _, case in ipairs(harness.cases) do
        -- Outside a layout each rank draws its own masks, so dropout has no one right answer.
        if not case.name:find "a:dropout" then answered = answered + try_layouts(case, sizes) end
      end
      assert.is_true(answered > 200, answered)
    end)
  end

  it("dropout keeps this rank's tile of the mask that the whole would have", function()
    local x, spec = z.ones(4, 6), Shard({ 2 }, { 2 })
    z.seed(3)
    local whole = x:dropout(0.5)
    z.seed(3)
    assert.same_bits(whole:redistribute(spec):tile(), x:redistribute(spec):dropout(0.5):tile())
  end)

  it("a gradient hook sees a tile as one, and backward takes a whole gradient", function()
    local spec = Shard({ 1 }, { 2 })
    local weight = z.nn.Parameter(z.ones(4):redistribute(spec))
    local hook = weight:hook(function(gradient)
      assert.equal(spec, gradient:spec())
      assert.fails(function() gradient:sum() end, "sharded")
      return gradient * 2
    end)
    local result = weight * 3
    result:backward(z.tensor { 1, 2, 3, 4 })
    hook:remove()
    assert.close({ 6, 12, 18, 24 }, weight:grad():redistribute(Replicate()))
  end)

  -- A dim of 4 is cut in two ways and any other in one. Each operand of swiglu may also be whole.
  for _, line in ipairs {
    { "f[2,3,4,6] f[6]", "z.rms_norm(a, b)", 4 },
    { "f[2,3,4,6] f[6]", "z.rms_norm(a:transpose(2, 3), b)", 4 },
    { "f[2,3,4,6] f[6] f[6]", "z.layer_norm(a, b, c)", 4 },
    { "f[2,4,3,6] c[3,3] c[3,3]", "z.rope(a, b, c)", 3 },
    { "f[2,3,4,6] c[3,3] c[3,3]", "z.rope(a:transpose(2, 3), b, c)", 3 },
    { "f[2,3] f[2,3]", "z.swiglu(a, b)", 6 },
  } do
    local inputs, code, layouts = unpack(line)
    it(("%s takes the %d layouts that it should"):format(code, layouts), function()
      local fn = assert(loadstring("local z, _, _, _, a, b, c = ... return " .. code))
      assert.equal(layouts, try_layouts({ name = code, inputs = inputs, fn = fn }, {}))
    end)
  end

  it("swiglu compares whole shapes, not those of tiles", function()
    local gate = z.ones(2, 3):redistribute(Shard({ 1 }, { 2 }))
    assert.fails(function() z.swiglu(gate, z.ones(1, 3)) end, "must have shape [2, 3], not [1, 3]")
  end)

  it("random chains of views are right or refused", function()
    local random, answered = math.random, 0
    math.randomseed(11)
    local function dim() return random(3) * (random(2) * 2 - 3) end
    local steps = {
      function() return ("transpose(%d, %d)"):format(dim(), dim()) end,
      function() return ("permute(%s)"):format(({ "3, 1, 2", "-2, -1, 1", "2, 1" })[random(3)]) end,
      function() return ("reshape(%d, -1)"):format(random(4)) end,
      function() return ("reshape(%d, -1, %d)"):format(random(4), random(4)) end,
      function() return ("narrow(%d, %d, %d)"):format(dim(), dim(), random(0, 4)) end,
      function() return ("select(%d, %d)"):format(dim(), dim()) end,
      function() return ("unsqueeze(%d)"):format(dim()) end,
      function() return ("chunk(2, %d)[%d]"):format(dim(), random(2)) end,
      function() return "flatten()" end,
    }
    for _ = 1, 200 do
      local code = "a"
      for _ = 1, random(3) do
        code = code .. ":" .. steps[random(#steps)]()
      end
      local fn = assert(loadstring("local a = select(5, ...) return " .. code))
      local inputs = ("f[%d,%d,%d]"):format(random(4), random(2) * 2, random(2, 6))
      answered = answered + try_layouts({ name = inputs .. code, inputs = inputs, fn = fn }, {})
    end
    assert.is_true(answered > 100, answered)
  end)
end)

describe("a sharded tensor", function()
  local values = { { 1, 2 }, { 3, 4 } }
  local function sharded() return z.tensor(values):redistribute(Shard({ 1 }, { 2 })) end

  it("stays one into and out of a recomputation", function()
    local x = sharded():requires_grad(true)
    local y = z.recompute(function(input) return input * z.tensor { { 1 }, { 10 } } end, x)
    assert.same({ { 1, 2 }, { 30, 40 } }, y:totable())
    y:redistribute(Replicate()):sum():backward()
    assert.same({ { 1, 1 }, { 10, 10 } }, x:grad():totable())
  end)

  it("is copied whole by z.nn.Parameter, and printed with its whole shape", function()
    assert.same(values, z.nn.Parameter(sharded()):totable())
    assert.matches("[2, 2]", tostring(sharded()), 1, true)
  end)

  it("takes a gradient that is sharded, or is its tile of one", function()
    for _, gradient in ipairs {
      sharded(),
      sharded():redistribute(Shard({ 2 }, { 2 })),
      sharded():tile(),
    } do
      local x = sharded():requires_grad(true)
      x:clone():backward(gradient)
      assert.same(values, x:grad():totable())
    end
  end)

  it("is named as the cause when an error gives its tile's shape", function()
    assert.fails(function() sharded():narrow(2, 2, 5) end, "shape [1, 2] (a sharded tensor's shape")
  end)

  it("is refused by collectives and buffers", function()
    for _, fn in ipairs { z.dist.all_reduce, z.dist.all_gather, z.dist.broadcast, z.nn.Buffer } do
      assert.fails(function() fn(sharded()) end, "sharded")
    end
  end)
end)
