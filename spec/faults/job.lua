-- A small run that does every kind of I/O, and the checks of what it leaves after a fault.
local command = require "spec.support.command"
local lfs = require "lfs"
local native = require "zlua.native"
local scratch = require "spec.support.scratch"
local z = require "zlua"

local job = { steps = 2, gates = { "allocate", "read", "write", "fsync", "rename" } }

local causes = {
  allocate = { "out of memory for", "no memory to check", "Cannot allocate memory" },
  read = { "cannot read .*: Input/output error" },
  write = { "cannot write .*: No space left on device" },
  fsync = { "cannot write .*: Input/output error" },
  rename = { "cannot write .*: Input/output error" },
}

function job.names_cause(gate, message)
  for _, pattern in ipairs(causes[gate]) do
    if message:find(pattern) then return true end
  end
  return false
end

local function names_in(path)
  local names = {}
  if lfs.attributes(path, "mode") ~= "directory" then return names end
  for name in lfs.dir(path) do
    if name ~= "." and name ~= ".." then names[#names + 1] = name end
  end
  return names
end

function job.remove(path)
  for _, name in ipairs(names_in(path)) do
    job.remove(path .. "/" .. name)
  end
  os.remove(path)
end

-- A folder with a model of one block, its tokenizer, and text.
function job.make_inputs()
  local folder = scratch.folder {
    ["text.txt"] = "The quick brown fox jumps over the lazy dog, and back again.",
    ["bare/config.json"] = [[{ "model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 1,
      "n_positions": 4, "vocab_size": 32, "eos_token_id": 0 }]],
  }
  local vocabulary = {}
  for letter in ("Tabcdefghijklmnopqrstuvwxyz,."):gmatch(".") do
    vocabulary[#vocabulary + 1] = ('"%s": %d'):format(letter, #vocabulary + 1)
  end
  scratch.write(
    folder .. "/bare/tokenizer.json",
    ([[{ "pre_tokenizer": { "type": "ByteLevel", "add_prefix_space": false },
      "decoder": { "type": "ByteLevel" }, "added_tokens": [],
      "model": { "type": "BPE", "merges": [], "vocab": { "Ġ": 0, %s } } }]]):format(
      table.concat(vocabulary, ", ")
    )
  )
  z.seed(1)
  z.models.export(z.models.load(folder .. "/bare", { weights = false }), folder .. "/model")
  return folder
end

-- Trains up to step `last`, from the checkpoint in `out` if there is one. `saved` hears of each save.
function job.run(inputs, out, last, saved)
  z.memory.configure { ram = "17KiB", reserve = 0 }
  z.seed(1)
  local model = z.init({ device = "meta" }, function() return z.models.load(inputs .. "/model") end)
  local data = z.data.Loader(
    inputs .. "/text.txt",
    { seq = 4, batch = z.dist.size(), micro_batch = 1, tokenizer = model.tokenizer, eos = 0 }
  )
  z.shard(model, { stage = 3, chunk_size = "2KiB" })
  local optimizer = z.optim.AdamW(model, { lr = 0.01, clip = 1 })
  local parts = { model = model, optimizer = optimizer, data = data }
  local done = z.checkpoint.load(out .. "/checkpoints", parts) and data.step or 0
  local output = z.dist.rank() == 0 and require("zlua.trainer.output").claim(out, done)
  for step = done + 1, last do
    local loss = z.accumulate(
      (data:micro_batches(step)),
      function(batch) return model:loss(batch:read()) end
    )
    optimizer:step()
    if output then
      output:record { step = step, loss = loss }
      output:sync()
    end
    parts.state = { step = step }
    z.checkpoint.save(out .. "/checkpoints", parts, { keep = 1 })
    saved(step)
  end
  if last == job.steps then z.models.export(model, out .. "/model") end
  native.settle()
end

-- The bytes of each file, by name, but for hidden ones.
local function contents(folder)
  local found = {}
  for _, name in ipairs(names_in(folder)) do
    found[name] = name:sub(1, 1) ~= "." and scratch.read(folder .. "/" .. name) or nil
  end
  return found
end

local function checkpoint_path(out, step)
  return ("%s/checkpoints/checkpoint-%06d"):format(out, step)
end

-- What a run with no fault writes. `run(out, last)` runs it. `started` holds its first step.
function job.reference(run)
  local started, whole = scratch.folder(), scratch.folder()
  run(started, 1)
  run(whole, job.steps)
  return {
    started = started,
    checkpoints = { contents(checkpoint_path(started, 1)), contents(checkpoint_path(whole, 2)) },
    model = contents(whole .. "/model"),
    metrics = scratch.read(whole .. "/metrics.jsonl"),
  }
end

-- Empties `out` and the token cache, and to resume puts the reference's first step in `out`.
function job.reset(out, reference, resumes)
  job.remove(out)
  if resumes then
    command.run { "cp", "-r", reference.started, out }
  else
    job.remove(os.getenv("XDG_CACHE_HOME"))
  end
end

-- `saved` is the last step whose save returned. The next may have been published before the fault.
function job.check(assert, inputs, out, reference, saved, succeeded)
  z.memory.configure { ram = "1GiB", reserve = 0 }
  local newest = lfs.attributes(checkpoint_path(out, saved + 1)) and saved + 1 or saved
  local model = z.init({ device = "meta" }, function() return z.models.load(inputs .. "/model") end)
  local state =
    z.checkpoint.load(out .. "/checkpoints", { model = model, optimizer = z.optim.AdamW(model) })
  assert.equal(newest, state and state.step or 0)
  assert.same(reference.checkpoints[newest] or {}, contents(checkpoint_path(out, newest)))
  local exported = contents(out .. "/model")
  for name, bytes in pairs(succeeded and reference.model or exported) do
    assert.is_true(bytes == reference.model[name] and bytes == exported[name], name)
  end
  if succeeded then assert.equal(reference.metrics, scratch.read(out .. "/metrics.jsonl")) end
end

-- `try(nth)` returns how many calls the gate had, and whether the run failed; 0 only counts. It gets
-- one N from each of `most` equal stretches. ZLUA_FUZZ multiplies `most`, up to every N.
function job.sweep(gate, most, try)
  local scale = tonumber(os.getenv("ZLUA_FUZZ")) or 1
  local calls, failed, problems = try(0), 0, {}
  local tries = math.min(calls, most * scale)
  math.randomseed(scale)
  for i = 1, tries do
    local nth = math.random(math.floor((i - 1) * calls / tries) + 1, math.floor(i * calls / tries))
    local ok, problem, has_failed = pcall(try, nth)
    if not ok then problems[#problems + 1] = ("at call %d: %s"):format(nth, problem) end
    failed = failed + (has_failed and 1 or 0)
  end
  assert(not problems[1], table.concat(problems, "\n"))
  -- A few are overcome, such as an unreadable cache, and then the results have been checked.
  assert(calls > 0 and failed >= math.floor(tries / 2), "too few of the faults had any effect")
  if scale > 1 then
    print(("%s: %d of %d calls tried, %d ended the run"):format(gate, tries, calls, failed))
  end
end

return job
