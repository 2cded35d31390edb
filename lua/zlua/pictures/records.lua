-- The records of the last profile. Reading them makes garbage, which is collected on the way,
-- since no op runs meanwhile to make room for it under the budget.
local native = require "zlua.native"

local records = {}

local garbage_kib = 256

local function reader(name)
  return function()
    local number, kept = 0, collectgarbage("count")
    return function()
      if number == 0 or collectgarbage("count") > kept + math.max(garbage_kib, kept / 8) then
        collectgarbage()
        kept = collectgarbage("count")
      end
      number = number + 1
      return native[name](number)
    end
  end
end

---@type fun(): fun(): string?, string, string?, number, number, integer
records.intervals = reader("profile_interval")

---@type fun(): fun(): number?, table<string, zlua.KindBytes>
records.levels = reader("profile_level")

---The lanes of work that runs beside the program's thread, in the order in which they are shown.
---@type { lane: string, title: string, moved: string? }[]
records.background = {
  { lane = "host", title = "kernels on the CPU" },
  { lane = "uploads", title = "uploads", moved = "uploaded %s" },
  { lane = "downloads", title = "downloads", moved = "downloaded %s" },
  { lane = "reads", title = "reading the disk", moved = "read %s" },
  { lane = "writes", title = "writing the disk", moved = "wrote %s" },
  { lane = "gpu collectives", title = "GPU collectives", moved = "sent %s from the GPU" },
  { lane = "collectives", title = "collectives", moved = "sent %s" },
}

records.tiers = { "gpu", "ram", "disk" }
records.kinds = { "parameter", "gradient", "optimizer", "activation" }

---Gives their memory back.
function records.release()
  native.start_profile()
  native.stop_profile()
end

return records
