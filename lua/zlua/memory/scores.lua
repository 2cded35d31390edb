-- The score behind each `victim` function that `z.policy.highest` has made.
---@type table<function, function>
return setmetatable({}, { __mode = "kv" })
