-- NCCL takes its buffers, which may be gigabytes, when ranks first send. Sending early puts them in
-- the reserves, before a plan rests on those or tensors have filled the GPU.
local dist = require "zlua.dist"
local execution = require "zlua.execution"
local iteration = require "zlua.execution.iteration"
local native = require "zlua.native"

-- An ordered sum is an all-to-all and an all-gather, which between them use every connection.
local function send() dist.all_reduce(native.ops.ones(dist.size())):sum() end

---Collective.
return function()
  if dist.size() == 1 or not native.machine().gpu or native.is_dry() then return end
  iteration.run(
    "connecting the ranks",
    function() native.with_meta(false, execution.no_grad, send) end
  )
end
