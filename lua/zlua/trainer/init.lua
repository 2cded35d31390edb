-- The parts of a training script that are the same in all of them.
local evaluation = require "zlua.trainer.evaluate"
local flags = require "zlua.trainer.flags"

return {
  each_batch = evaluation.each_batch,
  evaluate = evaluation.mean_loss,
  parser = flags.parser,
  printer = require("zlua.trainer.printer").new,
  refuse = require("zlua.io.files").refuse,
  -- It is built on the rest of `z`, which must be whole first.
  run = function(recipe) return require "zlua.trainer.run"(recipe) end,
  Report = require "zlua.trainer.report",
  lock = require("zlua.trainer.output").lock,
  sample = require "zlua.trainer.sample",
}
