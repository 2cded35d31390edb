local command = require "spec.support.command"
local files = require "zlua.io.files"
local fixtures = require "spec.models.fixtures"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local z = require "zlua"

local llama, qwen2, qwen3 = fixtures.llama, fixtures.qwen2, fixtures.qwen3
local index_name = "/model.safetensors.index.json"

after_each(fixtures.release)

local function logits(folder) return z.models.load(folder)(fixtures.ids()) end

local function copy_of(case)
  local folder = scratch.folder()
  command.run { "cp", "-r", case.folder .. "/.", folder }
  return folder
end

describe("a Llama's config.json", function()
  for _, case in ipairs { llama, qwen2, qwen3 } do
    it("means the same with RoPE spelt the other way, for " .. case.name, function()
      local folder = fixtures.changed(case.folder, function(config)
        local new, old = config.rope_parameters, config.rope_scaling
        if new then
          config.rope_theta, new.rope_theta = new.rope_theta, nil
          config.rope_parameters, config.rope_scaling = nil, new.factor and new
        else
          config.rope_parameters =
            { rope_type = old.type, factor = old.factor, rope_theta = config.rope_theta }
          config.rope_scaling, config.rope_theta = nil, nil
        end
      end)
      assert.close(case.expected.logits, logits(folder))
    end)
  end

  for _, case in ipairs {
    { "model_type", "mamba", "has only gpt2, llama, qwen2, qwen3" },
    { "architectures", { "Qwen3ForSequenceClassification" } },
    { "is_causal", false },
    { "hidden_act", "gelu" },
    { "layer_types", { "full_attention", "linear_attention" } },
    { "quantization_config", { bits = 4 } },
    { "num_key_value_heads", 3, "must divide num_attention_heads" },
    { "head_dim", 7 },
    { "num_hidden_layers", 1025 },
    { "pad_token_id", 67 },
    { "partial_rotary_factor", 0.5 },
    { "rope_scaling", "linear" },
    { "rope_scaling", { type = "dynamic", factor = 2 }, 'rope_type is "dynamic"' },
    { "rope_parameters", { rope_type = "longrope" }, "needs a short_factor" },
    { "rope_parameters", { rope_type = "llama3", factor = 2 }, "needs a low_freq_factor" },
    { "rope_parameters", { rope_theta = 0 }, "rope_theta is 0" },
    { "rope_parameters", { full_attention = { rope_theta = 5 } }, "full_attention is" },
  } do
    it(("is refused by name with %s %s"):format(case[1], native.json_encode(case[2])), function()
      local folder = fixtures.changed(qwen3.folder, function(config) config[case[1]] = case[2] end)
      assert.fails(function() z.models.load(folder) end, case[3] or "config.json: " .. case[1])
    end)
  end

  it("is refused past its limits of size and nesting", function()
    for text, reason in pairs {
      [(" "):rep(2 ^ 20) .. "{}"] = "past the limit of 1",
      ['{"a":' .. ("["):rep(100) .. ("]"):rep(100) .. "}"] = "nested more than 100 deep",
    } do
      assert.fails(function() z.models.load(scratch.folder { ["config.json"] = text }) end, reason)
    end
  end)

  it("gives the preset SmolLM2's published size", function()
    local size = 0
    local model = z.init({ device = "meta" }, function() return z.models.load("smollm2-135m") end)
    for _, parameter in model:named_parameters() do
      size = size + parameter:numel()
    end
    assert.equal(134515008, size)
  end)
end)

