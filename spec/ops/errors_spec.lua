-- Bad input to ops.
local harness = require "spec.ops.harness"
local native = require "zlua.native"
local z = require "zlua"

-- x is float32 [2, 3], v float32 [3], i int64 {0, 3}, h bfloat16 [2], q float32 [1, 2, 3, 4].
local refusals = [[
z.zeros(2, -1) | zeros: shape [2, -1] has a negative size
z.zeros(2.5) | zeros: a size must be a whole number, not 2.5
z.ones(2 ^ 40, 2 ^ 40) | is too large
z.ones(1, 1, 1, 1, 1, 1, 1, 1, 1) | ones: a tensor has at most 8 dims
z.zeros(2, { dtpye = "int64" }) | zeros: unknown option 'dtpye'; did you mean 'dtype'?
z.full({ 2 }) | full: value must be a number, not nil
z.full({ 2 }, 0.5, { dtype = "int64" }) | full: an int64 value must be a whole number, not 0.5
z.rand("2") | rand: a size must be a whole number, not '2'
z.randn(-1) | randn: shape [-1] has a negative size
z.arange(0, 5, -1) | arange: steps of -1 do not lead from 0 to 5
z.arange(0, 5, 0) | arange: steps of 0
z.tensor { { 1, 2 }, { 3 } } | tensor: the rows are ragged
z.eye(-1) | eye: rows must be a whole number of at least 0, not -1
z.zeros_like(3) | zeros_like: input must be a tensor, not 3
z.randint(3, 3, { 1 }) | randint: high must be a whole number from 4 to
z.randint(0, 9, 4) | randint: the shape must be a list of sizes, not 4
z.one_hot(i, 3) | one_hot: index 3 is outside 0 to 2
(-v):multinomial(1) | multinomial: the weights must be finite and not negative
v:multinomial(4) | multinomial: each row needs at least 4 positive weights
x:to("float64") | float64
x:copy_(i) | copy_: shapes [2] and [2, 3] do not broadcast
v:expand(2, 3):zero_() | zero_: several elements of the target share one place
x:add_(v:requires_grad(true)) | add_: a write is not recorded
i:mul_(0.5) | mul_: the result is float32, which this int64 tensor cannot hold
x:add_(v, { alpha = 2 }) | add_: too many arguments
x:fill_(v) | fill_: value must be a number, not a tensor
x:reshape(4, -1) | reshape: the 6 elements of shape [2, 3] do not make shape [4, -1]
x:t():view(6) | view: the elements are not laid out as shape [6] needs
x:permute(1, 1) | permute: the order must name each dim of shape [2, 3] once
x:transpose(0, 1) | transpose: dim counts from 1
q:t() | t: shape [1, 2, 3, 4] is not a matrix
x:expand(3, 3) | expand: shapes [2, 3] and [3, 3] do not broadcast
x:narrow(2, 3, 2) | narrow: 2 positions from 3 do not fit in dim 2 of shape [2, 3]
x:select(3, 1) | select: shape [2, 3] has no dim 3
x[3] | t[i]: dim 1 of shape [2, 3] has no position 3
x[0] | t[i]: position counts from 1
x[i] | t[i]: position must be a whole number, not a tensor
x:unfold(1, 3) | unfold: windows of 3, 1 apart, do not fit in dim 1 of shape [2, 3]
x:flatten(2, 1) | flatten: dim 2 comes after dim 1
x:squeeze(3) | squeeze: shape [2, 3] has no dim 3
x:unsqueeze(0) | unsqueeze: dim counts from 1
x:split({ 1, 1 }, 2) | split: the sizes add up to 2, but dim 2 has 3
x:split(0) | split: the size must be a whole number of at least 1, not 0
x:chunk(2, 3) | chunk: shape [2, 3] has no dim 3
z.zeros(0, 2 ^ 40):unbind(2) | unbind: 1099511627776 pieces are more than 2^20
z.cat {} | cat: the list of tensors is empty
z.cat { x, v } | cat: tensor 2 has shape [3] and the first [2, 3]
z.stack { x, v } | stack: tensor 2 has shape [3] and the first [2, 3]
x:repeated(2) | repeated: shape [2, 3] needs a count for each dim
x:flip(1, -2) | flip: dim 1 is named twice
x:pad { 1 } | pad: the amounts must be a list with two numbers for each padded dim
v:tril() | tril: shape [3] has no dim -2
x:masked_fill(x, 0) | masked_fill: the condition must be bool, not float32
v:gather(1, i) | gather: index 3 is outside 0 to 2
v:gather(1, v) | gather: the index must be int64, not float32
x:scatter_add(1, i:view(1, 2), x) | scatter_add: the source must have shape [1, 2], not [2, 3]
x:index_select(2, i) | index_select: index 3 is outside 0 to 2
z.embedding(i, x) | embedding: token id 3 is outside 0 to 1
x + i | add: shapes [2, 3] and [2] do not broadcast
x * "2" | mul: other must be a tensor or a number, not '2'
x:gelu { approximate = true } | gelu: approximate must be "none" or "tanh"
x:dropout(1.5) | dropout: p must be from 0 to 1, not 1.5
x:clamp() | clamp: give min, max or both
z.where(x, 1, 2) | where: the condition must be bool
x:sum { 1, -2 } | sum: dim 1 is named twice
x:mean(3) | mean: shape [2, 3] has no dim 3
x:mean { dims = 1 } | mean: unknown option 'dims'; did you mean 'dim'?
x.mean() | mean: input must be a tensor, not nil
x:var(1, true) | var: too many arguments
x:norm(0) | norm: p must be a number of at least 1, not 0
x:cumsum() | cumsum: dim must be a whole number, not nil
i:softmax() | softmax: the input must be float32, not int64
z.zeros(0):max() | max: there are no elements to choose from
x:topk(4) | topk: dim 2 of shape [2, 3] does not have 4 elements to choose
x:sort(1, "down") | sort: descending must be true or false, not 'down'
x:matmul(x) | matmul: inner sizes differ, [2, 3] by [2, 3]
z.linear(x, x:t()) | linear: a weight of shape [3, 2] takes inputs whose last dim is 2
z.linear(x, x, v) | linear: the bias must have shape [2], not [3]
z.layer_norm(x, x) | layer_norm: the weight must have shape [3], not [2, 3]
z.rms_norm(x, x) | rms_norm: the weight must have shape [3], not [2, 3]
z.rms_norm(x, v, -1) | rms_norm: eps must not be negative
z.rms_norm(i) | rms_norm: the input must be float32, not int64
z.rope(x, x, x) | rope: the input must have 4 dims
z.rope(z.ones(1, 1, 2, 7), x, x) | rope: the input's last dim must be even, but its shape is [1, 1, 2, 7]
z.rope(z.ones(1, 1, 2, 6), x, x:t()) | rope: sin must have shape [2, 3], not [3, 2]
z.rope(z.ones(1, 1, 2, 6), x:to("bfloat16"), x) | rope: cos must be float32, not bfloat16
z.rope(z.ones(1, 1, 2, 6), z.ones(2, 3):requires_grad(true), x) | rope: cos gets no gradient, but requires one
z.swiglu(x, v) | swiglu: up, like gate, must have shape [2, 3], not [3]
z.swiglu(i, i) | swiglu: gate must be float32, not int64
z.attention(x, x, x) | attention: the query must have 4 dims
z.attention(q, q:narrow(3, 1, 2), q:narrow(3, 1, 2), { causal = true }) | attention: 2 keys leave some of 3 queries nothing
z.attention(q, q, q, { casual = true }) | did you mean 'causal'?
z.attention(q, q, q, { causal = true, window = 0 }) | attention: window must be at least 1, not 0
z.attention(q, q, q, { causal = true, window = 1.5 }) | attention: window must be a whole number, not 1.5
z.attention(q, q, q, { window = 2 }) | attention: a window needs causal = true
z.attention(q, q, q, { softcap = 0 }) | attention: softcap must be above 0, not 0
z.attention(q, q, q, { softcap = 0 / 0 }) | attention: softcap must be above 0
z.attention(q, q, q, { softcap = 1e-50 }) | attention: a softcap of 1e-50 is outside the range of float32
z.attention(q, q, q, { positions = z.arange(3):view(1, 3) }) | attention: positions need causal = true
z.attention(q, q, q, { causal = true, positions = z.ones(1, 3) }) | attention: the positions must be int64, not float32
z.attention(q, q, q, { causal = true, positions = i }) | attention: the positions, one for each query, must have shape [1, 3], not [2]
z.attention(q, q, q, { causal = true, positions = z.arange(-1, 2):view(1, 3) }) | attention: positions count from 0, but one is -1
z.attention(q, q, q, { causal = true, positions = z.arange(6):view(1, 6):narrow(2, 1, 3, 2) }) | attention: positions may rise by at most 1 from one query to the next, but 2 follows 0
z.cross_entropy(x, i) | cross_entropy: label 3 is outside 0 to 2
z.cross_entropy(x, x) | cross_entropy: the labels must be int64
z.cross_entropy(x, i, { reduction = "avg" }) | cross_entropy: reduction must be "mean", "sum" or "none", not 'avg'
z.linear_cross_entropy(x, x, i) | linear_cross_entropy: label 3 is outside 0 to 1
z.mse_loss(x, v) | mse_loss: the input has shape [2, 3] and the target [3]
z.conv1d(x, x) | conv1d: the input must be [batch, channels, length], not [2, 3]
z.conv2d(q, q:transpose(1, 2)) | conv2d: the weight takes 1 channels, but the input has 2
z.conv2d(q, q, { stride = 0 }) | conv2d: stride must be a whole number of at least 1, not 0
z.max_pool2d(q, 4) | max_pool2d: windows of 4, 4 apart, do not fit in dim 3
z.avg_pool2d(q, 2, { padding = 2 }) | avg_pool2d: padding must be at most half of the size
]]

