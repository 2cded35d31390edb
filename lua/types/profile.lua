---@meta
-- What runtime/native/profile.c adds to zlua.native.

---@class zlua.native
local native = {}

function native.start_profile() end

---@return integer dropped
function native.stop_profile() end

---@return number time as `z.seconds` counts, or 0 if nothing is being recorded
function native.profile_now() end

---Records a wave's pass, which ends now.
---@param began number from `profile_now`
---@param pass "forward"|"backward"
---@param micro_batches string
function native.profile_pass(began, pass, micro_batches) end

---Records a micro-batch's turn in a forward pass, which ends now.
---@param began number from `profile_now`
---@param micro_batch integer
---@param stretch integer
function native.profile_turn(began, micro_batch, stretch) end

---A record of the last profile, which lasts until the next begins. Nothing past the last.
---@param number integer
---@return string? lane as runtime/native/profile.c names them
---@return string name an op, a buffer, a collective's purpose or micro-batches
---@return string? detail "product", what a stall waited for, or the tier that bytes enter, or if negative leave
---@return number begin as `z.seconds` counts
---@return number end
---@return integer bytes
function native.profile_interval(number) end

---@param number integer
---@return number? time
---@return table<string, zlua.KindBytes> bytes by tier
function native.profile_level(number) end
