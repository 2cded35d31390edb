-- The updater of rules that are written in Lua. runtime/chunk/pieces.h defines keepers and pieces.
--
-- A rule for elements runs on each rank's own pieces. One for whole parameters runs on the keeper
-- that a parameter was dealt to, its owner, which also keeps all its state.
local check = require "zlua.base.check"
local execution = require "zlua.execution"
local native = require "zlua.native"
local tables = require "zlua.base.tables"

---@class zlua.UpdateSettings
---@field lr number
---@field weight_decay number
---@field step integer the parameter's updates, with this one
---@field precision zlua.Dtype what the model computes in
---@field [string] any the rule's own options

---Changes `weights` in place. All the tensors are float32, and of one shape.
---@alias zlua.UpdateFunction fun(weights: zlua.Tensor, gradient: zlua.Tensor, state: table<string, zlua.Tensor>, settings: zlua.UpdateSettings)

---@alias zlua.Rule { state: string[], whole: boolean, update: zlua.UpdateFunction }

---@class zlua.OpenEntry
---@field index integer
---@field parameter zlua.Tensor
---@field rule zlua.Rule
---@field group integer
---@field layout string? how the parameter lay when it was given state
---@field pieces zlua.Pieces? that this rank has state for
---@field turn integer? its place among those that have been dealt, from 0
---@field owner integer?
---@field is_tiled boolean?
---@field state table<string, zlua.Tensor[]>? a vector for each of those pieces

---@class zlua.OpenUpdater: zlua.Updater
---@field package name string
---@field package stepper zlua.Stepper
---@field package settings table
---@field package choose fun(parameter: zlua.Tensor, group: zlua.ParameterGroup): zlua.Rule
---@field package rates zlua.Rate[] of the step under way
---@field package gradient_scale number
---@field package entries zlua.OpenEntry[]
---@field package dealt zlua.OpenEntry[] in the order in which they got owners
local Open = {}
Open.__index = Open

---@param parameter zlua.Tensor
---@param group zlua.ParameterGroup
---@param number integer
function Open:add(parameter, group, number)
  local index = #self.entries + 1
  self.entries[index] =
    { index = index, parameter = parameter, rule = self.choose(parameter, group), group = number }
end

local function layout_of(parameter)
  return ("%s %s"):format(native.is_sharded(parameter), parameter:spec())
end

local function larger_first(a, b)
  local left, right = a.parameter:numel(), b.parameter:numel()
  return left > right or left == right and a.index < b.index
end

-- In turn from the largest down, so that the ranks have like work in each round, and rank 0, which
-- is the one that is planned for, has the most.
local function deal(self, needed)
  local waiting = {}
  for _, entry in ipairs(self.entries) do
    local may_train = entry == needed or entry.parameter:requires_grad()
    if entry.rule.whole and not entry.turn and may_train then table.insert(waiting, entry) end
  end
  table.sort(waiting, larger_first)
  for _, entry in ipairs(waiting) do
    entry.turn = #self.dealt
    table.insert(self.dealt, entry)
  end
end

local function place(self, entry)
  local layout = layout_of(entry.parameter)
  if entry.layout == layout then return end
  if entry.layout and entry.rule.state[1] then
    local format = "%s: %s was sharded or laid out anew after it had been stepped, which would lose "
      .. "its state; call z.shard first, or make a new optimizer"
    check.fail(format, self.name, native.label(entry.parameter))
  end
  local pieces = native.pieces(entry.parameter)
  if entry.rule.whole then
    if not entry.turn then deal(self, entry) end
    entry.owner = entry.turn % pieces.keepers
    local all = entry.owner == pieces.rank and { first = 0, count = pieces.elements } or nil
    pieces = { all, keepers = pieces.keepers, rank = pieces.rank, elements = pieces.elements }
  end
  entry.layout, entry.pieces, entry.state = layout, pieces, {}
  entry.is_tiled = entry.parameter:spec():is_shard()
end

local function fill(entry, moment, values)
  local vectors = {}
  for i, piece in ipairs(entry.pieces) do
    vectors[i] = native.new_state(entry.parameter, piece.first, piece.count, values)
  end
  entry.state[moment] = vectors
end

local function describe(tensor)
  return ("%s [%s]"):format(tensor:dtype(), table.concat(tensor:shape(), ", "))
end

local function as_it_is(vector) return vector end

