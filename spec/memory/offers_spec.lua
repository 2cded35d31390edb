-- The least budget that a refusal offers must hold the whole job, wherever its peak comes.
local harness = require "spec.memory.harness"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"

local function rows(count, length)
  local line = native.json_encode { text = ("a"):rep(length) } .. "\n"
  return scratch.folder { ["rows.jsonl"] = line:rep(count) } .. "/rows.jsonl"
end

local function llama(width, inner, layers)
  return harness.model {
    model_type = "llama",
    hidden_size = width,
    intermediate_size = inner,
    num_hidden_layers = layers,
    num_attention_heads = 2,
    vocab_size = 256,
  }
end

local resident = " --seq 8 --batch 1 --steps 1 --lora 2 --precision bf16 --policy resident"

describe("the least budget", function()
  for peak, flags in pairs {
    ["the bookkeeping of a deep model"] = function()
      return "--seq 8 --batch 1 --steps 2 --model " .. llama(16, 16, 100)
    end,
    ["an evaluation of longer rows"] = function()
      local format = "--seq 256 --batch 16 --steps 2 --save-every 2 --data %s --val-data %s"
      return format:format(rows(64, 6), rows(16, 250))
    end,
    ["loading"] = function() return "--model " .. llama(512, 512, 1) .. resident end,
    ["a merged export"] = function() return "--merge --model " .. llama(128, 8192, 1) .. resident end,
  } do
    it("holds a job whose peak is " .. peak, function()
      if harness.sanitized then return pending(harness.why_no_sizes) end
      local job = flags() .. " --out run --memory "
      local offer =
        tonumber(harness.train(job .. "1MiB").stderr:match "least that works is (%d+)MiB")
      local result = harness.succeeded(harness.train(job .. offer .. "MiB"))
      harness.at_most(offer * harness.MiB, result.peak)
      harness.at_most(2 * result.peak, offer * harness.MiB) -- or it would be padded
    end)
  end
end)
