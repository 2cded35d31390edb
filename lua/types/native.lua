---@meta zlua.native
-- What runtime/bind puts in zlua.native, but for the ops (tensor.lua) and files (io.lua).

---@alias zlua.Size integer|string bytes, or text such as "1.5GiB"
---@alias zlua.Tier "gpu"|"ram"|"disk"
---@alias zlua.Kind "parameter"|"gradient"|"optimizer"|"activation"
---@alias zlua.State "free"|"hold"|"compute"|"hold_after_backward"|"ready_for_reduce"
---@alias zlua.Placement zlua.Tensor|[zlua.Tensor, integer] a parameter, or one slab of it

---@class zlua.Tensor
---@field state fun(self: zlua.Tensor): zlua.State
---@field release fun(self: zlua.Tensor)
---@field tier fun(self: zlua.Tensor): zlua.Tier?
---@field master fun(self: zlua.Tensor): zlua.Tensor
---@field spec fun(self: zlua.Tensor): zlua.Spec
---@field redistribute fun(self: zlua.Tensor, spec: zlua.Spec): zlua.Tensor
---@field tile fun(self: zlua.Tensor): zlua.Tensor

---@class zlua.Spec
---@field group fun(self: zlua.Spec): zlua.ProcessGroup?
---@field is_shard fun(self: zlua.Spec): boolean

---@class zlua.Hook
---@field remove fun(self: zlua.Hook)

---@class zlua.ProcessGroup
---@field rank fun(self: zlua.ProcessGroup): integer
---@field size fun(self: zlua.ProcessGroup): integer
---@field tp zlua.ProcessGroup only in one from z.dist.Group
---@field dp zlua.ProcessGroup likewise

---@class zlua.ChunkPoolOptions
---@field blocks integer? the public ones
---@field block_size zlua.Size?
---@field ["private"] { size: zlua.Size, dtype: zlua.Dtype? }[]?

---@class zlua.Pool
---@field info fun(self: zlua.Pool): { block_size: integer, blocks: integer, blocks_used: integer, private: integer, private_used: integer }

---@class zlua.ChunkInfo
---@field id integer
---@field elements integer with the padding
---@field used integer
---@field valid integer the used elements in this rank's shard
---@field dtype zlua.Dtype
---@field fused boolean
---@field gathered boolean
---@field parameters string[]

---@class zlua.Chunk
---@field info fun(self: zlua.Chunk): zlua.ChunkInfo
---@field append fun(self: zlua.Chunk, parameter: zlua.Placement)

---@class zlua.ChunkGroup
---@field allocate fun(self: zlua.ChunkGroup, parameters: zlua.Placement[], options: { size: zlua.Size?, fused: boolean? }?): zlua.Chunk
---@field chunk fun(self: zlua.ChunkGroup, parameter: zlua.Tensor): zlua.Chunk, ...: zlua.Chunk
---@field chunks fun(self: zlua.ChunkGroup): zlua.Chunk[]
---@field pool fun(self: zlua.ChunkGroup): zlua.Pool
---@field stats fun(self: zlua.ChunkGroup): { gathers: integer, prefetched: integer, evictions: integer, reduces: integer }
---@field access fun(self: zlua.ChunkGroup, chunk: zlua.Chunk)
---@field release fun(self: zlua.ChunkGroup, chunk: zlua.Chunk)
---@field reduce fun(self: zlua.ChunkGroup, chunk: zlua.Chunk)
---@field transition fun(self: zlua.ChunkGroup, parameter: zlua.Tensor, state: zlua.State)

---@class zlua.Fetcher

---The optimizer's C half.
---@class zlua.Stepper
---@field add fun(self: zlua.Stepper, parameter: zlua.Tensor, group: integer)
---@field step fun(self: zlua.Stepper, groups: { lr: number, weight_decay: number }[]): norm: number, not_finite: integer?
---@field zero_grad fun(self: zlua.Stepper)
---@field steps fun(self: zlua.Stepper, index: integer, count: integer?): integer
---@field moment fun(self: zlua.Stepper, index: integer, moment: integer, parameter: zlua.Tensor): zlua.Tensor
---@field restore fun(self: zlua.Stepper, index: integer, moment: integer, values: zlua.Tensor)

---@class zlua.KindBytes
---@field parameter integer
---@field gradient integer
---@field optimizer integer
---@field activation integer

---@class zlua.TierStats: zlua.KindBytes
---@field used integer
---@field peak integer
---@field peaks zlua.KindBytes