-- `shaped` turns a vector into what the rule takes, and `flat` turns it back.
local function run_rule(self, entry, piece, weights, gradient, shaped, flat)
  local state, given = {}, {}
  for _, moment in ipairs(entry.rule.state) do
    given[moment] = shaped(entry.state[moment][piece])
    state[moment] = given[moment]
  end
  weights, gradient = shaped(weights), shaped(gradient)
  if self.gradient_scale ~= 1 then gradient = gradient * self.gradient_scale end
  local settings = tables.merged(self.settings, self.rates[entry.group])
  settings.step, settings.precision = self.stepper:steps(entry.index) + 1, entry.parameter:dtype()
  local result = entry.rule.update(weights, gradient, state, settings)
  if native.role(result) and not rawequal(result, weights) then
    check.fail("%s: update must change the weights in place, as weights:sub_(x) does", self.name)
  end
  for _, moment in ipairs(tables.sorted_keys(given, state)) do
    local new = state[moment]
    if not given[moment] then
      check.fail(
        "%s: update set state.%s, which is not listed in state",
        self.name,
        tostring(moment)
      )
    end
    local found = describe(check.tensor(new, self.name, "state." .. moment))
    if found ~= describe(weights) then
      local format = "%s: state.%s must be like the weights, %s, not %s"
      check.fail(format, self.name, moment, describe(weights), found)
    end
    -- It may be a view of another, which is about to be written.
    if not rawequal(new, given[moment]) then state[moment] = new:clone() end
  end
  for _, moment in ipairs(entry.rule.state) do
    if not rawequal(state[moment], given[moment]) or entry.owner and entry.is_tiled then
      entry.state[moment][piece]:copy_(flat(state[moment]))
    end
  end
  return flat(weights)
end

local function update_pieces(self, entry)
  for slab, piece in ipairs(entry.pieces) do
    local weights = native.read_piece(entry.parameter, slab, "weights")
    local gradient = native.read_piece(entry.parameter, slab, "gradient")
    if piece.count > 0 then run_rule(self, entry, slab, weights, gradient, as_it_is, as_it_is) end
    native.write_piece(entry.parameter, slab, weights)
  end
end

local function update_whole(self, entry, weights, gradient)
  local parameter = entry.parameter
  local function shaped(vector)
    return native.shaped_like(parameter, vector):redistribute(native.replicate())
  end
  local function flat(whole) return native.tile(whole:redistribute(parameter:spec())):reshape(-1) end
  return run_rule(self, entry, 1, weights, gradient, shaped, flat)
end

-- In a round, each keeper updates the next of its own parameters.
local function update_rounds(self, queues, keepers, rank)
  for number = 1, math.huge do
    local round = {}
    for owner, queue in pairs(queues) do
      round[owner + 1] = queue[number] and queue[number].parameter
    end
    if not next(round) then return end
    local weights = native.read_round(round, keepers, "weights")
    local gradient = native.read_round(round, keepers, "gradient")
    local own = weights and update_whole(self, queues[rank][number], weights, gradient)
    native.write_round(round, keepers, own)
  end
end

local function update_all(self)
  local updated, by_keepers = {}, {}
  for _, entry in ipairs(self.entries) do
    if native.has_gradient(entry.parameter) then
      place(self, entry)
      updated[entry] = true
    end
  end
  for _, entry in ipairs(self.entries) do
    local is_first = self.stepper:steps(entry.index) == 0
    for _, moment in ipairs(updated[entry] and entry.rule.state or {}) do
      if is_first or not entry.state[moment] then fill(entry, moment) end
    end
    if updated[entry] and not entry.owner then update_pieces(self, entry) end
  end
  for _, entry in ipairs(self.dealt) do
    if updated[entry] then
      local keepers = entry.pieces.keepers
      by_keepers[keepers] = by_keepers[keepers] or { rank = entry.pieces.rank, queues = {} }
      local queues = by_keepers[keepers].queues
      queues[entry.owner] = queues[entry.owner] or {}
      table.insert(queues[entry.owner], entry)
    end
  end
  for _, keepers in ipairs(tables.sorted_keys(by_keepers)) do
    update_rounds(self, by_keepers[keepers].queues, keepers, by_keepers[keepers].rank)
  end
  for entry in pairs(updated) do
    self.stepper:steps(entry.index, self.stepper:steps(entry.index) + 1)
  end
end

---@param rates zlua.Rate[]
---@param gradient_scale number
function Open:update(rates, gradient_scale)
  self.rates, self.gradient_scale = rates, gradient_scale
  local random = native.random_state() -- the ranks' rules may draw different amounts
  execution.no_grad(native.with_meta, false, update_all, self)
  native.set_random_state(random)
end

---@param index integer
---@param moment string
---@return boolean
function Open:keeps(index, moment)
  for _, name in ipairs(self.entries[index].rule.state) do
    if name == moment then return true end
  end
  return false
end

---@param index integer
---@param moment string
---@return zlua.Tensor[]
---@return integer?
function Open:moment(index, moment)
  local entry = self.entries[index]
  place(self, entry)
  return entry.state[moment], entry.owner or entry.pieces.keepers == 1 and 0 or nil
end

---@param index integer
---@param moment string
---@param values zlua.Tensor
function Open:restore(index, moment, values)
  local entry = self.entries[index]
  place(self, entry)
  fill(entry, moment, values)
end

---@param name string
---@param moments string[] of all its rules
---@param settings table for them
---@param choose fun(parameter: zlua.Tensor, group: zlua.ParameterGroup): zlua.Rule
---@return zlua.OptimizerKind
return function(name, moments, settings, choose)
  local stepper = native.stepper {}
  local updater = setmetatable({
    name = name,
    stepper = stepper,
    moments = moments,
    settings = settings,
    choose = choose,
    entries = {},
    dealt = {},
  }, Open)
  return { name = name, stepper = stepper, updater = updater, weight_decay = 0 }
end
