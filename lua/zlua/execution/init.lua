-- Running a function in a context of its own, through which a coroutine may yield.
local check = require "zlua.base.check"
local native = require "zlua.native"

local execution = {}

---The part of a coroutine's context that Lua keeps, from `native.carried`. It holds them weakly.
---@class zlua.Carried
---@field outermost zlua.Module? of the module calls under way
---@field last_error string? that one of those has already named its module in
---@field wave zlua.Wave? if it runs a micro-batch of one
---@field run zlua.SegmentRun? of the innermost `z.recompute`
---@field was_cancelled boolean? once that has raised its error here
---@field is_unbroken boolean? while it is in a module that is one stretch of that

local function leave(mark, ok, ...)
  native.leave(mark)
  if not ok then error(..., 0) end
  return ...
end

---Calls `fn(...)`, and then leaves the context that has just been entered, after an error too.
---@param mark integer from one of `native`'s `enter` functions
---@param fn function
---@param ... any
---@return any ...
function execution.within(mark, fn, ...) return leave(mark, pcall(fn, ...)) end

---Calls `fn(...)` without recording its ops for backward.
---@param fn function|zlua.Module
---@param ... any
---@return any ...
function execution.no_grad(fn, ...)
  check.callable(fn, "z.no_grad", "the body")
  return leave(native.enter_no_grad(), pcall(fn --[[@as function]], ...))
end

---Whether no C function lies between here and the start of a coroutine.
---@type fun(): boolean
execution.can_yield = rawget(coroutine, "isyieldable") -- which LuaJIT has from Lua 5.3

return execution
