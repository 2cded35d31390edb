-- Seeded mutation of inputs. ZLUA_FUZZ=N runs N times as many rounds, with other seeds.
local fuzz = {}

local scale = tonumber(os.getenv("ZLUA_FUZZ")) or 1
local random = math.random

local numbers = { "0", "1", "-1", "2", "255", "65536", "2097151", "4294967296", "1e99", "0.5" }
table.insert(numbers, "9223372036854775807")
local values = { "null", "true", "false", "[]", "{}", '""', '"\\u0000"', "[[]]", unpack(numbers) }

function fuzz.pick(list) return list[random(#list)] end

local function splice(text, first, last, new)
  return text:sub(1, first - 1) .. new .. text:sub(last + 1)
end

-- Replaces the next match of a pattern with one of the choices.
local function replacing(pattern, choices)
  return function(text, at)
    local first, last = text:find(pattern, at)
    return first and splice(text, first, last, fuzz.pick(choices)) or text
  end
end

local mutations = {
  function(text, at) return splice(text, at, at, string.char(random(0, 255))) end,
  function(text, at) return splice(text, at, at + 3, fuzz.pick({ "\0", "\255", "\127" }):rep(4)) end,
  function(text, at) return splice(text, at, at + random(0, 16), "") end,
  function(text, at) return text:sub(1, at) end,
  function(text, at)
    local from = random(#text + 1)
    return splice(text, at, at - 1, text:sub(from, from + random(0, 40)))
  end,
  -- These mostly leave JSON well formed, so they reach further.
  replacing("%d+", numbers),
  replacing("%f[%w][tfn][rau][ul][sel]+", values),
  replacing('%f[^ :]"[^"]*"%f[,}]', values),
  replacing("%b[]", values),
  replacing("%b{}", values),
}

-- Makes one to three changes, mostly in the first `focus` bytes.
function fuzz.mutate(text, focus)
  for _ = 1, random(random(3)) do
    local reach = focus and random() < 0.8 and math.min(focus, #text) or #text
    text = fuzz.pick(mutations)(text, random(reach + 1))
  end
  return text
end

-- Runs `round`, which returns whether its input was accepted. Both outcomes must occur.
function fuzz.run(rounds, round)
  local accepted = 0
  for i = 1, rounds * scale do
    local seed = scale * 1e6 + i
    math.randomseed(seed)
    local ok, result = pcall(round)
    if not ok then error(("with the seed %d: %s"):format(seed, tostring(result)), 0) end
    accepted = accepted + (result and 1 or 0)
  end
  assert(accepted > 0 and accepted < rounds * scale, accepted .. " inputs were accepted")
end

-- Calls `fn`, which may fail only by refusing its input, with a message that has `text` in it.
function fuzz.accepts(text, fn, ...)
  local ok, result = pcall(fn, ...)
  local refused = not ok and type(result) == "table" and tostring(result):find(text, 1, true)
  if not ok and not refused then error(result, 0) end
  return ok, result
end

return fuzz
