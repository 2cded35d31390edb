-- The kernels for AMX, on a software model of its instructions:
-- see spec/support/bfloat16/amx_traps.c.
local command = require "spec.support.command"
local harness = require "spec.ops.harness"

local sets = table.concat(harness.instruction_sets(), " ")
local model = command.executable:match("^.*/") .. "amx_model.so"

local function on_model(name, body)
  it(name, function()
    if sets:find "amx" then return pending("the other specs ran the kernels for AMX") end
    if not sets:find "bf16" then return pending("the kernels for AMX also need AVX-512 BF16") end
    body(function(arguments)
      local env = {
        LD_PRELOAD = model,
        ASAN_OPTIONS = "exitcode=99:verify_asan_link_order=0:handle_sigill=0",
      }
      local result = command.zlua(arguments, { env = env, seconds = 400 })
      assert(result.status == 0, result.stdout .. result.stderr)
      return result.stdout
    end)
  end)
end

describe("on a model of AMX,", function()
  on_model("zlua chooses it, says so, and multiplies bfloat16 on the tiles", function(zlua)
    assert.matches(
      "vector instructions +amx\nbf16 products +on the CPU's own",
      zlua { "--version" }
    )
    local script = [[
      local ffi, z = require "ffi", require "zlua"
      ffi.cdef "long amx_model_products;"
      for _, dtype in ipairs { "float32", "bfloat16" } do
        local x = z.ones(64, 64, { dtype = dtype })
        io.write(x:matmul(x):max():item(), " ", tonumber(ffi.C.amx_model_products), "\n")
      end
    ]]
    assert.equal("64 0\n64 32\n", zlua { "-e", script })
  end)

  on_model("the specs of products, attention, sequels and waves pass", function(zlua)
    local files = { "spec/ops/bfloat16_spec.lua", "spec/ops/sequel_spec.lua" }
    assert.matches("15 passed", zlua { "test", "--filter", "on amx", unpack(files) })
  end)
end)