---A tier's budget, and its traffic with the tier below.
---@class zlua.ManagerStats
---@field budget integer
---@field reserve integer
---@field capacity integer
---@field peak_pinned integer
---@field evictions integer
---@field loads integer
---@field stores integer
---@field bytes_read integer
---@field bytes_written integer
---@field prefetch_hits integer
---@field misses integer
---@field stall_seconds number

---@class zlua.GpuStats: zlua.TierStats, zlua.ManagerStats

---@class zlua.MemoryStats: zlua.ManagerStats
---@field gpu zlua.GpuStats?
---@field ram zlua.TierStats
---@field disk zlua.TierStats
---@field held integer
---@field spill_file integer
---@field trace_bytes integer
---@field resident integer not in a dry run
---@field peak_resident integer not in a dry run
---@field seconds number only in a dry run
---@field flops number only in a dry run
---@field bytes_sent number only in a dry run

---@class zlua.Machine
---@field device string
---@field gpu string? the card
---@field instruction_set string
---@field threads integer
---@field ranks_on_host integer
---@field idle_cores integer

---@class zlua.native
---@field version string
---@field ops zlua.Ops
---@field differentiable table<string, boolean> by the op's name
---The methods of the userdata, and their metatables.
---@field Tensor zlua.Tensor
---@field Hook zlua.Hook
---@field ProcessGroup zlua.ProcessGroup
---@field Pool zlua.Pool
---@field Chunk zlua.Chunk
---@field ChunkGroup zlua.ChunkGroup
---@field Fetcher zlua.Fetcher
---@field Stepper zlua.Stepper
---@field metatables table<string, table>
---tensor.c
---@field tensor fun(values: table|number|boolean, options: zlua.DtypeOption?): zlua.Tensor
---@field parameter fun(values: zlua.Tensor): zlua.Tensor
---@field buffer fun(values: zlua.Tensor): zlua.Tensor
---@field role fun(value: any): "tensor"|"parameter"|"buffer"|nil
---@field set_name fun(tensor: zlua.Tensor, name: string)
---@field label fun(tensor: zlua.Tensor): string
---@field materialize fun(tensor: zlua.Tensor)
---@field slabs fun(tensor: zlua.Tensor): count: integer, elements: integer, alignment: integer
---autograd.c
---@field requires_grad fun(tensor: zlua.Tensor, wanted: boolean?): any
---@field backward fun(root: zlua.Tensor, ...: zlua.Tensor|{ retain_graph: boolean? })
---@field grad fun(tensor: zlua.Tensor): zlua.Tensor?
---@field set_gradient_hook fun(tensor: zlua.Tensor, hook: function?)
---@field is_recording fun(): boolean
---@field is_meta_mode fun(): boolean
---@field no_grad fun(body: function, ...: any): ...: any
---@field with_meta fun(meta: boolean, body: function, ...: any): ...: any
---@field recompute fun(body: function): ...: any
---@field span fun(enter: function, leave: function, body: function, ...: any): ...: any
---@field record_function fun(name: string, backward: function, inputs: table, saved: table, outputs: zlua.Tensor[]): ...: zlua.Tensor
---@field hook fun(remove: fun()): zlua.Hook
---runtime.c
---@field census fun(): { tensors: integer, nodes: integer, buffers: integer, pins: integer }
---@field machine fun(): zlua.Machine
---@field configure fun(options: { threads: integer|false?, instruction_set: string?, late: boolean?, slab_elements: integer|false?, cuda_module: string? })
---@field set_device fun(device: "cpu"|"cuda")
---@field seed fun(seed: integer)
---@field deal fun(count: integer): first_number: integer
---@field micro_batch fun(number: integer, group: zlua.ProcessGroup, contributors: integer, last: boolean, body: function, ...: any): ...: any
---@field iteration fun(name: integer, body: function, ...: any): ...: any
---@field seconds fun(): number
---@field fail fun(message: string)
---@field type_error fun(value: any, caller: string, what: string, expected: string)
---@field check_options fun(options: any, caller: string, ...: string)
---@field size fun(value: zlua.Size, caller: string, what: string): integer
---@field size_text fun(size: number|string): string
---dist.c
---@field process_group fun(size: integer?, stride: integer?): zlua.ProcessGroup
---@field across fun(group: zlua.ProcessGroup): zlua.ProcessGroup
---@field gather_numbers fun(group: zlua.ProcessGroup, numbers: number[], purpose: string): number[]
---@field agree_on_draw fun(group: zlua.ProcessGroup, tensor: zlua.Tensor)
---@field all_gather fun(group: zlua.ProcessGroup, tensor: zlua.Tensor): zlua.Tensor
---@field all_reduce fun(group: zlua.ProcessGroup, tensor: zlua.Tensor, op: string, unordered: boolean?): zlua.Tensor the op is sum, max or min
---@field broadcast fun(group: zlua.ProcessGroup, tensor: zlua.Tensor, root: integer): zlua.Tensor
---spec.c
---@field Spec zlua.Spec
---@field replicate fun(group: zlua.ProcessGroup?): zlua.Spec
---@field shard fun(dims: integer[], parts: integer[], group: zlua.ProcessGroup?, sections: integer?, uneven: boolean?): zlua.Spec
---@field specs_equal fun(a: zlua.Spec, b: zlua.Spec): boolean
---@field spec_text fun(spec: zlua.Spec): string
---@field spec fun(tensor: zlua.Tensor): zlua.Spec
---@field redistribute fun(tensor: zlua.Tensor, spec: zlua.Spec): zlua.Tensor
---@field tile fun(tensor: zlua.Tensor): zlua.Tensor
---@field misfit fun(tensor: zlua.Tensor, spec: zlua.Spec): string?
---@field convert fun(parameter: zlua.Tensor, dtype: zlua.Dtype?, spec: zlua.Spec?)
---@field set_group fun(parameter: zlua.Tensor, group: zlua.ProcessGroup)
---@field tile_size fun(tensor: zlua.Tensor): integer
---@field traffic fun(): { all_reduces: integer, all_gathers: integer, all_to_alls: integer, bytes_sent: integer }
---@field chunk_ids fun(parameter: zlua.Tensor): first: integer?, last: integer?
---memory.c
---@field memory_stats fun(): zlua.MemoryStats
---@field set_budget fun(bytes: zlua.Size?, reserve: zlua.Size?)
---@field set_policy fun(policy: zlua.Policy, name: string)
---@field spill_space fun(folder: string?): folder: string, free_bytes: integer
---@field settle fun()
---@field forget_traces fun()
---@field trace fun(name: integer): zlua.Trace
---@field use fun(tensors: zlua.Tensor[], writes: boolean[], body: function, ...: any): ...: any
---@field tier fun(tensor: zlua.Tensor): zlua.Tier?
---@field evict fun(tensor: zlua.Tensor, to_disk: boolean?)
---@field placeholder fun(bytes: integer, kind: zlua.Kind, name: string, temporary: boolean?): zlua.Tensor
---@field discard fun(placeholder: zlua.Tensor)
---@field spend fun(seconds: number)
---@field dry_run fun(ranks: integer, rates: zlua.Rates, body: function, ...: any): ...: any
---@field least_reserve fun(): integer
---@field set_gpu_budget fun(budget: integer|string)
---@field loss_scale fun(): scale: number, clean_steps: integer
---@field is_dry fun(): boolean
---chunk.c
---@field pool fun(options: zlua.ChunkPoolOptions?): zlua.Pool
---@field chunk_group fun(pool: zlua.Pool, options: { group: zlua.ProcessGroup?, stage: integer?, dtype: zlua.Dtype?, ordered: boolean? }?): zlua.ChunkGroup
---@field master fun(parameter: zlua.Tensor): zlua.Tensor
---@field fetcher fun(group: zlua.ChunkGroup, scheduler: zlua.Scheduler): zlua.Fetcher
---@field hint fun(fetcher: zlua.Fetcher, parameters: zlua.Tensor[], wanted: boolean)
---@field clear_hints fun(fetcher: zlua.Fetcher)
---@field is_sharded fun(tensor: zlua.Tensor): boolean
---@field state fun(parameter: zlua.Tensor): zlua.State
---@field gather fun(parameter: zlua.Tensor)
---@field release fun(parameter: zlua.Tensor)
---optimizer.c
---@field stepper fun(rule: { adam: boolean?, beta1: number?, beta2: number?, eps: number?, nesterov: boolean?, clip: number? }): zlua.Stepper
local native = {}

---@return integer[]
function native.random_state() end

---@param state integer[]
function native.set_random_state(state) end

---Has a float32 parameter, whose values are all of this half, kept so in its chunk.
---@param parameter zlua.Tensor
---@param dtype string
function native.keep_narrow(parameter, dtype) end

---@param tensor zlua.Tensor
---@return boolean
function native.is_unwritten(tensor) end

---@return boolean
function native.wants_stop() end

---@param target zlua.Tensor a parameter or a buffer
---@param values zlua.Tensor meta, in the shape of its tile
function native.restore(target, values) end

---@param scale number
---@param clean_steps integer
function native.set_loss_scale(scale, clean_steps) end

---@param settings { timeout: number?, patience: number?, silence: number? }
function native.set_waits(settings) end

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

return native
