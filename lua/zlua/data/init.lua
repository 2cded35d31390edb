return { Loader = require "zlua.data.loader" }
