-- A job's base weights are fixed when it starts.
local command = require "spec.support.command"
local files = require "zlua.io.files"
local fixtures = require "spec.models.fixtures"
local lfs = require "lfs"
local mock = require "spec.support.hub"
local scratch = require "spec.support.scratch"
local z = require "zlua"

after_each(fixtures.release)

-- The same model for the same number.
local function base(number)
  local folder = fixtures.changed(
    fixtures.llama.folder,
    function(_, tensors) tensors["norm.weight"] = tensors["norm.weight"] + number end
  )
  lfs.touch(folder .. "/model.safetensors", 1e9) -- so that a write shows, however coarse the clock
  return folder
end

local function copy(folder)
  local contents = {}
  for _, name in ipairs(fixtures.names_in(folder)) do
    contents[name] = scratch.read(folder .. "/" .. name)
  end
  return scratch.folder(contents)
end

local function write_over(folder, from)
  scratch.write(folder .. "/model.safetensors", scratch.read(from .. "/model.safetensors"))
end

local function meta(name, options)
  return z.init({ device = "meta" }, function() return z.models.load(name, options) end)
end

describe("base weights", function()
  it("are refused if they are written over before they are read", function()
    local folder = base(1)
    local model = meta(folder)
    write_over(folder, base(2))
    assert.fails(function() z.shard(model) end, "model.safetensors: it has changed since")
  end)

  it("are read from the file that was opened, though another has taken its name", function()
    local folder = base(1)
    local model, expected = meta(folder), z.models.load(folder)(fixtures.ids())
    assert(os.rename(base(2) .. "/model.safetensors", folder .. "/model.safetensors"))
    z.shard(model)
    assert.same_bits(expected, model(fixtures.ids()))
  end)

  local function plan(folder)
    z.memory.plan(function()
      return function() end, z.shard(meta(folder))
    end, { layout = { chunk_size = 2 ^ 16 } })
  end

  it("must stay the same before and after planning, as must the files beside them", function()
    local folder = base(1)
    meta(folder)
    write_over(folder, base(2))
    assert.fails(
      function() plan(folder) end,
      "model.safetensors changed while the job was starting"
    )
    plan(folder)
    scratch.write(folder .. "/tokenizer.json", "{}")
    assert.fails(function() meta(folder) end, "tokenizer.json changed while the job was starting")
  end)

  it("may change between jobs", function()
    local folder = base(1)
    plan(folder)
    z.shard(meta(folder))
    write_over(folder, base(2))
    plan(folder)
    z.models.export(z.models.load(base(3)), folder)
    meta(folder)
  end)

  local function job(model) return { model = model, optimizer = z.optim.SGD(model, { lr = 1 }) } end

  it("are known to a checkpoint as they were loaded", function()
    local folder, saved = base(1), scratch.folder()
    local original, model = copy(folder), z.lora(z.models.load(folder))
    write_over(folder, base(2))
    z.checkpoint.save(saved, job(model))
    z.checkpoint.load(saved, job(z.lora(z.models.load(original))))
    assert.fails(
      function() z.checkpoint.load(saved, job(z.lora(z.models.load(folder)))) end,
      "frozen weights come from other files"
    )
  end)

  it("must be the same to resume a run that trains them all", function()
    local folder, other, saved = base(1), base(2), scratch.folder()
    z.checkpoint.save(saved, job(z.models.load(folder)))
    assert.fails(
      function() z.checkpoint.load(saved, job(z.models.load(other))) end,
      "the run started from other weights"
    )
    z.checkpoint.load(saved, job(z.models.load(copy(folder))))
    z.checkpoint.load(saved, job(z.models.load(other, { weights = false })))
    z.checkpoint.load(saved, { model = z.models.load(other) })
  end)

  it("must be the same on every rank", function()
    local script = [[
      local z = require "zlua"
      local function shard(folders, tp)
        local folder = folders[z.dist.rank() + 1]
        local model = z.init({ device = "meta" }, function() return z.models.load(folder) end)
        z.dist.distribute(model, z.models.layout(model), z.dist.Group({ tp = tp }).tp)
        local ok, failure = pcall(z.shard, model)
        if z.dist.rank() == 0 then print(ok or tostring(failure):match("^[^,]*")) end
        return model
      end
      shard({ arg[1], arg[2] }, 1)
      shard({ arg[1], arg[2] }, 2)
      local model = shard({ arg[1], arg[3] }, 2)
      local adapted = z.lora(z.models.load(arg[1]))
      z.dist.distribute(adapted, z.models.layout(adapted))
      z.models.export_adapter(adapted, arg[3]) -- taking rank 0's values is no training
      z.seed(z.dist.rank())
      local ids = z.models.generate(model, { 1 }, { stop = {}, tokens = 8 })
      assert(table.concat(ids) == table.concat(z.models.generate(model, { 1 }, { stop = {}, tokens = 8, seed = 0 })))
    ]]
    local folder = base(1)
    local path = scratch.write(scratch.folder() .. "/job.lua", script)
    local result = command.zlua({ path, folder, base(2), copy(folder) }, { ranks = 2 })
    assert.equal(0, result.status, result.stderr)
    assert.equal(("the ranks have loaded different weights\n"):rep(2) .. "true\n", result.stdout)
  end)
end)

