local files = require "zlua.io.files"
local fixtures = require "spec.models.fixtures"
local make = require "spec.support.files"
local scratch = require "spec.support.scratch"
local z = require "zlua"

local fixture = "spec/fixtures/gpt2"
local expected = files.read_json(fixture .. "/expected.json")

local function ids() return z.tensor(expected.ids, { dtype = "int64" }) end

local function meta(name)
  return z.init({ device = "meta" }, function() return z.models.load(name) end)
end

local function changed(change) return fixtures.changed(fixture, change) end

local function deviation(tensor) return math.sqrt((tensor * tensor):mean():item()) end

describe("GPT-2", function()
  it("gives transformers' logits and losses", function()
    local model = z.models.load(fixture):eval()
    assert.close(expected.logits, model(ids()))
    local data = z.data.Loader(fixture .. "/tokens.bin", { seq = 16, shuffle = false })
    assert.close(expected.sample_losses[2], model:loss(data:micro_batches(2)[1]:read()):item())
  end)

  it("has the published sizes", function()
    local sizes =
      { tiny = 858880, gpt2 = 124439808, ["gpt2-medium"] = 354823168, ["gpt2-xl"] = 1557611200 }
    for name, size in pairs(sizes) do
      for _, parameter in meta(name):named_parameters() do
        size = size - parameter:numel()
      end
      assert.equal(0, size, name)
    end
  end)

  it("starts with smaller residual projections and no biases", function()
    local model = z.models.load("tiny")
    local block = model.h[2]
    for _, layer in ipairs { model.wte, model.wpe, block.attn.c_attn, block.mlp.c_fc } do
      assert.close(1, deviation(layer.weight) / 0.02, 0.03)
    end
    for _, layer in ipairs { block.attn.c_proj, block.mlp.c_proj } do
      assert.close(1, deviation(layer.weight) / (0.02 / math.sqrt(8)), 0.03)
      assert.equal(0, deviation(layer.bias))
    end
  end)

  it("applies each of its three dropouts, in training only", function()
    for _, key in ipairs { "embd_pdrop", "attn_pdrop", "resid_pdrop" } do
      local model = z.models.load(changed(function(config)
        config.embd_pdrop, config.attn_pdrop, config.resid_pdrop = 0, 0, 0
        config[key] = 0.5
      end))
      assert.is_true(deviation(model(ids()) - z.tensor(expected.logits)) > 0.01, key)
      assert.close(expected.logits, model:eval()(ids()))
    end
    assert.close(expected.logits, z.models.load(fixture, { dropout = 0 })(ids()))
  end)

  it("runs a recomputed block again in backward, and no other", function()
    local model, calls = z.models.load(fixture), { 0, 0 }
    model.h[2].recompute = true
    for i, block in ipairs(model.h) do
      block.mlp:hook { pre_forward = function() calls[i] = calls[i] + 1 end }
    end
    model:loss(ids(), ids()):backward()
    assert.same({ 1, 2 }, calls)
  end)

  it("refuses more positions than it has", function()
    local model = z.models.load(fixture)
    assert.fails(function() model(z.zeros(1, 21, { dtype = "int64" })) end, "at most 20 positions")
  end)
end)

describe("z.models.load", function()
  it("takes names with no prefix, old masks, and a head that repeats the embedding", function()
    local folder = changed(function(_, tensors)
      tensors["h.0.attn.bias"], tensors["h.1.attn.masked_bias"] =
        z.ones(1, 1, 20, 20), z.tensor(-1e4)
      tensors["lm_head.weight"] = tensors["wte.weight"]
    end)
    assert.close(expected.logits, z.models.load(folder):eval()(ids()))
  end)

  it("widens 16-bit weights", function()
    local original = z.models.load(fixture).h[1].mlp.c_fc.weight:detach()
    for _, dtype in ipairs { "float16", "bfloat16" } do
      local weight = z.models.load(
        changed(
          function(_, tensors)
            tensors["h.0.mlp.c_fc.weight"] = tensors["h.0.mlp.c_fc.weight"]:to(dtype)
          end
        )
      ).h[1].mlp.c_fc.weight
      assert.equal("float32", weight:dtype())
      assert.same_bits(original:to(dtype):totable(), weight)
    end
  end)

  for key, value in pairs {
    model_type = "bert",
    activation_function = "relu",
    scale_attn_weights = false,
    scale_attn_by_inverse_layer_idx = true,
    add_cross_attention = true,
    n_head = 5,
    n_layer = 1e9,
    n_embd = "24",
    attn_pdrop = 2,
  } do
    it("refuses, by name, a config with another " .. key, function()
      local folder = changed(function(config) config[key] = value end)
      assert.fails(function() z.models.load(folder) end, "config.json: " .. key)
    end)
  end

  for text, change in pairs {
    ["has no tensor h.1.attn.c_attn.bias"] = function(_, tensors)
      tensors["h.1.attn.c_attn.bias"] = nil
    end,
    ["h.0.mlp.c_fc.weight is [96, 24], but config.json makes it [24, 96]"] = function(
      _,
      tensors
    )
      tensors["h.0.mlp.c_fc.weight"] = tensors["h.0.mlp.c_fc.weight"]:t()
    end,
    ["for which config.json has no place"] = function(config) config.n_layer = 1 end,
    ["lm_head.weight differs from wte.weight"] = function(_, tensors)
      tensors["lm_head.weight"] = tensors["wte.weight"] * 2
    end,
    ["ln_f.bias is I64"] = function(_, tensors) tensors["ln_f.bias"] = z.arange(24) end,
    ["holds wte.weight twice"] = function(_, tensors) tensors["transformer.wte.weight"] = z.ones(1) end,
  } do
    it("refuses weights with: " .. text, function()
      local folder = changed(change)
      assert.fails(function() z.models.load(folder) end, text)
    end)
  end

  it("says what a folder lacks", function()
    local function refuses(contents, text)
      contents["config.json"] = scratch.read(fixture .. "/config.json")
      assert.fails(function() z.models.load(scratch.folder(contents)) end, text)
    end
    refuses({}, "model.safetensors: No such file")
    refuses({ ["pytorch_model.bin"] = "" }, "only as a pickle")
    refuses({ ["model.safetensors.index.json"] = "{}" }, "has no weight_map")
    refuses({ ["model.safetensors"] = make.safetensors("{}", "x") }, "is not a safetensors file")
    assert.fails(function() z.models.load(scratch.folder()) end, "config.json: No such file")
    local run = scratch.folder { ["model/config.json"] = "{}" }
    assert.fails(function() z.models.load(run) end, "did you mean " .. run .. "/model?")
    assert.fails(
      function() z.models.load("gpt3") end,
      "(gpt2, gpt2-medium, gpt2-xl, smollm2-135m, tiny)"
    )
  end)
end)
