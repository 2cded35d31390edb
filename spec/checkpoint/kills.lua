-- Kills train.lua at random moments, resumes it on a random number of ranks each time, and compares
-- the end with an unbroken run's, bit for bit.
local z = require "zlua"

local ffi = require "ffi"
local lfs = require "lfs"
local system = require "system"

ffi.cdef "int kill(int process, int signal);"

local parser = z.trainer.parser("kill-test", "Checks that a killed run loses nothing.")
parser:argument("folder", "A new folder for the two runs.")
parser:integer("--kills", "How many times to kill the run.", 200, 1)
parser:integer("--seed", "For the moments, the victims and the layouts.", 1)
parser:flag("--save-async", "Save in the background.")
local args = parser:parse()
local made, problem = lfs.mkdir(args.folder)
if not made then z.trainer.refuse("cannot make %s: %s", args.folder, problem) end
math.randomseed(args.seed)

local scripts = (arg[0]:match("^.*/") or "") .. "../../scripts/"
local model = scripts .. "../spec/fixtures/gpt2"
local broken, unbroken = args.folder .. "/broken", args.folder .. "/unbroken"
local sigkill, stride = 9, 8 -- an attempt aims at so many more steps

local function quote(word) return "'" .. word:gsub("'", [['\'']]) .. "'" end

local function read(path)
  local file = io.open(path, "rb")
  if not file then return "" end
  local text = file:read("*a") or ""
  file:close()
  return text
end

local function steps_in(out) return select(2, read(out .. "/metrics.jsonl"):gsub("\n", "")) end

-- The rate depends on the step but not on --steps, which can therefore grow.
local function start(out, steps, ranks, flags)
  local line = "echo $$; exec %s %s %s --model %s --data %s --out %s --steps %d %s"
    .. " --seq 16 --batch 7 --micro-batch 2 --dropout 0.1 --threads 1"
    .. " --schedule constant --lr 0.01 --warmup 5000 2>&1 </dev/null"
  local pipe = assert(
    io.popen(
      line:format(
        quote(lfs.symlinkattributes("/proc/self/exe", "target")),
        ranks > 1 and "-n " .. ranks or "",
        quote(scripts .. "train.lua"),
        quote(model),
        quote(model .. "/tokens.bin"),
        quote(out),
        steps,
        flags
      )
    )
  )
  return pipe, tonumber(pipe:read("*l"))
end

local function finish(pipe)
  local output = pipe:read("*a")
  pipe:close()
  return output
end

local function resume(steps)
  local ranks, stage, chunk = math.random(4), math.random(0, 3), math.random(8, 64)
  local replicas = ranks % 2 == 0 and math.random(2) or 1
  local flags = "--resume --save-every 2 --stage %d --chunk-size %dKiB --replicas %d"
    .. (args.save_async and " --save-async" or "")
  return start(broken, steps, ranks, flags:format(stage, chunk, replicas))
end

local function inspect(process) return read("/proc/" .. process .. "/stat"):match(".*%) (%a) (%d+)") end

local function tree_of(root)
  local children, tree = {}, { root }
  for name in lfs.dir("/proc") do
    local parent = tonumber(name) and tonumber(select(2, inspect(name)) or "")
    if parent then
      children[parent] = children[parent] or {}
      table.insert(children[parent], tonumber(name))
    end
  end
  for _, process in ipairs(tree) do
    for _, child in ipairs(children[process] or {}) do
      tree[#tree + 1] = child
    end
  end
  return tree
end

local function is_running(process) return (inspect(process) or "Z") ~= "Z" end

-- Whether the attempt left a save half done. A mark tells an earlier attempt's leftovers.
local function was_saving()
  local found = false
  for _, name in ipairs(require("zlua.native").list_folder(broken .. "/checkpoints") or {}) do
    local folder = broken .. "/checkpoints/" .. name
    if name:find("^%.%a+%-") and not lfs.attributes(folder .. "/seen") then
      assert(io.open(folder .. "/seen", "w")):close()
      found = true
    end
  end
  return found
end

local function fail(format, ...) z.trainer.refuse("FAILED: " .. format, ...) end

-- Most kills wait for a step, since starting up takes far longer than training does.
local function attempt()
  local reached = steps_in(broken)
  local awaited = reached + math.random(stride)
  local is_early, is_total, delay, choice =
    math.random(8) == 1, math.random(4) > 1, math.random(), math.random()
  local pipe, root = resume(reached + stride)
  while not is_early and steps_in(broken) < awaited and is_running(root) do
    system.sleep(0.005)
  end
  system.sleep(delay * (is_early and 0.6 or 0.02))
  local tree, is_killed = tree_of(root), is_running(root)
  for _, process in ipairs(is_total and tree or { tree[math.floor(choice * #tree) + 1] }) do
    ffi.C.kill(process, sigkill)
  end
  local output = finish(pipe)
  local has_ended = output:find("saved the model") ~= nil
  if output:find("damaged") or not is_killed and not has_ended then fail("%s", output) end
  return is_killed and not has_ended
end

local kills, in_saves = 0, 0
while kills < args.kills do
  if attempt() then
    kills, in_saves = kills + 1, in_saves + (was_saving() and 1 or 0)
    if kills % 20 == 0 then print(("%d kills, at step %d"):format(kills, steps_in(broken))) end
  end
end

local steps = steps_in(broken) + stride
for _, output in ipairs { finish(resume(steps)), finish(start(unbroken, steps, 1, "")) } do
  if not output:find("saved the model") or output:find("damaged") then fail("%s", output) end
end
local function metrics(out) return (read(out .. "/metrics.jsonl"):gsub(', "seconds"[^\n]*', "")) end
if steps_in(broken) ~= steps or metrics(broken) ~= metrics(unbroken) then
  fail("the metrics differ")
end
local weights = "/model/model.safetensors"
if read(broken .. weights) == "" or read(broken .. weights) ~= read(unbroken .. weights) then
  fail("the weights differ")
end
print(
  ("%d kills, %d inside a save: %d steps have the unbroken run's bits"):format(
    kills,
    in_saves,
    steps
  )
)