describe("a model on the Hub", function()
  local server, env, folder
  local start = [[
    local z = require "zlua"
    require("zlua.native").sleep = function() end
    local model = z.init({ device = "meta" }, function() return z.models.load(%q) end)
  ]]

  local function serve(faults)
    if server then server:stop() end
    server = mock.start { repositories = { ["org/name"] = folder }, faults = faults }
    env = server:env { HF_HOME = env and env.HF_HOME }
  end

  local function run(code, name, ranks)
    local path =
      scratch.write(scratch.folder() .. "/job.lua", start:format(name or "org/name") .. code)
    return command.zlua({ path }, { env = env, ranks = ranks })
  end

  before_each(function()
    env, folder = nil, base(1)
    scratch.write(folder .. "/tokenizer.json", "{}")
  end)

  after_each(function() server:stop() end)

  it("never passes for having no tokenizer, when the cache lacks it", function()
    serve()
    run("")
    local cached = ("%s/hub/models--org--name/snapshots/%s/tokenizer.json"):format(
      env.HF_HOME,
      mock.commit
    )
    assert(os.remove(cached))
    serve { { status = 503, times = 2 } }
    assert.equal("tokenizer.json\n", run("print(model.tokenizer.names[1])").stdout)
    assert(os.remove(cached))
    serve { { status = 503, times = 99 } }
    assert.matches("cannot get org/name/tokenizer.json from .*HTTP 503\n$", run("").stderr)
    server:stop()
    local code = [[
      local options = { seq = 2, tokenizer = model.tokenizer }
      print(z.data.Loader(%q, options).seq)
      z.data.Loader(%q, options)
    ]]
    for _, offline in ipairs { "0", "1" } do
      env.HF_HUB_OFFLINE = offline
      local result =
        run(code:format(fixtures.tokens, scratch.write(folder .. "/a.txt", "some text")))
      assert.same({ 1, "2\n" }, { result.status, result.stdout })
      assert.matches(
        "may also have tokenizer.json.*tokenizer.json is not in the cache",
        result.stderr
      )
    end
  end)

  it("is refused if the ranks were told different commits", function()
    serve()
    run("")
    local moved = ("1"):rep(40)
    local snapshots = env.HF_HOME .. "/hub/models--org--name/"
    for _, part in ipairs { "snapshots/", ".no_exist/" } do
      command.run { "cp", "-a", snapshots .. part .. mock.commit, snapshots .. part .. moved }
    end
    serve { { path = "main/config.json", headers = { ["X-Repo-Commit"] = moved } } }
    local result = run("z.shard(model)", nil, 2)
    assert.equal(1, result.status)
    assert.matches("loaded different weights, and rank %d has org/name at %x+;", result.stderr)
  end)

  it("is named by its adapters as PEFT names it", function()
    serve()
    local out = scratch.folder()
    run(
      ("z.shard(z.lora(model)) z.models.export_adapter(model, %q)"):format(out),
      "org/name@refs/pr/1"
    )
    local config = files.read_json(out .. "/adapter_config.json")
    assert.same({ "org/name", "refs/pr/1" }, { config.base_model_name_or_path, config.revision })
  end)
end)
