return { load = require "zlua.models.load", export = require "zlua.models.export" }
