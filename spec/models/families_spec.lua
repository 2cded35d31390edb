-- ranks: 1 2 3
local fixtures = require "spec.models.fixtures"
local scratch = require "spec.support.scratch"
local z = require "zlua"

after_each(fixtures.release)

local stored_dtypes = { qwen2 = "bfloat16", qwen3 = "float16" }

-- The emulator is slow, so by its number of GPUs it takes only those that give one other work.
-- The rest differ from these in names, in numbers, or in where they put the same ops.
local on_gpus = {
  " gemma2 gemma3_text phi3 phi3-longrope olmo2 granite qwen3_moe ",
  " gemma2 phi3-longrope mixtral ",
  "",
}

local cases = { unpack(fixtures.all) }
for _, case in ipairs(z.dist.size() < 3 and fixtures.decoders or {}) do
  if
    z.machine().device == "cpu" or on_gpus[z.dist.size()]:find(" " .. case.name .. " ", 1, true)
  then
    cases[#cases + 1], stored_dtypes[case.name] = case, "bfloat16"
  end
end

for _, case in ipairs(cases) do
  -- GPT-2 has three heads, and the others two key-value heads. No vocabulary or MLP divides by 3.
  local tp = z.dist.size() == (case.name:find("gpt2") and 3 or 2) and z.dist.size() or 1
  local expected = case.expected
  local function build(options)
    options = options or {}
    options.tp = tp
    return fixtures.build(case, options)
  end

  describe(("%s, at tp %d,"):format(case.name, tp), function()
    it("gives PyTorch's logits, and its greedy tokens from a cache", function()
      local model = build()
      assert.close(expected.logits, model(fixtures.ids()), 1e-5)
      for i, prompt in ipairs(expected.ids) do
        assert.same(expected.greedy[i], fixtures.greedy(model, prompt))
      end
    end)

    it("takes PyTorch's ten steps, and exports what it has learnt", function()
      local model, group = build { recompute = 1 }
      local step = fixtures.trainer(model, group)
      for i = 1, 10 do
        assert.close(expected.steps[i], step(), 1e-4)
      end
      local data = z.data.Loader(fixtures.tokens, { seq = 16, batch = 70, epochs = 1 })
      assert.close(expected.final_loss, z.trainer.evaluate(model, data), 1e-4)
      local folder = scratch.shared("trained-" .. case.name)
      z.models.export(model, folder)
      assert.close(model(fixtures.ids()), z.models.load(folder):eval()(fixtures.ids()), 1e-5)
    end)

    if z.dist.size() > 1 and case.folder:find("/decoders/") then return end -- the rest is as in Llama

    it("stays near them in bf16", function()
      local model, group = build { precision = "bf16" }
      assert.close(expected.steps[1], fixtures.trainer(model, group)(), 0.1)
      assert.equal(3, #fixtures.greedy(model, expected.ids[1], 3))
    end)

    it("exports the tensors that it loaded", function()
      local folder = scratch.shared("same-" .. case.name)
      if case.adapter then
        z.models.export_adapter(build(), folder)
      else
        z.models.export(build(), folder, { dtype = stored_dtypes[case.name], file_size = "5KiB" })
      end
      local text_model = {}
      for name, tensor in pairs(fixtures.contents(case.adapter or case.folder)) do
        if case.name ~= "gemma3" or name:find("language_model") then
          text_model[name:gsub("^language_model%.", "")] = tensor
        end
      end
      assert.same(text_model, fixtures.contents(folder))
    end)
  end)
end

if z.dist.size() == 3 then
  it("a tp that does not divide the key-value heads is refused with those that do", function()
    assert.fails(function() fixtures.build(fixtures.llama, { tp = 3 }) end, "tp may be 1 or 2")
  end)
end
