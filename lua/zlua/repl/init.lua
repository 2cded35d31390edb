-- The prompt. Rank 0 reads each line, and every rank runs it.
local complete = require "zlua.repl.complete"
local help = require "zlua.repl.help"
local interrupt = require "zlua.repl.interrupt"
local native = require "zlua.native"
local output = require "zlua.repl.output"
local show = require "zlua.repl.show"
local wording = require "zlua.base.wording"

---What runtime/cli/repl.c does for the prompt.
---@class zlua.ReplHost
---@field read_line fun(prompt: string, complete: fun(before: string): string): "line"|"cancelled"|"end", string
---@field share fun(text: string, root: integer): string the root's text
---@field fail fun(message: string) ends the job
---@field watch fun(watcher: fun(presses: integer): string?) after Ctrl-C, it is called at each line of Lua, which raises what it returns
---@field offer fun(number: number) gives the other ranks a number, without waiting
---@field greatest fun(seconds: number): number? of those offered, if all come in time
---@field sources fun(): table<string, string> the text of zlua's Lua files, by path

local function read_line(host, prompt)
  local kind, text = "", ""
  if native.process_group():rank() == 0 then
    kind, text = host.read_line(prompt, complete)
  end
  return host.share(kind .. " " .. text:gsub("\r?\n$", ""), 0):match("^(%a+) (.*)$")
end

local function is_unfinished(problem) return problem:sub(-7) == "'<eof>'" end

-- What people type first, which would otherwise print only "function" or "nil".
local first_words = {
  help = "help()",
  exit = "exit or 'Ctrl-D leaves'",
  quit = "quit or 'Ctrl-D leaves'",
}

-- Reads lines until they make an expression or a statement, or never can. Returns their function,
-- or their error, or at the end of the input neither.
local function read_chunk(host)
  local text, problem
  while true do
    local kind, line = read_line(host, text and ">> " or "> ")
    if kind == "end" and not text then return nil end
    if kind == "cancelled" then
      return function() end
    end
    if kind == "end" then return nil, problem end
    text = text and text .. "\n" .. line or first_words[line] or line
    local chunk, as_expression = loadstring("return " .. text, "=stdin")
    if chunk then
      -- As a tail call, the expression would have no line for its errors to name.
      chunk = loadstring("return (...)(" .. text .. "\n)", "=stdin") or chunk
    else
      chunk, problem = loadstring(text, "=stdin")
    end
    if chunk then return chunk end
    if not is_unfinished(problem) and not is_unfinished(as_expression) then return nil, problem end
  end
end

local function values_text(...)
  local texts = {}
  for i = 1, select("#", ...) do
    texts[i] = show((select(i, ...)))
  end
  return texts[1] and table.concat(texts, "\t") .. "\n" or ""
end

local function describe_error(problem)
  local printable = type(problem) == "table" and (getmetatable(problem) or {}).__tostring
  if printable then return tostring(problem) end
  local trace = debug.traceback(type(problem) == "string" and problem or show(problem), 2)
  return trace:match("^(.-)\n\tzlua/repl/interrupt.lua:") or trace
end

-- The line itself is a collective, so ranks that it leaves out of step are told at once.
local function check_in_step(host, problem)
  local ok, failure = pcall(native.gather_numbers, native.process_group(), {}, "end the line")
  if ok then return end
  local reason = wording.without_place(failure)
  local cause = problem and problem:match("[^\n]*")
  if cause and not cause:find(reason:sub(1, 40), 1, true) then
    reason = cause .. "\n" .. reason
  else
    native.sleep(0.5) -- the first to fail reports, and another may know why
  end
  host.fail(reason)
end

---@param host zlua.ReplHost
local function run(host)
  jit.off() -- compiled code runs no hooks, so Ctrl-C could not stop it
  jit.flush()
  if rawget(_G, "z") == nil then rawset(_G, "z", require "zlua") end
  if rawget(_G, "help") == nil then
    rawset(_G, "help", function(...) print(help(host.sources(), ...)) end)
  end
  local call, report = interrupt(host), output(host)
  local function meet(problem) check_in_step(host, problem) end
  while true do
    local chunk, problem = read_chunk(host)
    if not chunk and not problem then break end
    local values = ""
    if chunk then
      local ok, result = call(chunk, values_text, describe_error, meet)
      values, problem = ok and result or "", not ok and result or nil
    end
    report(values, problem)
  end
  if native.process_group():rank() == 0 then io.stdout:write("\n") end
end

return run
