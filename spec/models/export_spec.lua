local files = require "zlua.io.files"
local fixtures = require "spec.models.fixtures"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local z = require "zlua"

after_each(fixtures.release)

local large = ("0123456789"):rep(30000)

-- A copy of a fixture, with these files too.
local function source(name, extra)
  local folder = fixtures.changed(fixtures[name].folder, function() end)
  scratch.write(folder .. "/config.json", scratch.read(fixtures[name].folder .. "/config.json"))
  for file, text in pairs(extra or {}) do
    scratch.write(folder .. "/" .. file, text)
  end
  return folder
end

local function exported(model, options)
  local folder = scratch.folder()
  z.models.export(model, folder, options)
  return folder
end

local function config_of(model) return scratch.read(exported(model) .. "/config.json") end

local function refuses(model, text, options)
  local folder = scratch.folder()
  assert.fails(function() z.models.export(model, folder, options) end, text)
  assert.same({}, fixtures.names_in(folder))
end

describe("an export", function()
  it("has the files as they were loaded, whatever became of them", function()
    local extra = {
      ["tokenizer.json"] = large,
      ["chat_template.jinja"] = "\239\187\191x",
      ["generation_config.json"] = "{ }",
      ["merges.txt"] = "",
    }
    local folder = source("llama", extra)
    local model = z.models.load(folder)
    scratch.write(folder .. "/generation_config.json", '{"later":1}')
    os.remove(folder .. "/tokenizer.json")
    assert(os.rename(folder, scratch.folder() .. "/moved"))
    for _ = 1, 2 do
      local out = exported(model)
      for name, text in pairs(extra) do
        assert.is_true(text == scratch.read(out .. "/" .. name), name)
      end
    end
  end)

  it("is refused while a large file is written over", function()
    local folder = source("llama", { ["tokenizer.json"] = large })
    local model = z.models.load(folder)
    scratch.write(folder .. "/tokenizer.json", large:reverse())
    refuses(model, "tokenizer.json was written over")
    scratch.write(folder .. "/tokenizer.json", large)
    exported(model)
  end)

  it("has the tokenizer that the model was given later", function()
    local model = z.models.load(source("llama", { ["vocab.json"] = "{}" }))
    model.tokenizer = z.data.Tokenizer(scratch.folder { ["tokenizer.json"] = "{}" })
    local expected = { "config.json", "model.safetensors", "tokenizer.json" }
    assert.same(expected, fixtures.names_in(exported(model)))
  end)

  it("leaves none of an earlier export's files, and all of the user's", function()
    local old = { ["notes.txt"] = "" }
    for name in
      ([[tokenizer.json chat_template.jinja generation_config.json adapter_config.json
      adapter_model.safetensors]]):gmatch("%S+")
    do
      old[name] = ""
    end
    local folder = scratch.folder(old)
    z.models.export(z.models.load(fixtures.llama.folder), folder)
    assert.same({ "config.json", "model.safetensors", "notes.txt" }, fixtures.names_in(folder))
  end)

  it("that fails among its renames leaves nothing that loads", function()
    local model = z.models.load(fixtures.llama.folder)
    local folder = exported(model, { file_size = 4000 })
    native.arm_fault("rename", 2)
    local ok = pcall(z.models.export, model, folder, { file_size = 4000 })
    native.arm_fault()
    assert.is_false(ok)
    assert.fails(function() z.models.load(folder) end, "config.json: No such file")
  end)

  it("names a tensor that its dtype cannot hold, or that is not finite", function()
    local model = z.models.load(fixtures.gpt2.folder)
    local function set(value)
      z.no_grad(function() model.h[2].mlp.c_fc.weight[3]:copy_(value) end)
    end
    for dtype, edge in pairs { float16 = 65520, bfloat16 = 2 ^ 128 - 2 ^ 119 } do
      set(-edge)
      refuses(model, "transformer.h.1.mlp.c_fc.weight as " .. dtype, { dtype = dtype })
      set(edge * (1 - 2 ^ -23))
      local weight = z.models.load(exported(model, { dtype = dtype })).h[2].mlp.c_fc.weight
      assert.is_true(weight:max():item() < edge)
    end
    for _, value in ipairs { 0 / 0, math.huge, -math.huge } do
      set(value)
      refuses(model, "h.1.mlp.c_fc.weight: it holds values that are not finite")
    end
  end)

  it("keeps unknown keys as they were spelt", function()
    local members = {
      '"none": null',
      '"list": [null, 1.0, [], {}]',
      '"big": 12345678901234567890',
      '"te\\"xt": "a\\\\\\",}:"',
      '"scale_factor": 2',
    }
    local given = scratch.read(fixtures.qwen2.folder .. "/config.json")
    given =
      given:gsub('"type"', '"own": null, %0'):gsub("^{", "{" .. table.concat(members, " ,") .. ",")
    local text = config_of(z.models.load(source("qwen2", { ["config.json"] = given })))
    for _, member in ipairs { '"own": null', '"max_window_layers": 28', unpack(members) } do
      assert.matches(member .. ",\n", text, 1, true)
    end
    assert.matches('"torch_dtype": "float32"', text)
  end)

  it("has the keys that other programs need, and the source's dropouts", function()
    local qwen = fixtures.changed(fixtures.qwen3.folder, function() end) -- which drops nulls
    assert.matches('"sliding_window": null', config_of(z.models.load(qwen)))
    local config =
      native.json_decode(config_of(z.models.load(fixtures.gpt2.folder, { dropout = 0.3 })))
    assert.same({ 20, 0.1, 0.1 }, { config.n_ctx, config.attn_pdrop, config.resid_pdrop })
  end)

  for text, change in pairs {
    ["layers is 1 long, and model.config makes it 2"] = function(m) m.layers[2] = nil end,
    ["layers is 3 long"] = function(m) m.layers[3] = m.layers[1] end,
    ["lm_head.weight is missing or shared"] = function(m) m.lm_head.weight = m.embed_tokens.weight end,
    ["lm_head.weight is [67, 16], and model.config makes it absent"] = function(m)
      m.config.tie_word_embeddings = true
    end,
    ["embed_tokens.weight is [70, 16]"] = function(m) m.embed_tokens = z.nn.Embedding(70, 16) end,
    ["hidden_act"] = function(m) m.config.hidden_act = "relu" end,
  } do
    it("that could not be loaded is refused: " .. text, function()
      local model = z.models.load(fixtures.llama.folder)
      change(model)
      refuses(model, text)
    end)
  end

  it("follows a model that was changed with its config, and draws no random number", function()
    local model = z.models.load(fixtures.llama.folder)
    model.layers[2], model.config.num_hidden_layers, model.config.eos_token_id = nil, 1, nil
    local state, folder = native.random_state(), exported(model)
    assert.same(state, native.random_state())
    assert.same_bits(model(fixtures.ids()), z.models.load(folder)(fixtures.ids()))
    assert.is_nil(files.read_json(folder .. "/config.json").eos_token_id)
  end)
end)
