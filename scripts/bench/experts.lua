-- The suite of experts: a mixture beside a dense model with as many active parameters, beside
-- transformers, and in a quarter of the memory that its state needs.
local merged = require("zlua.base.tables").merged

local experts = {}

local count, active = 8, 2
local state_bytes = 16 -- a weight, its gradient and AdamW's two moments

---Configs by name. Each mixture has a twin, whose name ends in "-dense".
experts.shapes = {}

local function add_shapes(name, shared, width)
  shared = merged(shared, { num_attention_heads = 8, num_key_value_heads = 2 })
  shared.tie_word_embeddings, shared.sliding_window = true, 4096
  experts.shapes[name] = merged(shared, {
    model_type = "mixtral",
    intermediate_size = width,
    num_local_experts = count,
    num_experts_per_tok = active,
  })
  experts.shapes[name .. "-dense"] =
    merged(shared, { model_type = "mistral", intermediate_size = active * width })
end

add_shapes("small-mixtral", { vocab_size = 1024, hidden_size = 512, num_hidden_layers = 4 }, 1024)
add_shapes("tiny-mixtral", { vocab_size = 256, hidden_size = 128, num_hidden_layers = 8 }, 768)

---@param name string one of the mixtures above
---@return integer mebibytes
function experts.quarter_of_state(name)
  local config = experts.shapes[name]
  local width = config.hidden_size
  local keys = width / config.num_attention_heads * config.num_key_value_heads
  local block = 2 * (width + keys) + count * (1 + 3 * config.intermediate_size) + 2
  local parameters = width * (config.vocab_size + config.num_hidden_layers * block + 1)
  return math.floor(state_bytes * parameters / 4 / 2 ^ 20)
end

---@param options table
---@param setup fun(name: string, program: string, fields: table): bench.Setup
---@return bench.Work[]
function experts.works(options, setup)
  local is_trial = options.model == "tiny"
  local model = is_trial and "tiny-mixtral" or "small-mixtral"
  local mebibytes = experts.quarter_of_state(model)
  local function peer(implementation)
    local fields = { mode = "eager", key = "tuned", tuned = true, untimed = 2 }
    fields.experts = implementation
    return setup(("PyTorch, %s experts, tuned"):format(implementation), "pytorch", fields)
  end
  local setups = {
    setup("zlua, dense", "zlua", { untimed = 2, model = model .. "-dense" }),
    setup("zlua", "zlua", { untimed = 3 }),
    -- Its `batched_mm` copies an expert's weights for each token, which no memory here could hold.
    peer("eager"),
    peer("grouped_mm"),
    setup(
      ("zlua in %d MiB"):format(mebibytes),
      "zlua",
      { untimed = 3, budget = mebibytes * 2 ^ 20 }
    ),
  }
  local batch = is_trial and 2 or 32
  return { { model = model, batch = batch, seq = 256, timed = options.steps, setups = setups } }
end

return experts