describe("an op refuses", function()
  for code, message in refusals:gmatch "([^\n]+) | ([^\n]+)" do
    it(code, function()
      local fn = assert(loadstring("local z, x, v, i, h, q = ... local _ = " .. code, "=user"))
      local i, h = z.tensor({ 0, 3 }, { dtype = "int64" }), z.ones(2, { dtype = "bfloat16" })
      local ok, failure = pcall(fn, z, z.ones(2, 3), z.ones(3), i, h, z.ones(1, 2, 3, 4))
      assert.is_false(ok)
      assert.matches("^user:1: ", failure)
      assert.matches(message, failure, 1, true)
    end)
  end
end)

describe("with wild arguments", function()
  local HUGE = 2 ^ 48 -- more bytes than a process can address

  local function tensors()
    local list = {
      z.init({ device = "meta" }, function() return z.ones(2, 3) end),
      z.ones(1):expand(HUGE),
      z.ones(2, { dtype = "bfloat16" }),
      z.ones(2, 3, { dtype = "bool" }),
      z.tensor({ 0 / 0, 1 / 0 }),
      z.tensor({ -1, 2 ^ 62 }, { dtype = "int64" }),
    }
    local shapes =
      { {}, { 0 }, { 2 }, { 3 }, { 2, 3 }, { 2, 0 }, { 0, 3 }, { 0, HUGE }, { HUGE, 0 } }
    shapes[#shapes + 1] = { 2, 2, 3 }
    shapes[#shapes + 1] = { 1, 2, 2, 3 }
    shapes[#shapes + 1] = { 1, 2, 0, 3 }
    shapes[#shapes + 1] = { 1, 2, 1, 1, 1, 1, 2, 3 }
    for _, shape in ipairs(shapes) do
      list[#list + 1] = z.ones(shape):requires_grad(true)
      list[#list + 1] = z.zeros(shape, { dtype = "int64" })
    end
    return list
  end

  -- stylua: ignore
  local plain = {
    1, 1, 2, 2, -1, -1, 0, 3, 9, -9, 0.5, HUGE, -HUGE, 2 ^ 63, 0 / 0, 1 / 0, true, false, "int64",
    {}, { 1 }, { 2, 1 }, { 0, HUGE }, { -HUGE, 1 }, { "a", {} }, { dim = 2 }, { stride = HUGE },
    { padding = 1 }, { causal = true }, { dtype = "bool" }, print,
  }

  local function wild(pool, position)
    local kind = math.random()
    if kind < 0.03 then return nil end
    if kind < 0.08 then return { pool[math.random(#pool)], pool[math.random(#pool)] } end
    if kind < (position == 1 and 0.85 or 0.5) then return pool[math.random(#pool)] end
    return plain[math.random(#plain)]
  end

  local function backward_from(outputs)
    for _, output in ipairs(native.role(outputs) and { outputs } or outputs) do
      if output:requires_grad() and output:numel() < 1000 then
        output:backward(z.ones(output:shape()), { retain_graph = true })
      end
    end
  end

  -- A refusal starts with the function's name. Running out of memory has its own message.
  local function try(name, fn, ...)
    local ok, failure = pcall(function(...) backward_from(fn(...)) end, ...)
    if
      not ok
      and not failure:find(":%d+: " .. name .. ": ")
      and not failure:find "out of memory"
    then
      error(failure)
    end
  end

  local functions, names = { argtopk = native.ops.argtopk }, {}
  for name, fn in pairs(require "zlua.tensor") do
    functions[name] = fn
  end
  for _, name in ipairs { "copy_", "fill_", "zero_", "add_" } do
    functions[name] = native.Tensor[name]
  end
  for name in pairs(functions) do
    names[#names + 1] = name
  end
  table.sort(names)

  for _, name in ipairs(names) do
    it(name .. " works or says what is wrong", function()
      math.randomseed(1)
      local pool = tensors()
      for _ = 1, 1500 do
        local values, count = {}, math.random(4)
        for position = 1, count do
          values[position] = wild(pool, position)
        end
        try(name, functions[name], unpack(values, 1, count))
      end
    end)
  end

  -- Random arguments seldom get past the first check of an op that takes several tensors.
  it("in place of one input, each case works or says what is wrong", function()
    local small = harness.sizes.small
    for _, case in ipairs(harness.cases) do
      for slot = 1, #harness.inputs(case, small) do
        for _, tensor in ipairs(tensors()) do
          local inputs = harness.inputs(case, small)
          inputs[slot] = tensor
          harness.aspect(
            case.name,
            function() try("[%w_%[%]]+", harness.forward, case, small, inputs) end
          )
        end
      end
    end
  end)

  it("as the other sizes of an empty input, each case ends at once", function()
    for _, case in ipairs(harness.cases) do
      for _, sizes in ipairs { { N = 0, M = HUGE }, { N = HUGE, M = 0 } } do
        harness.aspect(case.name, function()
          try(
            "[%w_%[%]]+",
            function() return harness.forward(case, sizes, harness.inputs(case, sizes)) end
          )
        end)
      end
    end
  end)
end)
