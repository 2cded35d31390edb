local native = require "zlua.native"

local nn = { Module = require("zlua.nn.module").Module, Parameter = native.parameter, Buffer = native.buffer }

return nn
