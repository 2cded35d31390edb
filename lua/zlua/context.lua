-- The init context.
local check = require "zlua.check"
local native = require "zlua.native"

local context = {}

---Runs `fn`. With `device = "meta"`, what it makes keeps only a shape and an initializer, until
---`z.shard` fills in each rank's share.
---@generic T
---@param options { device: "meta"|"cpu"|"cuda"|nil }
---@param fn fun(): T
---@return T
function context.init(options, fn)
  options = check.options(options, "z.init", "device")
  if options.device == nil then return check.callable(fn, "z.init", "the body")() end
  local device = check.choice(options.device, "z.init", "device", "cpu", "cuda", "meta")
  if device ~= "meta" then native.set_device(device) end
  return native.with_meta(device == "meta", fn)
end

return context
