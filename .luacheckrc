std = "luajit"
max_line_length = false -- StyLua's job
files["spec"] = { std = "+busted" }
files["lua/types"] = { unused_args = false, ignore = { "241" } } -- definitions without bodies