describe("a Llama's weights", function()
  it("may hold old frequencies, and a tied pair under either name or both", function()
    for _, keeps_embedding in ipairs { true, false } do
      local folder = fixtures.changed(qwen3.folder, function(_, tensors)
        tensors["layers.0.self_attn.rotary_emb.inv_freq"] = z.ones(4)
        tensors["lm_head.weight"] = tensors["embed_tokens.weight"]
        if not keeps_embedding then tensors["embed_tokens.weight"] = nil end
      end)
      assert.close(qwen3.expected.logits, logits(folder))
    end
  end)

  for text, change in pairs {
    ["has no tensor lm_head.weight"] = function(_, tensors) tensors["lm_head.weight"] = nil end,
    ["lm_head.weight differs"] = function(config) config.tie_word_embeddings = true end,
    ["bias, for which config.json has no place"] = function(config) config.mlp_bias = false end,
    ["but config.json makes it ["] = function(config) config.head_dim = nil end,
  } do
    it("are refused with: " .. text, function()
      local folder = fixtures.changed(llama.folder, change)
      assert.fails(function() z.models.load(folder) end, text)
    end)
  end

  it("are refused if the index points outside its folder", function()
    local folder, name = copy_of(qwen2), "model-00003-of-00003.safetensors"
    local index = files.read_json(folder .. index_name)
    for _, path in ipairs { "../" .. name, "a/../../" .. name, folder .. "/" .. name, "", 3 } do
      index.weight_map["model.norm.weight"] = path
      files.write_json(folder .. index_name, index)
      assert.fails(function() z.models.load(folder) end, "not a file inside its folder")
    end
  end)

  it("are refused, naming the file, if one is a pointer, is cut short or is missing", function()
    local folder = copy_of(qwen2)
    local path = folder .. "/model-00002-of-00003.safetensors"
    local function refuses(text)
      assert.fails(function() z.models.load(folder) end, path)
      assert.fails(function() z.models.load(folder) end, text)
    end
    scratch.write(path, scratch.read(path):sub(1, -2))
    refuses("is not a safetensors file")
    scratch.write(path, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4800\n")
    refuses("Git LFS pointer")
    os.remove(path)
    refuses("No such file")
    os.rename(folder .. index_name, folder .. "/pytorch_model.bin.index.json")
    assert.fails(function() z.models.load(folder) end, "only as a pickle")
  end)
end)

describe("z.models.export", function()
  for _, dtype in ipairs { "float32", "bfloat16", "float16" } do
    it("rounds to " .. dtype .. ", in one file or several", function()
      local model, folder = z.models.load(llama.folder), scratch.folder()
      for _, file_size in ipairs { 4000, 5e9, 7000, 1 } do
        z.models.export(model, folder, { dtype = dtype, file_size = file_size })
        local loaded = z.models.load(folder)
        for i, parameter in ipairs(loaded:parameters()) do
          assert.same_bits(model:parameters()[i]:to(dtype):totable(), parameter)
        end
        local count = #loaded.weight_files
        assert.equal(file_size == 5e9, count == 1)
        assert.equal(count + (count == 1 and 1 or 2), #fixtures.names_in(folder))
      end
      assert.equal(dtype, files.read_json(folder .. "/config.json").dtype)
    end)
  end

  it("writes the index that transformers would", function()
    local folder = scratch.folder()
    z.models.export(z.models.load(qwen2.folder), folder, { dtype = "bfloat16", file_size = 4000 })
    local ours, theirs =
      files.read_json(folder .. index_name), files.read_json(qwen2.folder .. index_name)
    assert.equal(theirs.metadata.total_size, ours.metadata.total_size)
    for name in pairs(theirs.weight_map) do
      assert.matches("^model%-0000%d%-of%-00003%.safetensors$", ours.weight_map[name])
    end
  end)

  it("removes no file but an earlier export's weights", function()
    local kept = { "model-of.safetensors", "model.safetensors", "model.safetensors.bak" }
    local folder = scratch.folder { [kept[1]] = "", [kept[3]] = "", [index_name] = "" }
    z.models.export(z.models.load(qwen3.folder), folder)
    assert.same({ "config.json", unpack(kept) }, fixtures.names_in(folder))
  end)

  it("spells RoPE both ways, with factors as floats, which transformers insists on", function()
    local folder = scratch.folder()
    z.models.export(z.models.load(llama.folder), folder)
    local config = files.read_json(folder .. "/config.json")
    local given = files.read_json(llama.folder .. "/config.json").rope_parameters
    assert.same(given, config.rope_parameters)
    assert.equal(given.rope_theta, config.rope_theta)
    given.rope_theta = nil
    assert.same(given, config.rope_scaling)
    assert.matches('"low_freq_factor": 1.0,', scratch.read(folder .. "/config.json"), 1, true)
  end)
end)
