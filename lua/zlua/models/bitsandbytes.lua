-- Folders that bitsandbytes saved in four bits, where each quantized matrix is several tensors.
local files = require "zlua.io.files"
local lora = require "zlua.nn.lora"
local Mixture = require("zlua.models.mixture").Mixture
local native = require "zlua.native"
local settings = require "zlua.models.settings"

local bitsandbytes = {}

local state_suffix = ".quant_state.bitsandbytes__nf4"
local longest_state = 2 ^ 12

---Refuses any other scheme by its name.
---@param values table a config.json
---@param origin string
---@return boolean? is_quantized
function bitsandbytes.check(values, origin)
  local scheme =
    settings.read(values, { { "quantization_config", settings.object } }, origin).quantization_config
  if not scheme or not next(scheme) then return false end
  local in_4_bits, in_8_bits =
    scheme.load_in_4bit or scheme._load_in_4bit, scheme.load_in_8bit or scheme._load_in_8bit
  local name = scheme.quant_method
    or (in_4_bits or in_8_bits) and "bitsandbytes"
    or "a method with no name"
  if name == "bitsandbytes" then
    if in_4_bits and scheme.bnb_4bit_quant_type == "nf4" then return true end
    name = "bitsandbytes "
      .. (in_4_bits and tostring(scheme.bnb_4bit_quant_type or "fp4") or "LLM.int8")
  end
  local format = "%s: quantization_config says that the weights are in %.60s, and zlua reads only "
    .. "bitsandbytes' NF4; give the unquantized model, with --quantize"
  return files.refuse(format, origin, tostring(name))
end

local function is_skipped(stored_name, skipped)
  for _, name in ipairs(skipped) do
    -- A multimodal model's names start in several ways.
    local run = tostring(name):gsub("^.*%.layers%.", "layers.")
    if ("." .. stored_name):find("." .. run .. ".", 1, true) then return true end
  end
  return false
end

---Quantizes the layers that a folder with this config.json would hold in NF4, for want of its files.
---@param model zlua.Module
---@param family zlua.Family
---@param values table
function bitsandbytes.assume(model, family, values)
  local skipped, is_fused = values.quantization_config.llm_int8_skip_modules, {}
  if type(skipped) ~= "table" then skipped = { "lm_head" } end
  -- Since transformers 5, experts and routers are no linear layers, so bitsandbytes leaves them.
  local fuses = not tostring(values.transformers_version):find("^4%.")
  for name, module in model:named_modules() do
    if fuses and getmetatable(module) == Mixture then
      for _, parameter in module:named_parameters() do
        is_fused[parameter] = true
      end
    elseif
      lora.kind(module) == "linear"
      and not is_fused[module.weight]
      and not is_skipped(family.prefix .. family.stored_as(name .. ".weight"), skipped)
    then
      native.quantize(module.weight, "nf4")
    end
  end
end

local function multiple_of_64(value)
  if settings.count(2 ^ 30)(value) or value % 64 ~= 0 then return "a multiple of 64" end
end

local function read_state(stored, shape)
  local origin = ("%s: %s"):format(stored.path, stored.name)
  local values, problem =
    native.json_decode(files.need(stored.archive:bytes(stored.number, longest_state)))
  if not values then files.refuse("%s is not a JSON object: %s", origin, problem) end
  local state = settings.read(values --[[@as table]], {
    { "quant_type", settings.one_of("nf4") },
    { "shape", settings.list_of(settings.whole), {} },
    { "blocksize", multiple_of_64, 64 },
    { "nested_blocksize", settings.count(2 ^ 30) },
    { "nested_offset", settings.number, 0 },
  }, origin)
  local found, needed = table.concat(state.shape, ", "), table.concat(shape, ", ")
  if found ~= needed then
    files.refuse("%s has the shape [%s], but config.json makes it [%s]", origin, found, needed)
  end
  return state
end

---If the files hold that weight in NF4, gives it to the parameter, and takes its tensors out of
---`unused`.
---@param parameter zlua.Tensor
---@param name string its stored one
---@param unused table<string, zlua.StoredTensor>
---@return boolean
function bitsandbytes.attach(parameter, name, unused)
  local stored_state = unused[name .. state_suffix]
  if not stored_state then return false end
  local state, parts = read_state(stored_state, parameter:shape()), {}
  unused[stored_state.name] = nil
  local suffixes = { "", ".quant_map", ".absmax", ".nested_quant_map", ".nested_absmax" }
  for i = 1, state.nested_blocksize and 5 or 3 do
    local part = files.need(
      unused[name .. suffixes[i]],
      ("%s has no tensor %s%s"):format(stored_state.path, name, suffixes[i])
    )
    parts[2 * i - 1], parts[2 * i], unused[part.name] = part.archive, part.number, nil
  end
  files.need(
    native.load_nf4(
      parameter,
      state.blocksize,
      state.nested_blocksize or 1,
      state.nested_offset,
      unpack(parts)
    )
  )
  return true
end

return bitsandbytes
