-- What the manual's Lua examples take for granted. A block names one with the mark `setup=NAME`,
-- and it runs in the block's process, after `z` and `nn` have been defined.
return {
  layer = [[
    local model = nn.Linear(4, 4)
    local block, x = model, z.randn(2, 4)
    local function build() return nn.Linear(4, 4) end
    local Gate = nn.Module:extend("Gate")
  ]],
  sharded = [[
    local model = nn.Linear(4, 4)
    z.shard(model)
  ]],
  language_model = [[
    local model = z.models.load("my-model")
    local messages, step = { { role = "user", content = "Hello" } }, 1
  ]],
  loop = [[
    local model, tokens = nn.Linear(4, 4), 2
    local optimizer = z.optim.SGD(model)
    local function train()
      local loss = model(z.randn(2, 4)):mean()
      loss:backward()
      optimizer:step()
      return loss:item()
    end
  ]],
}
