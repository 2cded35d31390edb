---@meta
-- What runtime/bind/profile.c adds to zlua.native.

---@class zlua.native
local native = {}

function native.start_profile() end

---@return integer dropped
function native.stop_profile() end

---A record of the last profile, which lasts until the next begins. Nothing past the last.
---@param number integer
---@return "compute"|"stall"|"reads"|"writes"|"collectives"|"place"|nil lane
---@return string name an op, a buffer or a collective's purpose
---@return string? detail "product", what a stall waited for, or the tier that bytes enter, or if negative leave
---@return number begin as `z.seconds` counts
---@return number end
---@return integer bytes
function native.profile_interval(number) end

---@param number integer
---@return number? time
---@return table<string, zlua.KindBytes> bytes by tier
function native.profile_level(number) end
