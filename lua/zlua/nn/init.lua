-- Modules, parameters and the layers that zlua ships.
local native = require "zlua.native"

---@class zlua.nn
local nn = {
  Module = require("zlua.nn.module").Module,
  Parameter = require("zlua.nn.context").Parameter,
  Buffer = native.buffer,
  Experts = require("zlua.nn.experts").Experts,
}

for name, class in pairs(require "zlua.nn.layers") do
  nn[name] = class
end

return nn
