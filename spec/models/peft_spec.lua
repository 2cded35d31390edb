-- ranks: 1 2
-- Adapters that use PEFT's further options, against what PEFT computes with them.
local files = require "zlua.io.files"
local fixtures = require "spec.models.fixtures"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local z = require "zlua"

after_each(function()
  fixtures.release()
  native.configure { slab_elements = false }
end)

local is_untied = { capped = true, ["gpt2-copies"] = true, gemma3 = true, patterns = true }
is_untied.mixtral, is_untied.qwen3_moe = true, true

-- Of PEFT's tensors, those that zlua needs no second time, or not at all.
local function is_left_out(case, name)
  return name:find("%.modules_to_save%.")
    or name:find("%.original_module%.")
    or name:find("vision_tower")
    or name:find("lm_head%.base_layer") and case.name ~= "patterns"
end

local peft, tp = fixtures.peft, z.dist.size()

for _, case in ipairs(tp == 1 and peft or { peft.patterns, peft["tied-copies"], peft.mixtral }) do
  local expected = case.expected

  describe(("%s, at tp %d,"):format(case.name, tp), function()
    it("gives PEFT's logits and tokens, and exports its tensors", function()
      local model, folder = fixtures.build(case, { tp = tp }), scratch.shared("same-" .. case.name)
      assert.close(expected.logits, model(fixtures.ids()), 1e-5)
      assert.close(
        expected.base_logits[1],
        z.without_adapters(model, model, fixtures.ids())[1],
        1e-5
      )
      assert.same(expected.greedy[1], fixtures.greedy(model, expected.ids[1]))
      z.models.export_adapter(model, folder)
      local ours = fixtures.contents(folder)
      for name, tensor in pairs(fixtures.contents(case.adapter)) do
        if ours[name] or not is_left_out(case, name) then assert.same(tensor, ours[name], name) end
        ours[name] = nil
      end
      -- A tied base goes under the embedding's name.
      if case.name == "gemma3" then
        ours["base_model.model.model.language_model.embed_tokens.weight"] = nil
      end
      assert.same({}, ours)
    end)

    if tp > 1 and case.name == "mixtral" then return end -- its many collectives are slow

    it("takes PEFT's steps, and exports what it has learnt both ways", function()
      -- The head's B then has slabs that end inside the weight's.
      if case.name == "capped" or case.name:find("^tied") and tp == 1 then
        native.configure { slab_elements = 130 }
      end
      local model, group = fixtures.build(case, { tp = tp, recompute = 1 })
      local step = fixtures.trainer(model, group)
      if case.name == "tied-adapters" then -- PEFT has two optimizers' states for the one adapter
        assert.close(expected.steps[1].loss, step().loss, 1e-5)
      else
        for i = 1, 10 do
          assert.close(expected.steps[i], step(), 1e-4)
        end
      end
      local folder, logits = scratch.shared("trained-" .. case.name), model(fixtures.ids())
      z.models.export(model, folder .. "/model")
      z.models.export_adapter(model, folder .. "/adapter")
      local merged = z.models.load(folder .. "/model"):eval()
      assert.close(logits, merged(fixtures.ids()), 1e-4)
      assert.equal(not is_untied[case.name], merged.config.tie_word_embeddings)
      local again = z.lora(z.models.load(case.folder), { adapter = folder .. "/adapter" }):eval()
      assert.close(logits, again(fixtures.ids()), 1e-5)
      local config = files.read_json(folder .. "/adapter/adapter_config.json")
      assert.equal(not is_untied[case.name], config.ensure_weight_tying)
    end)
  end)
end

for _, name in ipairs(tp > 1 and { "patterns", "tied-copies" } or {}) do
  local case = fixtures.peft[name]

  it(name .. " resumes with the same bits at another stage, and stays near them in bf16", function()
    local function start(options)
      local model, group = fixtures.build(case, options)
      local optimizer = z.optim.AdamW(model, { lr = 0.01 })
      local function step()
        local loss = z.accumulate({ 1, 2 }, function(row)
          local ids = fixtures.ids():narrow(1, row, 1)
          return model:loss(ids, z.where(ids:eq(ids[1][row]), -100, ids))
        end, { group = group })
        return { loss, (optimizer:step()) }
      end
      return { model = model, optimizer = optimizer }, step
    end
    local folder, job, step = scratch.shared("resumed-" .. name), start { stage = 3 }
    local first = step()
    z.checkpoint.save(folder, job)
    local other, other_step = start { stage = 1 }
    z.checkpoint.load(folder, other)
    assert.same({ step(), step() }, { other_step(), other_step() })
    assert.close(first, select(2, start { precision = "bf16" })(), 0.1)
  end)
end
