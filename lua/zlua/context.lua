-- The init context.
local check = require "zlua.check"
local native = require "zlua.native"

local context = {}

---Runs `fn`. With `device = "meta"`, what it makes keeps only a shape and an initializer, until
---`z.shard` fills in each rank's share.
---@generic T
---@param options { device: "meta"|"cpu"|nil }
---@param fn fun(): T
---@return T
function context.init(options, fn)
  options = check.options(options, "z.init", "device")
  if options.device == nil then return check.callable(fn, "z.init", "the body")() end
  return native.with_meta(
    check.choice(options.device, "z.init", "device", "cpu", "meta") == "meta",
    fn
  )
end

return context
